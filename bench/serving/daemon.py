"""A private daemon on loopback, and the thinnest client, so that its own time hardly counts."""

from __future__ import annotations

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
Floats = NDArray[np.float32]


def to_bf16(values: Floats) -> NDArray[np.uint16]:
    """Rounds toward zero."""
    return (np.ascontiguousarray(values).view(np.uint32) >> 16).astype(np.uint16)


def from_bf16(bits: NDArray[np.uint16]) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def frame(method: str, path: str, body: bytes = b"", header: str = "") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n{header}\r\n"
    return head.encode() + body


def inference(op: str, inputs: Mapping[str, NDArray[Any] | Json], **fields: Any) -> bytes:
    """A whole request. Arrays of uint16 are BF16, and a dict is sent as it is."""
    datatypes = {"uint16": "BF16", "float16": "FP16", "int64": "INT64"}
    entries, tail = [], b""
    for name, value in inputs.items():
        if isinstance(value, dict):
            entries.append({"name": name, **value})
            continue
        described = {"name": name, "datatype": datatypes[value.dtype.name], "shape": value.shape}
        entries.append({**described, "parameters": {"binary_data_size": value.nbytes}})
        tail += value.tobytes()
    fields["parameters"] = {**fields["parameters"], "binary_data_output": True}
    head = json.dumps({"inputs": entries, **fields}, separators=(",", ":")).encode()
    header = f"Inference-Header-Content-Length: {len(head)}\r\n"
    return frame("POST", f"/v2/models/{op}/infer", head + tail, header)


class Link:
    """One kept-alive connection."""

    def __init__(self, address: str | tuple[str, int]) -> None:
        self.socket = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        self.socket.connect(address)

    def ask(self, request: bytes) -> bytes:
        """The body of the reply, which must be a 200."""
        self.socket.sendall(request)
        head, _, start = self.socket.recv(65536).partition(b"\r\n\r\n")
        if not head:
            raise ConnectionError("the daemon closed the connection")
        missing = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]) - len(start)
        body = start + self.socket.recv(missing, socket.MSG_WAITALL) if missing else start
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the daemon refused a request: {body.decode()}")
        return body

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        reply: Json = json.loads(self.ask(frame(method, path, json.dumps(body).encode() if body else b"")))
        return reply

    def round_trips(self, request: bytes, seconds: float) -> Json:
        """Repeats one request, and drops the first tenth of the times."""
        times_us: list[float] = []
        end = time.perf_counter() + seconds
        while (began := time.perf_counter()) < end or len(times_us) < 5:
            self.ask(request)
            times_us.append((time.perf_counter() - began) * 1e6)
        p50, p99 = np.percentile(times_us[len(times_us) // 10 :], [50, 99])
        return {"replies": len(times_us), "p50_us": round(p50, 1), "p99_us": round(p99, 1)}


class Daemon:
    """`attnd serve` on a free loopback port and a Unix socket. Requests may be sent at once."""

    def __init__(self, binary: Path, flags: Sequence[str]) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="attnd-load-")
        self.socket_path = f"{self.folder.name}/attnd.sock"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address: tuple[str, int] = probe.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        listen = ["--listen", f"127.0.0.1:{self.address[1]}", "--listen", f"unix:{self.socket_path}"]
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            [binary, "serve", *listen, "--allow-shm", "--log-level=warning", *flags]
        )
        self.link = self._connect()

    def _connect(self) -> Link:
        while self.process.poll() is None:
            try:
                return Link(self.socket_path)
            except (FileNotFoundError, ConnectionRefusedError):
                time.sleep(0.001)
        raise RuntimeError(f"the daemon exited with {self.process.returncode}")

    def metric(self, sample: str) -> float:
        lines = self.link.ask(frame("GET", "/metrics")).decode().splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(sample + " ")), 0.0)

    def random_tensor(self, name: str, datatype: str, shape: Sequence[int], seed: int) -> None:
        sides = ",".join(map(str, shape))
        self.link.call("PUT", f"/v2/tensors/{name}?datatype={datatype}&shape={sides}&fill=normal&seed={seed}")

    def tensor_values(self, name: str) -> Floats:
        about = self.link.call("GET", f"/v2/tensors/{name}")
        data = self.link.ask(frame("GET", f"/v2/tensors/{name}/data"))
        if about["datatype"] == "BF16":
            return from_bf16(np.frombuffer(data, np.uint16)).reshape(about["shape"])
        return np.frombuffer(data, np.float16).astype(np.float32).reshape(about["shape"])

    def fill(self, cache: str, sequences: int, bindings: Mapping[str, str]) -> None:
        """Writes the same resident rows to sequences 0, 1, 2..., each on pages of its own."""
        parameters = {"cache": cache} | {f"bind.{name}": tensor for name, tensor in bindings.items()}
        for sequence in range(sequences):
            inputs = {"seq_ids": np.array([sequence]), "start_pos": np.array([0])}
            self.link.ask(inference("kv_append", inputs, parameters=parameters))

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self.folder.cleanup()
