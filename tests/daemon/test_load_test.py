"""The load test in bench/serving, briefly."""

import json
import shutil
import subprocess
import sys

import pytest
from harness import BINARY, ROOT

from bench.serving.daemon import Daemon
from bench.serving.decode import DecodeLoad, Heads

pytestmark = pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not installed")


def test_it_measures_and_writes_its_results(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "clients/python/src"))
    command = [sys.executable, "-m", "bench.serving", "--attnd", BINARY, "--device=cpu", "--seconds=0.2"]
    workloads = ["start_up", "short_contexts", "system_shared_memory"]
    subprocess.run([*command, "--json", tmp_path / "results.json", *workloads], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert list(results) == workloads
    for point in results["short_contexts"]["sweep"]:
        assert point["requests_per_s"] > 0 and point["p99_us"] >= point["p50_us"] > 0
        assert 1 <= point["mean_batch"] <= point["connections"]


@pytest.mark.concurrent
def test_it_notices_wrong_values():
    with Daemon(BINARY, ["--device=cpu"]) as daemon, DecodeLoad(daemon, 2, 16, Heads(2, 1, 32)) as load:
        assert load.run(1, 0.1)["replies"] > 0
        shutil.copy(load.folder / "1.expected", load.folder / "0.expected")
        with pytest.raises(RuntimeError, match="wrong"):
            load.run(1, 0.1)
