"""Metrics, statistics, the timeline, and the daemon's description of itself."""

import re
import shutil
import subprocess
import sys
import time

import pytest
from harness import ROOT, Daemon, eventually, frame, refused
from tokens import create_cache, run_step
from traces import read_trace


@pytest.fixture(scope="module")
def used():
    """A daemon that has answered three MLA requests and refused one."""
    with Daemon() as daemon:
        create_cache(daemon, "c.1-a")
        for position in range(3):
            run_step(daemon, "c.1-a", 1, 2 * position, [1, 1])
        with refused(409):
            run_step(daemon, "c.1-a", 1, 100, [1])
        daemon.request("GET", "/missing")
        yield daemon


def test_metrics_count_what_happened(used):
    expected = {
        'attnd_requests_total{op="mla",code="ok"}': 3,
        'attnd_requests_total{op="mla",code="context_gap"}': 1,
        'attnd_requests_total{op="moe",code="ok"}': 0,
        'attnd_http_requests_total{route="create_cache",code="ok"}': 1,
        'attnd_http_requests_total{route="none",code="not_found"}': 1,
        'attnd_queue_seconds_bucket{op="mla",le="+Inf"}': 3,
        'attnd_compute_seconds_count{op="mla"}': 3,
        'attnd_batch_requests_bucket{op="mla",le="1"}': 3,
        'attnd_cache_free_pages{cache="c.1-a"}': 14,
        'attnd_cache_sequences{cache="c.1-a"}': 1,
        "attnd_inflight_bytes": 0,
    }
    metrics = used.metrics()
    assert {name: metrics.get(name) for name in expected} == expected
    assert 0 < metrics['attnd_compute_seconds_sum{op="mla"}'] < 10


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics(used):
    subprocess.run(["promtool", "check", "metrics"], input=used.send("GET", "/metrics").body, check=True)


def test_statistics_have_all_that_perf_analyzer_reads(used):
    (stats,) = used.call("GET", "/v2/models/mla/versions/1/stats")["model_stats"]
    assert (stats["version"], stats["inference_count"], stats["execution_count"]) == ("1", 3, 3)
    assert abs(stats["last_inference"] / 1000 - time.time()) < 600
    times = stats["inference_stats"]
    counted = {"success": 3, "fail": 1, "queue": 3, "cache_hit": 0, "cache_miss": 0}
    counted |= {"compute_input": 3, "compute_infer": 3, "compute_output": 3}
    assert {name: entry["count"] for name, entry in times.items()} == counted
    assert all(type(entry["ns"]) is int for entry in times.values())
    assert times["success"]["ns"] >= times["queue"]["ns"] + times["compute_infer"]["ns"] > 0
    names = [entry["name"] for entry in used.call("GET", "/v2/models/stats")["model_stats"]]
    assert names == [entry["name"] for entry in used.call("POST", "/v2/repository/index")]
    with refused(404, "nothing"):
        used.call("GET", "/v2/models/nothing/stats")


def test_every_op_is_ready(used):
    index = used.call("POST", "/v2/repository/index")
    for entry in index:
        reply = used.call("GET", f"/v2/models/{entry['name']}/ready")
        assert (reply, entry["state"], entry["reason"]) == ({"ready": True}, "READY", "")
    assert used.call("POST", "/v2/repository/index", {"ready": True}) == index


def is_tracing(daemon):
    return daemon.request("GET", "/v2/trace?seconds=0").status == 409


@pytest.mark.concurrent
def test_a_trace_shows_the_launches_of_its_time():
    with Daemon() as daemon, daemon.connect() as link:
        create_cache(daemon, "c")
        run_step(daemon, "c", 1, 0, [1])
        link.send(frame("GET", "/v2/trace?seconds=60"))
        time.sleep(0.05)
        eventually(lambda: is_tracing(daemon))
        for _ in range(5):
            run_step(daemon, "c", 1)
        daemon.process.terminate()
        tracks = read_trace(link.receive().body)
        assert daemon.process.wait(20) == 0
    (recording,) = tracks["attnd", "recording"]
    slices = [one for path, track in tracks.items() if path[-1:] and "worker" in path[-1] for one in track]
    launches = [one for one in slices if re.match("sm90|portable|cpu", one.name)]
    assert [one.detail for one in launches] == ["mla, 1 request"] * 5
    assert all(recording.begin_ns < one.begin_ns < one.end_ns < recording.end_ns for one in slices)


def test_a_trace_ends_with_its_time_or_its_client(daemon):
    began = time.monotonic()
    assert ("attnd", "queue") in read_trace(daemon.send("GET", "/v2/trace?seconds=0.2").body)
    assert time.monotonic() - began >= 0.2
    with daemon.connect() as link:
        link.send(frame("GET", "/v2/trace?seconds=60"))
        time.sleep(0.05)
        eventually(lambda: is_tracing(daemon))
    eventually(lambda: not is_tracing(daemon))
    with refused(400, "seconds"):
        daemon.send("GET", "/v2/trace?seconds=61")


def test_an_idle_daemon_sleeps(used):
    before = used.metrics()["process_cpu_seconds_total"]
    time.sleep(1)
    assert used.metrics()["process_cpu_seconds_total"] - before < 0.03


def test_the_manual_has_every_route_and_metric(used):
    manual = "".join(
        (ROOT / "docs" / page).read_text() for page in ("api.md", "operations.md", "leases.md", "prefixes.md")
    )
    paths = [
        path.replace("system", "{kind}").replace("cuda", "{kind}")
        for path in used.call("GET", "/openapi.json")["paths"]
    ]
    families = re.findall(r"# TYPE (\w+)", used.send("GET", "/metrics").body.decode())
    assert [name for name in paths + families if f"{name}`" not in manual] == []


def test_the_daemon_does_what_its_openapi_says(tmp_path):
    pytest.importorskip("schemathesis")
    (tmp_path / "schemathesis.toml").write_text(
        """
        [checks.not_a_server_error]
        expected-statuses = ["2xx", "4xx", "507"]
        [phases.coverage]
        unexpected-methods = ["POST", "PUT", "DELETE", "PATCH", "OPTIONS", "TRACE"]
        [[operations]]
        include-operation-id = "trace"
        parameters = { seconds = 0 }
        """
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Daemon("--memory-limit", "256MiB") as daemon:
        create_cache(daemon, "0")
        run_step(daemon, "0", 0, 0, [1])
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"http://127.0.0.1:{daemon.port}/openapi.json",
        ]
        command += [
            "--checks",
            checks + ",unsupported_method",
            "--max-examples=10",
            "--seed=1",
            "--phases=coverage,fuzzing",
        ]
        subprocess.run(command, cwd=tmp_path, check=True)


def test_expired_sequences_are_counted():
    with Daemon() as daemon:
        create_cache(daemon, "brief", ttl_s=0.05)
        sample = 'attnd_cache_expired_sequences_total{cache="brief"}'
        assert daemon.metrics()[sample] == 0
        for seq_id in (1, 2):
            run_step(daemon, "brief", seq_id, 0, [1])
        eventually(lambda: daemon.metrics()[sample] == 2)
