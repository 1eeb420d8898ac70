"""Commands, flags, their variables, and the log."""

import json
import os
import re
import subprocess
import time

import pytest
from harness import BINARY, ROOT, Daemon, failed_start


def attnd(*arguments, **env):
    return subprocess.run(
        [BINARY, *arguments], capture_output=True, text=True, env=os.environ | env, timeout=60
    )


def test_help_and_version(daemon):
    assert attnd("--version").stdout == f"attnd {daemon.call('GET', '/v2')['version']}\n"
    for command in ("serve", "info", "health", "bench"):
        assert command in attnd("--help").stdout
        assert attnd(command, "--help").returncode == 0
    assert attnd().returncode == attnd("sever").returncode == 2


def test_a_socket_in_a_missing_folder_is_told_so():
    assert "no such file or directory" in failed_start("--listen", "unix:/no/such/folder/socket")


def test_the_manual_has_every_flag():
    manual = (ROOT / "docs" / "operations.md").read_text()
    flags = re.findall(r"^  (--[a-z-]+)", attnd("serve", "--help").stdout, re.MULTILINE)
    assert len(flags) > 20 and [flag for flag in flags if f"`{flag}" not in manual] == []


def test_info_names_the_device():
    result = attnd("info", "--device", "cpu")
    assert result.returncode == 0 and re.search(r"kernels +cpu", result.stdout)


@pytest.mark.parametrize(
    "arguments",
    [
        "--max-bdy 1M",
        "--max-bod 1M",
        "--max-body",
        "--max-body --allow-shm",
        "--max-body 1X",
        "--max-body -1",
        "--max-body 0",
        "--max-body 1e3",
        "--max-body=99999999T",
        "--max-queue 1.5",
        "--workers 0",
        "--workers 99",
        "--idle-timeout 0",
        "--idle-timeout nan",
        "--allow-shm=maybe",
        "--log-format xml",
        "--listen 8000",
        "--listen 127.0.0.1:65536",
        "--listen unix:",
        "--device tpu",
        "--kernels fast",
        "--no-auth --api-key-file key",
        "stray",
    ],
)
def test_a_bad_flag_exits_2_and_names_itself(arguments):
    result = attnd("serve", *arguments.split(), ATTND_LISTEN="127.0.0.1:0")
    assert result.returncode == 2 and re.split("[ =]", arguments)[0] in result.stderr


def test_a_bad_variable_names_itself():
    result = attnd("serve", ATTND_MAX_QUEUE="many", ATTND_LISTEN="127.0.0.1:0")
    assert result.returncode == 2 and "ATTND_MAX_QUEUE" in result.stderr and "many" in result.stderr


@pytest.mark.parametrize(
    ("flags", "variable", "size"),
    [
        ([], "3MiB", 3 << 20),
        ([], "", 4 << 30),
        ([], " \r", 4 << 30),
        ([], " 1GB \r", 1 << 30),
        ([], "512Mi", 512 << 20),
        (["--max-inflight", "64 mb\r"], "", 64 << 20),
        (["--max-inflight=1.5k"], "junk", 1536),
        (["--max-inflight", "2G"], "1", 2 << 30),
    ],
)
def test_sizes_are_binary_and_the_flag_wins(flags, variable, size):
    with Daemon(*flags, env={"ATTND_MAX_INFLIGHT": variable}) as daemon:
        assert daemon.metrics()["attnd_inflight_limit_bytes"] == size


@pytest.mark.parametrize("spelling", ["0.0001h", "0.006m", "0.006 min", "0.36S", "360ms"])
def test_times_take_the_usual_units(spelling):
    with Daemon("--header-timeout", spelling) as daemon:
        began = time.monotonic()
        with daemon.connect() as link:
            assert link.is_closed_by_daemon() and 0.3 < time.monotonic() - began < 10


def test_variables_may_come_from_a_windows_file_with_spaces(tmp_path):
    variables = {"ATTND_STATE_DIR": f" {tmp_path}/state\r", "ATTND_ALLOW_HOST": "a.test , b.test\r"}
    variables |= {"ATTND_ALLOW_SHM": "True\r", "ATTND_WORKERS": "2 ", "ATTND_KERNELS": "Auto\r"}
    with Daemon("--device", "CPU", env=variables) as daemon:
        for host, status in ("a.test", 200), ("b.test", 200), ("c.test", 403):
            assert daemon.request("GET", "/v2", headers={"Host": host}).status == status
        assert not daemon.has_gpu()
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_data_types_may_be_in_lower_case(daemon):
    assert (
        daemon.call(
            "PUT", "/v2/caches/c", {"kind": "mla", "datatype": "bf16", "num_pages": 1, "page_size": 1}
        )["datatype"]
        == "BF16"
    )
    assert daemon.call("PUT", "/v2/tensors/t?datatype=fp16&shape=2&fill=normal")["datatype"] == "FP16"


def test_a_key_meant_for_clients_is_warned_about_and_not_logged(daemon):
    assert "ATTND_API_KEY" not in daemon.log()
    with Daemon(env={"ATTND_API_KEY": "a-secret"}) as warned:
        assert (
            re.search("warning ATTND_API_KEY .* --api-key-file", warned.log())
            and "a-secret" not in warned.log()
        )


def test_falling_back_on_the_cpu_is_a_warning():
    with Daemon("--device", "auto", env={"CUDA_VISIBLE_DEVICES": ""}) as daemon:
        assert "warning --device auto took the CPU: " in daemon.log()


def test_a_missing_gpu_is_an_error():
    result = attnd("serve", "--device", "cuda", "--listen", "127.0.0.1:0", CUDA_VISIBLE_DEVICES="")
    assert result.returncode != 0 and "cuda" in result.stderr.lower()


def test_a_port_in_use_is_named(daemon):
    result = attnd("serve", "--listen", f"127.0.0.1:{daemon.port}")
    assert result.returncode == 1 and f"127.0.0.1:{daemon.port}" in result.stderr


def test_health_follows_the_daemon(tmp_path):
    address = f"unix:{tmp_path}/attnd.sock"
    with Daemon("--listen", address) as daemon:
        assert attnd("health", "--listen", f"localhost:{daemon.port}").returncode == 0
        assert attnd("health", ATTND_LISTEN=address).returncode == 0
    result = attnd("health", "--listen", address)
    assert result.returncode == 1 and address in result.stderr


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_client_cannot_forge_a_line_of_the_log(log_format):
    with Daemon("--log-format", log_format, "--log-level", "debug") as daemon:
        before = len(daemon.log().splitlines())
        daemon.request("GET", "/v2/models/a%0Aforged%22%FF%1B")
        lines = daemon.log().splitlines()[before:]
    assert len(lines) == 1 and "404" in lines[0] and "\x1b" not in lines[0]
    if log_format == "json":
        entry = json.loads(lines[0])
        assert entry["level"] == "debug" and 'a\nforged"\ufffd' in entry["message"]
