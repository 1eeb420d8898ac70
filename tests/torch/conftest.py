"""Tests of attnd.kernels against PyTorch, with the library in $ATTND_LIBRARY (default: build/)."""

import os
import sys
from pathlib import Path

import pytest
import torch
from gpu import skip_without_gpu

ROOT = Path(__file__).parents[2]
os.environ.setdefault("ATTND_LIBRARY", str(ROOT / "build" / "libattnd_kernels.so"))
sys.path[:0] = [str(ROOT / "clients" / "python" / "src"), str(ROOT)]

from attnd import kernels  # noqa: E402


def use_family(family, monkeypatch):
    device = "cpu" if family == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        skip_without_gpu("PyTorch finds no GPU", tried_to_open=torch.version.cuda is not None)
    monkeypatch.setenv("ATTND_KERNELS", "portable" if family == "portable" else "auto")
    if kernels.family(device) != family:
        pytest.skip(f"this GPU does not run {family}")
    torch.manual_seed(1)
    return device


@pytest.fixture(params=["cpu", "sm90", "portable"])
def device(request, monkeypatch):
    return use_family(request.param, monkeypatch)


@pytest.fixture(params=["sm90", "portable"])
def gpu(request, monkeypatch):
    return use_family(request.param, monkeypatch)
