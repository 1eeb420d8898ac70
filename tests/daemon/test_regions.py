"""Registering shared memory, and clients that mistreat their own."""

import base64
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from harness import Daemon, FaultyDaemon, encode_inference, eventually, frame, refused
from tokens import INFER, create_cache, run_step

SYSTEM = "/v2/systemsharedmemory"


@pytest.fixture(scope="module")
def daemon():
    with Daemon("--allow-shm") as running:
        yield running


@pytest.fixture
def file():
    path = Path("/dev/shm") / f"attnd-test-{uuid.uuid4().hex}"
    path.write_bytes(bytes(8192))
    yield path
    path.unlink()


def register(daemon, name, file, **fields):
    body = {"key": f"/{file.name}", "byte_size": 8192} | fields
    daemon.call("POST", f"{SYSTEM}/region/{name}/register", body)


def test_regions_are_listed_until_they_are_unregistered(daemon, file):
    register(daemon, "a", file)
    register(daemon, "b", file, offset=100, byte_size=50)
    b = {"name": "b", "key": f"/{file.name}", "offset": 100, "byte_size": 50}
    assert daemon.call("GET", f"{SYSTEM}/region/b/status") == [b]
    with refused(409, '"a"'):
        register(daemon, "a", file)

    for path in ("/v2/cudasharedmemory/unregister", "/v2/cudasharedmemory/region/b/unregister"):
        daemon.call("POST", path)
    for name in ("a", "unknown"):
        daemon.call("POST", f"{SYSTEM}/region/{name}/unregister")
    assert daemon.call("GET", f"{SYSTEM}/status") == [b]
    assert daemon.call("GET", "/v2/cudasharedmemory/status") == []
    daemon.call("POST", f"{SYSTEM}/unregister")
    with refused(404, '"b"'):
        daemon.call("GET", f"{SYSTEM}/region/b/status")


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"byte_size": 8193}, "byte_size"),
        ({"byte_size": 0}, "byte_size"),
        ({"offset": 1}, "offset"),
        ({"offset": 2**64 - 4096}, "offset"),
        ({"key": "/a/b"}, "key"),
        ({"key": 7}, "key"),
        ({"size": 1}, "size"),
    ],
)
def test_a_bad_registration_names_its_field(daemon, file, fields, word):
    with refused(400, word):
        register(daemon, "bad", file, **fields)


def test_a_key_must_be_a_plain_file(daemon, file):
    for make in (lambda path: path.symlink_to(file), os.mkfifo):
        other = file.with_suffix(".other")
        make(other)
        try:
            reply = daemon.request("POST", f"{SYSTEM}/region/r/register", {"key": other.name, "byte_size": 1})
        finally:
            other.unlink()
        assert reply.status in (400, 403) and other.name in reply.json()["error"]


@pytest.mark.parametrize("handle", ["", "!" * 86 + "==", bytes(63), bytes(65), bytes(4096)], ids=len)
def test_a_cuda_handle_has_64_bytes(daemon, handle):
    text = handle if isinstance(handle, str) else base64.b64encode(handle).decode()
    body = {"raw_handle": {"b64": text}, "device_id": 0, "byte_size": 16}
    with refused(400, "raw_handle.b64"):
        daemon.call("POST", "/v2/cudasharedmemory/region/r/register", body)


def test_a_handle_in_lines_of_base64_reaches_the_device(daemon):
    body = {"raw_handle": {"b64": base64.encodebytes(bytes(64)).decode()}, "device_id": 0, "byte_size": 16}
    reply = daemon.request("POST", "/v2/cudasharedmemory/region/r/register", body)
    assert reply.status == 400 and "base64" not in reply.json()["error"]


def attend_through_region():
    """Reads the sequence id from the start of the region "r", and writes `o` at 4096."""

    def place(offset, size):
        return {"shared_memory_region": "r", "shared_memory_offset": offset, "shared_memory_byte_size": size}

    inputs = {"q_nope": np.zeros((1, 1, 512), "<f2"), "q_pe": np.zeros((1, 1, 64), "<f2")}
    inputs["seq_ids"] = {"datatype": "INT64", "shape": [1], "parameters": place(0, 8)}
    outputs = [{"name": "o", "parameters": place(4096, 1024)}]
    return frame("POST", INFER, *encode_inference(inputs, {"cache": "c", "sm_scale": 1}, outputs))


@pytest.mark.parametrize("deed", ["rewrite", "unregister", "shrink"])
def test_a_client_that_meddles_in_flight_harms_at_most_its_own_request(file, deed):
    with FaultyDaemon("--allow-shm") as daemon:
        create_cache(daemon, "c")
        run_step(daemon, "c", 0, 0, [6])
        register(daemon, "r", file)
        with daemon.hold(attend_through_region()) as link, file.open("r+b", buffering=0) as memory:
            if deed == "rewrite":
                memory.write(b"\xff" * 8)
            elif deed == "unregister":
                daemon.call("POST", f"{SYSTEM}/region/r/unregister")
            else:
                memory.truncate(0)
            daemon.command("release")
            status = link.receive().status
            if deed != "shrink":
                assert status == 200 and (np.frombuffer(file.read_bytes(), "<f2", 512, 4096) == 6).all()
            link.send(attend_through_region())
            assert link.receive().status == (404 if deed == "unregister" else 400)
        assert run_step(daemon, "c", 0) == 6


def test_a_region_may_end_with_its_process(file, tmp_path):
    path = str(tmp_path / "socket")
    body = json.dumps({"key": f"/{file.name}", "byte_size": 8192, "until_exit": True}).encode()
    request = frame("POST", f"{SYSTEM}/region/mortal/register", body)
    script = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({path!r}); s.send({request!r})\n"
    script += "print(s.recv(999).split()[1].decode(), flush=True); s.close(); input()"

    with Daemon("--allow-shm", "--listen", f"unix:{path}") as daemon:

        def names():
            return [region["name"] for region in daemon.call("GET", f"{SYSTEM}/status")]

        with refused(400, "until_exit", "Unix socket"):
            register(daemon, "remote", file, until_exit=True)
        register(daemon, "lasting", file)
        with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as client:
            assert client.stdout.readline() == b"200\n"
            time.sleep(0.5)
            assert names() == ["lasting", "mortal"], "closing the connection is not enough"
            client.kill()
            eventually(lambda: names() == ["lasting"])  # before anyone has waited for the process
