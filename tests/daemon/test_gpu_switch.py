"""ATTND_REQUIRE_GPU turns the skips of GPU tests into failures."""

import os
import subprocess
import sys

import pytest
from harness import BINARY, ROOT

WITHOUT_GPU = os.environ | {"ATTND_REQUIRE_GPU": "1", "CUDA_VISIBLE_DEVICES": ""}


def test_a_kernel_test_fails():
    program = BINARY.parent / "tests" / "test_merge"
    if not program.exists():
        pytest.skip("the kernel tests are not built")
    done = subprocess.run([program, "sm90"], env=WITHOUT_GPU, capture_output=True, text=True)
    assert done.returncode == 1 and "FAILED to open the sm90 family" in done.stdout


def test_a_python_test_fails():
    test = "tests/daemon/test_profile.py::test_a_full_buffer_says_what_it_dropped_and_what_would_do"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", test], cwd=ROOT, env=WITHOUT_GPU, capture_output=True, text=True
    )
    assert done.returncode == 1 and "ATTND_REQUIRE_GPU is set" in done.stdout
