"""One step's plans, shared by its layers.

Every plan is made from bounds and reads vLLM's lengths and block table on the device. So a captured
graph serves any lengths, speculation needs no copy to the host, and building a step costs nothing
when a graph will replay it.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import kernels

# Keywords of `plan` that depend on the layer, as pairs so that they can be a key.
Options = tuple[tuple[str, Hashable], ...]
Plan = kernels.PagedAttentionPlan | kernels.MlaPlan

BLOCK_SIZES = [16, 32, 64, 128, 256]  # vLLM cuts other blocks into these
KV_CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]


def cache_dtype(name: str, model_dtype: torch.dtype) -> torch.dtype:
    """The type of the values in a cache, which vLLM holds as bytes if they are FP8."""
    if name in ("fp8", "fp8_e4m3"):
        return torch.float8_e4m3fn
    if name not in ("auto", str(model_dtype).removeprefix("torch.")):
        raise ValueError(f"attnd has no kv_cache_dtype {name} for a model in {model_dtype}; use auto or fp8")
    return model_dtype


def refuse(**features: object) -> None:
    for name, value in features.items():
        if value is not None:
            raise ValueError(
                f"attnd does not support {name}; choose another attention backend for this model"
            )


class Planner:
    """The plans of one metadata builder."""

    def __init__(self, kind: type[Plan], config: Any, device: torch.device, page_size: int) -> None:
        self._kind, self._device, self._page_size = kind, device, page_size
        self._dtype = config.model_config.dtype
        self._speculates = config.speculative_config is not None
        self._eager: dict[Options, Plan] = {}
        self._captured: dict[tuple[Options, kernels.Bounds], Plan] = {}  # live as long as their graphs
        self.latest: Step | None = None  # the step that the eager plans hold

    def step(self, qo_indptr: Tensor, kv_lens: Tensor, table: Tensor, rows: int, longest: int) -> "Step":
        capacity = table.shape[1] * self._page_size
        # A drafter may lengthen the sequences of a step after it has been built.
        bounds = kernels.Bounds(len(kv_lens), rows, capacity if self._speculates else min(longest, capacity))
        return Step(self, bounds, kernels.Lengths(qo_indptr, kv_lens), table)

    def _plan(self, plan: Any, bounds: kernels.Bounds, options: Options) -> Plan:
        planned: Plan = plan.plan(bounds, dtype=self._dtype, page_size=self._page_size, **dict(options))
        return planned

    def eager(self, bounds: kernels.Bounds, options: Options) -> Plan:
        if options not in self._eager:
            self._eager[options] = self._kind(self._device)
        return self._plan(self._eager[options], bounds, options)

    def captured(self, bounds: kernels.Bounds, table: Tensor, options: Options) -> Plan:
        bounds = bounds._replace(max_kv_len=table.shape[1] * self._page_size)
        if (options, bounds) not in self._captured:
            self._captured[options, bounds] = self._plan(self._kind(self._device), bounds, options)
        return self._captured[options, bounds]


@dataclass
class Step:
    planner: Planner
    bounds: kernels.Bounds
    lengths: kernels.Lengths
    table: Tensor
    _is_captured: bool = False
    _plans: dict[Options, Plan] = field(default_factory=dict)
    _users: dict[Options, set[object]] = field(default_factory=dict)  # the layers that ran in this pass

    def prepare_capture(self, all_options: Iterable[Options]) -> None:
        """Plans now, since planning cannot be captured."""
        self._is_captured = True
        self._plans = {each: self.planner.captured(self.bounds, self.table, each) for each in all_options}

    def run(self, layer: object, options: Options, *tensors: Any, **keywords: Any) -> Tensor:
        """The first layer of each pass launches the planning kernel, and the others reuse its table."""
        if not self._is_captured and self.planner.latest is not self:
            self.planner.latest, self._plans, self._users = self, {}, {}
        if options not in self._plans:
            self._plans[options] = self.planner.eager(self.bounds, options)
        users = self._users.setdefault(options, set())
        if layer in users:  # another pass over the same step, perhaps with new lengths
            users.clear()
        keywords |= {"lengths": self.lengths, "reuse_table": bool(users)}
        users.add(layer)
        plan: Any = self._plans[options]
        out: Tensor = plan.run(*tensors, self.table, **keywords)
        return out
