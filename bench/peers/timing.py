"""Timing. On a GPU, work is replayed from a CUDA graph between two events, so the host is not timed.

cold          Write 512 MiB to empty L2, then time one run. The median counts.
back to back  Time ten runs in a row, and divide by ten.

Contenders run in a rotating order, because the card slows under sustained load.
"""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from .case import Work

REPEATS, BACK_TO_BACK_RUNS, BACK_TO_BACK_REPEATS = 15, 10, 3
_FLUSH_BYTES = 512 << 20


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(_FLUSH_BYTES // 4, device="cuda")


@functools.cache
def _first_graph() -> torch.cuda.CUDAGraph:
    """All graphs share its memory pool, which saves the time of allocating one for each."""
    flush, graph = _flush_buffer(), torch.cuda.CUDAGraph()
    graph.capture_begin()
    flush.zero_()
    graph.capture_end()
    return graph


class Graph:
    """`runs` calls of `work`, captured on the current stream."""

    def __init__(self, work: Work, runs: int = 1, warm: bool = False) -> None:
        if not warm:
            work()
        self.work, self._graph = work, torch.cuda.CUDAGraph()
        self._graph.capture_begin(_first_graph().pool())
        try:
            for _ in range(runs):
                work()
        finally:
            self._graph.capture_end()
        self._graph.replay()

    def launch(self) -> None:
        """PyTorch's own replay first launches two kernels to reseed, which peers with dropout would pay."""
        graph, stream = self._graph.raw_cuda_graph_exec(), torch.cuda.current_stream().cuda_stream
        if status := _driver().cuGraphLaunch(ctypes.c_void_p(graph), ctypes.c_void_p(stream)):
            raise RuntimeError(f"cuGraphLaunch failed with code {status}")


def _rotating(names: list[str], repeats: int) -> Iterator[str]:
    for repeat in range(repeats):
        first = repeat % len(names)
        yield from names[first:] + names[:first]


def _medians(samples: list[tuple[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for name, _ in samples)
    return {name: round(statistics.median(us for who, us in samples if who == name), 2) for name in names}


def _time(
    graphs: dict[str, Graph], repeats: int, before: Callable[[Graph], object], runs: int
) -> dict[str, float]:
    events = []
    for name in _rotating(list(graphs), repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        before(graphs[name])
        start.record()
        graphs[name].launch()
        end.record()
        events.append((name, start, end))
    torch.cuda.synchronize()
    return _medians([(name, start.elapsed_time(end) * 1e3 / runs) for name, start, end in events])


def cold(graphs: dict[str, Graph], repeats: int) -> dict[str, float]:
    return _time(graphs, repeats, lambda _: _flush_buffer().zero_(), 1)


def back_to_back(graphs: dict[str, Graph]) -> dict[str, float]:
    """An untimed run goes first, to keep the GPU busy while the host queues the rest."""
    tens = {name: Graph(graph.work, BACK_TO_BACK_RUNS, warm=True) for name, graph in graphs.items()}
    single = {tens[name]: graph for name, graph in graphs.items()}
    return _time(tens, BACK_TO_BACK_REPEATS, lambda ten: single[ten].launch(), BACK_TO_BACK_RUNS)


def on_cpu(work: dict[str, Work], repeats: int = 3, runs: int = 3) -> dict[str, float]:
    """By the wall clock. The pause lets the idle threads of the one before stop spinning."""
    samples = []
    for name in _rotating(list(work), repeats):
        time.sleep(0.02)
        for _ in range(runs):
            start = time.perf_counter()
            work[name]()
            samples.append((name, (time.perf_counter() - start) * 1e6))
    return _medians(samples)
