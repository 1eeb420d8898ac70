"""Starts daemons and talks to them, with nothing between a test and the wire."""

import contextlib
import http.client
import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import gpu
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("ATTND_BIN", ROOT / "build" / "attnd")).resolve()
ARGS = shlex.split(os.environ.get("ATTND_ARGS", ""))

DATATYPES = {
    "FP16": "<f2",
    "FP32": "<f4",
    "INT32": "<i4",
    "INT64": "<i8",
    "UINT8": "u1",
    "UINT16": "<u2",
    "BF16": "<u2",
    "FP8_E4M3": "u1",
}


class Refused(Exception):
    """A reply other than 200."""

    def __init__(self, reply):
        super().__init__(f"{reply.status}: {reply.body[:500]!r}")
        self.reply = reply


@contextlib.contextmanager
def refused(status, *words, **fields):
    """The block must get this status, with `words` in the message and `fields` in the error."""
    try:
        yield
    except Refused as refusal:
        refusal.reply.assert_error(status, *words, **fields)
    else:
        raise AssertionError(f"the request succeeded, and should have got {status}")


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.body = response.status, response.headers, response.read()

    def json(self):
        return json.loads(
            self.body[: int(self.headers.get("Inference-Header-Content-Length", len(self.body)))]
        )

    def tensors(self):
        """The binary outputs of an inference reply, by name."""
        at, found = int(self.headers.get("Inference-Header-Content-Length", len(self.body))), {}
        for output in self.json().get("outputs", []):
            size = output.get("parameters", {}).get("binary_data_size")
            if size is not None:
                flat = np.frombuffer(self.body[at : at + size], DATATYPES[output["datatype"]])
                found[output["name"]] = flat.reshape(output["shape"])
                at += size
        assert at == len(self.body)
        return found

    def assert_error(self, status, *words, **fields):
        assert self.status == status, self.body
        error = self.json()
        assert error["code"] and all(word in error["error"] for word in words), error
        assert {name: error.get(name) for name in fields} == fields, error


def encode_inference(inputs, parameters=None, outputs=()):
    """The body and headers of a binary inference request.

    An input is an array, a list (sent as INT64), a pair of a datatype and an array of its bits, or a
    dict, which is sent as it is. An output is a name or a dict."""
    entries, tail = [], []
    for name, value in inputs.items():
        if not isinstance(value, dict):
            datatype, array = value if isinstance(value, tuple) else (None, value)
            array = np.array(array, "<i8") if isinstance(array, list) else array
            datatype = datatype or next(key for key, dtype in DATATYPES.items() if array.dtype == dtype)
            tail.append(array.tobytes())
            value = {
                "datatype": datatype,
                "shape": array.shape,
                "parameters": {"binary_data_size": array.nbytes},
            }
        entries.append({"name": name} | value)
    request = {"inputs": entries, "parameters": {"binary_data_output": True} | (parameters or {})}
    if outputs:
        request["outputs"] = [{"name": output} if isinstance(output, str) else output for output in outputs]
    head = json.dumps(request).encode()
    return head + b"".join(tail), {"Inference-Header-Content-Length": len(head)}


