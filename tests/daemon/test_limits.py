"""Each limit answers quickly and clearly, and the daemon goes on serving."""

import contextlib
import resource
import select
import time

import numpy as np
import pytest
from harness import Daemon, FaultyDaemon, eventually, frame, refused
from tokens import INFER, create_cache, framed_step, mean_in, run_step, step


@pytest.fixture(scope="module")
def impatient():
    with Daemon("--header-timeout=800ms", "--transfer-timeout=800ms", "--idle-timeout=1.5") as running:
        yield running


def wait_until_nothing_is_held(daemon):
    eventually(lambda: daemon.metrics()["attnd_inflight_bytes"] == 0)


def test_headers_may_have_16_kib(daemon):
    room = 16384 - len(frame("GET", "/v2", headers={"X": ""}))
    assert daemon.request("GET", "/v2", headers={"X": "x" * room}).status == 200
    daemon.request("GET", "/v2", headers={"X": "x" * (room + 1)}).assert_error(431, "16384", code="too_large")
    assert daemon.request("GET", "/" + "x" * 20000).status == 431


def test_chunk_framing_cannot_go_on_for_ever(daemon):
    headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
    for body in (b"1;" + b"x" * 300000, b"0\r\n" + b"X: y\r\n" * 50000):
        daemon.request("POST", "/v2/repository/index", body, headers).assert_error(413, "16384")


def test_json_may_have_8_mib(daemon):
    daemon.send("POST", "/v2/repository/index", b"{}".ljust(8 << 20))
    for path, headers in (
        ("/v2/repository/index", {}),
        (INFER, {}),
        (INFER, {"Inference-Header-Content-Length": 9 << 20}),
    ):
        daemon.request("POST", path, b"", {"Content-Length": 9 << 20} | headers).assert_error(413, "JSON")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_max_body_is_exact(is_chunked):
    def send(body, headers):
        if is_chunked:
            headers = headers | {"Content-Length": None, "Transfer-Encoding": "chunked"}
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        return daemon.request("POST", INFER, body, headers)

    body, headers = step("c", 1, 0, [5] * 60, heads=4)
    with Daemon("--max-body", len(body)) as daemon:
        create_cache(daemon, "c")
        assert mean_in(send(body, headers)) == 5
        send(body + b" ", headers).assert_error(413, "--max-body", str(len(body)))
        daemon.put_tensor("larger", np.zeros(2 * len(body), "u1"))


def test_max_inflight_refuses_until_there_is_room():
    request = framed_step("c", 1, 0, [3] * 4, heads=64)
    with Daemon("--max-inflight", "1MiB") as daemon, contextlib.ExitStack() as stack:
        create_cache(daemon, "c")
        daemon.request("POST", INFER, *step("c", 1, 0, [3] * 16, heads=64)).assert_error(
            413, "--max-inflight"
        )
        slow = [stack.enter_context(daemon.connect()) for _ in range(3)]
        for link in slow:
            link.send(request[:-1])
        eventually(lambda: daemon.metrics()["attnd_inflight_bytes"] > 2.9 * len(request))
        reply = daemon.request("POST", INFER, *step("c", 1, 0, [3] * 4, heads=64))
        reply.assert_error(503, "--max-inflight", code="overloaded")
        assert reply.headers["Retry-After"] == "1"
        stack.close()
        wait_until_nothing_is_held(daemon)
        assert run_step(daemon, "c", 1, 0, [3] * 4, heads=64) == 3


def test_a_client_that_does_not_read_holds_one_reply(daemon):
    daemon.call("PUT", "/v2/tensors/big?datatype=FP16&shape=32,1048576&fill=normal")
    with daemon.connect() as link:
        link.socket.setblocking(False)
        while select.select([], [link.socket], [], 0.3)[1]:
            link.socket.send(frame("GET", "/v2/tensors/big/data") * 1000)
        metrics = daemon.metrics()
        assert 0 < metrics["attnd_inflight_bytes"] <= 5 << 20
        assert metrics['attnd_http_requests_total{route="get_tensor_data",code="ok"}'] == 1
    wait_until_nothing_is_held(daemon)


def test_the_memory_limit_covers_caches_and_tensors_together():
    with Daemon("--memory-limit", "64MiB") as daemon:
        half = "/v2/tensors/half?datatype=FP16&shape=16,1048576&fill=normal"
        daemon.call("PUT", half)
        with refused(507, "bytes", code="out_of_memory"):
            create_cache(daemon, "c", num_pages=7000)
        daemon.call("DELETE", "/v2/tensors/half")
        create_cache(daemon, "c", num_pages=7000)
        with refused(507, "half"):
            daemon.call("PUT", half)
        assert run_step(daemon, "c", 1, 0, [2]) == 2
        metrics = daemon.metrics()
        assert 7000 * 4 * 1152 <= metrics["attnd_memory_used_bytes"] <= metrics["attnd_memory_limit_bytes"]


def test_a_full_queue_refuses_work_and_probes_pass():
    with FaultyDaemon("--max-queue", 2, "--workers", 1) as daemon, contextlib.ExitStack() as stack:
        create_cache(daemon, "c")
        links = [stack.enter_context(daemon.hold(framed_step("c", 0, 0, [1])))]
        for n in (1, 2):
            links.append(stack.enter_context(daemon.connect()))
            links[n].send(framed_step("c", n, 0, [n + 1]))
        eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 2)
        reply = daemon.request("POST", INFER, *step("c", 3, 0, [4]))
        reply.assert_error(503, "--max-queue")
        assert reply.headers["Retry-After"] and daemon.call("GET", "/v2/health/ready")["ready"]
        daemon.command("release")
        assert [mean_in(link.receive()) for link in links] == [1, 2, 3]
        assert daemon.call("GET", "/v2/caches/c/sequences")["seq_ids"] == [0, 1, 2]


