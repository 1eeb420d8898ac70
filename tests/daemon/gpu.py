"""When a test may skip for want of a GPU. tests/support/kernel_test.c has the same rule."""

import os
from pathlib import Path

import pytest

IS_REQUIRED = os.environ.get("ATTND_REQUIRE_GPU", "") not in ("", "0")


def skip_without_gpu(reason, tried_to_open):
    """Skips the test. Fails it if ATTND_REQUIRE_GPU is 1, or if a GPU is there and did not open."""
    if IS_REQUIRED:
        pytest.fail(f"ATTND_REQUIRE_GPU is set, and {reason}")
    if tried_to_open and any(Path("/dev").glob("nvidia[0-9]*")):
        pytest.fail(f"the GPU did not open: {reason}")
    pytest.skip(reason)
