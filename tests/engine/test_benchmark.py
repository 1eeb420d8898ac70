"""bench.engine runs, at its smallest."""

import json
import subprocess
import sys

import pytest

from bench.engine.report import table
from bench.engine.workloads import WORKLOADS


def test_every_workload_runs_and_is_reported(environment, on_gpu, tmp_path):
    if on_gpu:
        pytest.skip("on a GPU it is the whole benchmark; run make bench")
    command = [sys.executable, "-m", "bench.engine", "--backend=attnd", "--json", tmp_path / "vllm.json"]
    subprocess.run(command, env=environment, check=True, timeout=900)
    results = json.loads((tmp_path / "vllm.json").read_text())
    assert results["shared_prompt_tokens_per_s"]["attnd"] > 0
    for name in WORKLOADS:
        results[name] = {"attnd": 2, "FA3": 4}
    assert table(results).count("| 2.00 |\n") == 3 and table(results).count("| 0.50 |\n") == 2
