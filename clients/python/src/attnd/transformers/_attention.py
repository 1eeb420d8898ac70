"""The attention function that transformers calls for each layer of an attached model."""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from .._caches import Cache
from ._mask import Mask
from ._past import Past, take_updated_past

LATENT_DIM, ROPE_DIM = 512, 64

# What models pass along that has no bearing on attention, or that the mask has said already.
_HARMLESS = frozenset({
    "cache_position", "logits_to_keep", "num_items_in_batch", "output_hidden_states", "output_router_logits",
    "position_ids", "return_dict", "sliding_window", "use_cache",
})  # fmt: skip


@dataclass(frozen=True)
class Target:
    """Where a model's layers attend."""

    cache: Cache
    dtype: torch.dtype
    head_dim: int
    """The cache's, up to which smaller heads are padded with zeros."""


targets: weakref.WeakKeyDictionary[torch.nn.Module, Target] = weakref.WeakKeyDictionary()


def _refuse(what: str) -> NotImplementedError:
    return NotImplementedError(f"attnd cannot honour {what}")


def _check_options(module: Any, query: torch.Tensor, mask: object, options: dict[str, Any]) -> Mask:
    is_causal = options.pop("is_causal", None)
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise _refuse("attention that is not causal")
    for name, value in options.items():
        if name not in _HARMLESS and (isinstance(value, torch.Tensor) or value):
            raise _refuse(f"the attention option {name}")
    if query.requires_grad:
        raise _refuse("gradients; run the model under torch.no_grad()")
    if not isinstance(mask, Mask):
        raise _refuse("a prepared attention mask; pass the usual one of [batch, tokens]")
    if mask.refusal:
        raise _refuse(mask.refusal)
    return mask


@dataclass
class _Rows:
    """Moves the real tokens between [batch, heads, columns, dim] and the daemon's [tokens, heads, dim]."""

    real: torch.Tensor
    dtype: torch.dtype

    def take(self, states: torch.Tensor) -> torch.Tensor:
        return states.transpose(1, 2)[self.real]

    def fit(self, rows: torch.Tensor, dim: int) -> torch.Tensor:
        narrow = rows.to(self.dtype)
        if narrow is not rows and self.dtype == torch.float16 and bool(narrow.isinf().any()):
            raise OverflowError(
                "the model's activations do not fit FP16; attach it with dtype=torch.bfloat16"
            )
        return torch.nn.functional.pad(narrow, (0, dim - rows.shape[-1])) if dim != rows.shape[-1] else narrow

    def put_back(self, rows: torch.Tensor) -> torch.Tensor:
        states = rows.new_zeros(*self.real.shape, *rows.shape[1:])
        states[self.real] = rows
        return states


def _latent_attention(
    module: Any,
    target: Target,
    rows: _Rows,
    query: torch.Tensor,
    ckv: torch.Tensor,
    kpe: torch.Tensor,
    **call: Any,
) -> torch.Tensor:
    """kv_b_proj never expands the latents: its key half goes into the queries, and its value half is
    applied to the result."""
    q, rank = rows.take(query), ckv.shape[-1]
    weight = module.kv_b_proj.weight.view(q.shape[1], -1, rank)
    w_k, w_v = weight.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
    q_nope, q_pe = q.split([module.qk_nope_head_dim, kpe.shape[-1]], dim=-1)  # type: ignore[no-untyped-call]
    reply = target.cache.mla(
        q_nope=rows.fit(torch.einsum("thd,hdc->thc", q_nope, w_k), LATENT_DIM),
        q_pe=rows.fit(q_pe, ROPE_DIM),
        ckv=rows.fit(rows.take(ckv)[:, 0], LATENT_DIM),
        kpe=rows.fit(rows.take(kpe)[:, 0], ROPE_DIM),
        **call,
    )
    return torch.einsum("thc,hdc->thd", reply.o[..., :rank].to(query.dtype), w_v)


def _grouped_attention(
    target: Target, rows: _Rows, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **call: Any
) -> torch.Tensor:
    if max(key.shape[-1], value.shape[-1]) > target.head_dim:
        raise _refuse(
            f"heads of {key.shape[-1]}, where the model's configuration gives at most {target.head_dim}"
        )
    q, k, v = (rows.fit(rows.take(states), target.head_dim) for states in (query, key, value))
    out: torch.Tensor = target.cache.paged_attention(q=q, k=k, v=v, **call).o
    return out[..., : value.shape[-1]].to(query.dtype)


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if module not in targets:
        raise _refuse(f"{type(module).__name__}, which is not a decoder layer of an attached model")
    target, layer = targets[module], module.layer_idx
    past = take_updated_past(layer)
    mask = _check_options(module, query, attention_mask, options)
    if mask.num_old and past is None:
        raise _refuse("keys that the daemon does not hold; use the attachment's past() as past_key_values")
    if past is not None and past.cache.name != target.cache.name:
        raise ValueError("past_key_values belongs to another attachment")

    with contextlib.ExitStack() as stack:
        if past is None:  # a lone forward pass, whose KV nobody will read again
            past = stack.enter_context(Past(target.cache))
        rows = _Rows(mask.real[:, mask.num_old :].to(query.device), target.dtype)
        call = {
            "start_pos": past.begin_rows(mask.real, mask.num_old),
            "sequences": past.sequences,
            "counts": mask.real[:, mask.num_old :].sum(1).tolist(),
            "layer": layer,
            "causal": True,
            "sm_scale": query.shape[-1] ** -0.5 if scaling is None else scaling,
        }
        if target.cache.kind == "gqa":
            call.update(window_left=mask.window_left, logits_soft_cap=softcap)
            call.update(sinks=None if s_aux is None else s_aux.float())
            out = _grouped_attention(target, rows, query, key, value, **call)
        elif mask.window_left is not None or softcap or s_aux is not None:
            raise _refuse("a window, a soft cap or sinks in latent attention")
        else:
            out = _latent_attention(module, target, rows, query, key, value, **call)
        past.end_rows(layer, mask.real)
    return rows.put_back(out), None
