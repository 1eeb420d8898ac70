"""A private daemon on loopback, and for the timed requests a client so thin that it hardly counts."""

from __future__ import annotations

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attnd
import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
Floats = NDArray[np.float32]


def post(path: str, body: bytes, header: str = "") -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n{header}\r\n"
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
    return post(f"/v2/models/{op}/infer", head + tail, f"Inference-Header-Content-Length: {len(head)}\r\n")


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
        self.client = attnd.Client(f"unix:{self.socket_path}")

    def _connect(self) -> Link:
        while self.process.poll() is None:
            try:
                return Link(self.socket_path)
            except (FileNotFoundError, ConnectionRefusedError):
                time.sleep(0.001)
        raise RuntimeError(f"the daemon exited with {self.process.returncode}")

    def metric(self, sample: str) -> float:
        lines = self.client.metrics().splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(sample + " ")), 0.0)

    def fill(self, cache: attnd.Cache, sequences: int, shapes: Mapping[str, Sequence[int]]) -> list[Floats]:
        """Writes the same random rows to sequences 0, 1, 2..., each on pages of its own, and returns them."""
        k, v = (
            self.client.random_tensor(name, shape, cache.datatype, seed)
            for seed, (name, shape) in enumerate(shapes.items())
        )
        rows = [np.asarray(self.client.get_tensor(tensor), np.float32) for tensor in (k, v)]
        for seq_id in range(sequences):
            cache.append(cache.sequence(seq_id), k, v, counts=[len(rows[0])])
        return rows

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self.folder.cleanup()
