"""`attnd profile`, and the traces that it writes."""

import os
import re
import subprocess

import pytest
from harness import BINARY, skip_on_cpu
from traces import Slice, read_trace

MLA_EVENTS = {
    "issue-load-q",
    "issue-load-kv",
    "write-o",
    "softmax-update",
    "gemm-qk",
    "gemm-pv",
    "rescale-o",
    "write-p-smem",
    "split-k",
}


def profile(folder, command):
    return subprocess.run([BINARY, "profile", *command.split()], cwd=folder, capture_output=True, text=True)


def recorded(folder, command, name):
    done = profile(folder, command)
    if "only sm90 kernels" in done.stderr:
        if "runs the cpu family" in done.stderr:
            skip_on_cpu(subprocess.run([BINARY, "info"], capture_output=True, text=True).stdout, "no GPU")
        pytest.skip("the GPU is not a Hopper")
    assert done.returncode == 0, done.stderr
    return done.stdout, read_trace((folder / name).read_bytes())


def test_a_trace_has_a_group_for_each_sm_and_a_track_for_each_warp_group(tmp_path):
    sample, program = tmp_path / "sample", BINARY.parent / "tests" / "test_device_profile"
    if not program.exists():
        pytest.skip("the unit tests are not built")
    subprocess.run([program], env=os.environ | {"SAMPLE_TRACE": str(sample)}, check=True)
    tracks, top = read_trace(sample.read_bytes()), "sample (4 records dropped)"
    assert list(tracks) == [(top,)] + [
        (top, sm, *group) for sm in ("SM 5", "SM 131") for group in [(), ("warp group 0",), ("warp group 1",)]
    ]
    assert tracks[top, "SM 5", "warp group 1"] == [
        Slice("block 0", 0, 1000),
        Slice("gemm-qk", 100, 400),
        Slice("softmax-update", 200, 700),
        Slice("block 2", 1000, 2000),
        Slice("gemm-qk", 1100, 1400),
        Slice("softmax-update", 1200, 1700),
    ]
    assert tracks[top, "SM 131", "warp group 0"][-1] == Slice("dropped", 500, 1000, "4 records")


@pytest.mark.parametrize(
    "command, events",
    [
        ("mla --batch-size 64 --seq-len 1024 --num-heads 128", MLA_EVENTS - {"split-k"}),
        ("mla --batch-size 2 --seq-len 8192", {"split-k"}),
        ("mla --seq-len 4096 --num-heads 16 --dtype BF16 --topk 2048 --row-bytes 656", {"gemm-pv"}),
        ("prefill --batch-size 2 --seq-len 1024", {"gemm-qk", "gemm-pv", "softmax-update", "wait-full"}),
        ("gemm", {"issue-load-tile", "wait-full", "gemm"}),
        ("delta --batch-size 4 --seq-len 512", {"convolve", "gemm-qk", "invert", "scan"}),
    ],
)
def test_each_kernel_records_its_events(tmp_path, command, events):
    printed, tracks = recorded(tmp_path, command, f"{command.split()[0]}.perfetto-trace")
    assert events <= {each.name for slices in tracks.values() for each in slices}
    assert all(event in printed for event in events)
    assert "dropped" not in printed
    profiled_us = float(re.search(r"([\d.]+) us when profiled", printed)[1])
    assert 0.3 < max(each.end_ns for slices in tracks.values() for each in slices) / 1e3 / profiled_us < 1.3


def test_a_full_buffer_says_what_it_dropped_and_what_would_do(tmp_path):
    printed, tracks = recorded(tmp_path, "mla --profiler-buffer-size 64K --output=t", "t")
    dropped = sum(
        int(each.detail.split()[0]) for slices in tracks.values() for each in slices if each.name == "dropped"
    )
    assert f"{dropped} records were dropped" in printed
    advice = re.search(r"--profiler-buffer-size \d+K", printed)[0]
    assert "dropped" not in recorded(tmp_path, f"mla {advice}", "mla.perfetto-trace")[0]


@pytest.mark.parametrize(
    "command, status, message",
    [
        ("", 2, "usage: attnd profile"),
        ("split", 2, '"split" cannot be profiled; use mla, prefill, gemm or delta'),
        ("mla --profiler-buffer-size lots", 2, '--profiler-buffer-size is "lots"'),
        ("mla --output", 2, "--output is empty"),
        ("mla --num-heads 129", 2, '--num-heads is "129"; use 1 to 128'),
        ("mla --seq-len 64,128", 2, "select 2 cases"),
        ("mla --json", 2, "attnd bench alone"),
        ("mla --device cpu", 1, "only sm90 kernels record events"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path, command, status, message):
    done = profile(tmp_path, command)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
