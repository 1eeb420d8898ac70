"""Layers of the gated delta rule. transformers has no interface for replacing their recurrence, so each
gets a `forward` that calls the layer's own projections and norm, with `gated_delta` in between."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._caches import Cache
from .._client import Client
from .._routes import Fields
from ._refusals import check_options, refuse

LAYER_TYPE = "linear_attention"
CUT_TOKENS = 16
"""How far a cache of kind delta can be cut back."""
FEWER_DRAFTS = (
    f"use at most {CUT_TOKENS} as prompt_lookup_num_tokens, or as num_assistant_tokens in the assistant's "
    'generation_config, with a "constant" num_assistant_tokens_schedule'
)
_CONV_SIZE = 4
_HEAD_DIMS = range(16, 257, 16)
_DEFAULT_SEQUENCES, _PAGES_OF_A_SEQUENCE = 8, 5


class DeltaInputs(NamedTuple):
    """Those of `gated_delta`. The first three have sides of [batch, columns] for its tokens."""

    mixed_qkv: Tensor
    a: Tensor
    b: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor


Recur = Callable[[torch.nn.Module, DeltaInputs, "Tensor | None"], Tensor]
"""Takes a layer, its inputs and its padding mask, and returns [batch, columns, value heads, dim]."""
_current: ContextVar[Recur | None] = ContextVar("recur", default=None)


@contextlib.contextmanager
def recurring_with(recur: Recur) -> Iterator[None]:
    token = _current.set(recur)
    try:
        yield
    finally:
        _current.reset(token)


# ---- The layers ----

_Core = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes mixed_qkv, a, b, a_log and dt_bias."""


def _qwen_output(layer: Any, o: Tensor, z: Tensor) -> Any:
    return layer.out_proj(layer.norm(o.flatten(0, 2), z.reshape(-1, o.shape[-1])).view(*o.shape[:2], -1))


def _qwen3_next(layer: Any, x: Tensor, core: _Core) -> Any:
    """Its projections are grouped by key head."""
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    mixed_qkv = torch.cat([part.flatten(2) for part in qkv], 2)
    return _qwen_output(layer, core(mixed_qkv, a, b, layer.A_log, layer.dt_bias), z)


def _qwen3_5(layer: Any, x: Tensor, core: _Core) -> Any:
    o = core(layer.in_proj_qkv(x), layer.in_proj_a(x), layer.in_proj_b(x), layer.A_log, layer.dt_bias)
    return _qwen_output(layer, o, layer.in_proj_z(x))


def _kimi_linear(layer: Any, x: Tensor, core: _Core) -> Any:
    gate, heads = layer.forget_gate, (layer.num_heads, layer.head_dim)
    if gate._forward_hooks or gate._forward_pre_hooks or "forward" in vars(gate):
        raise refuse("a hook on a forget_gate, which gated_delta computes itself")
    mixed_qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
    a = gate.f_b_proj(gate.f_a_proj(x)).unflatten(2, heads)
    o = core(mixed_qkv, a, layer.b_proj(x), gate.A_log.flatten(), gate.dt_bias.view(heads))
    return layer.o_proj(layer.o_norm(o, layer.g_b_proj(layer.g_a_proj(x)).view(o.shape)).flatten(2))


_LAYERS = {
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "KimiLinearDeltaAttention": _kimi_linear,
}


def _heads(layer: Any) -> Fields:
    """As fields of a cache."""
    if _LAYERS[type(layer).__name__] is _kimi_linear:
        counts = dict.fromkeys(("num_k_heads", "num_v_heads"), layer.num_heads)
        return counts | dict.fromkeys(("head_dim_k", "head_dim_v", "decay_dim"), layer.head_dim)
    counts = {"num_k_heads": layer.num_k_heads, "num_v_heads": layer.num_v_heads}
    return counts | {"head_dim_k": layer.head_k_dim, "head_dim_v": layer.head_v_dim}


def delta_forward(
    layer: Any,
    hidden_states: Tensor,
    cache: object = None,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    recur = _current.get()
    if recur is None:
        raise refuse(f"a {type(layer).__name__} that runs outside an attached model's decoder")

    def core(mixed_qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        inputs = DeltaInputs(mixed_qkv, a, b, layer.conv1d.weight[:, 0], a_log, dt_bias)
        check_options(layer, inputs, options)
        return recur(layer, inputs, attention_mask)

    options.pop("cache_params", None)  # the earlier name of `cache`
    return _LAYERS[type(layer).__name__](layer, hidden_states, core)


def give_zeros(layer: torch.nn.Module, inputs: DeltaInputs, padding: Tensor | None) -> Tensor:
    """A `Recur` for passes whose result is not used."""
    return inputs.b.new_zeros(*inputs.b.shape, _heads(layer)["head_dim_v"])


def find_delta_layers(model: Any, config: Any) -> list[torch.nn.Module]:
    """All of the model's linear layers, or none if some are of a kind that `gated_delta` is not."""
    layers = [
        module
        for module in model.modules()
        if type(module).__name__ in _LAYERS and type(module).__module__.startswith("transformers.")
    ]
    if len(layers) != list(getattr(config, "layer_types", None) or ()).count(LAYER_TYPE):
        return []
    for layer in layers:
        name, heads = type(layer).__name__, _heads(layer)
        if "forward" in vars(layer):
            raise refuse(f"a {name} whose forward has been replaced, as by a device_map or kernelize")
        if layer.conv_kernel_size != _CONV_SIZE or layer.activation not in ("silu", "swish"):
            raise refuse(f"a {name} whose convolution is not {_CONV_SIZE} tokens wide with SiLU")
        if heads["head_dim_k"] not in _HEAD_DIMS or heads["head_dim_v"] not in _HEAD_DIMS:
            raise refuse(f"a {name} whose heads are not a multiple of 16 up to {_HEAD_DIMS[-1]}")
    return layers


def check_padding(real: Tensor, num_old: int) -> None:
    """In the model's own layers, padding decays the state and takes a place in the convolution."""
    follows_padding = real[:, 1:] & ~real[:, :-1] & (real[:, :-1].cumsum(1) > 0)
    if follows_padding[:, max(num_old - 1, 0) :].any():
        raise refuse("padding between tokens in a model with a recurrent state; pad on the left")


def check_drafts(count: int | None) -> None:
    if count and count > CUT_TOKENS:
        raise refuse(f"{count} drafts at once in a model with a recurrent state; {FEWER_DRAFTS}")


# ---- Their cache ----


def check_prefix_cache(prefix_cache: bool) -> None:
    if prefix_cache:
        raise refuse("prefix_cache in a model with a recurrent state; fork a past that holds the prefix")


def open_states(
    client: Client, layers: list[torch.nn.Module], existing: Fields, max_sequences: int | None, **fields: Any
) -> Cache:
    """One that exists keeps its size, unless `max_sequences` is given."""
    pages = existing.get("num_pages", _DEFAULT_SEQUENCES * _PAGES_OF_A_SEQUENCE)
    if max_sequences is not None:
        pages = max_sequences * _PAGES_OF_A_SEQUENCE
    return client.create_cache("delta", pages, num_layers=len(layers), **_heads(layers[0]), **fields)
