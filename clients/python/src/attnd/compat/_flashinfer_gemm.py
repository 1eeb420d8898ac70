"""The stand-in for flashinfer.gemm."""

from typing import Any

import torch
from torch import Tensor

from .. import kernels

__all__ = ["SegmentGEMMWrapper"]


class SegmentGEMMWrapper:
    """attnd brings its own workspace, and chooses its own kernel."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self._plans: dict[Any, kernels.GroupedGemmPlan] = {}
        self._captured: list[kernels.GroupedGemmPlan] = []

    def run(
        self,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
    ) -> Tensor:
        if seg_indptr is None:
            if seg_lens is None:
                raise ValueError("give seg_lens or seg_indptr")
            seg_indptr = torch.nn.functional.pad(seg_lens.cumsum(0), (1, 0))
        if len(seg_indptr) != batch_size + 1:
            raise ValueError(f"there are {len(seg_indptr) - 1} segments, but batch_size is {batch_size}")
        out_dtype = None if out is None else out.dtype
        key = x.shape, x.dtype, x.device, weights.shape, batch_size, weight_column_major, out_dtype
        plan = self._plans.pop(key, None) or kernels.GroupedGemmPlan(x.device).plan(
            x, weights, seg_indptr, out_dtype=out_dtype, w_layout="nk" if weight_column_major else "kn"
        )
        self._plans[key] = plan  # the most recently used is last
        if len(self._plans) > 64:
            oldest = self._plans.pop(next(iter(self._plans)))
            self._captured += [oldest] if oldest._captured else []
        return plan.run(x, weights, seg_indptr, weight_indices, out=out)

    forward = run
