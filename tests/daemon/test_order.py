"""Requests take effect in the order of their arrival, also where the earlier is slow to decode."""

import contextlib
import json
import select
import signal
import socket

import numpy as np
import pytest
from harness import FaultyDaemon, encode_inference, eventually, frame
from tokens import INFER, create_cache, framed_step, mean_in, run_step

pytestmark = pytest.mark.concurrent

APPEND, SEQUENCE = "/v2/models/kv_append/infer", "/v2/caches/c/sequences/1"


@pytest.fixture
def daemon():
    """Sequence 1 holds a 2, and the resident rows a 4."""
    with FaultyDaemon() as running:
        create_cache(running, "c")
        run_step(running, "c", 1, 0, [2])
        running.put_tensor("ckv", np.full((1, 512), 4, "<f2"))
        running.put_tensor("kpe", np.zeros((1, 64), "<f2"))
        running.put_tensor("one", np.array([1], "<i8"))
        yield running


def append(padding=0, **parameters):
    """Writes the 4 behind the 2."""
    one = {"datatype": "INT64", "shape": [1], "data": [1]}
    inputs = {name: one for name in ("seq_ids", "start_pos") if f"bind.{name}" not in parameters}
    body, _ = encode_inference(inputs, {"cache": "c", "bind.ckv": "ckv", "bind.kpe": "kpe"} | parameters)
    return frame("POST", APPEND, body.ljust(padding))


def open_links(daemon, stack, requests):
    """Sends each request but for its last byte, and waits until the daemon has read that much."""
    links = [stack.enter_context(daemon.connect()) for _ in requests]
    for link, request in zip(links, requests, strict=True):
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        link.send(request[:-1])
    for _ in range(3):
        daemon.call("GET", "/v2/health/live")
    return links


@contextlib.contextmanager
def stopped(daemon):
    """What is sent meanwhile reaches the daemon in one iteration of its loop, in the order of sending."""
    daemon.process.send_signal(signal.SIGSTOP)
    with open(f"/proc/{daemon.process.pid}/stat", "rb", 0) as stat:
        eventually(lambda: stat.seek(0) or b") T " in stat.read())
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def arrive_in_order(daemon, *requests):
    with contextlib.ExitStack() as stack:
        links = open_links(daemon, stack, requests)
        with stopped(daemon):
            for link, request in zip(links, requests, strict=True):
                link.send(request[-1:])
        return [link.receive() for link in links]


SLOW_APPENDS = pytest.mark.parametrize(
    "slow", [append(40000), append(**{"bind.seq_ids": "one"})], ids=["large JSON", "resident indices"]
)


@SLOW_APPENDS
def test_later_requests_on_the_sequence_wait(daemon, slow):
    first, second, described = arrive_in_order(
        daemon, slow, framed_step("c", 1, 2, [9]), frame("GET", SEQUENCE)
    )
    assert first.status == 200 and mean_in(second) == 5 and described.json()["lengths"] == [3]


@SLOW_APPENDS
@pytest.mark.parametrize(
    "later",
    [
        frame("DELETE", "/v2/caches/c"),
        frame("DELETE", SEQUENCE),
        frame("DELETE", "/v2/tensors/ckv"),
        frame("PUT", "/v2/tensors/ckv?datatype=UINT8&shape=1", b"x"),
    ],
    ids=["cache", "sequence", "tensor", "replacement"],
)
def test_an_earlier_request_sees_what_a_later_one_removes(daemon, slow, later):
    first, second = arrive_in_order(daemon, slow, later)
    assert (first.status, second.status) == (200, 200), first.body


def test_a_timeout_counts_from_arrival(daemon):
    daemon.request("POST", APPEND, append(8 << 20, timeout=100).partition(b"\r\n\r\n")[2]).assert_error(504)
    assert daemon.call("GET", SEQUENCE)["lengths"] == [1]


def test_a_large_management_request_keeps_its_place(daemon):
    fork = frame("POST", f"{SEQUENCE}/fork", json.dumps({"to": 2}).encode().ljust(40000))
    forked, _, read = arrive_in_order(daemon, fork, append(), framed_step("c", 2))
    assert forked.json()["lengths"] == [1] and mean_in(read) == 2


@pytest.mark.parametrize(
    "failing",
    [
        frame("POST", INFER, b"{".ljust(40000)),
        frame("POST", f"{SEQUENCE}/fork", b"[" + b"0," * 40000 + b"0]"),
        append(40000, cache="missing"),
        append(**{"bind.seq_ids": "one", "layer": 5}),
    ],
    ids=["bad JSON", "endless JSON", "unknown cache", "bad layer"],
)
def test_a_refused_request_holds_up_nobody(daemon, failing):
    first, _, read = arrive_in_order(daemon, failing, append(40000), framed_step("c", 1))
    assert first.status in (400, 404) and mean_in(read) == 3


@SLOW_APPENDS
def test_clients_that_leave_the_arrival_order_hold_up_nobody(daemon, slow):
    requests = [slow, slow, frame("GET", SEQUENCE), framed_step("c", 1, 1, [8])]
    with contextlib.ExitStack() as stack:
        links = open_links(daemon, stack, requests)
        with stopped(daemon):
            for link, request in zip(links, requests, strict=True):
                link.send(request[-1:])
            for link in links[:-1]:
                link.close()
        assert mean_in(links[-1].receive()) == 5
    assert run_step(daemon, "c", 1) == 5


def test_resident_indices_hold_up_only_their_own_cache(daemon):
    """The fetch of the indices waits for the task thread, which is stuck."""
    create_cache(daemon, "other")
    with daemon.hold(frame("PUT", "/v2/tensors/slow?datatype=FP16&shape=8&fill=normal")) as stuck:
        with contextlib.ExitStack() as stack:
            requests = [append(**{"bind.seq_ids": "one"}), frame("GET", SEQUENCE)]
            first, second = links = open_links(daemon, stack, requests)
            with stopped(daemon):
                for link, request in zip(links, requests, strict=True):
                    link.send(request[-1:])
            assert len(daemon.call("GET", "/v2/caches")["caches"]) == 2
            daemon.request("GET", "/v2/caches/other/sequences/1").assert_error(404)
            daemon.call("DELETE", "/v2/tensors/ckv")
            assert not select.select([link.socket for link in links], [], [], 0)[0]
            daemon.command("release")
            assert first.receive().status == 200 and second.receive().json()["lengths"] == [2]
        assert stuck.receive().status == 200
