"""moe on quantised experts, sent with a request or loaded from checkpoints as they are published."""

from functools import partial

import numpy as np
import pytest
from harness import Daemon, failed_start, refused
from quantised import GPT_OSS, Layer, fp8_blocks, mxfp4
from samples import Typed, assert_close, normal, outputs_of
from test_ops import in_a_crowd
from test_weights import write_shards


def y_of(daemon, inputs, parameters=None):
    return outputs_of(daemon.infer("moe", inputs, parameters or {}))["y"]


@pytest.mark.parametrize("datatype", ["FP16", "BF16"])
@pytest.mark.parametrize("scale_datatype", ["FP32", "BF16"])
def test_fp8_blocks_with_ragged_edges(daemon, datatype, scale_datatype):
    layer = Layer(partial(fp8_blocks, scale_datatype=scale_datatype), 4, 272, 80)
    tokens = layer.tokens(70, 4, datatype)
    assert_close(y_of(daemon, tokens | layer.inputs), layer.formula(tokens), 3)


def test_activations_are_quantised_only_on_request(daemon):
    layer = Layer(fp8_blocks, 3, 256, 128)
    tokens = layer.tokens(40, 3)
    want = layer.formula(tokens)
    errors = [
        np.linalg.norm(y_of(daemon, tokens | layer.inputs, {"quantize_activations": asked}).values - want)
        / np.linalg.norm(want)
        for asked in (False, True)
    ]
    assert errors[0] < 0.01 < errors[1] < 0.07


@pytest.mark.parametrize("bias_datatype", ["BF16", "FP32"])
def test_mxfp4_in_either_shape(daemon, bias_datatype):
    layer = Layer(mxfp4, 4, 160, 96, bias_datatype)
    tokens = layer.tokens(33, 4)
    y = y_of(daemon, tokens | layer.inputs, GPT_OSS)
    assert_close(y, layer.formula(tokens, **GPT_OSS))
    flat = {
        name: Typed("INT8", codes.bits.reshape(*codes.bits.shape[:2], -1).view("i1"))
        for name, codes in layer.inputs.items()
        if name in ("w_gate_up", "w_down")
    }
    assert np.array_equal(y_of(daemon, tokens | layer.inputs | flat, GPT_OSS).bits, y.bits)


def test_sixteen_bit_sides_are_multiples_of_8(daemon):
    layer = Layer(lambda *shape: (w := normal(*shape, scale=0.2), None, w.values), 3, 40, 24, "BF16")
    inputs = {name: value for name, value in layer.inputs.items() if value is not None}
    tokens = layer.tokens(9, 3)
    assert_close(y_of(daemon, tokens | inputs), layer.formula(tokens))
    x, w = tokens["x"], normal(1, 24, 40)
    reply = daemon.infer("grouped_gemm", {"x": x, "w": w, "seg_indptr": [0, 9]})
    assert_close(outputs_of(reply)["y"], x.values @ w.values[0].T)


@pytest.mark.concurrent
def test_requests_share_a_launch_only_if_their_biases_agree(daemon):
    layer = Layer(mxfp4, 4, 256, 256, "BF16")
    for name, tensor in layer.inputs.items():
        daemon.put_tensor(name, tensor.bits, tensor.datatype)
    requests, wanted = [], []
    for index in range(30):
        tokens, absent = layer.tokens(1 + index % 3, 4), {"b_down"} if index % 2 else set()
        requests.append((tokens, GPT_OSS | {f"bind.{name}": name for name in layer.inputs.keys() - absent}))
        share = np.where(tokens["topk_ids"] >= 0, tokens["topk_weights"].values, 0)[..., None]
        biases = (share * layer.values["b_down"][tokens["topk_ids"]]).sum(axis=1)
        wanted.append(layer.formula(tokens, **GPT_OSS) - len(absent) * biases)
    for reply, want in zip(in_a_crowd(daemon, "moe", requests), wanted, strict=True):
        y = outputs_of(reply)["y"]
        assert_close(y, want)
        if not daemon.has_gpu():  # which also rounds each expert's result
            np.testing.assert_allclose(y.values, want, atol=0.08)


FP8, MXFP4 = Layer(fp8_blocks, 2, 64, 32), Layer(mxfp4, 2, 64, 32)


@pytest.mark.parametrize(
    ("layer", "inputs", "parameters", "words"),
    [
        (FP8, {"w_down_scale": None}, {}, "w_down_scale missing"),
        (FP8, {"w_down_scale": normal(2, 1, 2, datatype="FP32")}, {}, "w_down_scale [2,1,1]"),
        (FP8, {"w_down_scale": normal(2, 1, 1)}, {}, "w_down_scale BF16 FP32"),
        (FP8, {"w_gate_up_scale": MXFP4.inputs["w_gate_up_scale"]}, {}, "w_gate_up_scale UINT8"),
        (FP8, {"w_down": normal(2, 64, 32)}, {}, "w_down BF16 FP8_E4M3"),
        (FP8, {"w_gate_up": normal(2, 64, 64), "w_down": normal(2, 64, 32)}, {}, "w_gate_up_scale quantised"),
        (FP8, {"b_down": normal(2, 32)}, {}, "b_down [2,64]"),
        (FP8, {}, {"weight_format": "mxfp4"}, "weight_format FP8_E4M3"),
        (FP8, {}, {"activation_alpha": 0}, "activation_alpha"),
        (FP8, {}, {"activation_limit": -1}, "activation_limit"),
        (FP8, {"topk_ids": np.full((1, 3), 2)}, {}, "topk_ids 2"),
        (MXFP4, {}, {}, "weight_format UINT8"),
        (MXFP4, {}, GPT_OSS | {"quantize_activations": True}, "quantize_activations"),
        (MXFP4, {"w_down": Typed("UINT8", np.zeros((2, 64, 2, 8), "u1"))}, GPT_OSS, "w_down K/32"),
        (
            MXFP4,
            {"w_down_scale": Typed("UINT8", np.zeros((2, 64, 2), "u1"))},
            GPT_OSS,
            "w_down_scale [2,64,1]",
        ),
    ],
)
def test_what_does_not_fit_is_refused_by_name(daemon, layer, inputs, parameters, words):
    given = layer.tokens(1, 2) | layer.inputs | inputs
    with refused(400, *(word.replace(",", ", ") for word in words.split())):
        daemon.infer("moe", {name: value for name, value in given.items() if value is not None}, parameters)


