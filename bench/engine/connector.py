"""Times vLLM's first token after a restart, and its throughput when nothing hits, with attnd's connector.

Three engines run one after the other, on Qwen3-8B's shape: one without the connector, one that stores
prompts, and one that finds them. Needs vLLM, 50 GB of GPU memory and 40 GB of host memory.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import attnd
import attnd.vllm
import torch

from .worker import ENVIRONMENT
from .workloads import Engine, mixed_tokens_per_s

LONG_PROMPTS = 3


def _engine(folder: str, kv_bytes: int, address: str | None, role: str) -> tuple[Engine, list[list[int]]]:
    """Every engine has the same folder, weights and long prompts."""
    attnd.vllm.register()
    settings = {"address": address, "host_gib": 18 if torch.cuda.is_available() else 1}
    connector = {
        "kv_connector": "AttndConnector",
        "kv_role": role,
        "kv_connector_extra_config": settings,
    }
    engine = Engine("CUSTOM", kv_bytes, folder, **({"kv_transfer_config": connector} if address else {}))
    return engine, [engine.prompt(32768) for _ in range(LONG_PROMPTS)]


def _first_token_ms(engine: Engine, prompts: list[list[int]]) -> float:
    return statistics.median(engine.seconds([prompt], 1) for prompt in prompts) * 1e3


def cold(folder: str, kv_bytes: int, address: str | None) -> tuple[float, float]:
    engine, prompts = _engine(folder, kv_bytes, address, "kv_both")
    return mixed_tokens_per_s(engine), _first_token_ms(engine, prompts)


def restarted(folder: str, kv_bytes: int, address: str) -> float:
    """It only loads, since the prompts that warm it up would push the long ones out of host memory."""
    engine, prompts = _engine(folder, kv_bytes, address, "kv_consumer")
    before = engine.cached_tokens
    result = _first_token_ms(engine, prompts)
    if engine.cached_tokens - before < sum(len(prompt) - 64 for prompt in prompts):
        raise RuntimeError("the stored prompts were not all found")
    return result


def _in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engine.connector", description=__doc__)
    parser.add_argument("--kv-gib", type=float, default=16, help="of each engine's cache (16)")
    kv_bytes = int(parser.parse_args().kv_gib * 2**30)
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder, attnd.launch() as daemon:
        alone_rate, computed_ms = _in_new_process(cold, folder, kv_bytes, None)
        missing_rate, _ = _in_new_process(cold, folder, kv_bytes, daemon.address)
        loaded_ms = _in_new_process(restarted, folder, kv_bytes, daemon.address)
    print(f"first token of a stored prompt: {loaded_ms:,.0f} ms; {computed_ms / loaded_ms:.1f} times sooner")
    print(f"when nothing hits: {missing_rate:,.0f} tokens/s; {missing_rate / alone_rate:.1%} of vLLM's alone")


if __name__ == "__main__":
    main()
