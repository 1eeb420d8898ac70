"""The stand-in for flash_mla: decode. Its lse is +inf for a row that sees no key."""

import torch
from torch import Tensor

from .. import kernels
from ._flash import by_batch, even_indptr, infinite_if_empty
from ._flash_mla_sparse import Source, attend, extra_source
from ._refuse import refuse

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]

_MOST_HEADS = 128  # of one call of attnd's mla


class FlashMLASchedMeta:
    """Empty, since attnd schedules within each call."""


def get_mla_metadata(*arguments: object, **options: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, Tensor]:
    """q is [batch, rows, heads, dim] and k_cache [pages, page_size, KV heads, dim]."""
    refuse(**others)
    batch, rows, heads, dim = q.shape
    sm_scale = dim**-0.5 if softmax_scale is None else softmax_scale
    if indices is not None:
        refuse(causal=causal)
        first = Source(("k_cache", "indices", "topk_length"), k_cache, indices, topk_length)
        extra = extra_source(extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        o, _, lse = attend(q, sm_scale, head_dim_v, attn_sink, first, extra)
        o, lse, _ = by_batch(batch, rows, o, lse)
        return o, lse.contiguous()
    refuse(
        is_fp8_kvcache=is_fp8_kvcache,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
    )
    if block_table is None or cache_seqlens is None:
        raise ValueError("without indices, give block_table and cache_seqlens")
    if heads % k_cache.shape[2]:
        raise ValueError(f"q has {heads} heads; use a multiple of the {k_cache.shape[2]} of k_cache")

    def halves(x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x[..., :head_dim_v], x[..., head_dim_v:] if dim > head_dim_v else None

    lengths = kernels.Lengths(even_indptr(batch, rows, q), cache_seqlens)
    states = [
        kernels.mla(*halves(queries), *halves(keys), block_table, lengths, sm_scale=sm_scale, causal=causal)
        for group, keys in zip(q.flatten(0, 1).chunk(k_cache.shape[2], 1), k_cache.unbind(2), strict=True)
        for queries in torch.split(group, _MOST_HEADS, 1)
    ]
    joined = states[0] if len(states) == 1 else [torch.cat(parts, 1) for parts in zip(*states, strict=True)]
    o, lse, _ = by_batch(batch, rows, *joined)
    return o, infinite_if_empty(lse)
