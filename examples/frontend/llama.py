"""A Llama, Qwen2 or Qwen3 checkpoint in plain PyTorch, with everything but its attention."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes a layer's number and its q, k and v, as [tokens, heads, dim]."""


def read_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_bytes()))


def rope_frequencies(config: dict[str, Any], dim: int) -> Tensor:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta: float = rope.get("rope_theta") or config.get("rope_theta", 1e4)
    frequencies: Tensor = theta ** (-torch.arange(0, dim, 2) / dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":  # slows the frequencies that complete few periods in the original context
        periods = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = (periods - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        return torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1))
    if kind != "default":
        raise ValueError(f"this example has no RoPE of type {kind}")
    return frequencies


class Layer:
    """Takes its weights out of `weights`, and joins the projections that share an input."""

    def __init__(self, weights: dict[str, Tensor], index: int, heads: int, kv_heads: int) -> None:
        def take(*names: str) -> Tensor:
            return torch.cat([weights.pop(f"model.layers.{index}.{name}") for name in names])

        def has(name: str) -> bool:
            return f"model.layers.{index}.self_attn.{name}" in weights

        self.qkv = take(*(f"self_attn.{x}_proj.weight" for x in "qkv"))
        self.qkv_bias = take(*(f"self_attn.{x}_proj.bias" for x in "qkv")) if has("q_proj.bias") else None
        self.qk_norm = None
        if has("q_norm.weight"):
            q, k = take("self_attn.q_norm.weight"), take("self_attn.k_norm.weight")
            self.qk_norm = torch.cat([q.expand(heads, -1), k.expand(kv_heads, -1)])
        self.out = take("self_attn.o_proj.weight")
        self.gate_up = take("mlp.gate_proj.weight", "mlp.up_proj.weight")
        self.down = take("mlp.down_proj.weight")
        self.norms = take("input_layernorm.weight"), take("post_attention_layernorm.weight")


class Llama:
    def __init__(self, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        if config["model_type"] not in ("llama", "qwen2", "qwen3") or config.get("use_sliding_window"):
            raise ValueError(
                f"this example runs llama, qwen2 and qwen3 with no window, not {config['model_type']}"
            )
        self.config = config
        self.heads: int = config["num_attention_heads"]
        self.kv_heads: int = config.get("num_key_value_heads", self.heads)
        self.head_dim: int = config.get("head_dim") or config["hidden_size"] // self.heads
        self.layers = [
            Layer(weights, i, self.heads, self.kv_heads) for i in range(config["num_hidden_layers"])
        ]
        self.embedding, self.norm = weights.pop("model.embed_tokens.weight"), weights.pop("model.norm.weight")
        self.head = weights.pop("lm_head.weight", self.embedding)
        if unused := [name for name in weights if not name.endswith("inv_freq")]:
            raise ValueError(f"this example has no use for the weight {unused[0]}")
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.frequencies = rope_frequencies(config, self.head_dim).to(self.device)

    @staticmethod
    def load(folder: Path, device: str) -> "Llama":
        weights = {
            name: tensor if tensor.dtype == torch.float16 else tensor.bfloat16()
            for file in sorted(folder.glob("model*.safetensors"))
            for name, tensor in safetensors.torch.load_file(file, device).items()
        }
        return Llama(read_config(folder), weights)

    def weights(self) -> list[Tensor]:
        parts = [(x.qkv, x.qkv_bias, x.qk_norm, x.out, x.gate_up, x.down, *x.norms) for x in self.layers]
        return [self.embedding, *(weight for part in parts for weight in part if weight is not None)]

    def _normed(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return rms_norm(x, [x.shape[-1]], weight, self.config["rms_norm_eps"])

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        angles = positions[:, None, None, None] * self.frequencies
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        # The rotation's two columns: what each half of a head adds to both halves.
        of_first, of_second = torch.cat([cos, sin], -2), torch.cat([-sin, cos], -2)
        x = self.embedding[tokens]
        for index, layer in enumerate(self.layers):
            qkv = linear(self._normed(x, layer.norms[0]), layer.qkv, layer.qkv_bias).view(
                len(x), -1, self.head_dim
            )
            qk, v = qkv[:, : -self.kv_heads], qkv[:, -self.kv_heads :]
            if layer.qk_norm is not None:
                qk = self._normed(qk, None) * layer.qk_norm
            first, second = qk[:, :, None].chunk(2, -1)
            qk = torch.addcmul(first * of_first, second, of_second).flatten(2)
            x.addmm_(attend(index, qk[:, : self.heads], qk[:, self.heads :], v).flatten(1), layer.out.T)
            gate, up = linear(self._normed(x, layer.norms[1]), layer.gate_up).chunk(2, -1)
            x.addmm_(silu(gate) * up, layer.down.T)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(self._normed(hidden, self.norm), self.head)
