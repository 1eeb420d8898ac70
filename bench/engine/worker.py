"""What runs in each engine's process."""

import importlib
from collections.abc import Callable
from typing import Any

import attnd.vllm
import torch

from .workloads import Engine

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}

_engine: Engine


def import_vllm() -> None:
    importlib.import_module("vllm.entrypoints.llm")


def start(backend: str, kv_bytes: int, **settings: Any) -> str:
    """Returns the device's name."""
    global _engine
    attnd.vllm.register()  # a checkout has no entry point
    _engine = Engine(backend, kv_bytes, **settings)
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def measure(workload: Callable[[Engine], float]) -> float:
    return round(workload(_engine), 2)
