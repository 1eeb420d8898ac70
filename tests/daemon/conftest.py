"""Black-box tests of $ATTND_BIN (default build/attnd), started with the flags in $ATTND_ARGS."""

import numpy as np
import pytest
import samples
from harness import Daemon


@pytest.fixture(autouse=True)
def reseed():
    """A test gets the same samples whichever others run."""
    samples.rng.bit_generator.state = np.random.PCG64(2026).state


@pytest.fixture(scope="module")
def daemon():
    """A daemon with default settings, shared by one file's tests."""
    with Daemon() as running:
        yield running


@pytest.fixture(scope="session")
def daemons_take_gpu():
    with Daemon() as running:
        return running.has_gpu()


@pytest.fixture(autouse=True)
def skip_ops_without_gpu_kernel(request):
    """For the tests that run once for each op."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if parameters.get("op") == "mla_index" and request.getfixturevalue("daemons_take_gpu"):
        pytest.skip(f"{parameters['op']} has no GPU kernel")
