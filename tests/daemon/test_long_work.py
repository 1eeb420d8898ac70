"""Long work stops when nobody wants it and shares its worker, and no request holds up the loop."""

import json
import socket
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from harness import Daemon, encode_inference, eventually, frame, refused

GQA = {"kind": "gqa", "datatype": "BF16", "page_size": 1, "num_kv_heads": 1, "head_dim": 32}


def fill(daemon, name, *shape, datatype="BF16", seed=0):
    sides = ",".join(map(str, shape))
    daemon.call("PUT", f"/v2/tensors/{name}?datatype={datatype}&shape={sides}&fill=normal&seed={seed}")


def bound(**names):
    return {f"bind.{slot}": name for slot, name in names.items()}


def framed(op, inputs, parameters):
    return frame("POST", f"/v2/models/{op}/infer", *encode_inference(inputs, parameters))


def start(daemon, request):
    """Sends a request, and returns a connection that resets when it is closed."""
    running = daemon.metrics()["attnd_running_jobs"]
    link = daemon.connect()
    link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    link.send(request)
    eventually(lambda: daemon.metrics()["attnd_running_jobs"] > running)
    return link


def long_request(daemon, op):
    """A small request for many seconds of work, and for minutes of it on a CPU."""
    rows = 1 << (23 if daemon.has_gpu() else 18)
    if op in ("prefill", "paged_attention"):
        fill(daemon, "long", rows, 1, 32)
        tensors = bound(q="long", k="long", v="long", o="o")
        if op == "prefill":
            return framed(op, {}, tensors)
        daemon.call("PUT", "/v2/caches/long", GQA | {"num_pages": rows // 64, "page_size": 64})
        return framed(op, {"seq_ids": [1], "start_pos": [0]}, tensors | {"cache": "long", "causal": False})
    rows //= 2
    fill(daemon, "qkv", rows, 3, 1, 32)
    if op == "fmha_fwd":
        return framed(op, {"cu_seqlens": [0, rows]}, bound(qkv="qkv", o="o", lse="lse"))
    fill(daemon, "rows", rows, 1, 32)
    fill(daemon, "sums", rows, 1, datatype="FP32")
    return framed(op, {"cu_seqlens": [0, rows]}, bound(qkv="qkv", o="rows", do="rows", lse="sums", dqkv="o"))


@pytest.mark.parametrize("op", ["prefill", "paged_attention", "fmha_fwd", "fmha_bwd"])
def test_long_work_stops_when_its_client_leaves(op):
    with Daemon() as daemon:
        start(daemon, long_request(daemon, op)).close()
        eventually(lambda: daemon.metrics()["attnd_running_jobs"] == 0, 10)
        with refused(404):
            daemon.call("GET", "/v2/tensors/o")
        if op == "paged_attention":  # its rows count wholly or not at all
            cache = daemon.call("GET", "/v2/caches/long")
            assert cache["free_pages"] == (0 if cache["num_sequences"] else cache["num_pages"])


@pytest.mark.parametrize("workers", [1, 2])
def test_long_jobs_share_the_worker_and_get_the_same_results(workers):
    with Daemon("--workers", workers) as daemon:
        fill(daemon, "medium", 1 << (17 if daemon.has_gpu() else 13), 1, 32, seed=1)
        medium = "prefill", {}, bound(q="medium", k="medium", v="medium")
        alone = daemon.infer(*medium).tensors()["o"]
        request = long_request(daemon, "prefill")
        with start(daemon, request), start(daemon, request):
            assert np.array_equal(daemon.infer(*medium).tensors()["o"], alone)
            assert daemon.metrics()["attnd_running_jobs"] == 2


def test_a_job_waits_for_the_memory_of_a_paused_one():
    with Daemon("--device", "cpu", "--memory-limit", "48M") as daemon:
        fill(daemon, "medium", 1 << 13, 1, 32)
        long = start(daemon, long_request(daemon, "prefill"))
        eventually(lambda: daemon.metrics()["attnd_memory_used_bytes"] > 32 << 20)
        metrics = daemon.metrics()
        free = int(metrics["attnd_memory_limit_bytes"] - metrics["attnd_memory_used_bytes"])
        daemon.put_tensor("rest", np.zeros(free - 1000, "u1"))
        with daemon.connect() as link:
            link.send(framed("prefill", {}, bound(q="medium", k="medium", v="medium", o="kept")))
            time.sleep(0.5)
            long.close()
            assert link.receive().status == 200


def test_stopping_ends_long_work_and_saves(tmp_path):
    with (
        Daemon("--state-dir", tmp_path, "--drain-timeout", "100ms") as daemon,
        start(daemon, long_request(daemon, "paged_attention")),
    ):
        daemon.process.terminate()
        assert daemon.process.wait(20) == 0
    with Daemon("--state-dir", tmp_path) as daemon:
        assert daemon.call("GET", "/v2/caches/long/sequences")["seq_ids"] == [1]


def test_a_fill_lets_other_tasks_pass_and_stops_when_its_client_leaves():
    with Daemon("--device", "cpu", "--memory-limit", "9G") as daemon:
        used = daemon.metrics()["attnd_memory_used_bytes"]
        with start(daemon, frame("PUT", f"/v2/tensors/big?datatype=FP8_E4M3&shape={1 << 32}&fill=normal")):
            daemon.put_tensor("small", np.ones(4, "<f4"))
        eventually(lambda: daemon.metrics()["attnd_memory_used_bytes"] < used + 1000, 5)
        assert [tensor["name"] for tensor in daemon.call("GET", "/v2/tensors")["tensors"]] == ["small"]


def test_a_fill_is_one_stream_across_its_slices(daemon):
    count = (256 if daemon.has_gpu() else 2) * (1 << 18) + 500
    fill(daemon, "stream", count, datatype="FP32", seed=5)
    got = np.frombuffer(daemon.send("GET", "/v2/tensors/stream/data").body, "<f4")[-1000:]

    def mix(x):
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    places = np.arange(count - 999, count + 1, dtype="u8")
    bits = mix(mix(np.array([5], "u8")) + places * np.uint64(0x9E3779B97F4A7C15))
    sums = bits.view("<u2").reshape(-1, 4).sum(1).astype("f4") - 2 * 0xFFFF
    assert np.allclose(got, sums * 1.7320508 / 65536, rtol=1e-6)


def test_ops_without_a_plan_are_right_in_slices(daemon):
    """These tensors take long enough to copy that their requests are sliced."""
    rng = np.random.default_rng(0)
    scale = 1 if daemon.has_gpu() else 6
    mixed = rng.integers(0, 1 << 14, (scale * 10007, 1536), "<u2").view("<f2")
    heads = {
        "num_q_heads": 1,
        "num_k_heads": 1,
        "num_v_heads": 4,
        "head_q": 256,
        "head_k": 256,
        "head_v": 256,
    }
    split = daemon.infer("qkv_split", {"mixed_qkv": mixed}, heads).tensors()
    assert np.array_equal(np.hstack([split[name].reshape(len(mixed), -1) for name in "qkv"]), mixed)

    parts = mixed[: 2 * (len(mixed) // 2)].reshape(2, -1, 6, 256)
    chosen = rng.integers(0, 2, parts.shape[1:3])
    lse = np.where(np.arange(2)[:, None, None] == chosen, 1, -np.inf).astype("<f4")
    twice = {"o_parts": np.concatenate([parts, parts], 1), "lse_parts": np.concatenate([lse, lse], 1)}
    merged = daemon.infer("merge_states", twice).tensors()["o"][parts.shape[1] :]
    assert np.array_equal(merged, np.where(chosen[..., None], parts[1], parts[0]))


def test_a_windowed_decode_of_a_long_context_is_a_short_job():
    with Daemon("--device", "cpu") as daemon:
        fill(daemon, "rows", 1 << 20, 1, 32)
        daemon.call("PUT", "/v2/caches/c", GQA | {"num_pages": 1 << 12, "page_size": 256})
        daemon.infer(
            "kv_append", {"seq_ids": [0], "start_pos": [0]}, bound(k="rows", v="rows") | {"cache": "c"}
        )
        for fork in range(1, 200):
            daemon.call("POST", "/v2/caches/c/sequences/0/fork", {"to": fork})
        inputs = {"q": ("BF16", np.zeros((200, 1, 32), "<u2")), "seq_ids": list(range(200))}
        before = cpu_s(daemon, "attnd-bulk")
        for _ in range(20):
            daemon.infer("paged_attention", inputs, {"cache": "c", "window_left": 16})
        assert cpu_s(daemon, "attnd-bulk") == before


def cpu_s(daemon, name=None):
    """The time that the threads of this name have run; by default the loop's."""
    tasks = Path(f"/proc/{daemon.process.pid}/task")
    threads = [task for task in tasks.iterdir() if (task / "comm").read_text().strip() == name]
    assert threads or not name
    ticks = 0
    for thread in threads or [tasks / str(daemon.process.pid)]:
        ticks += sum(map(int, (thread / "stat").read_text().rpartition(")")[2].split()[11:13]))
    return ticks / 100


def append_to_each(daemon, ids, start_pos=0):
    inputs = {"seq_ids": np.asarray(ids, "<i8"), "start_pos": np.zeros(len(ids), "<i8") + start_pos}
    return framed("kv_append", inputs, bound(k="rows", v="rows") | {"cache": "c"})


def test_a_batch_of_a_million_sequences_does_not_hold_the_loop():
    count = 1 << 20
    with Daemon("--poll-us", 0) as daemon, daemon.connect() as link, daemon.connect() as probe:
        fill(daemon, "rows", count, 1, 32)
        daemon.call("PUT", "/v2/caches/c", GQA | {"num_pages": count})
        link.send(append_to_each(daemon, np.arange(count)))
        seen = set()
        while count not in seen:
            seen.add(probe.ask("GET", "/v2/caches/c").json()["num_sequences"])
        assert link.receive().status == 200
        assert len(seen) > 16, "the loop answered others while it committed"

        began = cpu_s(daemon)
        for page in range(100):
            listed = probe.ask("GET", f"/v2/caches/c/sequences?after={page * 9999}").json()
            assert listed["seq_ids"] == list(range(page * 9999 + 1, page * 9999 + 1001))
        assert cpu_s(daemon) - began < 0.3, "a page of the list does not visit every sequence"


def test_a_huge_batch_is_all_or_nothing_and_keeps_its_place(daemon):
    count = 30000
    fill(daemon, "rows", count, 1, 32)
    daemon.call("PUT", "/v2/caches/c", GQA | {"num_pages": 2 * count})
    ids, gap = np.arange(count), np.arange(count) == count - 2
    with daemon.connect() as link:
        link.send(append_to_each(daemon, ids, gap))
        link.receive().assert_error(409, code="context_gap", seq_ids=[count - 2])
        link.send(append_to_each(daemon, np.append(ids[:-1], 5)))
        link.receive().assert_error(400, "twice", seq_ids=[5])
        assert daemon.call("GET", "/v2/caches/c")["free_pages"] == 2 * count

        link.send(append_to_each(daemon, ids))
        eventually(lambda: daemon.call("GET", "/v2/caches/c")["free_pages"] < 2 * count)
        forked = daemon.send("POST", f"/v2/caches/c/sequences/{count - 1}/fork", {"to": count})
        assert json.loads(forked.body)["lengths"] == [1] and link.receive().status == 200
