"""Multi-head latent attention. `run` takes `out`, `lse`, `lengths` and `reuse_table` as in _attention.py."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from . import _abi
from ._abi import MLA_LATENT_DIM, MLA_ROPE_DIM
from ._arguments import Arguments, Integers, dtype_code, scale, shape_of, template
from ._attention import State, new_state, paged_bounds
from ._batch import LENGTH_FIELDS, NO_LENGTHS, Bounds, Lengths, PagedBatch, pages_of
from ._compile import torch_op
from ._plan import Plan, cached_plan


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
    ) -> Self:
        """latent_dim is 256 or 512, and rope_dim 64 or 0."""
        if rope_dim not in (0, MLA_ROPE_DIM) or not latent_dim:
            raise ValueError(
                f"latent_dim is {latent_dim} and rope_dim is {rope_dim}; use 256 or 512, and 64 or 0"
            )
        pages, kv_dtype = pages_of(batch, page_size), kv_dtype or dtype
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
        )
        self._plan(
            problem, (pages.signature, dtype, kv_dtype, num_heads, sm_scale, causal, latent_dim, rope_dim)
        )
        self._pages, self._page_size, self._dtype, self._kv_dtype = pages, page_size, dtype, kv_dtype
        self._shape, self._rope_dim = (pages.num_rows, num_heads, latent_dim), rope_dim
        self._like_out = template(self.device, dtype, *self._shape)
        return self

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
        *rest: Any,
    ) -> _abi.Struct:
        *lengths, k_scale = rest
        tokens, heads, latent_dim = self._shape
        slots = shape_of("ckv_cache", ckv_cache, [None] * 3)[0], self._page_size
        tensors = _abi.MlaTensors(
            q_nope=a.rows("q_nope", q_nope, self._dtype, *self._shape),
            ckv=a.pool("ckv_cache", ckv_cache, self._kv_dtype, *slots, latent_dim),
            o=a.rows("out", out, self._dtype, *self._shape),
            lse=a.packed("lse", lse, torch.float32, tokens, heads),
            sinks=a.packed("sinks", sinks, torch.float32, heads),
            k_scale=scale("k_scale", k_scale),
            **self._pages.describe(a, kv_indices, slots[0], *lengths),
        )
        if self._rope_dim or q_pe is not None or kpe_cache is not None:
            tensors.q_pe = a.rows("q_pe", q_pe, self._dtype, tokens, heads, self._rope_dim)
            tensors.kpe = a.pool("kpe_cache", kpe_cache, self._kv_dtype, *slots, self._rope_dim)
        return tensors

    @torch_op(
        "mla_run", lambda q_nope, **_: q_nope.new_empty(q_nope.shape), mutates=["out", "lse", "profile"]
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
    ) -> Tensor:
        """Queries are [tokens, heads, dim], and caches [pages, page_size, dim]; FP8 holds value / k_scale.

        q_pe and kpe_cache are None if there is no rotary part. The sm90 kernel records its events in
        `profile`, a zeroed tensor of one dimension.
        """
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        tensors = q_nope, q_pe, ckv_cache, kpe_cache, kv_indices, sinks, out, lse, *(lengths or NO_LENGTHS)
        self._launch(tensors, k_scale, reuse_table=reuse_table, profile=profile)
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
) -> State:
    """Plans and runs an MlaPlan."""
    tokens, heads, latent_dim = shape_of("q_nope", q_nope, [None] * 3)
    page_size = shape_of("ckv_cache", ckv_cache, [None] * 3)[1]
    options: dict[str, Any] = {
        "dtype": q_nope.dtype,
        "kv_dtype": ckv_cache.dtype,
        "num_heads": heads,
        "page_size": page_size,
    }
    options |= {"sm_scale": sm_scale, "causal": causal, "latent_dim": latent_dim}
    options["rope_dim"] = 0 if q_pe is None else shape_of("q_pe", q_pe, [None] * 3)[2]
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
    )
    return state
