"""What runs in each backend's process."""

import functools

import attnd.vllm
import torch

from .workloads import WORKLOADS, Engine

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}

_engine = functools.cache(Engine)


def start(backend: str, kv_bytes: int) -> str:
    """Returns the device's name."""
    attnd.vllm.register()  # a checkout has no entry point
    _engine(backend, kv_bytes)
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def measure(backend: str, kv_bytes: int, workload: str) -> float:
    return WORKLOADS[workload](_engine(backend, kv_bytes))
