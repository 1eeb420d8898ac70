"""Compiled libraries in vLLM's wheel, found without importing vLLM."""

import importlib.util
from pathlib import Path


def find(pattern: str) -> Path | None:
    spec = importlib.util.find_spec("vllm")
    folders = spec and spec.submodule_search_locations or []
    return next((file for at in folders for file in Path(at).glob(pattern)), None)
