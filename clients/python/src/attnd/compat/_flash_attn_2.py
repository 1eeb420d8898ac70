"""The stand-in for flash_attn, FlashAttention-2. Its lse is +inf for a row that sees no key.

Results are always deterministic, and `max_seqlen` and `num_splits` only guide FlashAttention's own schedule.
"""

from typing import Any

from torch import Tensor

from ..kernels import Lengths
from . import _flash
from ._flash import Scores
from ._refuse import refuse

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _result(with_state: bool, o: Tensor, lse: Any, probs: Tensor | None = None) -> Any:
    """lse is [batch, heads, rows], or [tokens, heads] and then returned transposed."""
    if not with_state:
        return o
    return (
        o,
        _flash.infinite_if_empty(lse.T if lse.dim() == 2 else lse),
        o.new_empty(0) if probs is None else probs,
    )


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    refuse(alibi_slopes=alibi_slopes)
    scores = Scores(softmax_scale, causal, window_size, softcap, dropout_p=dropout_p)
    return _result(return_attn_probs, *_flash.dense(q, k, v, scores, return_attn_probs))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    refuse(alibi_slopes=alibi_slopes)
    scores = Scores(softmax_scale, causal, window_size, softcap, dropout_p=dropout_p)
    return _result(return_attn_probs, *_flash.dense_packed(qkv, scores, return_attn_probs))


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *arguments, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    refuse(alibi_slopes=alibi_slopes)
    scores = Scores(softmax_scale, causal, window_size, softcap, dropout_p=dropout_p)
    if block_table is None:
        lengths = Lengths(cu_seqlens_q, kv_starts=cu_seqlens_k)
        return _result(return_attn_probs, *_flash.attend(q, k, v, lengths, scores, return_attn_probs))
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k.diff())
    return _result(return_attn_probs, *_flash.attend_pages(q, k, v, block_table, lengths, scores))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    refuse(alibi_slopes=alibi_slopes)
    scores = Scores(softmax_scale, causal, window_size, softcap, dropout_p=dropout_p)
    if _flash.is_training(scores, qkv):
        return _result(return_attn_probs, *_flash.train(qkv, cu_seqlens, scores, return_attn_probs))
    (q, k, v), lengths = qkv.unbind(1), Lengths(cu_seqlens, kv_starts=cu_seqlens)
    return _result(return_attn_probs, *_flash.attend(q, k, v, lengths, scores, return_attn_probs))


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **options: Any) -> Any:
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *arguments, **options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin, alibi_slopes=alibi_slopes)
    o, lse = _flash.with_kvcache(
        q,
        (k_cache, v_cache),
        k,
        v,
        Scores(softmax_scale, causal, window_size, softcap),
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        table=block_table,
    )
    return (o, _flash.infinite_if_empty(lse)) if return_softmax_lse else o
