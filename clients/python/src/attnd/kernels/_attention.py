"""Attention for inference: MLA, ragged prefill, paged grouped-query attention, and merging.

In every `run`, `out` receives the result in place of a new tensor, and `lse` (FP32 [tokens, heads])
receives the natural log of the softmax denominator.
"""

import functools
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Self, Unpack

from . import _abi
from ._abi import MLA_LATENT_DIM, MLA_ROPE_DIM
from ._arguments import Arguments, Integers, dtype_code, host_indptr, host_integers, scale, shape_of
from ._plan import Plan, launch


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


class PagedBatch:
    """Sequences over paged KV, copied to the host.

    Sequence b has kv_lens[b] tokens, and lists its pages in kv_indices from kv_starts[b] on; a
    kv_indptr serves as kv_starts. qo_indptr defaults to one query row for each sequence.
    """

    def __init__(self, kv_starts: Integers, kv_lens: Integers, qo_indptr: Integers | None = None) -> None:
        self._lens = host_integers("kv_lens", kv_lens)
        count = len(self._lens)
        self._starts = host_integers("kv_starts", kv_starts, count + (len(kv_starts) == count + 1))
        self._qo_indptr = host_indptr(
            "qo_indptr", np.arange(count + 1) if qo_indptr is None else qo_indptr, count
        )

    @property
    def num_tokens(self) -> int:
        """The number of query rows."""
        return int(self._qo_indptr[-1])


class _PageTable:
    """A batch with its page size: which entries of kv_indices a run will read."""

    def __init__(self, batch: PagedBatch, page_size: int) -> None:
        if page_size < 1:
            raise ValueError(f"page_size is {page_size}; use a power of two from 1 to 256")
        self.batch, self.page_size = batch, page_size
        self.struct = _abi.PagedBatch(
            batch_size=len(batch._lens),
            page_size=page_size,
            qo_indptr=batch._qo_indptr.ctypes.data,
            kv_starts=batch._starts.ctypes.data,
            kv_lens=batch._lens.ctypes.data,
        )
        self.signature = (len(batch._lens), batch.num_tokens, page_size)
        self._starts = batch._starts[: len(batch._lens)].astype(np.int64)
        self._ends = self._starts + (batch._lens.astype(np.int64) + page_size - 1) // page_size
        self._needed = int(self._ends[batch._lens > 0].max(initial=0))
        if len(batch._starts) > len(batch._lens):
            for b in np.flatnonzero(self._ends > batch._starts[1:])[:1]:
                pages = batch._starts[b + 1] - batch._starts[b]
                raise ValueError(
                    f"kv_lens[{b}] is {batch._lens[b]}, but its {pages} pages hold {pages * page_size}"
                )

    @functools.cached_property
    def _used(self) -> NDArray[np.bool_]:
        edges = np.zeros(self._needed + 1, np.int64)
        np.add.at(edges, np.minimum(self._starts, self._needed), 1)
        np.add.at(edges, np.minimum(self._ends, self._needed), -1)
        return edges.cumsum()[:-1] > 0

    def indices(self, arguments: Arguments, kv_indices: Integers, num_pages: int) -> int:
        if len(kv_indices) < self._needed:
            raise ValueError(f"kv_indices has {len(kv_indices)} entries; the batch reads {self._needed}")
        on_gpu = isinstance(kv_indices, Tensor) and kv_indices.is_cuda
        return arguments.indices(
            "kv_indices", kv_indices, [None], range(num_pages), used=None if on_gpu else self._used
        )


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


