"""Sequences and their page lists are counted, on the host and on the device, and give their memory back."""

import numpy as np
import pytest
from harness import Daemon, eventually, refused

TOKENS = 1 << 17
GQA = {"kind": "gqa", "datatype": "BF16", "page_size": 1, "num_kv_heads": 1, "head_dim": 32}
USED = "attnd_sequence_memory_used_bytes"


@pytest.fixture
def daemon(tmp_path):
    """The cache c holds the sequence 0, whose page list takes half a MiB."""
    with Daemon("--memory-limit", "256M", "--sequence-memory", "32M", "--state-dir", tmp_path) as daemon:
        daemon.call("PUT", "/v2/caches/c", GQA | {"num_pages": TOKENS})
        daemon.call("PUT", f"/v2/tensors/rows?datatype=BF16&shape={TOKENS},1,32&fill=normal")
        rows = {"cache": "c", "bind.k": "rows", "bind.v": "rows"}
        daemon.infer("kv_append", {"seq_ids": [0], "start_pos": [0]}, rows)
        yield daemon


def fork(daemon, ids, **fields):
    for to in ids:
        daemon.call("POST", "/v2/caches/c/sequences/0/fork", {"to": to} | fields)


def decode(daemon, ids):
    inputs = {"q": ("BF16", np.zeros((len(ids), 1, 32), "<u2")), "seq_ids": list(ids)}
    return daemon.infer("paged_attention", inputs, {"cache": "c", "window_left": 3}).tensors()["o"]


def test_a_short_fork_and_a_cut_sequence_are_small(daemon):
    before = daemon.metrics()[USED]
    fork(daemon, range(1, 101), length=16)
    assert daemon.metrics()[USED] - before < 100 * 1000
    daemon.call("POST", "/v2/caches/c/sequences/0/truncate", {"length": 16})
    assert daemon.metrics()[USED] < 101 * 1000
    daemon.call("DELETE", "/v2/caches/c")
    eventually(lambda: daemon.metrics()[USED] == 0)


def test_the_limit_refuses_sequences_and_never_a_saved_state(daemon, tmp_path):
    fork(daemon, range(1, 63))
    with refused(507, "--sequence-memory", code="out_of_memory"):
        fork(daemon, [63])
    daemon.call("DELETE", "/v2/caches/c/sequences/1")
    fork(daemon, [63])
    assert daemon.stop() == 0
    with Daemon("--sequence-memory", "1M", "--state-dir", tmp_path) as restarted:
        assert restarted.call("GET", "/v2/caches/c")["num_sequences"] == 63


def test_a_large_device_table_is_given_back(daemon):
    fork(daemon, range(1, 60))
    before = daemon.metrics()["attnd_memory_used_bytes"]
    assert (decode(daemon, range(60)) == decode(daemon, [0])).all()
    assert daemon.metrics()["attnd_memory_used_bytes"] == before


def test_a_decode_gets_its_table_when_memory_is_full(daemon):
    fork(daemon, range(1, 12))
    metrics = daemon.metrics()
    free = int(metrics["attnd_memory_limit_bytes"] - metrics["attnd_memory_used_bytes"])
    daemon.call("PUT", f"/v2/tensors/rest?datatype=FP8_E4M3&shape={free}&fill=normal")
    assert (decode(daemon, range(12)) == decode(daemon, [0])).all()
