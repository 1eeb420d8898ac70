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
