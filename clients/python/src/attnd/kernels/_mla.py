"""Multi-head latent attention. `run` takes `out`, `lse`, `lengths` and `reuse_table` as in _attention.py."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from . import _abi
from ._abi import MLA_LATENT_DIM, MLA_MAX_TOPK, MLA_ROPE_DIM
from ._arguments import Arguments, Integers, as_tensor, dtype_code, scale, shape_of, template
from ._attention import State, new_state, paged_bounds
from ._batch import LENGTH_FIELDS, NO_LENGTHS, Bounds, Lengths, PagedBatch, pages_of
from ._compile import torch_op
from ._plan import Plan, cached_plan

_ENGINE_ROW_BYTES = (656, 584)


def list_length(name: str, lists: Integers | None) -> int:
    """For a plan's topk, where 0 means that there are no lists, and so that every key is attended to."""
    if (indices := as_tensor(lists)) is None:
        return 0
    _, length = shape = shape_of(name, indices, [None, None])
    if not 1 <= length <= MLA_MAX_TOPK:
        raise ValueError(f"{name} has shape {list(shape)}; use lists of 1 to {MLA_MAX_TOPK} entries")
    return length


class MlaPlan(Plan):
    """score = sm_scale * (q_nope . ckv + q_pe . kpe), value = ckv."""

    _op = "mla"
    _tensors = (
        _abi.MlaTensors,
        {
            "q_nope": "q_nope",
            "q_pe": "q_pe",
            "ckv_cache": "ckv",
            "kpe_cache": "kpe",
            "kv_indices": "kv_indices",
            "sinks": "sinks",
            "out": "o",
            "lse": "lse",
            "topk_indices": "topk_indices",
            "extra_indices": "extra_indices",
            "extra_ckv_cache": "extra_ckv",
            "extra_kpe_cache": "extra_kpe",
            "max_scores": "max_scores",
            **LENGTH_FIELDS,
        },
    )

    def plan(
        self,
        batch: PagedBatch | Bounds,
        *,
        dtype: torch.dtype,
        num_heads: int,
        page_size: int,
        sm_scale: float,
        causal: bool = False,
        kv_dtype: torch.dtype | None = None,
        latent_dim: int = MLA_LATENT_DIM,
        rope_dim: int = MLA_ROPE_DIM,
        row_bytes: int = 0,
        topk: int = 0,
        extra_topk: int = 0,
        extra_page_size: int = 0,
    ) -> Self:
        """latent_dim is 256 or 512, and rope_dim 64 or 0.

        row_bytes is 656 or 584 for an engine's FP8 rows. topk and extra_topk are the lengths of the
        index lists that its runs give.
        """
        if rope_dim not in (0, MLA_ROPE_DIM) or not latent_dim:
            raise ValueError(
                f"latent_dim is {latent_dim} and rope_dim is {rope_dim}; use 256 or 512, and 64 or 0"
            )
        pages, kv_dtype = pages_of(batch, page_size), torch.float8_e4m3fn if row_bytes else kv_dtype or dtype
        problem = _abi.MlaProblem(
            dtype=dtype_code("dtype", dtype),
            num_heads=num_heads,
            sm_scale=sm_scale,
            causal=causal,
            batch=pages.struct,
            bounds=pages.bounds,
            kv_dtype=dtype_code("kv_dtype", kv_dtype),
            latent_dim=latent_dim,
            no_rope=not rope_dim,
            row_bytes=row_bytes,
            topk=topk,
            extra_topk=extra_topk,
            extra_page_size=extra_page_size,
        )
        layout = latent_dim, rope_dim, row_bytes, topk, extra_topk, extra_page_size
        self._plan(problem, (pages.signature, dtype, kv_dtype, num_heads, sm_scale, causal, *layout))
        self._pages, self._page_size, self._dtype, self._kv_dtype = pages, page_size, dtype, kv_dtype
        self._shape, self._rope_dim = (pages.num_rows, num_heads, latent_dim), rope_dim
        self._like_out = template(self.device, dtype, *self._shape)
        self._row_bytes, self._topks, self._extra_page_size = row_bytes, (topk, extra_topk), extra_page_size
        return self

    def _pools(
        self, a: Arguments, prefix: str, ckv: Tensor, kpe: Any, page_size: int
    ) -> tuple[_abi.Struct, _abi.Struct, int]:
        """The two pools, and their number of pages."""
        name = f"{prefix}ckv_cache"
        slots = shape_of(name, ckv, [None] * 3)[0], page_size
        if not self._row_bytes:
            latent, rope = a.pool(name, ckv, self._kv_dtype, *slots, self._shape[2]), _abi.Pool()
            if self._rope_dim or kpe is not None:
                rope = a.pool(f"{prefix}kpe_cache", kpe, self._kv_dtype, *slots, self._rope_dim)
            return latent, rope, slots[0]
        if kpe is not None:
            raise ValueError(
                f"{prefix}kpe_cache is given, but rows of {self._row_bytes} bytes are whole keys"
            )
        dtype = torch.uint8 if ckv.dtype == torch.uint8 else self._kv_dtype
        rows = a.pool(name, ckv, dtype, *slots, self._row_bytes)
        if rows.token_stride == self._row_bytes:  # in a page of 584-byte rows, the values are 576 apart
            rows.token_stride = 0
        return rows, _abi.Pool(), slots[0]

    def _describe(
        self,
        a: Arguments,
        q_nope: Tensor,
        q_pe: Any,
        ckv_cache: Tensor,
        kpe_cache: Any,
        kv_indices: Integers,
        sinks: Tensor | None,
        out: Tensor,
        lse: Tensor | None,
        topk_indices: Integers | None,
        extra_indices: Integers | None,
        extra_ckv_cache: Any,
        extra_kpe_cache: Any,
        max_scores: Tensor | None,
        *rest: Any,
    ) -> _abi.Struct:
        *lengths, k_scale = rest
        tokens, heads, _ = self._shape
        topks = list_length("topk_indices", topk_indices), list_length("extra_indices", extra_indices)
        if topks != self._topks:
            raise ValueError(
                f"topk_indices and extra_indices have lists of {topks} entries, "
                f"but the plan's topk and extra_topk are {self._topks}"
            )
        ckv, kpe, num_pages = self._pools(a, "", ckv_cache, kpe_cache, self._page_size)
        tensors = _abi.MlaTensors(
            q_nope=a.rows("q_nope", q_nope, self._dtype, *self._shape),
            ckv=ckv,
            kpe=kpe,
            o=a.rows("out", out, self._dtype, *self._shape),
            lse=a.packed("lse", lse, torch.float32, tokens, heads),
            max_scores=a.packed("max_scores", max_scores, torch.float32, tokens, heads),
            sinks=a.packed("sinks", sinks, torch.float32, heads),
            k_scale=scale("k_scale", k_scale),
            topk_indices=a.indices("topk_indices", topk_indices, (tokens, self._topks[0])),
            extra_indices=a.indices("extra_indices", extra_indices, (tokens, self._topks[1])),
            **self._pages.describe(a, kv_indices, num_pages, *lengths),
        )
        if self._rope_dim or q_pe is not None:
            tensors.q_pe = a.rows("q_pe", q_pe, self._dtype, tokens, heads, self._rope_dim)
        if self._topks[1]:
            tensors.extra_ckv, tensors.extra_kpe, tensors.extra_num_pages = self._pools(
                a, "extra_", extra_ckv_cache, extra_kpe_cache, self._extra_page_size
            )
        elif extra_ckv_cache is not None or extra_kpe_cache is not None:
            raise ValueError("a second pool is given without extra_indices")
        return tensors

    @torch_op(
        "mla_run",
        lambda q_nope, **_: q_nope.new_empty(q_nope.shape),
        mutates=["out", "lse", "max_scores", "profile"],
    )
    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor | None,
        ckv_cache: Tensor,
        kpe_cache: Tensor | None,
        kv_indices: Integers,
        *,
        k_scale: float | None = None,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        lengths: Lengths | None = None,
        reuse_table: bool = False,
        profile: Tensor | None = None,
        topk_indices: Integers | None = None,
        extra_indices: Integers | None = None,
        extra_ckv_cache: Tensor | None = None,
        extra_kpe_cache: Tensor | None = None,
        max_scores: Tensor | None = None,
    ) -> Tensor:
        """Queries are [tokens, heads, dim], and caches [pages, page_size, dim]; FP8 holds value / k_scale.

        q_pe and kpe_cache are None if there is no rotary part. The sm90 kernel records its events in
        `profile`, a zeroed tensor of one dimension.
        """
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        lists = topk_indices, extra_indices, extra_ckv_cache, extra_kpe_cache, max_scores
        tensors = q_nope, q_pe, ckv_cache, kpe_cache, kv_indices, sinks, out, lse, *lists
        self._launch((*tensors, *(lengths or NO_LENGTHS)), k_scale, reuse_table=reuse_table, profile=profile)
        return out


