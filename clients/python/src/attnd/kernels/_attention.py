"""Attention for inference: ragged prefill, paged grouped-query attention, and merging.

In every `run`, `out` receives the result in place of a new tensor, and `lse` (FP32 [tokens, heads])
receives the natural log of the softmax denominator. A plan that was given Bounds takes `lengths`;
`reuse_table` then says that they and the page table are those of its previous run, as in a model's later
layers, which saves a launch. A plan with `kv_ranges` takes `kv_first` and `kv_last`, each int32 [tokens]:
row i then sees key j only if kv_first[i] <= j <= kv_last[i].
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from . import _abi
from ._arguments import Arguments, Integers, dtype_code, host_indptr, scale, shape_of, template
from ._batch import (
    LENGTH_FIELDS,
    NO_LENGTHS,
    Bounds,
    Lengths,
    PagedBatch,
    bounds_for,
    bounds_struct,
    check_within,
    device_lengths,
    pages_of,
    refuse_lengths,
)
from ._compile import torch_op
from ._plan import Plan, cached_plan, launch

_ROW_FIELDS = {"sinks": "sinks", "out": "o", "lse": "lse", "kv_first": "kv_first", "kv_last": "kv_last"}


class State(NamedTuple):
    """Attention over a context, or over a part of one that `merge_states` will join to others."""

    o: Tensor
    lse: Tensor


class Scores(TypedDict, total=False):
    """How scores are formed and masked. Query row i of a sequence stands at p = i + kv_len - q_len."""

    sm_scale: float | None  # default: 1 / sqrt(head_dim)
    causal: bool  # key j is visible only if j <= p
    window_left: int  # and only if j >= p - window_left; -1 for no window
    logits_soft_cap: float  # scores become cap * tanh(score / cap); 0 for no cap


def new_state(q: Tensor, dim_v: int) -> State:
    tokens, heads, _ = q.shape
    return State(q.new_empty((tokens, heads, dim_v)), q.new_empty((tokens, heads), dtype=torch.float32))


def _attention(
    dtype: torch.dtype,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    head_dim_v: int,
    /,
    *,
    sm_scale: float | None = None,
    causal: bool = False,
    window_left: int = -1,
    logits_soft_cap: float = 0.0,
) -> _abi.Struct:
    if window_left < -1:
        raise ValueError(f"window_left is {window_left}; use 0 or more, or -1 for no window")
    return _abi.Attention(
        dtype=dtype_code("dtype", dtype),
        num_q_heads=num_q_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        sm_scale=scale("sm_scale", sm_scale),
        causal=causal,
        window=min(window_left + 1, 2**31 - 1),
        logits_soft_cap=logits_soft_cap,
    )


class _AttentionPlan(Plan):
    _dtype: torch.dtype
    _dims: tuple[int, int]
    _rows: tuple[int, int]  # tokens and heads

    def _new_out(self, q: Tensor, **_: object) -> Tensor:
        return q.new_empty((q.shape[0], self._rows[1], self._dims[1]))

    def _row_fields(
        self,
        a: Arguments,
        q: Tensor,
        sinks: Tensor | None,
        out: Tensor,
        lse: Tensor | None,
        kv_first: Integers | None,
        kv_last: Integers | None,
    ) -> dict[str, Any]:
        tokens, heads = self._rows
        return {
            "q": a.rows("q", q, self._dtype, tokens, heads, self._dims[0]),
            "sinks": a.packed("sinks", sinks, torch.float32, heads),
            "o": a.rows("out", out, self._dtype, tokens, heads, self._dims[1]),
            "lse": a.packed("lse", lse, torch.float32, tokens, heads),
            "kv_first": a.indices("kv_first", kv_first, [tokens]),
            "kv_last": a.indices("kv_last", kv_last, [tokens]),
        }


def _check_dense_lengths(bounds: Bounds, num_keys: int, given: Mapping[str, Any]) -> None:
    starts = given["kv_starts"].numpy().astype(np.int64)
    lens = np.diff(starts) if given["kv_lens"] is None else given["kv_lens"].numpy()
    check_within(bounds, host_indptr("qo_indptr", given["qo_indptr"]), lens)
    for b in np.flatnonzero((starts[:-1] < 0) | (starts[:-1] + lens > num_keys))[:1]:
        raise ValueError(
            f"sequence {b} has {lens[b]} keys from row {starts[b]} on, but k has {num_keys} rows"
        )


class PrefillPlan(_AttentionPlan):
    """Attention over ragged sequences whose keys and values lie end to end."""

    _op = "prefill"
    _tensors = _abi.PrefillTensors, {"k": "k", "v": "v", **LENGTH_FIELDS, "q": "q", **_ROW_FIELDS}

    def plan(
        self,
        qo_indptr: Integers | Bounds,
        kv_indptr: Integers | None = None,
        *,
        dtype: torch.dtype,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        head_dim_v: int | None = None,
        kv_ranges: bool = False,
        **scores: Unpack[Scores],
    ) -> Self:
        """kv_indptr defaults to qo_indptr."""
        dims = head_dim, head_dim_v or head_dim
        attention = _attention(dtype, num_q_heads, num_kv_heads, *dims, **scores)
        bounds = qo_indptr if isinstance(qo_indptr, Bounds) else None
        if bounds and kv_indptr is not None:
            raise ValueError(
                "kv_indptr is given with Bounds; give it to `run`, as the kv_starts of its lengths"
            )
        if bounds:
            count, rows, num_keys = bounds.batch_size, bounds.max_rows, None
            lengths: dict[str, Any] = {"bounds": bounds_struct(bounds)}
        else:
            queries = host_indptr("qo_indptr", qo_indptr)
            keys = queries if kv_indptr is None else host_indptr("kv_indptr", kv_indptr, len(queries) - 1)
            count, rows, num_keys = len(queries) - 1, int(queries[-1]), int(keys[-1])
            lengths = {"qo_indptr": queries.ctypes.data, "kv_indptr": keys.ctypes.data}
        problem = _abi.PrefillProblem(attention=attention, batch_size=count, kv_ranges=kv_ranges, **lengths)
        self._plan(problem, (count, rows, num_keys, bounds, kv_ranges, bytes(attention)))
        self._dtype, self._dims, self._bounds = dtype, dims, bounds
        self._rows, self._kv_rows = (rows, num_q_heads), (num_keys, num_kv_heads)
        self._like_out = template(self.device, dtype, *self._rows, dims[1])
        return self

    def _describe(self, a: Arguments, k: Tensor, v: Tensor, *rest: Any) -> _abi.Struct:
        given, (dim, dim_v), bounds = rest[:3], self._dims, self._bounds
        fields = self._row_fields(a, *rest[3:])
        fields["k"] = a.rows("k", k, self._dtype, *self._kv_rows, dim)
        fields["v"] = a.rows("v", v, self._dtype, *k.shape[:2], dim_v)
        if not bounds:
            return _abi.PrefillTensors(lengths=refuse_lengths(*given), **fields)
        lengths = device_lengths(a, bounds, given[0], given[1], given[2], bounds.batch_size + 1)
        if given[2] is None:
            raise ValueError("lengths has no kv_starts; give kv_indptr there")
        a.check_on_host(
            dict(zip(LENGTH_FIELDS, given, strict=True)),
            functools.partial(_check_dense_lengths, bounds, len(k)),
        )
        return _abi.PrefillTensors(lengths=lengths, **fields)

    @torch_op("prefill_run", _AttentionPlan._new_out, mutates=["out", "lse"])
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        kv_first: Integers | None = None,
        kv_last: Integers | None = None,
        lengths: Lengths | None = None,
        reuse_table: bool = False,
    ) -> Tensor:
        """Tensors are [tokens, heads, dim]. exp(sinks), FP32 [heads], joins the denominator."""
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        self._launch(
            (k, v, *(lengths or NO_LENGTHS), q, sinks, out, lse, kv_first, kv_last), reuse_table=reuse_table
        )
        return out


class PagedAttentionPlan(_AttentionPlan):
    """Grouped-query attention over paged KV, for any mix of decode rows and prefill chunks."""

    _op = "paged_attention"
    _tensors = (
        _abi.PagedAttentionTensors,
        {
            "k_cache": "k",
            "v_cache": "v",
            "kv_indices": "kv_indices",
            **LENGTH_FIELDS,
            "q": "q",
            **_ROW_FIELDS,
        },
    )

    def plan(
        self,
        batch: PagedBatch | Bounds,
        *,
        dtype: torch.dtype,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        head_dim_v: int | None = None,
        kv_dtype: torch.dtype | None = None,
        kv_ranges: bool = False,
        find_shared_prefix: bool = False,
        **scores: Unpack[Scores],
    ) -> Self:
        """find_shared_prefix, with Bounds: runs look for sequences that begin with the same pages."""
        dims, kv_dtype = (head_dim, head_dim_v or head_dim), kv_dtype or dtype
        attention = _attention(dtype, num_q_heads, num_kv_heads, *dims, **scores)
        pages = pages_of(batch, page_size, attention.window)
        problem = _abi.PagedAttentionProblem(
            attention=attention,
            kv_dtype=dtype_code("kv_dtype", kv_dtype),
            batch=pages.struct,
            bounds=pages.bounds,
            shared_prefix=pages.shared_prefix,
            find_shared_prefix=find_shared_prefix,
            kv_ranges=kv_ranges,
        )
        self._plan(problem, (pages.signature, kv_dtype, kv_ranges, find_shared_prefix, bytes(attention)))
        self._problem, self._pages = problem, pages
        self._dtype, self._kv_dtype, self._dims = dtype, kv_dtype, dims
        self._rows, self._page_shape = (pages.num_rows, num_q_heads), (page_size, num_kv_heads)
        self._like_out = template(self.device, dtype, *self._rows, dims[1])
        return self

    def _describe(
        self, a: Arguments, k_cache: Tensor, v_cache: Tensor, kv_indices: Integers, *rest: Any
    ) -> _abi.Struct:
        lengths, rows, (k_scale, v_scale) = rest[:3], rest[3:-2], rest[-2:]
        slots = shape_of("k_cache", k_cache, [None] * 4)[0], *self._page_shape
        return _abi.PagedAttentionTensors(
            **self._row_fields(a, *rows),
            k=a.pool("k_cache", k_cache, self._kv_dtype, *slots, self._dims[0]),
            v=a.pool("v_cache", v_cache, self._kv_dtype, *slots, self._dims[1]),
            k_scale=scale("k_scale", k_scale),
            v_scale=scale("v_scale", v_scale),
            **self._pages.describe(a, kv_indices, slots[0], *lengths),
        )

    @torch_op("paged_attention_run", _AttentionPlan._new_out, mutates=["out", "lse"])
    def run(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        kv_indices: Integers,
        *,
        k_scale: float | None = None,
        v_scale: float | None = None,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        kv_first: Integers | None = None,
        kv_last: Integers | None = None,
        lengths: Lengths | None = None,
        reuse_table: bool = False,
    ) -> Tensor:
        """Caches are [pages, page_size, heads, dim]; in FP8 they hold value / scale."""
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        tensors = (
            k_cache,
            v_cache,
            kv_indices,
            *(lengths or NO_LENGTHS),
            q,
            sinks,
            out,
            lse,
            kv_first,
            kv_last,
        )
        self._launch(tensors, k_scale, v_scale, reuse_table=reuse_table)
        return out


def paged_bounds(lengths: Lengths, q: Tensor, kv_indices: Any, page_size: int) -> Bounds:
    shape = shape_of("kv_indices", kv_indices, [None] * (2 if lengths.kv_starts is None else 1))
    return bounds_for(lengths, q, shape[-1] * page_size)


@torch_op("prefill", lambda q, v, **_: tuple(new_state(q, v.shape[2])))
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_indptr: Integers | None = None,
    kv_indptr: Integers | None = None,
    *,
    sinks: Tensor | None = None,
    kv_first: Integers | None = None,
    kv_last: Integers | None = None,
    lengths: Lengths | None = None,
    **scores: Unpack[Scores],
) -> State:
    """Plans and runs a PrefillPlan. With neither qo_indptr nor lengths, all rows are one sequence."""
    tokens, heads, dim = shape_of("q", q, [None] * 3)
    keys, kv_heads, dim_v = shape_of("v", v, [None] * 3)
    options: dict[str, Any] = {
        "dtype": q.dtype,
        "num_q_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": dim,
        "head_dim_v": dim_v,
    }
    options |= {"kv_ranges": kv_first is not None or kv_last is not None, **scores}
    o, lse = state = new_state(q, dim_v)
    if lengths is None:
        qo_indptr = [0, tokens] if qo_indptr is None else qo_indptr
        if kv_indptr is None and len(qo_indptr) == 2:
            kv_indptr = [0, keys]
        plan = PrefillPlan(q.device).plan(qo_indptr, kv_indptr, **options)
    elif qo_indptr is not None or kv_indptr is not None:
        raise ValueError("both lengths and an indptr are given; give only one")
    elif not tokens:
        return state
    else:
        plan = cached_plan(PrefillPlan, q.device, bounds_for(lengths, q, keys), **options)
    plan.run(q, k, v, sinks=sinks, out=o, lse=lse, kv_first=kv_first, kv_last=kv_last, lengths=lengths)
    return state


@torch_op("paged_attention", lambda q, v_cache, **_: tuple(new_state(q, v_cache.shape[3])))
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indices: Integers,
    batch: PagedBatch | Lengths,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
    sinks: Tensor | None = None,
    kv_first: Integers | None = None,
    kv_last: Integers | None = None,
    find_shared_prefix: bool = False,
    **scores: Unpack[Scores],
) -> State:
    """Plans and runs a PagedAttentionPlan."""
    tokens, heads, dim = shape_of("q", q, [None] * 3)
    _, page_size, kv_heads, _ = shape_of("k_cache", k_cache, [None] * 4)
    dim_v = shape_of("v_cache", v_cache, [None] * 4)[3]
    options: dict[str, Any] = {
        "dtype": q.dtype,
        "num_q_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": dim,
        "head_dim_v": dim_v,
    }
    options |= {"kv_dtype": k_cache.dtype, "page_size": page_size, "find_shared_prefix": find_shared_prefix}
    options |= {"kv_ranges": kv_first is not None or kv_last is not None, **scores}
    o, lse = state = new_state(q, dim_v)
    if isinstance(batch, PagedBatch):
        plan, lengths = PagedAttentionPlan(q.device).plan(batch, **options), None
    elif not tokens:
        return state
    else:
        bounds = paged_bounds(batch, q, kv_indices, page_size)
        plan, lengths = cached_plan(PagedAttentionPlan, q.device, bounds, **options), batch
    plan.run(
        q,
        k_cache,
        v_cache,
        kv_indices,
        k_scale=k_scale,
        v_scale=v_scale,
        sinks=sinks,
        out=o,
        lse=lse,
        kv_first=kv_first,
        kv_last=kv_last,
        lengths=lengths,
    )
    return state


@torch_op(
    "merge_states", lambda o_parts, lse_parts: tuple(x.new_empty(x.shape[1:]) for x in (o_parts, lse_parts))
)
def merge_states(o_parts: Tensor, lse_parts: Tensor) -> State:
    """Joins attention over parts of a context: [parts, tokens, heads, dim] and [parts, tokens, heads]."""
    parts, tokens, heads, dim = shape_of("o_parts", o_parts, [None] * 4)
    a, dtype = Arguments(o_parts.device), o_parts.dtype
    o, lse = a.new(None, dtype, tokens, heads, dim), a.new(None, torch.float32, tokens, heads)
    launch(
        "merge_states",
        a.device,
        _abi.MergeStates(
            dtype=dtype_code("o_parts", dtype),
            num_parts=parts,
            num_rows=tokens * heads,
            head_dim=dim,
            o_parts=a.packed("o_parts", o_parts, dtype, *o_parts.shape),
            lse_parts=a.packed("lse_parts", lse_parts, torch.float32, parts, tokens, heads),
            o=o.data_ptr(),
            lse=lse.data_ptr(),
        ),
    )
    return State(o, lse)
