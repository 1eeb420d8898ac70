"""Times vLLM on attnd and on FlashAttention-3, and then with attnd's KV connector.

The model has Qwen3-8B's shape and random weights. Two engines are loaded at a time, each in its own process,
and they run each workload one after the other. Needs vLLM, 80 GB of GPU memory and 40 GB of host memory.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import attnd

from . import connector, worker
from .workloads import WORKLOADS

BACKENDS = {"FA3": "FLASH_ATTN", "attnd": "CUSTOM"}
PARTS = (*BACKENDS, "connector")
Results = Iterator[tuple[str, Any]]


def _new_process() -> ProcessPoolExecutor:
    """It imports vLLM at once, which takes long and needs no GPU."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(worker.import_vllm)
    return pool


def backends(names: Iterable[str], kv_bytes: int) -> Results:
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(_new_process()) for name in names}
        starts = [pool.submit(worker.start, BACKENDS[name], kv_bytes) for name, pool in pools.items()]
        for start in starts:
            yield "device", start.result()
        for name, workload in WORKLOADS.items():
            yield name, {who: pool.submit(worker.measure, workload).result() for who, pool in pools.items()}


def with_connector(pools: list[ProcessPoolExecutor], kv_bytes: int) -> Results:
    """The second engine only loads, since the prompts that warm it up could push others out."""
    saver, loader = pools
    with attnd.launch() as daemon:
        starts = [
            pool.submit(worker.start, "CUSTOM", kv_bytes, **connector.settings(daemon.address, role))
            for pool, role in ((saver, "kv_both"), (loader, "kv_consumer"))
        ]
        for start in starts:
            yield "device", start.result()
        yield "missing_tokens_per_s", saver.submit(worker.measure, WORKLOADS["mixed_tokens_per_s"]).result()
        yield "saved_first_token_ms", saver.submit(worker.measure, connector.first_token_ms).result()
        saver.shutdown()
        yield "loaded_first_token_ms", loader.submit(worker.measure, connector.loaded_ms).result()
        loader.shutdown()


def measure(parts: list[str], kv_bytes: int) -> Results:
    with contextlib.ExitStack() as stack:
        later = [stack.enter_context(_new_process()) for _ in range(2 if "connector" in parts else 0)]
        if names := [name for name in BACKENDS if name in parts]:
            yield from backends(names, kv_bytes)
        if later:
            yield from with_connector(later, kv_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engine", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--kv-gib", type=float, default=16, help="of each engine's cache (16)")
    parser.add_argument(
        "--json", type=Path, help="write the results here; the report reads bench/results/vllm.json"
    )
    options = parser.parse_args()
    for part in set(options.parts) - set(PARTS):
        parser.error(f"{part} is not a part; use {', '.join(PARTS)}")
    os.environ.update(worker.ENVIRONMENT)
    results: dict[str, Any] = {"date": str(date.today()), "kv_gib": options.kv_gib}
    results |= {name: version(name) for name in ("torch", "vllm")}
    for name, value in measure(options.parts or list(PARTS), int(options.kv_gib * 2**30)):
        results[name] = value
        print(name, json.dumps(value), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
