import attnd
import pytest
import torch
from harness import ARGS, BINARY


@pytest.fixture(scope="module", params=["mapped", "http"])
def client(request):
    """A daemon whose caches `attach` maps, if the model is on its device, and one that forbids it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTND_ALLOW_SHM", str(request.param == "mapped").lower())
        running = attnd.launch(*ARGS, binary=BINARY)
    with running, torch.no_grad():
        yield running


@pytest.fixture(scope="module")
def daemon():
    with attnd.launch(*ARGS, "--memory-limit", "2G", binary=BINARY) as running, torch.no_grad():
        yield running


@pytest.fixture(scope="module")
def device(daemon):
    """The daemon's."""
    return "cpu" if daemon.metadata()["kernels"] == "cpu" else "cuda"
