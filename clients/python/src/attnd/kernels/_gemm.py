"""Grouped GEMM. Tensors are contiguous."""

import functools
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import Self

from . import _abi
from ._arguments import Arguments, Integers, dtype_code, host_indptr, shape_of, template
from ._compile import torch_op
from ._plan import Plan

Layout = Literal["nk", "kn"]

_SCALE_BLOCK = 128


def _scaling(name: str, scale: Tensor | None, shapes: list[list[int]]) -> int:
    """`shapes` are those of a scale for each tensor, row and block."""
    if scale is None:
        return _abi.SCALE_NONE
    if list(scale.shape) not in shapes:
        raise ValueError(f"{name} has shape {list(scale.shape)}; use one of {shapes}")
    return _abi.SCALE_TENSOR + shapes.index(list(scale.shape))


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape


def _out_dtype(x: Tensor, given: torch.dtype | None) -> torch.dtype:
    return given or (torch.bfloat16 if x.dtype == torch.float8_e4m3fn else x.dtype)


def _is_on_host(values: Integers) -> bool:
    return not (isinstance(values, Tensor) and values.is_cuda)


def _host_segments(seg_indptr: Integers, num_rows: int) -> Tensor:
    indptr = host_indptr("seg_indptr", seg_indptr)
    if indptr[-1] != num_rows:
        raise ValueError(f"seg_indptr ends at {indptr[-1]}; it must end at the {num_rows} rows of x")
    return torch.from_numpy(indptr)


class GroupedGemmPlan(Plan):
    """y[rows of segment b] = x[those rows] @ w[weight_indices[b]].T

    The kernel reads the segments as it runs, so one plan, or one captured run, serves any of them.
    """

    _op = "grouped_gemm"
    _tensors = (
        _abi.GroupedGemmTensors,
        {name: name for name in ("x", "w", "seg_indptr", "weight_indices", "x_scale", "w_scale")}
        | {"out": "y"},
    )

    def plan(
        self,
        x: Tensor,
        w: Tensor,
        seg_indptr: Integers,
        *,
        x_scale: Tensor | None = None,
        w_scale: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        w_layout: Layout = "nk",
        fast_accum: bool = False,
    ) -> Self:
        """Plans for tensors of these shapes and types. Segments on the host also guide the choice of tiles.

        x is [M, K], and w [G, N, K] or, with w_layout "kn", [G, K, N]. FP32 scales multiply FP8 values:
        x_scale is [1], [M] or [M, K/128], and w_scale [G], [G, N] or [G, N/128, K/128], rounded up.
        """
        if w_layout not in ("nk", "kn"):
            raise ValueError(f'w_layout is {w_layout!r}; use "nk" or "kn"')
        m, k = shape_of("x", x, [None, None])
        groups = shape_of("w", w, [None, None, k] if w_layout == "nk" else [None, k, None])[0]
        n = w.shape[1 if w_layout == "nk" else 2]
        n_blocks, k_blocks = -(-n // _SCALE_BLOCK), -(-k // _SCALE_BLOCK)
        out_dtype = _out_dtype(x, out_dtype)
        expected = _host_segments(seg_indptr, m) if _is_on_host(seg_indptr) else None
        self._plan(
            _abi.GroupedGemmProblem(
                dtype=dtype_code("x", x.dtype),
                out_dtype=dtype_code("out_dtype", out_dtype),
                m=m,
                n=n,
                k=k,
                num_segments=len(seg_indptr) - 1,
                num_weights=groups,
                w_is_kn=w_layout == "kn",
                fast_accum=fast_accum,
                x_scaling=_scaling("x_scale", x_scale, [[1], [m], [m, k_blocks]]),
                w_scaling=_scaling("w_scale", w_scale, [[groups], [groups, n], [groups, n_blocks, k_blocks]]),
                expected_indptr=0 if expected is None else expected.data_ptr(),
            )
        )
        self._dtype, self._out_dtype, self._num_segments = x.dtype, out_dtype, len(seg_indptr) - 1
        self._x_shape, self._w_shape, self._y_shape = x.shape, w.shape, (m, n)
        self._like_out = template(self.device, out_dtype, m, n)
        self._scale_shapes = {"x_scale": _shape(x_scale), "w_scale": _shape(w_scale)}
        return self

    def _scale(self, arguments: Arguments, name: str, scale: Tensor | None) -> int:
        shape = self._scale_shapes[name]
        if scale is not None and shape is None:
            raise ValueError(f"{name} is given, but the plan has none; give it to `plan` too")
        return arguments.packed(name, scale, torch.float32, *shape or ())

    def _describe(
        self,
        a: Arguments,
        x: Tensor,
        w: Tensor,
        seg_indptr: Integers,
        weight_indices: Integers | None,
        x_scale: Tensor | None,
        w_scale: Tensor | None,
        out: Tensor,
    ) -> _abi.Struct:
        segments, check = self._num_segments, functools.partial(_host_segments, num_rows=self._x_shape[0])
        return _abi.GroupedGemmTensors(
            x=a.packed("x", x, self._dtype, *self._x_shape),
            w=a.packed("w", w, self._dtype, *self._w_shape),
            seg_indptr=a.indices("seg_indptr", seg_indptr, [segments + 1], check),
            weight_indices=a.indices("weight_indices", weight_indices, [segments], range(len(w))),
            x_scale=self._scale(a, "x_scale", x_scale),
            w_scale=self._scale(a, "w_scale", w_scale),
            y=a.packed("out", out, self._out_dtype, *self._y_shape),
        )

    @torch_op(
        "grouped_gemm_run",
        lambda self, x, **_: x.new_empty(self._y_shape, dtype=self._out_dtype),
        mutates=["out"],
    )
    def run(
        self,
        x: Tensor,
        w: Tensor,
        seg_indptr: Integers,
        weight_indices: Integers | None = None,
        *,
        x_scale: Tensor | None = None,
        w_scale: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        self._launch((x, w, seg_indptr, weight_indices, x_scale, w_scale, out))
        return out


def _new_y(x: Tensor, w: Tensor, out_dtype: torch.dtype | None, w_layout: Layout, **_: object) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[1 if w_layout == "nk" else 2], dtype=_out_dtype(x, out_dtype))


@torch_op("grouped_gemm", _new_y)
def grouped_gemm(
    x: Tensor,
    w: Tensor,
    seg_indptr: Integers,
    weight_indices: Integers | None = None,
    *,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    w_layout: Layout = "nk",
    fast_accum: bool = False,
) -> Tensor:
    """Plans and runs a GroupedGemmPlan."""
    plan = GroupedGemmPlan(x.device).plan(
        x,
        w,
        seg_indptr,
        x_scale=x_scale,
        w_scale=w_scale,
        out_dtype=out_dtype,
        w_layout=w_layout,
        fast_accum=fast_accum,
    )
    return plan.run(x, w, seg_indptr, weight_indices, x_scale=x_scale, w_scale=w_scale)