class MlaPlan(Plan):
    """score = sm_scale * (q_nope . ckv + q_pe . kpe), value = ckv."""

    _op = "mla"

    def plan(
        self,
        batch: PagedBatch,
        *,
        dtype: torch.dtype,
        num_heads: int,
        page_size: int,
        sm_scale: float,
        causal: bool = False,
    ) -> Self:
        pages = _PageTable(batch, page_size)
        problem = _abi.MlaProblem(
            dtype=dtype_code("dtype", dtype),
            num_heads=num_heads,
            sm_scale=sm_scale,
            causal=causal,
            batch=pages.struct,
        )
        self._plan(problem, (pages.signature, dtype, num_heads, sm_scale, causal))
        self._pages, self._dtype, self._rows = pages, dtype, (batch.num_tokens, num_heads)
        return self

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        kv_indices: Integers,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        """Queries are [tokens, heads, 512 or 64], and caches [pages, page_size, 512 or 64]."""
        a, dtype, rows = self._arguments(), self._dtype, self._rows
        slots = shape_of("ckv_cache", ckv_cache, [None] * 3)[0], self._pages.page_size
        out = a.new(out, dtype, *rows, MLA_LATENT_DIM)
        self._run(
            _abi.MlaTensors(
                q_nope=a.rows("q_nope", q_nope, dtype, *rows, MLA_LATENT_DIM),
                q_pe=a.rows("q_pe", q_pe, dtype, *rows, MLA_ROPE_DIM),
                ckv=a.pool("ckv_cache", ckv_cache, dtype, *slots, MLA_LATENT_DIM),
                kpe=a.pool("kpe_cache", kpe_cache, dtype, *slots, MLA_ROPE_DIM),
                num_pages=slots[0],
                kv_indices=self._pages.indices(a, kv_indices, slots[0]),
                o=a.rows("out", out, dtype, *rows, MLA_LATENT_DIM),
                lse=a.packed("lse", lse, torch.float32, *rows),
            )
        )
        return out


class PrefillPlan(Plan):
    """Attention over ragged sequences whose keys and values lie end to end."""

    _op = "prefill"

    def plan(
        self,
        qo_indptr: Integers,
        kv_indptr: Integers | None = None,
        *,
        dtype: torch.dtype,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        head_dim_v: int | None = None,
        **scores: Unpack[Scores],
    ) -> Self:
        """kv_indptr defaults to qo_indptr."""
        queries = host_indptr("qo_indptr", qo_indptr)
        keys = queries if kv_indptr is None else host_indptr("kv_indptr", kv_indptr, len(queries) - 1)
        dims = head_dim, head_dim_v or head_dim
        attention = _attention(dtype, num_q_heads, num_kv_heads, *dims, **scores)
        problem = _abi.PrefillProblem(
            attention=attention,
            batch_size=len(queries) - 1,
            qo_indptr=queries.ctypes.data,
            kv_indptr=keys.ctypes.data,
        )
        self._plan(problem, (len(queries), queries[-1], keys[-1], bytes(attention)))
        self._dtype, self._dims = dtype, dims
        self._rows, self._kv_rows = (int(queries[-1]), num_q_heads), (int(keys[-1]), num_kv_heads)
        return self

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Tensor:
        """Tensors are [tokens, heads, dim]. exp(sinks), FP32 [heads], joins the denominator."""
        a, dtype, rows, (dim, dim_v) = self._arguments(), self._dtype, self._rows, self._dims
        out = a.new(out, dtype, *rows, dim_v)
        self._run(
            _abi.PrefillTensors(
                q=a.rows("q", q, dtype, *rows, dim),
                k=a.rows("k", k, dtype, *self._kv_rows, dim),
                v=a.rows("v", v, dtype, *self._kv_rows, dim_v),
                sinks=a.packed("sinks", sinks, torch.float32, rows[1]),
                o=a.rows("out", out, dtype, *rows, dim_v),
                lse=a.packed("lse", lse, torch.float32, *rows),
            )
        )
        return out


