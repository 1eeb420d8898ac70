"""Tiny mixture-of-experts models give on attnd what they give on their own dequantised experts."""

import attnd
import pytest
import torch
import transformers
from attnd.transformers import attach_experts
from harness import ARGS, BINARY
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bench.peers import formulas

EXPERTS = 6
SIZES = dict(
    vocab_size=64, hidden_size=256, num_hidden_layers=2, num_attention_heads=2, num_experts_per_tok=2
)
MODELS = {
    "gpt_oss": dict(num_local_experts=EXPERTS, intermediate_size=96, num_key_value_heads=1, swiglu_limit=1.0),
    "qwen3_moe": dict(num_experts=EXPERTS, moe_intermediate_size=128, num_key_value_heads=1),
    "deepseek_v3": dict(
        n_routed_experts=EXPERTS,
        moe_intermediate_size=128,
        intermediate_size=64,
        num_key_value_heads=2,
        first_k_dense_replace=1,
        n_group=1,
        topk_group=1,
        q_lora_rank=32,
        kv_lora_rank=32,
    ),
    "mixtral": dict(num_local_experts=EXPERTS, intermediate_size=72, num_key_value_heads=1),
}
TOKENS = torch.arange(26).reshape(2, 13)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def experts_of(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def tiny(kind, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind], **more)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="eager"
    )
    for module in experts_of(model).values():
        for name, parameter in module.named_parameters():
            parameter.normal_(0, 0.5 if "bias" in name else 0.08)
    return model.eval()


def quantised_checkpoint(model):
    """The experts as they are published. The model is left with their dequantised values."""
    tensors = {}
    for name, module in experts_of(model).items():
        for matrix in ("gate_up_proj", "down_proj"):
            weights = getattr(module, matrix)
            if module.is_transposed:
                experts, k, n = weights.shape
                blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
                scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
                weights.copy_(convert_moe_packed_tensors(blocks, scales))
                fields = {"blocks": blocks, "scales": scales, "bias": getattr(module, f"{matrix}_bias").data}
                tensors |= {f"{name}.{matrix}_{field}": tensor for field, tensor in fields.items()}
                continue
            codes = (torch.randn(weights.shape) * 50).to(torch.float8_e4m3fn)
            scales = (torch.rand(EXPERTS, weights.shape[1] // 128, weights.shape[2] // 128) + 0.5) / 600
            weights.copy_(formulas.from_fp8_blocks(codes, scales))
            parts = ["down_proj"] if matrix == "down_proj" else ["gate_proj", "up_proj"]
            for field, stack in (("weight", codes), ("weight_scale_inv", scales)):
                for expert in range(EXPERTS):
                    for part, tensor in zip(parts, stack[expert].chunk(len(parts)), strict=True):
                        tensors[f"{name}.{expert}.{part}.{field}"] = tensor.clone()
    return tensors


class Witness:
    """Records what each layer's own experts make of a prompt, so that no routing choice can differ."""

    def __init__(self, model):
        self.model, self.calls = model, {}
        hooks = [
            module.register_forward_hook(
                lambda _, inputs, y, name=name: self.calls.update({name: (inputs, y)})
            )
            for name, module in experts_of(model).items()
        ]
        self.logits = model(TOKENS).logits
        for hook in hooks:
            hook.remove()

    def spoil_the_weights(self):
        for module in experts_of(self.model).values():
            module.down_proj.fill_(torch.nan)

    def check(self, tolerance=0.02):
        assert self.calls
        for name, (inputs, want) in self.calls.items():
            got = self.model.get_submodule(name)(*inputs)
            assert (got - want).float().norm() < tolerance * want.float().norm()
        errors = (self.model(TOKENS).logits - self.logits).float().norm(dim=-1) / self.logits.float().norm(
            dim=-1
        )
        assert errors.median() < 2 * tolerance
        assert self.model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (
            2,
            15,
        )


@pytest.mark.parametrize("kind", MODELS)
def test_the_implementation_is_chosen_by_name(kind):
    model = tiny(kind)
    witness = Witness(model)
    model.set_experts_implementation("attnd")
    witness.check()
    assert all(module._attnd_layer._plans for module in experts_of(model).values())
    model.set_experts_implementation("eager")
    witness.check()


def test_gpt_oss_runs_in_process_on_its_mxfp4_tensors():
    model = tiny("gpt_oss")
    tensors, witness = quantised_checkpoint(model), Witness(model)
    witness.spoil_the_weights()
    with attach_experts(model, tensors):
        witness.check()
    assert model(TOKENS).logits.isnan().all()


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_fp8_modules_run_in_process(kind, quantize):
    model = tiny(kind)
    tensors, witness = quantised_checkpoint(model), Witness(model)
    fp8_class = use_experts_implementation(
        type("Experts", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS
    )
    for name in experts_of(model):
        module = fp8_class(model.config, block_size=(128, 128))
        for matrix, parts in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
            for field, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                stack = [
                    torch.cat([tensors[f"{name}.{e}.{part}.{field}"] for part in parts])
                    for e in range(EXPERTS)
                ]
                getattr(module, matrix + suffix).copy_(torch.stack(stack))
        model.set_submodule(name, module)
    with attach_experts(model, quantize_activations=quantize):
        witness.check(0.08 if quantize else 0.02)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_two_daemons_hold_a_quantised_checkpoints_experts(tmp_path, kind):
    model = tiny(kind)
    save_file(quantised_checkpoint(model), tmp_path / "model.safetensors")
    witness = Witness(model)
    witness.spoil_the_weights()

    def holding(experts):
        return attnd.launch(*ARGS, "--weights", str(tmp_path), "--stack-experts", experts, binary=BINARY)

    with holding("0-3") as first, holding("4-5") as second:
        with attach_experts(model, [first, second]):
            witness.check()
        with pytest.raises(ValueError, match="has 6 experts, but its source holds 4"):
            attach_experts(model, first)


def test_a_checkpoint_may_name_the_block_otherwise(tmp_path):
    model = tiny("mixtral")
    tensors = {
        f"{name.replace('mlp', 'block_sparse_moe')}.{expert}.{part}.weight": tensor.clone()
        for name, module in experts_of(model).items()
        for expert in range(EXPERTS)
        for part, tensor in zip(
            ["w1", "w3", "w2"], [*module.gate_up_proj[expert].chunk(2), module.down_proj[expert]], strict=True
        )
    }
    save_file(tensors, tmp_path / "model.safetensors")
    witness = Witness(model)
    witness.spoil_the_weights()
    flags = ["--weights", str(tmp_path), "--stack-experts", "all"]
    with attnd.launch(*ARGS, *flags, binary=BINARY) as client, attach_experts(model, client):
        witness.check()


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_experts_that_the_daemon_lacks_are_uploaded_until_detached(client, kind):
    model = tiny(kind)
    witness = Witness(model)
    with attach_experts(model, client):
        witness.spoil_the_weights()
        witness.check()
        assert client.tensors()
    assert client.tensors() == []


def test_what_moe_cannot_compute_is_refused():
    with pytest.raises(NotImplementedError, match="activation"):
        attach_experts(tiny("mixtral", hidden_act="gelu"))
    with (
        attach_experts(model := tiny("mixtral").float()),
        pytest.raises(NotImplementedError, match="float32"),
    ):
        model(TOKENS)
    with (
        attach_experts(model := tiny("mixtral")),
        torch.enable_grad(),
        pytest.raises(NotImplementedError, match="gradients"),
    ):
        model(TOKENS)
    with pytest.raises(ValueError, match="no stacked experts"):
        attach_experts(model, {})
