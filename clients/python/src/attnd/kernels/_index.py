"""Sparse MLA's indexer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from . import _abi
from ._arguments import Arguments, Integers, dtype_code, scale, shape_of, template
from ._attention import paged_bounds
from ._batch import LENGTH_FIELDS, NO_LENGTHS, Bounds, Lengths, PagedBatch, pages_of
from ._compile import torch_op
from ._plan import Plan, cached_plan


class Selection(NamedTuple):
    """Each is [tokens, topk], the best first. A row that sees fewer keys ends in -1 and -inf."""

    topk_indices: Tensor
    scores: Tensor


class MlaIndexPlan(Plan):
    """score[t, j] = sum over h of weights[t, h] * max(0, q[t, h] . k[j]); ties go to the lower j."""

    _op = "mla_index"
    _tensors = (
        _abi.MlaIndexTensors,
        {
            "q": "q",
            "weights": "weights",
            "k_cache": "k",
            "kv_indices": "kv_indices",
            "kv_last": "kv_last",
            "out": "topk_indices",
            "scores": "scores",
            **LENGTH_FIELDS,
        },
    )

    def plan(
        self,
        batch: PagedBatch | Bounds,
        *,
        dtype: torch.dtype,
        num_heads: int,
        head_dim: int,
        page_size: int,
        topk: int,
        causal: bool = False,
        kv_dtype: torch.dtype | None = None,
        row_bytes: int = 0,
    ) -> Self:
        """row_bytes is head_dim + 4 for an engine's FP8 keys, which have a scale each."""
        pages, kv_dtype = pages_of(batch, page_size), torch.float8_e4m3fn if row_bytes else kv_dtype or dtype
        problem = _abi.MlaIndexProblem(
            dtype=dtype_code("dtype", dtype),
            kv_dtype=dtype_code("kv_dtype", kv_dtype),
            num_heads=num_heads,
            head_dim=head_dim,
            topk=topk,
            row_bytes=row_bytes,
            batch=pages.struct,
            bounds=pages.bounds,
            causal=causal,
        )
        self._plan(problem, (pages.signature, dtype, kv_dtype, num_heads, head_dim, topk, row_bytes, causal))
        self._pages, self._page_size, self._dtype, self._kv_dtype = pages, page_size, dtype, kv_dtype
        self._shape, self._row_bytes = (pages.num_rows, num_heads, head_dim), row_bytes
        self._like_out = template(self.device, torch.int32, pages.num_rows, topk)
        return self

    def _describe(
        self,
        a: Arguments,
        q: Tensor,
        weights: Tensor,
        k_cache: Tensor,
        kv_indices: Integers,
        kv_last: Integers | None,
        out: Tensor,
        scores: Tensor | None,
        *rest: Any,
    ) -> _abi.Struct:
        *lengths, k_scale = rest
        tokens, heads, dim = self._shape
        num_pages = shape_of("k_cache", k_cache, [None] * 4)[0]
        dtype = torch.uint8 if self._row_bytes and k_cache.dtype == torch.uint8 else self._kv_dtype
        pool = a.pool("k_cache", k_cache, dtype, num_pages, self._page_size, 1, self._row_bytes or dim)
        if pool.token_stride == self._row_bytes:  # in such a page, the values are head_dim apart
            pool.token_stride = 0
        shape_of("weights", weights, [tokens, heads])
        return _abi.MlaIndexTensors(
            q=a.rows("q", q, self._dtype, *self._shape),
            weights=a.packed("weights", weights, torch.float32, tokens, heads),
            k=pool,
            kv_last=a.indices("kv_last", kv_last, [tokens]),
            topk_indices=a.packed("out", out, torch.int32, *self._like_out.shape),
            scores=a.packed("scores", scores, torch.float32, *self._like_out.shape),
            k_scale=scale("k_scale", k_scale),
            **self._pages.describe(a, kv_indices, num_pages, *lengths),
        )

    @torch_op("mla_index_run", lambda self, **_: torch.empty_like(self._like_out), mutates=("out", "scores"))
    def run(
        self,
        q: Tensor,
        weights: Tensor,
        k_cache: Tensor,
        kv_indices: Integers,
        *,
        k_scale: float | None = None,
        kv_last: Integers | None = None,
        out: Tensor | None = None,
        scores: Tensor | None = None,
        lengths: Lengths | None = None,
    ) -> Tensor:
        """q is [tokens, heads, dim], weights float32 [tokens, heads], and k_cache [pages, page_size, 1, dim].

        Returns int32 [tokens, topk], which `mla` takes as topk_indices.
        """
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        self._launch(
            (q, weights, k_cache, kv_indices, kv_last, out, scores, *(lengths or NO_LENGTHS)), k_scale
        )
        return out


def _new_selection(q: Tensor, topk: int) -> Selection:
    return Selection(*(q.new_empty(q.shape[0], topk, dtype=dtype) for dtype in (torch.int32, torch.float32)))


@torch_op("mla_index", lambda q, topk, **_: tuple(_new_selection(q, topk)))
def mla_index(
    q: Tensor,
    weights: Tensor,
    k_cache: Tensor,
    kv_indices: Integers,
    batch: PagedBatch | Lengths,
    *,
    topk: int,
    causal: bool = False,
    k_scale: float | None = None,
    kv_last: Integers | None = None,
) -> Selection:
    """Plans and runs an MlaIndexPlan."""
    tokens, heads, dim = shape_of("q", q, [None] * 3)
    _, page_size, _, width = shape_of("k_cache", k_cache, [None] * 4)
    options: dict[str, Any] = {"dtype": q.dtype, "kv_dtype": k_cache.dtype, "num_heads": heads}
    options |= {"head_dim": dim, "page_size": page_size, "topk": topk, "causal": causal}
    options["row_bytes"] = width if width == dim + 4 else 0
    if isinstance(batch, PagedBatch):
        plan, lengths = MlaIndexPlan(q.device).plan(batch, **options), None
    elif not tokens:
        return _new_selection(q, topk)
    else:
        bounds = paged_bounds(batch, q, kv_indices, page_size)
        plan, lengths = cached_plan(MlaIndexPlan, q.device, bounds, **options), batch
    out, scores = selection = _new_selection(q, topk)
    plan.run(
        q,
        weights,
        k_cache,
        kv_indices,
        k_scale=k_scale,
        kv_last=kv_last,
        out=out,
        scores=scores,
        lengths=lengths,
    )
    return selection
