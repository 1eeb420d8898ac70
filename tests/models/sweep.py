"""Every decoder type of the installed transformers, tiny and random, attached and with its own attention.

Run as a program, it rewrites the table in docs/models.md; given model types, it prints their outcomes.
"""

import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import attnd
import attnd.transformers
import torch
import transformers
from attnd.transformers._delta import find_delta_layers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MATCHES, UNTESTED = "Matches its own attention", "Not tested: the sweep cannot build a tiny one"
MAX_PARAMETERS = 30_000_000

# Each setting replaces the default of a configuration that has the field, under any of these names.
TINY = {
    "vocab_size vocab_size_per_layer_input": 200,
    "hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim": 64,
    "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size prefix_dense_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": 4,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_global_key_value_heads": 2,
    "head_dim kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim": 16,
    "kv_lora_rank q_lora_rank linear_value_head_dim linear_head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_num_key_heads linear_num_heads": 2,
    "linear_num_value_heads": 4,
    "rotary_dim hidden_size_per_layer_input laurel_rank": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts": 4,  # all: rounding could flip a choice
    "num_experts_per_token": 4,
    "n_group topk_group first_k_dense_replace": 1,
    "sliding_window": 5,
    "attention_chunk_size": 6,
    "max_position_embeddings n_positions": 256,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "initializer_range init_std": 0.1,
    "is_decoder": True,
}
TINY = {name: value for names, value in TINY.items() for name in names.split()}
SLIDING, FULL = "sliding_attention", "full_attention"
SHARED_KV = {"num_kv_shared_layers": 2, "layer_types": [SLIDING, FULL] * 2}
SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "layer_types": [SLIDING, FULL] * 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "gemma3n_text": SHARED_KV | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARED_KV | {"global_head_dim": 64},
    "gemma4_unified_text": {"global_head_dim": 64, "attention_k_eq_v": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2},
    "mamba2": {"num_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_fields(config):
    """Keywords that shrink a configuration, and those nested in it."""
    defaults = config.to_dict()
    fields = {name: TINY[name] for name in defaults.keys() & TINY.keys()}
    for name in ("sliding_window", "attention_chunk_size", "q_lora_rank"):
        if defaults.get(name) is None:
            fields.pop(name, None)
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = 4
    if kinds := list(dict.fromkeys(defaults.get("layer_types") or ())):
        fields["layer_types"] = (kinds * 4)[: 4 - len(kinds)] + kinds
    for name in config.sub_configs:
        if nested := getattr(config, name, None):
            fields[name] = tiny_fields(nested) | (
                {"model_type": nested.model_type} if nested.model_type else {}
            )
    return fields | SPECIAL.get(config.model_type, {})


def tiny_model(model_type, auto_class=transformers.AutoModelForCausalLM, **changes):
    def build():
        fields = tiny_fields(transformers.AutoConfig.for_model(model_type)) | changes
        config = transformers.AutoConfig.for_model(model_type, **fields)
        return auto_class.from_config(config, attn_implementation="eager")

    with torch.device("meta"):
        assert build().num_parameters() < MAX_PARAMETERS, "too large"
    torch.manual_seed(0)
    return build().float().eval()


def logits_of(model, **inputs):
    """Of a left-padded batch, decoded with beams so that the cache is forked and reordered too.

    Tokens and beams are forced, so that a near tie cannot send two runs different ways.
    """
    forced, device = torch.Generator().manual_seed(1), model.device
    tokens = torch.randint(10, 190, (2, 9), generator=forced)
    mask = torch.arange(9) >= torch.tensor([[0], [3]])
    result = model.generate(
        **(inputs or {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}),
        logits_processor=[lambda _, scores: -torch.rand(scores.shape, generator=forced).to(device)],
        num_beams=2,
        do_sample=False,
        max_new_tokens=4,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(result.logits)


def relative_error(got, want):
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).max())


def attention_in_fp16(module, query, key, value, *args, **kwargs):
    rounded = (states.half().float() for states in (query, key, value))
    return sdpa_attention_forward(module, *rounded, *args, **kwargs)


def round_delta_operands(model):
    """Those that `gated_delta` takes in FP16."""
    for layer in find_delta_layers(model, model.config.get_text_config(decoder=True)):
        layer.conv1d.weight.copy_(layer.conv1d.weight.half())
        for name, module in layer.named_modules():
            if re.fullmatch(r"in_proj_(qkvz?|ba|a|b)|[qkvb]_proj|forget_gate.f_b_proj", name):
                module.register_forward_hook(lambda _, inputs, output: output.half().float())


def assert_within_rounding(model, got, **inputs):
    """Attention is FP16 in an FP32 model. Where large scores magnify that, the yardstick is the
    model's own attention on operands that are rounded alike."""
    want = logits_of(model, **inputs)
    if not (error := relative_error(got, want)) < 5e-3:
        transformers.AttentionInterface.register("fp16", attention_in_fp16)
        transformers.AttentionMaskInterface.register("fp16", transformers.masking_utils.eager_mask)
        model.set_attn_implementation("fp16")
        round_delta_operands(model)
        assert error < min(3 * relative_error(logits_of(model, **inputs), want), 0.03)


def outcome(model_type, client, **options):
    """A row of the table. Raises if the model is wrong, or fails in any way but a refusal."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            model = tiny_model(model_type)
        except Exception:
            return UNTESTED
        try:
            with attnd.transformers.attach(model, client, max_tokens=256, **options):
                got = logits_of(model)
        except NotImplementedError as refusal:
            cause = re.match(r"attnd cannot honour (.*?)(;| \(|$)", str(refusal), re.MULTILINE)[1]
            return "Refused: " + re.sub(r"of type .*", "that are linear, sparse or convolutional", cause)
        assert_within_rounding(model, got)
        return MATCHES


def table(outcomes):
    rows = defaultdict(list)
    for model_type, result in outcomes.items():
        rows[result].append(f"`{model_type}`")
    lines = [f"| {result} | {', '.join(types)} |" for result, types in sorted(rows.items(), key=_order)]
    head = f"With transformers {transformers.__version__}:\n\n| Outcome | Model types |\n|---|---|\n"
    return head + "\n".join(lines) + "\n"


def _order(row):
    return row[0] != MATCHES, row[0] == UNTESTED, row[0]


def documented():
    rows = re.findall(r"(?m)^\| (.*?) \| (`.*`) \|$", PAGE.read_text().partition("<!-- sweep -->")[2])
    return {name.strip("`"): result for result, names in rows for name in names.split(", ")}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with attnd.launch("--poll-us", "0") as daemon:
        found = {model_type: outcome(model_type, daemon) for model_type in sys.argv[1:] or MODEL_TYPES}
    if sys.argv[1:]:
        print(table(found))
    else:
        block = f"<!-- sweep -->\n\n{table(found)}\n<!-- end -->"
        PAGE.write_text(re.sub(r"(?s)<!-- sweep -->.*<!-- end -->", lambda _: block, PAGE.read_text()))