# ---- Checkpoints ----


def as_gpt_oss(layer):
    """The checkpoint, and the resident tensor of each of moe's inputs."""
    fields = {"w_{}": "blocks", "w_{}_scale": "scales", "b_{}": "bias"}
    names = {
        role.format(matrix): f"model.layers.0.mlp.experts.{matrix}_proj_{field}"
        for role, field in fields.items()
        for matrix in ("gate_up", "down")
    }
    return {name: layer.inputs[role] for role, name in names.items()}, names


def as_qwen(layer):
    tensors, names = {}, {}
    for matrix, parts in (("gate_up", ["gate_proj", "up_proj"]), ("down", ["down_proj"])):
        for role, field in ((f"w_{matrix}", "weight"), (f"w_{matrix}_scale", "weight_scale_inv")):
            names[role] = f"mlp.experts.w_{matrix}" + ("" if field == "weight" else f".{field}")
            datatype, stack = layer.inputs[role]
            for expert, bits in enumerate(stack):
                for part, piece in zip(parts, np.array_split(bits, len(parts)), strict=True):
                    tensors[f"mlp.experts.{expert}.{part}.{field}"] = Typed(datatype, piece)
    return tensors, names


def as_deepseek_v4(layer):
    tensors, names = {}, {}
    for matrix, parts in (("w_gate_up", ["w1", "w3"]), ("w_down", ["w2"])):
        for role, field, datatype in ((matrix, "weight", "INT8"), (f"{matrix}_scale", "scale", "FP8_E8M0")):
            names[role] = f"layers.0.ffn.experts.{matrix}" + ("" if field == "weight" else ".scale")
            for expert, bits in enumerate(layer.inputs[role].bits):
                for part, piece in zip(parts, np.split(bits.reshape(len(bits), -1), len(parts)), strict=True):
                    tensors[f"layers.0.ffn.experts.{expert}.{part}.{field}"] = Typed(datatype, piece)
    return tensors, names


DEEPSEEK_V4 = {"weight_format": "mxfp4", "activation_limit": 10}


@pytest.mark.parametrize("model", ["gpt-oss", "qwen", "deepseek-v4"])
def test_daemons_that_hold_ranges_of_a_checkpoints_experts_add_up_to_the_layer(tmp_path, model):
    sizes, as_checkpoint, options = {
        "gpt-oss": ((mxfp4, 5, 96, 64, "BF16"), as_gpt_oss, GPT_OSS),
        "qwen": ((fp8_blocks, 5, 144, 128), as_qwen, {}),
        "deepseek-v4": ((mxfp4, 5, 96, 64), as_deepseek_v4, DEEPSEEK_V4),
    }[model]
    layer = Layer(*sizes)
    (tensors, names), tokens = as_checkpoint(layer), layer.tokens(25, 5)
    write_shards(tmp_path, tensors | {"mlp.shared_experts.down_proj": normal(1, 8)})

    def part(which, **more):
        with Daemon("--weights", tmp_path, "--stack-experts", which) as daemon:
            return y_of(
                daemon, tokens, options | more | {f"bind.{role}": name for role, name in names.items()}
            )

    whole = part("all")
    assert_close(whole, layer.formula(tokens, **options), 3)
    parts = part("0-1", expert_offset=0).values + part("2-4", expert_offset=2).values
    assert_close(whole, parts)


def test_scales_that_do_not_fit_stop_the_start(tmp_path):
    def log_of(tensors, which="all"):
        write_shards(tmp_path, tensors)
        return failed_start("--weights", tmp_path, "--stack-experts", which, code=1)

    fused, names = as_gpt_oss(Layer(mxfp4, 3, 64, 32, "BF16"))
    assert "lacks expert 3" in log_of(fused, "2-3")
    for role, wrong in (
        ("w_down_scale", Typed("UINT8", np.zeros((3, 64, 2), "u1"))),
        ("b_gate_up", normal(3, 32)),
    ):
        assert f"{names[role]} has shape" in log_of(fused | {names[role]: wrong})
    apart, names = as_qwen(Layer(fp8_blocks, 2, 128, 128))
    halves = {f"mlp.experts.{e}.down_proj.weight_scale_inv": normal(2, 2, datatype="FP32") for e in range(2)}
    assert f"{names['w_down_scale']} has shape" in log_of(apart | halves)
    assert "straddle" in log_of(as_qwen(Layer(fp8_blocks, 2, 128, 112))[0])
