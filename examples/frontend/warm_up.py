"""CUDA and cuBLAS load each kernel when it is first used. That can happen while the weights load."""

from typing import Any

import torch
from attnd import kernels
from attnd.mapped import fingerprint

from .engine import PAGE_SIZE
from .llama import Llama


def random_model(config: dict[str, Any], device: str) -> Llama:
    """A model of that shape, with random weights."""
    generator = torch.Generator(device).manual_seed(0)
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    dim = config.get("head_dim") or width // heads
    q, kv = dim * heads, dim * config.get("num_key_value_heads", heads)
    layer = {"self_attn.q_proj": [q, width], "self_attn.k_proj": [kv, width], "self_attn.v_proj": [kv, width]}
    layer |= {"self_attn.o_proj": [width, q], "self_attn.q_norm": [dim], "self_attn.k_norm": [dim]}
    layer |= {"mlp.gate_proj": [inner, width], "mlp.up_proj": [inner, width], "mlp.down_proj": [width, inner]}
    layer |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
    shapes = {
        f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()
    }
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], [config["vocab_size"], width]) | {
        "model.norm": [width]
    }

    def random(shape: list[int]) -> torch.Tensor:
        weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return weight.normal_(len(shape) == 1, 0.02, generator=generator)

    return Llama(config, {f"{name}.weight": random(shape) for name, shape in shapes.items()})


def warm_up(config: dict[str, Any], device: str) -> None:
    """Decodes a token with one layer of the model's shape."""
    model = random_model(config | {"num_hidden_layers": 1}, device)
    pool = model.norm.new_zeros(1, PAGE_SIZE, model.kv_heads, model.head_dim)
    zeros = torch.zeros(16, dtype=torch.int32, device=device)
    lengths = kernels.Lengths(
        torch.arange(2, dtype=torch.int32, device=device), zeros[:1] + 16 * PAGE_SIZE, zeros[:1]
    )

    def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        kernels.kv_append(k, v, pool, pool, zeros[:1].long())
        return kernels.paged_attention(q, pool, pool, zeros, lengths).o

    model.logits(model.hidden(zeros[:1], zeros[:1], attend)).argmax(-1).tolist()
    fingerprint(model.weights())