class PagedAttentionPlan(Plan):
    """Grouped-query attention over paged KV, for any mix of decode rows and prefill chunks."""

    _op = "paged_attention"

    def plan(
        self,
        batch: PagedBatch,
        *,
        dtype: torch.dtype,
        num_q_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        kv_dtype: torch.dtype | None = None,
        **scores: Unpack[Scores],
    ) -> Self:
        pages, kv_dtype = _PageTable(batch, page_size), kv_dtype or dtype
        attention = _attention(dtype, num_q_heads, num_kv_heads, head_dim, head_dim, **scores)
        problem = _abi.PagedAttentionProblem(
            attention=attention, kv_dtype=dtype_code("kv_dtype", kv_dtype), batch=pages.struct
        )
        self._plan(problem, (pages.signature, kv_dtype, bytes(attention)))
        self._pages, self._dtype, self._kv_dtype = pages, dtype, kv_dtype
        self._shape, self._page_shape = (
            (batch.num_tokens, num_q_heads, head_dim),
            (page_size, num_kv_heads, head_dim),
        )
        return self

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
    ) -> Tensor:
        """Caches are [pages, page_size, heads, dim]; in FP8 they hold value / scale."""
        a, dtype, shape = self._arguments(), self._dtype, self._shape
        num_pages = shape_of("k_cache", k_cache, [None] * 4)[0]
        out = a.new(out, dtype, *shape)
        self._run(
            _abi.PagedAttentionTensors(
                q=a.rows("q", q, dtype, *shape),
                k=a.pool("k_cache", k_cache, self._kv_dtype, num_pages, *self._page_shape),
                v=a.pool("v_cache", v_cache, self._kv_dtype, num_pages, *self._page_shape),
                num_pages=num_pages,
                kv_indices=self._pages.indices(a, kv_indices, num_pages),
                k_scale=scale("k_scale", k_scale),
                v_scale=scale("v_scale", v_scale),
                sinks=a.packed("sinks", sinks, torch.float32, shape[1]),
                o=a.rows("out", out, dtype, *shape),
                lse=a.packed("lse", lse, torch.float32, *shape[:2]),
            )
        )
        return out


def _new_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.float32)


def mla(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Integers,
    batch: PagedBatch,
    *,
    sm_scale: float,
    causal: bool = False,
) -> State:
    """Plans and runs an MlaPlan."""
    heads = shape_of("q_nope", q_nope, [None] * 3)[1]
    page_size = shape_of("ckv_cache", ckv_cache, [None] * 3)[1]
    plan = MlaPlan(q_nope.device)
    plan.plan(
        batch, dtype=q_nope.dtype, num_heads=heads, page_size=page_size, sm_scale=sm_scale, causal=causal
    )
    lse = _new_lse(q_nope)
    return State(plan.run(q_nope, q_pe, ckv_cache, kpe_cache, kv_indices, lse=lse), lse)


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_indptr: Integers | None = None,
    kv_indptr: Integers | None = None,
    *,
    sinks: Tensor | None = None,
    **scores: Unpack[Scores],
) -> State:
    """Plans and runs a PrefillPlan. With no qo_indptr, all rows are one sequence."""
    tokens, heads, dim = shape_of("q", q, [None] * 3)
    keys, kv_heads, dim_v = shape_of("v", v, [None] * 3)
    qo_indptr = [0, tokens] if qo_indptr is None else qo_indptr
    if kv_indptr is None and len(qo_indptr) == 2:
        kv_indptr = [0, keys]
    plan = PrefillPlan(q.device).plan(
        qo_indptr,
        kv_indptr,
        dtype=q.dtype,
        num_q_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=dim,
        head_dim_v=dim_v,
        **scores,
    )
    lse = _new_lse(q)
    return State(plan.run(q, k, v, sinks=sinks, lse=lse), lse)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indices: Integers,
    batch: PagedBatch,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
    sinks: Tensor | None = None,
    **scores: Unpack[Scores],
) -> State:
    """Plans and runs a PagedAttentionPlan."""
    _, heads, dim = shape_of("q", q, [None] * 3)
    _, page_size, kv_heads, _ = shape_of("k_cache", k_cache, [None] * 4)
    plan = PagedAttentionPlan(q.device).plan(
        batch,
        dtype=q.dtype,
        kv_dtype=k_cache.dtype,
        num_q_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=dim,
        page_size=page_size,
        **scores,
    )
    lse = _new_lse(q)
    return State(
        plan.run(q, k_cache, v_cache, kv_indices, k_scale=k_scale, v_scale=v_scale, sinks=sinks, lse=lse), lse
    )


def merge_states(o_parts: Tensor, lse_parts: Tensor) -> State:
    """Joins attention over parts of a context: [parts, tokens, heads, dim] and [parts, tokens, heads]."""
    parts, tokens, heads, dim = shape_of("o_parts", o_parts, [None] * 4)
    a, dtype = Arguments(o_parts.device), o_parts.dtype
    o = a.new(None, dtype, tokens, heads, dim)
    lse = _new_lse(o)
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
