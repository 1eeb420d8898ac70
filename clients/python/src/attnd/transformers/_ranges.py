"""Refuses activations that the attention's types cannot hold, which would otherwise saturate unseen."""

from __future__ import annotations

import math
import warnings

import torch

_FP8 = torch.finfo(torch.float8_e4m3fn)


class RangeCheck:
    """Collects each tensor's largest magnitude on its device, so that a step waits for them only once."""

    def __init__(self) -> None:
        self._peaks: list[torch.Tensor] = []
        self._scales: list[tuple[str, int, float] | None] = []

    def watch(self, rows: torch.Tensor, fp8: tuple[str, int, float] | None = None) -> None:
        """`rows` have been narrowed to FP16, or will be stored in FP8 by (scale's name, layer, scale)."""
        if rows.numel():
            self._peaks.append(torch.linalg.vector_norm(rows, math.inf))
            self._scales.append(fp8)

    def check(self) -> None:
        if not self._peaks:
            return
        peaks, scales = torch.stack(self._peaks).tolist(), self._scales
        self._peaks, self._scales = [], []
        for peak, fp8 in zip(peaks, scales, strict=True):
            if fp8 is None:
                if math.isinf(peak):
                    raise OverflowError(
                        "the model's activations do not fit FP16; attach it with dtype=torch.bfloat16"
                    )
                continue
            name, layer, scale = fp8
            if peak > _FP8.max * scale * (1 + _FP8.eps / 2):
                raise OverflowError(
                    f"layer {layer} has KV of {peak:.3g}, and FP8 at {name}={scale:.3g} ends at "
                    f"{_FP8.max * scale:.3g}; attach with a {name} of about {2 * peak / _FP8.max:.2g}"
                )
            if 0 < peak < _FP8.smallest_normal * scale:
                warnings.warn(
                    f"layer {layer} has KV too small for FP8 at {name}={scale:.3g}; lower it",
                    RuntimeWarning,
                    stacklevel=1,
                )
