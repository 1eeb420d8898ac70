"""Work is dropped however its client leaves, and the caches are saved however the daemon is told to stop."""

import signal

import pytest
from harness import Daemon, FaultyDaemon, Link, eventually, frame
from tokens import create_cache, framed_step, mean_in, run_step


@pytest.mark.parametrize("is_local", [False, True])
def test_a_client_that_leaves_with_more_requests_sent_is_noticed(tmp_path, is_local):
    path = str(tmp_path / "socket")
    with FaultyDaemon("--listen", f"unix:{path}") as daemon:
        create_cache(daemon, "c")
        with daemon.hold(framed_step("c", 1, 0, [2])) as first:
            with Link(path) if is_local else daemon.connect() as leaving:
                leaving.send(framed_step("c", 1, 1, [8]) + frame("GET", "/v2"))
                eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 1)
            eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 0)
            daemon.command("release")
            assert mean_in(first.receive()) == 2
        assert run_step(daemon, "c", 1) == 2


def test_sighup_stops_and_saves(tmp_path):
    with Daemon("--state-dir", tmp_path, prefix=["env", "--default-signal=HUP"]) as daemon:
        create_cache(daemon, "c")
        run_step(daemon, "c", 1, 0, [3])
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.process.wait(20) == 0 and "SIGHUP" in daemon.log()
    with Daemon("--state-dir", tmp_path, prefix=["nohup"]) as daemon:
        daemon.process.send_signal(signal.SIGHUP)
        assert run_step(daemon, "c", 1) == 3 and "SIGHUP" not in daemon.log()
