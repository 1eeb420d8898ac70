"""What is in deploy/, apart from the image, which tests/image builds."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import attnd
import numpy as np
import pytest
import yaml
from harness import BINARY, ROOT

DEPLOY = ROOT / "deploy"
ROWS = np.ones((3, 512), np.float16), np.ones((3, 64), np.float16)


def tool(name):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"{name} is not installed")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def started(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_haproxy_keeps_sessions_apart_and_loses_only_a_dead_daemons():
    front, *backs = (free_address() for _ in range(3))
    variables = {
        "PROXY_BIND": front,
        "DAEMON_0": backs[0],
        "DAEMON_1": backs[1].replace("127.0.0.1", "localhost"),
    }
    clients = [attnd.Client(front, session=f"user {i}") for i in range(40)]

    def daemon_at(address):
        daemon = stack.enter_context(attnd.launch("--device", "cpu", "--listen", address, binary=BINARY))
        return daemon, daemon.create_cache("mla", 256, name="c", dtype="FP16")

    def write(seq_id, start_pos):
        try:
            clients[seq_id].kv_append(
                cache="c", seq_ids=[seq_id], start_pos=[start_pos], steps=[0], ckv=ROWS[0], kpe=ROWS[1]
            )
        except attnd.ContextGap:
            return False
        return True

    def sessions_kept(start_pos):
        return [seq_id for seq_id in range(len(clients)) if write(seq_id, start_pos)]

    with contextlib.ExitStack() as stack:
        (doomed, doomed_cache), (_, lasting_cache) = map(daemon_at, backs)
        stack.enter_context(started([tool("haproxy"), "-db", "-f", DEPLOY / "haproxy.cfg"], env=variables))
        wait_until(clients[0].is_ready)
        assert sessions_kept(0) == sessions_kept(3) == list(range(40))
        lost, kept = doomed_cache.seq_ids(), lasting_cache.seq_ids()
        assert sorted(lost + kept) == list(range(40)) and min(len(lost), len(kept)) >= 8

        time.sleep(45)  # with DNS lookups, a name from /etc/hosts would be dropped by now
        doomed.process.kill()
        time.sleep(3)  # two failed checks
        assert sessions_kept(6) == kept
        assert all(write(seq_id, 0) for seq_id in lost)
        daemon_at(backs[0])
        time.sleep(2)
        assert sessions_kept(3) == list(range(40))


@pytest.mark.parametrize("lookup", ["dns", "once"])
def test_haproxy_accepts_both_ways_to_look_names_up(lookup):
    variables = {"DAEMON_0": free_address(), "DAEMON_1": free_address(), "DAEMON_LOOKUP": lookup}
    subprocess.run([tool("haproxy"), "-c", "-f", DEPLOY / "haproxy.cfg"], env=variables, check=True)


def test_supervisors_allow_for_64_gib_of_caches_on_a_slow_volume():
    write_s, drain_s = 64 * 1024 / 125, 30
    _, stateful_set = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod, (claim,) = stateful_set["spec"]["template"]["spec"], stateful_set["spec"]["volumeClaimTemplates"]
    probe = pod["containers"][0]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > 2 * write_s
    assert int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) > 1.1 * 64
    assert pod["terminationGracePeriodSeconds"] > write_s + drain_s
    for file, setting in ("attnd.service", "TimeoutStopSec="), ("compose.yaml", "stop_grace_period: "):
        assert 60 * int(re.search(rf"{setting}(\d+)m", (DEPLOY / file).read_text())[1]) > write_s + drain_s


def test_the_unit_prepares_the_gpu_as_root_and_does_not_fall_back_on_the_cpu(tmp_path):
    unit = (DEPLOY / "attnd.service").read_text()
    assert "\nExecStartPre=-+/usr/bin/attnd info\n" in unit
    settings = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.M))
    settings |= dict.fromkeys(["ATTND_STATE_DIR", "ATTND_SPILL_DIR"], str(tmp_path))
    settings |= {"ATTND_LISTEN": "127.0.0.1:0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([BINARY, "serve"], env=settings, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "cannot use --device cuda" in done.stderr


def test_manifests_match_their_schemas(prefix, tmp_path):
    subprocess.run([tool("kubernetes-validate"), "--strict", DEPLOY / "kubernetes.yaml"], check=True)
    subprocess.run(
        [tool("check-jsonschema"), "--builtin-schema", "compose-spec", DEPLOY / "compose.yaml"], check=True
    )
    subprocess.run(
        [tool("promtool"), "check", "config", "--syntax-only", DEPLOY / "prometheus.yml"], check=True
    )
    unit = tmp_path / "attnd.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/usr/bin/", f"{prefix}/bin/"))
    verdict = subprocess.run(
        [tool("systemd-analyze"), "verify", unit], check=True, capture_output=True, text=True
    )
    assert unit.name not in verdict.stdout + verdict.stderr


def test_manifests_use_only_real_settings():
    flags = re.findall(r"--([a-z-]+)", subprocess.check_output([BINARY, "serve", "--help"], text=True))
    text = "".join(path.read_text() for path in DEPLOY.iterdir() if path.is_file())
    used = set(re.findall(r"\bATTND_([A-Z_]+)", text))
    assert len(used) > 3 and used <= {flag.upper().replace("-", "_") for flag in flags}


def test_the_dashboard_asks_valid_questions_of_real_metrics(tmp_path):
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    rules = [{"record": f"query_{i}", "expr": query} for i, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run([tool("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True)

    with attnd.launch("--device", "cpu", binary=BINARY) as client:
        cache = client.create_cache("mla", 4, dtype="FP16", prefix_cache=True)
        cache.append(cache.sequence(), *ROWS)
        served = set(re.findall(r"^\w+", client.metrics(), re.M))
    assert set(re.findall(r"\b(?:attnd|process)_\w+", " ".join(queries))) <= served
