"""The stand-ins for flashinfer.profiler and flashinfer.testing."""

import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import kernels

__all__ = ["bench_gpu_time", "export_to_perfetto_trace"]

_MLA_EVENTS = (
    "issue-load-q issue-load-kv write-o softmax-update gemm-qk gemm-pv rescale-o write-p-smem split-k"
)


def export_to_perfetto_trace(profiler_buffer: Tensor, event_names: Sequence[str], file_name: str) -> None:
    """attnd's events have FlashInfer's names, and the trace also shows where warps wait."""
    if list(event_names) != _MLA_EVENTS.split():
        raise NotImplementedError(f"attnd cannot rename its events; use event_names={_MLA_EVENTS.split()}")
    Path(file_name).write_bytes(kernels.profile_trace(profiler_buffer, "mla"))


def bench_gpu_time(
    fn: Callable[..., object],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None,
    l2_flush_device: str | None = None,
    sleep_after_run: bool = False,
    enable_cupti: bool = False,
    use_cuda_graph: bool = False,
    num_iters_within_graph: int = 10,
    input_args: Sequence[Any] = (),
    input_kwargs: Mapping[str, Any] | None = None,
    cold_l2_cache: bool = True,
) -> list[float]:
    """Milliseconds for each repeat, between CUDA events. A cold graph holds one call, after a flush of L2."""
    if enable_cupti:
        warnings.warn("attnd's bench_gpu_time has no CUPTI, and times with CUDA events", stacklevel=2)
    cold = cold_l2_cache if l2_flush is None else l2_flush
    device = torch.device(l2_flush_device or "cuda")
    flush_bytes = (l2_flush_size_mb or 0) << 20 or 2 * torch.cuda.get_device_properties(device).L2_cache_size
    flush = torch.empty(flush_bytes if cold else 0, dtype=torch.int8, device=device)
    calls = num_iters_within_graph if use_cuda_graph and not cold else 1

    def work() -> None:
        for _ in range(calls):
            fn(*input_args, **input_kwargs or {})

    work()
    timed: Callable[[], None] = work
    if use_cuda_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        timed = graph.replay

    new_event: Any = torch.cuda.Event

    def measure(count: int, pause_s: float = 0) -> list[float]:
        events: list[Any] = [[new_event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            flush.zero_()
            start.record()
            timed()
            end.record()
            if pause_s:
                end.synchronize()
                time.sleep(pause_s)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / calls for start, end in events]

    began = time.perf_counter()
    kernel_ms = statistics.median(measure(5)) * calls
    each_ms = (time.perf_counter() - began) * 1000 / 5
    measure(int(dry_run_time_ms / each_ms) if dry_run_iters is None else dry_run_iters)
    return measure(repeat_iters or max(1, int(repeat_time_ms / each_ms)), kernel_ms / 1000 * sleep_after_run)
