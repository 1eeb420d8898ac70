"""Stopping, a device that fails, and memory that runs out."""

import http.client
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from files import pack, unpack
from harness import BINARY, Daemon, FaultyDaemon, encode_inference, eventually, frame
from samples import OPS, SMALL_CACHE, normal, small_request
from tokens import INFER, create_cache, framed_step, mean_in, run_step, step


def is_draining(daemon):
    return daemon.request("GET", "/v2/health/ready").status == 503


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.concurrent
def test_a_signal_finishes_what_has_arrived_and_admits_no_more(number):
    with FaultyDaemon("--workers", 1) as daemon:
        create_cache(daemon, "c")
        with (
            daemon.hold(framed_step("c", 0, 0, [1])) as running,
            daemon.connect() as waiting,
            daemon.connect() as late,
            daemon.connect() as idle,
        ):
            waiting.send(framed_step("c", 0, 1, [3]))
            late.send(framed_step("c", 1, 0, [1])[:-1])
            eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 1)
            daemon.process.send_signal(number)
            eventually(lambda: is_draining(daemon))
            assert daemon.call("GET", "/v2/health/live")["live"]
            daemon.request("GET", "/v2/caches").assert_error(503, "stopping")
            late.send(b"\0")
            late.receive().assert_error(503, "stopping")

            daemon.command("release")
            assert mean_in(running.receive()) == 1
            reply = waiting.receive()
            assert mean_in(reply) == 2 and reply.headers["Connection"] == "close"
            assert idle.is_closed_by_daemon()
        assert daemon.process.wait(20) == 0 and daemon.last_words()[0] == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_slow_start(tmp_path, number):
    os.mkfifo(tmp_path / "key")
    with Daemon("--api-key-file", tmp_path / "key", wait=False) as daemon, open(tmp_path / "key", "w"):
        daemon.process.send_signal(number)
        assert daemon.process.wait(20) == 0


@pytest.mark.parametrize(("timeout", "signals"), [("200ms", 1), ("5m", 2)])
def test_a_client_that_never_reads_cannot_keep_the_daemon_from_stopping(timeout, signals):
    with FaultyDaemon("--drain-timeout", timeout) as daemon, daemon.connect() as link:
        daemon.call("PUT", "/v2/tensors/big?datatype=FP16&shape=32,1048576&fill=normal")
        link.send(frame("GET", "/v2/tensors/big/data"))
        link.stream.peek()
        if signals == 2:
            daemon.process.terminate()
            eventually(lambda: is_draining(daemon))
        assert daemon.stop() == 0 and "unfinished" in daemon.log()


@pytest.mark.parametrize(("command", "cause"), [("break", "injected"), ("hold", "has not ended")])
def test_a_lost_device_fails_every_request_and_the_daemon(tmp_path, command, cause):
    with FaultyDaemon("--workers", 1, "--launch-timeout", 2, "--state-dir", tmp_path) as daemon:
        create_cache(daemon, "c")
        assert run_step(daemon, "c", 0, 0, [1]) == 1
        with (
            daemon.hold(framed_step("c", 0, 1, [1])) as running,
            daemon.connect() as waiting,
            daemon.connect() as live,
            daemon.connect() as ready,
        ):
            waiting.send(framed_step("c", 1, 0, [1]))
            daemon.command(command)
            for link in (running, waiting):
                link.receive().assert_error(500, cause, code="device_error")
            live.ask("GET", "/v2/health/live").assert_error(500, cause)
            ready.ask("GET", "/v2/health/ready").assert_error(500, cause)
        assert daemon.process.wait(20) == 1 and cause in daemon.log()
    with Daemon("--state-dir", tmp_path) as restarted:
        assert restarted.call("GET", "/v2/caches") == {"caches": []}


def test_the_shipped_daemon_has_no_way_to_inject_faults():
    assert b"FAIL_ALLOCATION" not in BINARY.read_bytes()


def as_json(**fields):
    return json.dumps(fields).encode()


CACHE = as_json(kind="mla", datatype="FP16", num_pages=8, page_size=4)
SMALL = "--device=cpu", "--workers=1", "--memory-limit=64M"  # quick to start, also under a sanitizer
SEQUENCES = "/v2/caches/c/sequences"

