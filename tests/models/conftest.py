import attnd
import pytest
import torch
from harness import ARGS, BINARY


@pytest.fixture(scope="module")
def client():
    with attnd.launch(*ARGS, binary=BINARY) as running, torch.no_grad():
        yield running
