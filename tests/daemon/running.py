"""Runs the programs in examples/."""

import os
import subprocess
import sys

from harness import BINARY, ROOT


def run_example(name, typed=""):
    environment = os.environ | {"ATTND_BIN": str(BINARY), "PYTHONPATH": str(ROOT / "clients/python/src")}
    environment["OMP_NUM_THREADS"] = "1"  # several frontends and a daemon share the cores
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.check_output(command, input=typed, env=environment, text=True, timeout=600)