# Several of these fail if they take effect twice, so a refusal that changed anything shows.
TOUR = [
    ("PUT", "/v2/caches/c", CACHE + b" " * 20000),
    ("POST", INFER, *step("c", 1, 0, [2, 4, 6, 8, 10])),
    ("POST", f"{SEQUENCES}/1/fork", as_json(to=2)),
    ("POST", INFER, *step("c", 2, 5, [18], heads=128)),
    ("POST", f"{SEQUENCES}/1/truncate", as_json(length=2)),
    ("POST", INFER, *step("c", 1, binary_data_output=False)),
    ("GET", f"{SEQUENCES}/2/kv"),
    ("DELETE", f"{SEQUENCES}/1"),
    ("GET", SEQUENCES),
    ("PUT", "/v2/tensors/t?datatype=INT32&shape=3", np.arange(3, dtype="<i4").tobytes()),
    ("GET", "/v2/tensors/t/data"),
    ("DELETE", "/v2/tensors/t"),
    ("GET", "/v2/trace?seconds=0"),
    ("GET", "/metrics"),
    ("GET", "/openapi.json"),
]


def ask_twice_if_refused(daemon, request):
    try:
        reply = daemon.request(*request)
        if reply.status == 200:
            return reply
        reply.assert_error(507, code="out_of_memory")
    except (ConnectionError, http.client.IncompleteRead):
        assert daemon.process.poll() is None, "the daemon died"
    return daemon.send(*request)


def test_each_allocation_may_fail_in_turn():
    failed_starts = 0
    for nth in itertools.count(1):
        with FaultyDaemon(*SMALL, env={"FAIL_ALLOCATION": str(nth)}, wait=False) as daemon:
            if not daemon.wait_until_listening():
                assert daemon.process.wait() == 1 and "memory" in daemon.log(), nth
                assert daemon.last_words() == (0, False), nth
                failed_starts += 1
                continue
            replies = [ask_twice_if_refused(daemon, request) for request in TOUR]
            assert [mean_in(replies[1]), mean_in(replies[3])] == [6, 8], nth
            assert set(replies[5].json()["outputs"][0]["data"]) == {3}, nth
            assert replies[8].json()["seq_ids"] == [2] and replies[10].body == TOUR[9][2], nth
            assert b'attnd_cache_free_pages{cache="c"} 6\n' in replies[13].body, nth
        if daemon.is_unreached:
            break
    assert failed_starts > 5 and nth > failed_starts + 30


def test_each_allocation_for_files_and_ops_may_fail_in_turn(tmp_path):
    saved, state = Path(__file__).parent / "data" / "version-1.state", tmp_path / "caches.state"
    experts = {f"experts.{at}.down_proj.weight": normal(2, 2) for at in range(2)}
    (tmp_path / "shard.safetensors").write_bytes(pack(experts, format="pt"))
    (tmp_path / "index.json").write_bytes(as_json(weight_map=dict.fromkeys(experts, "shard.safetensors")))
    rows = pack({"layers.0.k": normal(5, 2, 32), "layers.0.v": normal(5, 2, 32)})
    tour = [
        ("PUT", "/v2/caches/small", as_json(**SMALL_CACHE)),
        ("PUT", "/v2/caches/small/sequences/9/kv", rows),
        ("POST", "/v2/tensors", pack(experts)),
        (
            "POST",
            "/v2/tensors/s/stack",
            as_json(parts=["experts.{}.down_proj.weight"], count=2, delete_parts=True),
        ),
        *[("POST", f"/v2/models/{op}/infer", *encode_inference(*small_request(op))) for op in OPS],
        ("GET", "/v2/tensors/s/data"),
        ("GET", "/v2/tensors/experts.w_down/data"),
        ("GET", "/v2/caches/small/sequences/9/kv"),
    ]
    flags = [*SMALL, f"--state-dir={tmp_path}", f"--weights={tmp_path}/index.json"]
    for nth in itertools.count(1):
        shutil.copy(saved, state)
        with FaultyDaemon(
            *flags, "--stack-experts=all", env={"FAIL_ALLOCATION": str(nth)}, wait=False
        ) as daemon:
            if not daemon.wait_until_listening():
                assert daemon.process.wait() == 1 and daemon.last_words() == (0, False), nth
                assert "memory" in daemon.log() and state.read_bytes() == saved.read_bytes(), nth
                continue
            *_, stacked, loaded, exported = [ask_twice_if_refused(daemon, request).body for request in tour]
            assert stacked == loaded and pack(unpack(exported)[0]) == rows, nth
            assert daemon.stop() == 0 and state.exists(), f"{nth}: a save allocates nothing"
            if daemon.is_unreached:
                break
