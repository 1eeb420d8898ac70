"""FlashMLA's sparse attention, whose indices name slots of a pool and whose lse leaves the sink out."""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ._flash import infinite_if_empty
from ._refuse import refuse

__all__ = ["flash_mla_sparse_fwd"]


def _lists(name: str, indices: Tensor, lengths: Tensor | None) -> Tensor:
    """[sequences, rows, k] as [tokens, k], where each sequence's lists end at its entry of `lengths`."""
    if indices.dim() != 3:
        raise ValueError(f"{name} has shape {list(indices.shape)}; use three sides")
    if lengths is not None:
        columns = torch.arange(indices.shape[2], device=indices.device)
        indices = indices.masked_fill(columns >= lengths[:, None, None], -1)
    return indices.flatten(0, 1)


def _parts(name: str, keys: Tensor, q: Tensor, head_dim_v: int) -> tuple[Tensor, Tensor | None]:
    """A pool of [pages, page_size, 1, width] as ckv_cache and kpe_cache."""
    if keys.dim() != 4 or keys.shape[2] != 1:
        raise ValueError(f"{name} has shape {list(keys.shape)}; sparse attention takes one KV head")
    keys = keys[:, :, 0]
    if keys.element_size() == 1:
        return keys.view(torch.uint8), None
    return keys[..., :head_dim_v], keys[..., head_dim_v:] if q.shape[-1] > head_dim_v else None


def attend(
    q: Tensor,
    sm_scale: float,
    head_dim_v: int,
    sink: Tensor | None,
    first: tuple[Tensor, Tensor, Tensor | None],
    extra: tuple[Any, Any, Tensor | None] = (None, None, None),
) -> tuple[Tensor, Tensor, Tensor]:
    """o, the greatest scores and lse. `first` and `extra` are each a pool, its indices and their lengths."""
    (tokens, heads, dim), pools = q.shape, _parts("k_cache", first[0], q, head_dim_v)
    pages, page_size, width = pools[0].shape
    lists: dict[str, Any] = {"topk_indices": _lists("indices", *first[1:])}
    sizes: dict[str, Any] = {
        "topk": first[1].shape[2],
        "row_bytes": width if pools[0].dtype == torch.uint8 else 0,
    }
    if (extra[0] is None) != (extra[1] is None):
        raise ValueError("give both extra_k_cache and extra_indices_in_kvcache, or neither")
    if extra[0] is not None:
        lists["extra_ckv_cache"], lists["extra_kpe_cache"] = _parts("extra_k_cache", extra[0], q, head_dim_v)
        lists["extra_indices"] = _lists("extra_indices_in_kvcache", *extra[1:])
        sizes |= {"extra_topk": extra[1].shape[2], "extra_page_size": extra[0].shape[1]}
    plan = kernels.MlaPlan(q.device).plan(
        kernels.PagedBatch([0], [pages * page_size], [0, tokens]),  # so a position is a slot
        dtype=q.dtype,
        num_heads=heads,
        page_size=page_size,
        sm_scale=sm_scale,
        latent_dim=head_dim_v,
        rope_dim=dim - head_dim_v,
        **sizes,
    )
    greatest, lse = q.new_empty(2, tokens, heads, dtype=torch.float32)
    queries = q[..., :head_dim_v], q[..., head_dim_v:] if dim > head_dim_v else None
    table = torch.arange(pages, dtype=torch.int32, device=q.device)
    o = plan.run(*queries, *pools, table, lse=lse, max_scores=greatest, **lists)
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
    return attend(q, sm_scale, d_v, attn_sink, (kv[:, None], indices, topk_length))
