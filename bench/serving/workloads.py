"""The workloads. Each returns its figures; an overhead is a round trip less the kernel alone."""

from __future__ import annotations

import json
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from .client import client_overhead, large_prefill
from .daemon import Daemon, Json, Link, inference
from .decode import WRK_START_S, DecodeLoad, Heads
from .shared import Cuda, MlaStep

TINY_HEADS = Heads(queries=2, kv=1, size=32)  # leaves the host as the only cost


@dataclass(frozen=True)
class Sizes:
    connections: int = 256
    long_context: int = 16384
    short_context: int = 1024
    prefill_tokens: int = 32768
    mla_batch: int = 64
    mla_heads: int = 128
    many_requests: int = 1_000_000
    sent_tokens: int = 4096
    loops: tuple[int, ...] = (2, 4, 6)


CPU_SIZES = Sizes(16, 1024, 128, 512, 2, 16, 10_000, 128, (2,))


class Bench:
    """One daemon, and the yardsticks that several workloads share."""

    def __init__(self, daemon: Daemon, binary: Path, device_flags: Sequence[str], seconds: float) -> None:
        self.daemon, self.binary, self.device_flags, self.seconds = daemon, binary, device_flags, seconds
        self.first_reply_s = self._first_reply()
        self.server = daemon.client.metadata()
        self.on_gpu = self.server["kernels"] != "cpu"
        self.sizes = Sizes() if self.on_gpu else CPU_SIZES

    def _first_reply(self) -> float:
        """One token's attention to a single key, which must give that key's value."""
        ckv = np.arange(512, dtype=np.float16).reshape(1, 1, 512)
        inputs = {"q_nope": np.zeros((1, 128, 512), np.float16), "q_pe": np.zeros((1, 128, 64), np.float16)}
        inputs |= {"ckv_cache": ckv, "kpe_cache": np.zeros((1, 1, 64), np.float16)}
        pages = {"kv_indptr": np.array([0, 1]), "kv_indices": np.array([0]), "kv_lens": np.array([1])}
        reply = self.daemon.link.ask(inference("mla", {**inputs, **pages}, parameters={"sm_scale": 1}))
        elapsed_s = time.perf_counter() - self.daemon.started
        if not reply.endswith(ckv.tobytes() * 128):
            raise RuntimeError("the first MLA reply is wrong")
        return elapsed_s

    def _kernel_alone(self, suite: str, **shape: object) -> Json:
        flags = [
            word for name, value in shape.items() for word in (f"--{name.replace('_', '-')}", str(value))
        ]
        command = [str(self.binary), "bench", suite, *flags, *self.device_flags, "--json"]
        report: Json = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        return report

    @cached_property
    def decode_kernel(self) -> Json:
        return self._kernel_alone("decode", batch_size=1, seq_len=self.sizes.short_context)

    @cached_property
    def mla_kernel(self) -> Json:
        sizes = self.sizes
        shape = {"batch_size": sizes.mla_batch, "seq_len": sizes.short_context, "num_heads": sizes.mla_heads}
        return self._kernel_alone("mla", **shape, page_size=1, dtype="FP16")

    @cached_property
    def mla_step(self) -> MlaStep:
        return MlaStep(self.daemon, self.sizes.mla_batch, self.sizes.short_context, self.sizes.mla_heads)

    @cached_property
    def cuda(self) -> Cuda:
        return Cuda()


def _with_overhead(result: Json, kernel: Json, copies_us: float = 0) -> Json:
    """The kernel's time back to back is its shorter one, so the overhead is not flattered."""
    kernel_us = kernel["cases"][0]["back_to_back_us"]
    return result | {
        "kernel_us": kernel_us,
        "overhead_us": round(result["p50_us"] - kernel_us - copies_us, 1),
    }


def _load(bench: Bench, context: int) -> Json:
    most = bench.sizes.connections
    counts = [count for count in (1, 4, 16, 64) if count < most]
    with DecodeLoad(bench.daemon, most, context, Heads()) as load:
        sweep = [load.run(count, bench.seconds / 2) for count in counts] + [load.run(most, bench.seconds)]
    kv_gb_per_s = round(sweep[-1]["requests_per_s"] * load.kv_bytes / 1e9, 1)
    return sweep[-1] | {"context": context, "kv_gb_per_s": kv_gb_per_s, "sweep": sweep}


def long_contexts(bench: Bench) -> Json:
    """Many connections, each one GQA token on its own long context."""
    result = _load(bench, bench.sizes.long_context)
    bandwidth = bench.decode_kernel["bandwidth_gb_per_s"]
    return result | {
        "device_gb_per_s": bandwidth,
        "bandwidth_share": round(result["kv_gb_per_s"] / bandwidth, 3),
    }


def short_contexts(bench: Bench) -> Json:
    """The same on short contexts, where the host is the limit."""
    return _load(bench, bench.sizes.short_context)


def several_loops(bench: Bench) -> Json:
    """Short contexts again, on daemons with more --loops."""
    sizes, by_loops = bench.sizes, {}
    for loops in sizes.loops:
        with (
            Daemon(bench.binary, [*bench.device_flags, f"--loops={loops}"]) as daemon,
            DecodeLoad(daemon, sizes.connections, sizes.short_context, Heads()) as load,
        ):
            result = load.run(sizes.connections, bench.seconds, threads=8)
        by_loops[loops] = result["requests_per_s"]
    return result | {"loops": loops, "by_loops": by_loops}


