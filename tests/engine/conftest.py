"""Tests of attnd.vllm in real vLLM: on a GPU if there is one, and otherwise through vllm_on_cpu."""

import os

import pytest
import tomllib
import torch
from gpu import IS_REQUIRED
from harness import ROOT


def _declare(site, name, entry_points):
    folder = site / f"{name}-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
    lines = (
        f"[{group}]\n{key} = {value}\n"
        for group, points in entry_points.items()
        for key, value in points.items()
    )
    (folder / "entry_points.txt").write_text("".join(lines))


@pytest.fixture(scope="session")
def on_gpu():
    return IS_REQUIRED or torch.cuda.is_available()


@pytest.fixture(scope="session")
def environment(tmp_path_factory, on_gpu):
    """Of a process in which vLLM finds attnd by its entry point, reports nothing and keeps to loopback."""
    site = tmp_path_factory.mktemp("site")
    project = tomllib.loads((ROOT / "clients/python/pyproject.toml").read_text())["project"]
    _declare(site, "attnd", project["entry-points"])
    paths = [
        site,
        ROOT,
        ROOT / "clients/python/src",
        ROOT / "tests/engine",
        os.environ.get("PYTHONPATH", site),
    ]
    variables = {
        "PYTHONPATH": ":".join(map(str, paths)),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    if not on_gpu:
        _declare(site, "vllm_on_cpu", {"vllm.platform_plugins": {"on_cpu": "vllm_on_cpu:platform"}})
        variables |= {
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
    return os.environ | variables
