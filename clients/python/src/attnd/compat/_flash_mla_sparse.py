"""FlashMLA's sparse attention, whose indices name slots of a pool and whose lse leaves the sink out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..kernels._arguments import shape_of
from ..kernels._mla import list_length
from ..kernels._plan import cached_plan
from ._flash import even_indptr, infinite_if_empty
from ._refuse import refuse

__all__ = ["flash_mla_sparse_fwd"]


class Source(NamedTuple):
    """A pool, the slots that each query row takes from it, and how many of them count in each sequence."""

    names: tuple[str, str, str]  # of the other three, for errors
    keys: Tensor
    indices: Tensor
    lengths: Tensor | None

    def pools(self, dim: int, head_dim_v: int) -> tuple[Tensor, Tensor | None]:
        """ckv_cache and kpe_cache."""
        is_fp8 = self.keys.element_size() == 1
        shape_of(self.names[0], self.keys, [None, None, 1, None if is_fp8 else dim])
        keys = self.keys[:, :, 0]
        return (keys.view(torch.uint8), None) if is_fp8 else _halves(keys, head_dim_v)

    def slots(self, batch: int, rows: int) -> Tensor:
        """[batch * rows, k], with -1 past each sequence's length."""
        indices, (_, name, lengths_name) = self.indices, self.names
        columns = torch.arange(shape_of(name, indices, [batch, rows, None])[2], device=indices.device)
        list_length(name, indices.flatten(0, 1))
        if self.lengths is not None:
            shape_of(lengths_name, self.lengths, [batch])
            indices = indices.masked_fill(columns >= self.lengths[:, None, None], -1)
        return indices.flatten(0, 1)


def extra_source(keys: Tensor | None, indices: Tensor | None, lengths: Tensor | None) -> Source | None:
    names = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"
    if keys is not None and indices is not None:
        return Source(names, keys, indices, lengths)
    if keys is not None or indices is not None or lengths is not None:
        raise ValueError(f"a second pool needs both {names[0]} and {names[1]}")
    return None


def _halves(x: Tensor, head_dim_v: int) -> tuple[Tensor, Tensor | None]:
    """The latent and any rotary part."""
    return x[..., :head_dim_v], x[..., head_dim_v:] if x.shape[-1] > head_dim_v else None


def _as_sequence(slots: Tensor, num_pages: int, page_size: int) -> tuple[Tensor, Tensor]:
    """A page table, and the slots as positions in a sequence of its pages.

    The table lists the whole pool or, where that is shorter, a page for each entry. So the rest of the
    pool, however large, costs nothing, and the host waits for no result.
    """
    count = min(num_pages, slots.numel())
    order = torch.arange(count, dtype=torch.int32, device=slots.device)
    if count == num_pages:
        return order, slots
    is_outside = (slots < 0) | (slots >= num_pages * page_size)
    positions = order.view(slots.shape) * page_size + slots % page_size
    return (slots // page_size).masked_fill(is_outside, 0).flatten().int(), positions.masked_fill(
        is_outside, -1
    )


def attend(
    q: Tensor, sm_scale: float, head_dim_v: int, sink: Tensor | None, first: Source, extra: Source | None
) -> tuple[Tensor, Tensor, Tensor]:
    """q is [batch, rows, heads, dim]. Returns o, the greatest scores and lse, for batch * rows tokens."""
    batch, rows, heads, dim = q.shape
    if sink is not None:
        shape_of("attn_sink", sink, [heads])
    pools = first.pools(dim, head_dim_v)
    num_pages, page_size, width = pools[0].shape
    pages, positions = _as_sequence(first.slots(batch, rows), num_pages, page_size)
    sizes: dict[str, Any] = {"row_bytes": width if pools[0].dtype == torch.uint8 else 0}
    lists: dict[str, Any] = {"topk_indices": positions}
    if extra:
        lists["extra_ckv_cache"], lists["extra_kpe_cache"] = extra.pools(dim, head_dim_v)
        lists["extra_indices"] = extra.slots(batch, rows)
        sizes |= {"extra_topk": extra.indices.shape[2], "extra_page_size": extra.keys.shape[1]}
    tokens, keys = batch * rows, len(pages) * page_size
    greatest, lse = q.new_empty(2, tokens, heads, dtype=torch.float32)
    if not tokens:
        return q.new_empty(0, heads, head_dim_v), greatest, lse
    lists["lengths"] = kernels.Lengths(even_indptr(1, tokens, q), pages.new_full([1], keys))
    plan = cached_plan(
        kernels.MlaPlan,
        q.device,
        kernels.Bounds(1, tokens, max(keys, 1)),
        dtype=q.dtype,
        num_heads=heads,
        page_size=page_size,
        sm_scale=sm_scale,
        latent_dim=head_dim_v,
        rope_dim=dim - head_dim_v,
        topk=positions.shape[1],
        **sizes,
    )
    queries = _halves(q.flatten(0, 1), head_dim_v)
    o = plan.run(*queries, *pools, pages[None], lse=lse, max_scores=greatest, **lists)
    lse = infinite_if_empty(lse)
    if sink is not None:
        o = (o * torch.sigmoid(lse - sink).masked_fill(lse.isinf(), 0)[..., None]).to(o.dtype)
    return o, greatest, lse


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """q is [rows, heads, dim], kv [keys, 1, dim] and indices [rows, 1, k]. Returns o, max_logits and lse."""
    refuse(**others)
    shape_of("kv", kv, [None, 1, shape_of("q", q, [None] * 3)[2]])
    source = Source(("kv", "indices", "topk_length"), kv[:, None], indices, topk_length)
    return attend(q[:, None], sm_scale, d_v, attn_sink, source, None)
