"""What is in deploy/, as far as it can be run without a container engine."""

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


@pytest.mark.skipif(os.geteuid() != 0, reason="chroot needs root")
def test_the_images_files_are_enough_for_a_user_without_privileges(prefix, tmp_path):
    last_stage = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    target, user = re.search(r"bin/attnd (\S+)", last_stage)[1], re.search(r"USER (\S+)", last_stage)[1]
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", prefix / "bin/attnd"], text=True))
    assert all(re.match(r"lib(uv|cjson|llhttp|c|m)\.|ld-linux", Path(path).name) for path in libraries)
    for source, path in [(prefix / "bin/attnd", target), *zip(libraries, libraries, strict=True)]:
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tmp_path / path[1:])
    (tmp_path / "key").write_text("a-long-enough-secret\n")
    (tmp_path / "state").mkdir()
    os.chown(tmp_path / "state", *map(int, user.split(":")))
    tmp_path.chmod(0o755)

    address = free_address()
    settings = dict(re.findall(r"(ATTND_\w+)=(\S+)", last_stage)) | {"PATH": str(Path(target).parent)}
    settings |= {"ATTND_LISTEN": address, "ATTND_API_KEY_FILE": "/key", "ATTND_STATE_DIR": "/state"}
    inside = [tool("chroot"), f"--userspec={user}", tmp_path]
    health = [*inside, *json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", last_stage)[1])]
    serve = [
        *inside,
        *(word for line in re.findall(r"\n(?:ENTRYPOINT|CMD) (.*)", last_stage) for word in json.loads(line)),
    ]
    for length in (3, 6):
        assert subprocess.run(health, env=settings).returncode == 1
        with (
            started(serve, env=settings) as daemon,
            attnd.Client(address, api_key="a-long-enough-secret") as client,
        ):
            wait_until(lambda: subprocess.run(health, env=settings).returncode == 0)
            cache = client.create_cache("mla", 4, name="kept", dtype="FP16")
            sequence = cache.resume(1) if length > 3 else cache.sequence(1)
            assert cache.append(sequence, *ROWS).kv_lens[0] == length
            daemon.terminate()
            assert daemon.wait(30) == 0


def test_haproxy_keeps_sessions_apart_and_loses_only_a_dead_daemons():
    front, *backs = (free_address() for _ in range(3))
    variables = {"PROXY_BIND": front, "DAEMON_0": backs[0], "DAEMON_1": backs[1]}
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

        doomed.process.kill()
        time.sleep(3)  # two failed checks
        assert sessions_kept(6) == kept
        assert all(write(seq_id, 0) for seq_id in lost)
        daemon_at(backs[0])
        time.sleep(2)
        assert sessions_kept(3) == list(range(40))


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
        cache = client.create_cache("mla", 4, dtype="FP16")
        cache.append(cache.sequence(), *ROWS)
        served = set(re.findall(r"^\w+", client.metrics(), re.M))
    assert set(re.findall(r"\b(?:attnd|process)_\w+", " ".join(queries))) <= served
