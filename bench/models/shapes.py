"""The models' configurations."""

from typing import Any

Json = dict[str, Any]

_HEADS = dict(hidden_size=4096, num_attention_heads=32, num_key_value_heads=8, head_dim=128)
_COMMON = dict(_HEADS, rms_norm_eps=1e-6, max_position_embeddings=32768, eos_token_id=None)
LLAMA_8B: Json = dict(
    _COMMON, model_type="llama", num_hidden_layers=32, intermediate_size=14336, vocab_size=128256
)
QWEN3_8B: Json = dict(
    _COMMON, model_type="qwen3", num_hidden_layers=36, intermediate_size=12288, vocab_size=151936
)
_TINY = dict(hidden_size=64, num_attention_heads=8, num_hidden_layers=2, intermediate_size=64, vocab_size=256)


def for_device(config: Json, device: str) -> Json:
    return config | _TINY if device == "cpu" else config