def frame(method, path, body=b"", headers=None):
    """A request as bytes. A header whose value is None is left out."""
    fields = {"Host": "localhost", "Content-Length": len(body)} | (headers or {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value is not None)
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


class Link:
    """One connection, for tests that care about framing, order or timing."""

    def __init__(self, address, timeout_s=60):
        self.socket = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        self.socket.settimeout(timeout_s)
        try:
            self.socket.connect(address)
        except OSError:
            self.socket.close()
            raise
        self.stream = self.socket.makefile("rb")

    def send(self, data):
        self.socket.sendall(data)

    def receive(self, method="GET"):
        response = http.client.HTTPResponse(_Borrowed(self.stream), method=method)
        response.begin()
        return Reply(response)

    def ask(self, method, path, body=b"", headers=None):
        self.send(frame(method, path, body, headers))
        return self.receive(method)

    def is_closed_by_daemon(self):
        try:
            return self.stream.read(1) == b""
        except ConnectionError:
            return True

    def close(self):
        self.stream.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Borrowed:
    """Lends a connection's stream to one HTTPResponse, which would otherwise close it."""

    def __init__(self, stream):
        self.stream = stream

    def makefile(self, _mode):
        return self

    def close(self):
        pass

    def __getattr__(self, name):
        return getattr(self.stream, name)


class Daemon:
    """`attnd serve` on a free loopback port. Leaving the `with` block requires a clean exit."""

    def __init__(self, *flags, env=None, binary=BINARY, prefix=(), wait=True):
        self.headers = {}
        self.log_file = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        command = [*prefix, binary, "serve", "--listen", "127.0.0.1:0", *ARGS, *flags]
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log_file,
            env=os.environ | (env or {}),
        )
        if wait and not self.wait_until_listening():
            raise AssertionError(f"the daemon exited with {self.process.returncode}:\n{self.log()}")

    def wait_until_listening(self):
        """False if the daemon exits first."""
        eventually(lambda: "ready in" in self.log() or self.process.poll() is not None, 60)
        found = re.search(r"listening on http://127\.0\.0\.1:(\d+)", self.log())
        self.port = found and int(found[1])
        return "ready in" in self.log()

    def log(self):
        return Path(self.log_file.name).read_text(errors="replace")

    def has_gpu(self):
        return "cpu kernels" not in self.log()

    def needs_gpu(self):
        if not self.has_gpu():
            skip_on_cpu(self.log(), "took the CPU")

    def connect(self, timeout_s=60):
        return Link(("127.0.0.1", self.port), timeout_s)

    def request(self, method, path, body=b"", headers=None):
        """The reply, whatever its status. A dict is sent as JSON."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        with self.connect() as link:
            return link.ask(method, path, body, self.headers | (headers or {}))

    def send(self, method, path, body=b"", headers=None):
        """The reply, which must be a 200."""
        reply = self.request(method, path, body, headers)
        if reply.status != 200:
            raise Refused(reply)
        return reply

    def call(self, method, path, body=b""):
        return self.send(method, path, body).json()

    def infer(self, op, inputs, parameters=None, outputs=()):
        return self.send("POST", f"/v2/models/{op}/infer", *encode_inference(inputs, parameters, outputs))

    def put_tensor(self, name, array, datatype=None):
        datatype = datatype or next(key for key, dtype in DATATYPES.items() if array.dtype == dtype)
        shape = ",".join(map(str, array.shape))
        return self.call("PUT", f"/v2/tensors/{name}?datatype={datatype}&shape={shape}", array.tobytes())

    def metrics(self):
        """Every sample of /metrics, by its name and labels as written."""
        lines = self.send("GET", "/metrics").body.decode().splitlines()
        return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}

    def stop(self):
        """Sends SIGTERM and returns the exit code."""
        self.process.terminate()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        try:
            if not error and self.process.returncode is None:
                assert self.stop() == 0
        finally:
            self.process.kill()
            self.process.communicate()
            print(self.log()[-4000:])


class FaultyDaemon(Daemon):
    """A daemon whose MLA launches can be held or broken (see faults.c). It must leak nothing."""

    def __init__(self, *flags, **options):
        super().__init__(*flags, binary=BINARY.with_name("attnd_faulty"), **options)

    def command(self, word):
        """Returns the number of launches that are held."""
        self.process.stdin.write(f"{word}\n".encode())
        self.process.stdin.flush()
        return int(self.process.stdout.readline())

    def hold(self, request):
        """Sends an MLA request whose launch waits for "release", and returns its connection."""
        held = self.command("hold")
        link = self.connect()
        link.send(request)
        eventually(lambda: self.command("count") > held)
        return link

    def last_words(self):
        """After a normal exit: the blocks that leaked, and whether no allocation was made to fail."""
        leaked, is_unreached = self.process.stdout.readline().split()
        return int(leaked), is_unreached == b"1"

    def stop(self):
        code = super().stop()
        if code == 0:
            leaked, self.is_unreached = self.last_words()
            assert leaked == 0
        return code


def skip_on_cpu(output, marker):
    """For a command that ran on the CPU. `marker` starts its explanation of why it found no GPU."""
    why = output.partition(marker)[2].partition("\n")[0].strip(": ")
    gpu.skip_without_gpu(f"this test needs a GPU ({why})", bool(why) and "no CUDA kernels" not in why)


def eventually(condition, timeout_s=20):
    """Waits until `condition()` holds."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"not within {timeout_s} s"
        time.sleep(0.005)


def in_a_crowd(daemon, op, requests):
    """Sends each request on its own connection, all at once, until some have shared a launch."""
    frames = [frame("POST", f"/v2/models/{op}/infer", *encode_inference(*request)) for request in requests]
    for _ in range(30):
        links = [daemon.connect() for _ in frames]
        for link, data in zip(links, frames, strict=True):
            link.send(data[:-1])
        for link, data in zip(links, frames, strict=True):
            link.send(data[-1:])
        replies = [link.receive() for link in links]
        for link in links:
            link.close()
        assert all(reply.status == 200 for reply in replies)
        if any(reply.json()["parameters"]["batch_requests"] > 1 for reply in replies):
            return replies
    raise AssertionError("no requests shared a launch")


def failed_start(*flags, code=1, **options):
    """The log of a daemon that must exit with this code instead of serving."""
    with Daemon(*flags, wait=False, **options) as daemon:
        assert not daemon.wait_until_listening() and daemon.process.wait() == code
        return daemon.log()
