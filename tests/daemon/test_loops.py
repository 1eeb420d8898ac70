"""With --loops, a request crosses between threads at every step, and nothing else changes."""

import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import FaultyDaemon, eventually, frame
from tokens import INFER, create_cache, framed_step, mean_in, run_step

pytestmark = pytest.mark.concurrent


@pytest.fixture
def daemon():
    with FaultyDaemon("--loops", 3, "--poll-us", 20, "--transfer-timeout", "2s") as running:
        create_cache(running, "c", num_pages=512)
        yield running


def allowance(daemon):
    """Relative. A GPU that splits a context rounds each part, and the CPU is exact."""
    return 2**-10 if daemon.has_gpu() else 0


def holds_nothing(daemon):
    metrics = daemon.metrics()
    return metrics["attnd_connections"] == 1 and metrics["attnd_inflight_bytes"] == 0


def test_every_loop_serves_and_each_client_gets_its_own_answers(daemon):
    error = allowance(daemon)

    def converse(seq_id):
        with daemon.connect() as link:
            for length in range(40):
                link.send(
                    framed_step("c", seq_id, length, [seq_id])
                    + frame("GET", f"/v2/caches/c/sequences/{seq_id}")
                )
                assert mean_in(link.receive()) == pytest.approx(seq_id, rel=error, abs=0)
                assert link.receive().json()["lengths"] == [length + 1]

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(converse, range(9)))
    tasks = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    assert [(task / "comm").read_text() for task in tasks].count("attnd-network\n") == 3
    assert daemon.metrics()['attnd_requests_total{op="mla",code="ok"}'] == 360


def test_a_reply_orders_requests_on_different_connections(daemon):
    error = allowance(daemon)
    with daemon.connect() as a, daemon.connect() as b, daemon.connect() as c:
        for length in range(60):
            link = (a, b, c)[length % 3]
            link.send(framed_step("c", 1, length, [4]))
            assert mean_in(link.receive()) == pytest.approx(4, rel=error, abs=0)


def test_streams_large_json_and_errors_cross_over(daemon):
    data = np.random.default_rng(0).integers(0, 256, 9 << 20, dtype="u1")
    daemon.put_tensor("t", data)
    assert daemon.send("GET", "/v2/tensors/t/data").body == data.tobytes()
    daemon.request("POST", INFER, b"{".ljust(40000)).assert_error(400, "ends too early")
    daemon.request("POST", INFER, b'{"input": 1}').assert_error(400, "input")
    daemon.request("GET", "/missing").assert_error(404, "/missing")
    with daemon.connect() as gathered, daemon.connect() as streamed, daemon.connect() as broken:
        gathered.send(framed_step("c", 1, 0, [1])[:-1])
        streamed.send(frame("PUT", "/v2/tensors/u?datatype=UINT8&shape=2", b"xx")[:-1])
        broken.send(b"GET /v2 HTTP/1.1\r\nbroken\r\n\r\n")
        broken.socket.shutdown(socket.SHUT_WR)
        broken.receive().assert_error(400, "HTTP")
        for link in (gathered, streamed):
            link.receive().assert_error(408, "--transfer-timeout")
    eventually(lambda: holds_nothing(daemon))


def test_clients_may_leave_at_any_byte(daemon):
    daemon.put_tensor("t", np.zeros(6 << 20, "u1"))
    requests = [
        framed_step("c", 1, 0, [2]) * 3,
        frame("PUT", "/v2/tensors/u?datatype=UINT8&shape=100000", bytes(100000)),
        frame("GET", "/v2/tensors/t/data"),
        frame("POST", "/v2/repository/index", b"{}".ljust(20000)),
    ]

    def leave(seed):
        rng = random.Random(seed)
        request = rng.choice(requests)
        with daemon.connect() as link:
            link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", seed % 2, 0))
            link.send(request[: rng.randrange(2 * len(request))])
            if rng.random() < 0.5:
                assert run_step(daemon, "c", 2, 0, [3]) == 3

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(leave, range(300)))
    eventually(lambda: holds_nothing(daemon))


def test_stopping_finishes_the_requests_that_have_arrived(daemon):
    with daemon.connect() as idle, daemon.hold(framed_step("c", 1, 0, [5])) as held:
        daemon.process.terminate()
        eventually(lambda: daemon.request("GET", "/v2").status == 503)
        daemon.command("release")
        assert mean_in(held.receive()) == 5 and idle.is_closed_by_daemon()
    assert daemon.process.wait(20) == 0 and daemon.last_words()[0] == 0
