"""The stand-in for flash_attn_interface, FlashAttention-3. Its lse is -inf for a row that sees no key.

Results are always deterministic. `max_seqlen`, `num_splits`, `pack_gqa` and `scheduler_metadata` only guide
FlashAttention's own schedule.
"""

from typing import Any

from torch import Tensor

from ..kernels import Lengths
from . import _flash
from ._flash import Scores
from ._refuse import refuse

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _result(with_lse: bool, o: Tensor, lse: Any, _probs: None = None) -> Any:
    return (o, lse.contiguous()) if with_lse else o


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    refuse(qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sm_margin=sm_margin)
    scores = Scores(softmax_scale, causal, window_size, softcap, attention_chunk)
    return _result(return_attn_probs, *_flash.dense(q, k, v, scores, return_attn_probs))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, rows, 3, heads, dim], or [batch, rows, num_heads_q + 2 KV heads, dim]."""
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sm_margin=sm_margin)
    scores = Scores(softmax_scale, causal, window_size, softcap, attention_chunk)
    if qkv.dim() == 5:
        return _result(return_attn_probs, *_flash.dense_packed(qkv, scores, return_attn_probs))
    if num_heads_q is None:
        raise ValueError(f"qkv has shape {list(qkv.shape)}; give num_heads_q")
    kv_heads = (qkv.shape[2] - num_heads_q) // 2
    q, k, v = qkv.split_with_sizes([num_heads_q, kv_heads, kv_heads], 2)
    return _result(return_attn_probs, *_flash.dense(q, k, v, scores, return_attn_probs))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    refuse(
        seqused_q=seqused_q,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        sm_margin=sm_margin,
    )
    scores = Scores(softmax_scale, causal, window_size, softcap, attention_chunk)
    o, lse, _ = _flash.attend(
        q, k, v, Lengths(cu_seqlens_q, seqused_k, cu_seqlens_k), scores, return_attn_probs
    )
    return (o, lse.T.contiguous()) if return_attn_probs else o


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    refuse(qv=qv, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sm_margin=sm_margin)
    o, lse = _flash.with_kvcache(
        q,
        (k_cache, v_cache),
        k,
        v,
        Scores(softmax_scale, causal, window_size, softcap, attention_chunk),
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
    )
    return _result(return_softmax_lse, o, lse)


def get_scheduler_metadata(*arguments: object, **options: object) -> None:
    """attnd schedules within each call, so there is nothing to prepare."""
