"""The side-by-side runner in bench/peers, as far as it goes without a GPU."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.peers import delta, steps
from bench.peers.case import Target
from bench.peers.results import RECORDED_DEVICE, Result, Run, load_tables, recorded_rows
from bench.peers.suites import SUITES, sweep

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


@pytest.mark.parametrize(
    "features", [{}, {"shared": 32}, {"slope": 0.05}, {"kv_dtype": torch.float8_e4m3fn}], ids=str
)
def test_a_step_accepts_our_result_and_refuses_a_wrong_one(device, features):
    step = steps.Step([(1, 40), (5, 333), (70, 70)], heads=4, kv_heads=2, **features)
    trial = steps.trial(Target(device), step)
    o = trial.ours()
    assert trial.wrongness(o) < 1 < trial.wrongness(o.roll(1, 0))
    for prepare in trial.peers.values():
        prepare()  # raises if its result is wrong


def test_a_sweep_follows_its_seed_and_keeps_within_its_limits():
    assert list(map(str, sweep(1))) == list(map(str, sweep(1)))
    assert [case.shape["Keys"] for case in sweep(1)] != [case.shape["Keys"] for case in sweep(2)]
    rng = random.Random(1)
    for kind in steps.KINDS * 200:
        step = steps.random_step(rng, kind)
        assert step.heads % step.kv_heads == 0 and step.sequences
        assert all(1 <= new <= length <= steps.LONGEST for new, length in step.sequences)
        assert 4 * step.kv_heads * step.dim * sum(length for _, length in step.sequences) <= 2 << 30


def test_the_report_plots_the_sweep_and_names_its_worst_step(tmp_path):
    report = pytest.importorskip("bench.peers.report", reason="needs matplotlib")
    cases = list(sweep(3, 3))
    results = [
        Result("sweep", case.shape, cold_us={"attnd": us, "attnd device": us + 4, "FA3": 100})
        for case, us in zip(cases, [50, 200, 12.5], strict=True)
    ]
    Run("a card", "PyTorch", "today", {}, results).save(tmp_path / "sweep.json")
    (tmp_path / "performance.md").write_text("<!-- results: verdict sweep -->\n<!-- end -->\n")
    report.write_report(tmp_path, tmp_path)
    text = (tmp_path / "performance.md").read_text()
    assert "2.00 in the mean, with 1 more than 5% slower" in text and "worst is 0.50 (Step 3.1," in text
    assert "adds a median 4.0 µs, and stays within 3 µs or 5% in 1 of 3" in text
    assert "Worst: Step 3.1," in (tmp_path / "figures" / "sweep.svg").read_text()


def test_the_delta_trials_pass_their_own_checks():
    on = Target("cpu")
    for trial in (
        delta.in_slots(on, 2, 150, (1, 2)),
        delta.in_slots(on, 2, 3, (2, 2), per_channel=True),
        delta.in_pages(on, 9, (1, 2)),
    ):
        o = trial.ours()
        assert trial.wrongness(o) <= 1 < trial.wrongness(o.roll(1, 0))
