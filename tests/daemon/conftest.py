"""Black-box tests of $ATTND_BIN (default build/attnd), started with the flags in $ATTND_ARGS."""

import pytest
from harness import Daemon


@pytest.fixture(scope="module")
def daemon():
    """A daemon with default settings, shared by one file's tests."""
    with Daemon() as running:
        yield running
