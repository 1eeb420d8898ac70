"""Times vLLM on attnd and on FlashAttention-3, on Qwen3-8B's shape with random weights.

Both engines stay loaded, each in its own process, and run each workload one after the other. Needs vLLM
and 80 GB of GPU memory.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import worker
from .workloads import WORKLOADS

BACKENDS = {"FA3": "FLASH_ATTN", "attnd": "CUSTOM"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engine", description=__doc__)
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="default: both")
    parser.add_argument("--kv-gib", type=float, default=16, help="of each engine's cache (16)")
    parser.add_argument(
        "--json", type=Path, help="write the results here; the report reads bench/results/vllm.json"
    )
    options = parser.parse_args()
    os.environ.update(worker.ENVIRONMENT)
    kv_bytes, spawn = int(options.kv_gib * 2**30), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in options.backend or BACKENDS
        }
        starts = [pool.submit(worker.start, BACKENDS[name], kv_bytes) for name, pool in pools.items()]
        device, *_ = (start.result() for start in starts)
        results: dict[str, Any] = {"device": device, "date": str(date.today()), "kv_gib": options.kv_gib}
        results |= {name: version(name) for name in ("torch", "vllm")}
        for workload in WORKLOADS:
            results[workload] = {
                name: round(pool.submit(worker.measure, BACKENDS[name], kv_bytes, workload).result(), 2)
                for name, pool in pools.items()
            }
            print(workload, json.dumps(results[workload]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
