"""Tests of the Python package against $ATTND_BIN, started with the flags in $ATTND_ARGS."""

import attnd
import pytest
from harness import ARGS, BINARY


@pytest.fixture(scope="module")
def client():
    with attnd.launch(*ARGS, "--allow-shm", binary=BINARY) as running:
        yield running
