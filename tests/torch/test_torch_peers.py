"""The side-by-side runner in bench/peers, as far as it goes without a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.peers.results import RECORDED_DEVICE, Result, Run, load_tables, recorded_rows
from bench.peers.suites import SUITES

ROOT = Path(__file__).parents[2]

# In a process of its own, since the runner forks and this one has started threads.
MISHAPS = """
import os, sys, time
from pathlib import Path
sys.path.insert(0, "clients/python/src")
from bench.peers import runner
from bench.peers.case import Case, Trial

def case(name, ours=int, wrongness=0.5, peers={}):
    return Case("t", {"Case": name}, lambda: Trial("k", ours, lambda _: wrongness, 1, 1, peers), device="cpu")

runner.CASE_LIMIT_S = 3
peers = {"a/slow": lambda: lambda: time.sleep(0.01), "a/fast": lambda: int, "b": lambda: 1 / 0}
cases = [case("crash", lambda: os._exit(1)), case("hang", lambda: time.sleep(60)), case("wrong", wrongness=2)]
sys.exit(runner.run_suites({"one": cases, "two": [case("right", peers=peers)]}, Path(sys.argv[1])))
"""


def test_a_failing_case_or_peer_costs_only_its_own_entry(tmp_path):
    subprocess.run([sys.executable, "-c", MISHAPS, tmp_path], cwd=ROOT, check=True)
    crash, hang, wrong, right = load_tables(tmp_path)["t"].results
    assert crash.failures == {"attnd": "its process died"}
    assert hang.failures == {"attnd": "no result in 3 s"}
    assert wrong.failures["attnd"].startswith("wrong") and wrong.us is None
    assert right.cold_us.keys() == {"attnd", "a"} and right.cold_us["a"] < 5000
    assert right.failures == {"b": "ZeroDivisionError: division by zero"}


def test_every_recorded_figure_belongs_to_a_case():
    assert {row["workload"] for row in recorded_rows()} <= {
        case.recorded_as for suite in SUITES.values() for case in suite()
    }


@pytest.mark.parametrize("device, recorded", [(RECORDED_DEVICE, True), ("NVIDIA H200", False)])
def test_the_report_shows_losses_and_compares_only_one_card(tmp_path, device, recorded):
    report = pytest.importorskip("bench.peers.report", reason="needs matplotlib")
    ceilings = {"empty_kernel_us": 4, "gb_per_s": 3000, "bf16_tflop_per_s": 800, "fp8_tflop_per_s": 1500}
    results = [
        Result(
            "decode",
            {"Batch": 1},
            "decode 1 32768",
            bytes=150e6,
            cold_us={"attnd": 100, "FA2": 80, "cuDNN": 90},
        ),
        Result("decode", {"Batch": 2}, cold_us={"attnd": 1}, failures={"attnd": "wrong"}),
    ]
    Run(device, "PyTorch", "today", ceilings, results).save(tmp_path / "decode.json")
    assert len(json.loads((tmp_path / "decode.json").read_text())["results"]) == 2
    pages = tmp_path / "performance" / "decode.md", tmp_path / "performance.md"
    pages[0].parent.mkdir()
    pages[0].write_text("Before\n<!-- results: decode -->\nstale\n<!-- end -->\n")
    pages[1].write_text("<!-- results: summary -->\n<!-- end -->\nAfter\n")
    report.write_report(tmp_path, tmp_path)
    text = "".join(page.read_text() for page in pages)
    assert text.startswith("Before\n") and text.endswith("After\n") and "stale" not in text
    assert (
        "| **0.80** |" in text and "| 50% |" in text and "| 2 | failed |" in text and "**1 failed**" in text
    )
    assert ("FlashInfer †" in text) == recorded
    assert (tmp_path / "figures" / "speedups.svg").exists()
    report.write_report(tmp_path, tmp_path)
    assert "".join(page.read_text() for page in pages) == text