def large_tensors(bench: Bench) -> Json:
    """A prefill's inputs and output through the Python client and a Unix socket."""
    return large_prefill(bench.daemon, bench.sizes.sent_tokens, bench.seconds)


def lone_request(bench: Bench) -> Json:
    """One connection, one GQA token, over TCP."""
    with DecodeLoad(bench.daemon, 1, bench.sizes.short_context, Heads()) as load:
        return _with_overhead(load.run(1, bench.seconds / 2), bench.decode_kernel)


def python_client(bench: Bench) -> Json:
    """One GQA token through the Python client, and through a bare socket."""
    return client_overhead(bench.daemon, bench.sizes.short_context, bench.seconds / 2)


def cuda_shared_memory(bench: Bench) -> Json:
    """A batch of MLA tokens through CUDA shared memory and a Unix socket."""
    if not bench.on_gpu:
        return {"skipped": "needs a GPU"}
    return _with_overhead(bench.mla_step.through_cuda_memory(bench.cuda, bench.seconds / 4), bench.mla_kernel)


def system_shared_memory(bench: Bench) -> Json:
    """The same through system shared memory; the overhead is what lies beyond the PCIe copies."""
    step = bench.mla_step
    result = step.through_system_memory(bench.seconds / 4)
    copies_us = bench.cuda.copies_us(step.bytes_in, step.bytes_out) if bench.on_gpu else 0
    return _with_overhead(result | {"copies_us": copies_us}, bench.mla_kernel, copies_us)


def decode_beside_prefill(bench: Bench) -> Json:
    """One decoding client, alone and while causal prefills on resident tensors run end to end."""
    daemon, tokens = bench.daemon, bench.sizes.prefill_tokens
    daemon.client.random_tensor("prompt", (tokens, 32, 128), "BF16", seed=3)
    bindings = {"bind.q": "prompt", "bind.k": "prompt", "bind.v": "prompt", "bind.o": "prefilled"}
    request = inference("prefill", {}, parameters={"causal": True, **bindings})
    prefill_alone = daemon.link.round_trips(request, 0)
    with DecodeLoad(daemon, 1, bench.sizes.short_context, Heads()) as load, ThreadPoolExecutor() as pool:
        alone = load.run(1, bench.seconds / 2)
        prefills = pool.submit(Link(daemon.address).round_trips, request, bench.seconds + 2 * WRK_START_S)
        beside = load.run(1, bench.seconds)
    for name in ("prompt", "prefilled"):
        daemon.client.delete_tensor(name)
    return beside | {
        "alone_p99_us": alone["p99_us"],
        "added_p99_us": round(beside["p99_us"] - alone["p99_us"], 1),
        "prefill_ms": round(prefills.result()["p50_us"] / 1e3, 1),
        "prefill_alone_ms": round(prefill_alone["p50_us"] / 1e3, 1),
    }


def start_up(bench: Bench) -> Json:
    """From starting the process to the first MLA reply."""
    return {"first_reply_s": round(bench.first_reply_s, 3)}


def idle(bench: Bench) -> Json:
    """The daemon's CPU time while nothing arrives, as a share of one core."""
    time.sleep(0.05)
    before_s = bench.daemon.metric("process_cpu_seconds_total")
    time.sleep(2 * bench.seconds)
    used_s = bench.daemon.metric("process_cpu_seconds_total") - before_s
    return {"cpu_share": round(used_s / (2 * bench.seconds), 5)}


def scaling(bench: Bench) -> Json:
    """Host time for a tiny request with ten times the connections and sequences, or the pages."""

    def us_per_request(connections: int, context: int) -> float:
        with DecodeLoad(bench.daemon, connections, context, TINY_HEADS) as load:
            return round(1e6 / float(load.run(connections, bench.seconds / 2)["requests_per_s"]), 2)

    few, short = bench.sizes.connections // 4, bench.sizes.short_context // 4
    base = us_per_request(few, short)
    return {
        "host_us": base,
        "ten_times_connections": round(us_per_request(10 * few, short) / base, 2),
        "ten_times_pages": round(us_per_request(few, 10 * short) / base, 2),
    }


def memory_growth(bench: Bench) -> Json:
    """Growth of resident memory over very many tiny requests, once the pools are warm."""
    connections, replies = bench.sizes.connections, 0
    with DecodeLoad(bench.daemon, connections, 16, TINY_HEADS) as load:
        rate = load.run(connections, bench.seconds / 2)["requests_per_s"]
        before = bench.daemon.metric("process_resident_memory_bytes")
        while replies < bench.sizes.many_requests:
            replies += load.run(connections, 0.1 + (bench.sizes.many_requests - replies) / rate)["replies"]
        after = bench.daemon.metric("process_resident_memory_bytes")
    return {
        "replies": replies,
        "resident_mib": round(before / 2**20, 1),
        "growth": round(after / before - 1, 5),
    }


# Growth comes before the large workloads, whose spare buffers are freed meanwhile and would hide it.
WORKLOADS: dict[str, Callable[[Bench], Json]] = {
    workload.__name__: workload
    for workload in (
        start_up,
        idle,
        memory_growth,
        scaling,
        lone_request,
        python_client,
        short_contexts,
        long_contexts,
        decode_beside_prefill,
        cuda_shared_memory,
        system_shared_memory,
        large_tensors,
        several_loops,
    )
}