def test_waiting_work_ends_with_its_timeout_or_its_client():
    with FaultyDaemon("--workers", 1) as daemon:
        create_cache(daemon, "c")
        running = daemon.hold(framed_step("c", 0, 0, [1]))
        with refused(504, "timeout", code="deadline_exceeded"):
            run_step(daemon, "c", 1, 0, [1], timeout=20000)
        with daemon.connect() as leaver:
            leaver.send(framed_step("c", 2, 0, [1]))
            eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 1)
        running.close()
        eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 0)
        daemon.command("release")
        assert run_step(daemon, "c", 0) == 1
        assert daemon.call("GET", "/v2/caches/c/sequences")["seq_ids"] == [0]


def test_headers_that_trickle_in_time_out(impatient):
    with impatient.connect() as link:
        link.send(b"GET /v2 HTTP/1.1\r\nX: ")
        while not select.select([link.socket], [], [], 0.02)[0]:
            link.send(b"x")
        link.receive().assert_error(408, "--header-timeout", code="request_timeout")
        assert link.is_closed_by_daemon()


@pytest.mark.parametrize("path", ["/v2/caches/c", "/v2/tensors/t?datatype=UINT8&shape=100"])
def test_a_body_that_stalls_times_out(impatient, path):
    with impatient.connect() as link:
        link.ask("PUT", path, b"{", {"Content-Length": 100}).assert_error(408, "--transfer-timeout")
    assert impatient.call("GET", "/v2/tensors") == {"tensors": []}


def test_a_slow_but_steady_transfer_is_not_cut_off(impatient):
    with impatient.connect() as link:
        link.send(frame("PUT", "/v2/tensors/slow?datatype=UINT8&shape=20", b"", {"Content-Length": 20}))
        for _ in range(20):
            time.sleep(0.08)
            link.send(b"x")
        assert link.receive().status == 200
    impatient.call("DELETE", "/v2/tensors/slow")


def test_a_reply_that_is_not_read_times_out(impatient):
    impatient.call("PUT", "/v2/tensors/big?datatype=FP16&shape=32,1048576&fill=normal")
    with impatient.connect() as link:
        link.send(frame("GET", "/v2/tensors/big/data"))
        link.stream.peek()
        wait_until_nothing_is_held(impatient)
        assert len(link.stream.read()) < 64 << 20
    impatient.call("DELETE", "/v2/tensors/big")


def test_silent_and_idle_connections_are_closed(impatient):
    with impatient.connect() as silent, impatient.connect() as idle:
        began = time.monotonic()
        idle.ask("GET", "/v2")
        assert silent.is_closed_by_daemon() and idle.is_closed_by_daemon()
        assert time.monotonic() - began > 1.4


def test_waiting_for_the_device_is_not_the_clients_delay():
    with FaultyDaemon("--header-timeout=800ms", "--transfer-timeout=800ms", "--idle-timeout=800ms") as daemon:
        create_cache(daemon, "c")
        with daemon.hold(framed_step("c", 0, 0, [1])) as link:
            time.sleep(1.5)
            daemon.command("release")
            assert mean_in(link.receive()) == 1


def test_connections_beyond_the_limit_are_told_so_and_probes_pass():
    with Daemon("--max-connections", 3) as daemon, contextlib.ExitStack() as stack:
        for _ in range(3):
            assert stack.enter_context(daemon.connect()).ask("GET", "/v2").status == 200
        daemon.request("GET", "/v2").assert_error(503, "--max-connections")
        for _ in range(20):
            stack.enter_context(daemon.connect())
        assert daemon.call("GET", "/v2/health/live")["live"]
        stack.close()
        eventually(lambda: daemon.request("GET", "/v2").status == 200)


def test_a_thousand_stalled_connections_leave_room_for_a_healthy_client():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    stalls = [
        b"",
        b"POST /v2/mod",
        framed_step("c", 1, 0, [1])[:-100],
        frame("POST", INFER, b"{", {"Content-Length": 1 << 30, "Inference-Header-Content-Length": 100}),
    ]
    with Daemon() as daemon, contextlib.ExitStack() as stack:
        create_cache(daemon, "c")
        for n in range(1000):
            stack.enter_context(daemon.connect()).send(stalls[n % 4])
        eventually(lambda: daemon.metrics()["attnd_connections"] > 1000)
        began = time.monotonic()
        assert [run_step(daemon, "c", 2, 0, [token]) for token in range(20)] == list(range(20))
        assert time.monotonic() - began < 5
        assert daemon.stop() == 0


def test_connections_are_held_to_what_the_file_limit_affords():
    with Daemon(prefix=["prlimit", "--nofile=200:200"]) as daemon, contextlib.ExitStack() as stack:
        assert "200 open files" in daemon.log()
        statuses = {stack.enter_context(daemon.connect()).ask("GET", "/v2").status for _ in range(95)}
        assert statuses == {200, 503}


def test_running_out_of_file_descriptors_refuses_and_recovers():
    with Daemon() as daemon, daemon.connect() as early:
        create_cache(daemon, "c")
        assert early.ask("GET", "/v2").status == 200
        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        with contextlib.ExitStack() as stack:
            resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (128, limits[1]))
            links = [stack.enter_context(daemon.connect()) for _ in range(150)]
            assert links[-1].is_closed_by_daemon()
            assert mean_in(early.ask("POST", INFER, *step("c", 1, 0, [6]))) == 6
            assert early.ask("GET", "/metrics").status == 200
        eventually(lambda: b"attnd_connections 1\n" in early.ask("GET", "/metrics").body)
        assert run_step(daemon, "c", 1) == 6