@torch_op("mla", lambda q_nope, **_: tuple(new_state(q_nope, q_nope.shape[2])))
def mla(
    q_nope: Tensor,
    q_pe: Tensor | None,
    ckv_cache: Tensor,
    kpe_cache: Tensor | None,
    kv_indices: Integers,
    batch: PagedBatch | Lengths,
    *,
    sm_scale: float,
    causal: bool = False,
    k_scale: float | None = None,
    sinks: Tensor | None = None,
    topk_indices: Integers | None = None,
    extra_indices: Integers | None = None,
    extra_ckv_cache: Tensor | None = None,
    extra_kpe_cache: Tensor | None = None,
) -> State:
    """Plans and runs an MlaPlan."""
    tokens, heads, latent_dim = shape_of("q_nope", q_nope, [None] * 3)
    _, page_size, width = shape_of("ckv_cache", ckv_cache, [None] * 3)
    options: dict[str, Any] = {
        "dtype": q_nope.dtype,
        "kv_dtype": ckv_cache.dtype,
        "num_heads": heads,
        "page_size": page_size,
    }
    options |= {"sm_scale": sm_scale, "causal": causal, "latent_dim": latent_dim}
    options["rope_dim"] = 0 if q_pe is None else shape_of("q_pe", q_pe, [None] * 3)[2]
    options["row_bytes"] = width if width in _ENGINE_ROW_BYTES else 0
    options["topk"] = list_length("topk_indices", topk_indices)
    if extra_indices is not None:
        if extra_ckv_cache is None:
            raise ValueError("extra_indices is given without extra_ckv_cache")
        options["extra_topk"] = list_length("extra_indices", extra_indices)
        options["extra_page_size"] = shape_of("extra_ckv_cache", extra_ckv_cache, [None] * 3)[1]
    o, lse = state = new_state(q_nope, latent_dim)
    if isinstance(batch, PagedBatch):
        plan, lengths = MlaPlan(q_nope.device).plan(batch, **options), None
    elif not tokens:
        return state
    else:
        bounds = paged_bounds(batch, q_nope, kv_indices, page_size)
        plan, lengths = cached_plan(MlaPlan, q_nope.device, bounds, **options), batch
    plan.run(
        q_nope,
        q_pe,
        ckv_cache,
        kpe_cache,
        kv_indices,
        k_scale=k_scale,
        sinks=sinks,
        out=o,
        lse=lse,
        lengths=lengths,
        topk_indices=topk_indices,
        extra_indices=extra_indices,
        extra_ckv_cache=extra_ckv_cache,
        extra_kpe_cache=extra_kpe_cache,
    )
    return state
