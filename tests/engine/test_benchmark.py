"""bench.engine runs, at its smallest."""

import json
import subprocess
import sys

import pytest
from harness import BINARY

from bench.engine.report import table
from bench.engine.workloads import WORKLOADS


def test_every_workload_runs_and_is_reported(environment, on_gpu, tmp_path):
    if on_gpu:
        pytest.skip("on a GPU it is the whole benchmark; run make bench")
    command = [sys.executable, "-m", "bench.engine", "attnd", "connector", "--json", tmp_path / "vllm.json"]
    subprocess.run(command, env=environment | {"ATTND_BIN": str(BINARY)}, check=True, timeout=900)
    results = json.loads((tmp_path / "vllm.json").read_text())
    assert results["shared_prompt_tokens_per_s"]["attnd"] > 0
    assert results["loaded_first_token_ms"] > 0
    results |= {name: {"attnd": 2, "FA3": 4} for name in WORKLOADS}
    results |= {"loaded_first_token_ms": 0.25, "saved_first_token_ms": 2, "missing_tokens_per_s": 1.5}
    ratios = [
        line.split("|")[-2].strip() for line in table(results).splitlines() if line.endswith(("0 |", "5 |"))
    ]
    assert ratios == ["2.00", "2.00", "2.00", "0.50", "0.50", "8.00", "1.00", "0.75"]
