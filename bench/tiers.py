"""Times prefix matches against a daemon of its own, on a cache of Qwen3-8B's shape, or replays a trace.

python3 -m bench.tiers
"""

import argparse
import base64
import http.client
import json
import os
import socket
import statistics
import tempfile
import time
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attnd
import numpy as np

PAGE_SIZE, HEADS, HEAD_DIM = 16, 8, 128
BLOCK_TOKENS = 512  # that one id of a trace stands for
ROOMS = [250_000, 500_000, 1_000_000, 3_000_000, 10_000_000, 30_000_000]  # tokens
SHAPE = {"kind": "gqa", "datatype": "BF16", "page_size": PAGE_SIZE, "prefix_cache": True}


class Daemon:
    """Plain requests, so that only the daemon is timed."""

    def __init__(self, path: str) -> None:
        self.connection = http.client.HTTPConnection("localhost")
        self.connection.sock = socket.socket(socket.AF_UNIX)
        self.connection.sock.connect(path)

    def send(self, method: str, path: str, body: bytes = b"") -> bytes:
        self.connection.request(method, path, body)
        response = self.connection.getresponse()
        reply = response.read()
        if response.status != 200:
            raise RuntimeError(reply.decode())
        return reply

    def call(self, method: str, path: str, **fields: Any) -> Any:
        return json.loads(self.send(method, path, json.dumps(fields).encode() if fields else b""))

    def append(self, cache: str, layers: int, rows: str) -> None:
        """Writes the resident tensor `rows` to sequence 1."""
        inputs = [
            {"name": name, "datatype": "INT64", "shape": [1], "data": [value]}
            for name, value in (("seq_ids", 1), ("start_pos", 0))
        ]
        for layer in range(layers):
            parameters = {"cache": cache, "layer": layer, "bind.k": rows, "bind.v": rows}
            self.call("POST", "/v2/models/kv_append/infer", inputs=inputs, parameters=parameters)

    def store(self, cache: str, layers: int, tokens: int, heads: int, dim: int) -> bytes:
        """Writes, publishes and deletes a sequence. Returns the body of a match for it."""
        self.call("PUT", f"/v2/tensors/rows?datatype=BF16&shape={tokens},{heads},{dim}&fill=normal")
        self.append(cache, layers, "rows")
        prompt = base64.b64encode(np.arange(tokens, dtype="<i4").tobytes()).decode()
        self.call("POST", f"/v2/caches/{cache}/sequences/1/publish", tokens=prompt)
        self.call("DELETE", f"/v2/caches/{cache}/sequences/1")
        return json.dumps({"tokens": prompt, "to": 1}).encode()

    def match_s(self, cache: str, body: bytes, tokens: int) -> float:
        began = time.perf_counter()
        reply = self.send("POST", f"/v2/caches/{cache}/match", body)
        elapsed = time.perf_counter() - began
        if json.loads(reply)["length"] != tokens:
            raise RuntimeError(f"the match gave {reply!r}")
        self.call("DELETE", f"/v2/caches/{cache}/sequences/1")
        return elapsed


def from_device(daemon: Daemon, tokens: int = 131072) -> None:
    daemon.call("PUT", "/v2/caches/a", **SHAPE, num_pages=tokens // PAGE_SIZE, num_kv_heads=1, head_dim=8)
    body = daemon.store("a", 1, tokens, 1, 8)
    median = statistics.median(daemon.match_s("a", body, tokens) for _ in range(21))
    print(f"match of {tokens:,} tokens on the device: {median * 1e3:.1f} ms", flush=True)


def from_tier(
    daemon: Daemon, tokens: int, tier: str, before_match: Callable[[], object], layers: int = 36
) -> float:
    """GB/s of a match whose pages are in that tier and in none above it."""
    size = tokens * layers * 4 * HEADS * HEAD_DIM
    room = size + size // 1000  # the disk's index counts too
    fields = {"num_layers": layers, "num_kv_heads": HEADS, "head_dim": HEAD_DIM, f"{tier}_bytes": room}
    daemon.call("PUT", "/v2/caches/b", **SHAPE, **fields, num_pages=tokens // PAGE_SIZE)
    body, times = daemon.store("b", layers, tokens, HEADS, HEAD_DIM), []
    written = f'attnd_prefix_written_bytes_total{{cache="b",tier="{tier}"}} {size}\n'.encode()
    deadline = time.monotonic() + 600
    while written not in daemon.send("GET", "/metrics"):
        if time.monotonic() > deadline:
            raise RuntimeError(f"the pages did not all reach the {tier} tier")
        time.sleep(0.1)
    for _ in range(3):
        daemon.append("b", 1, "rows")  # takes every page of the device
        daemon.call("DELETE", "/v2/caches/b/sequences/1")
        before_match()
        times.append(daemon.match_s("b", body, tokens))
    daemon.call("DELETE", "/v2/caches/b")
    return size / statistics.median(times) / 1e9


def from_disk(daemon: Daemon, tokens: int, folder: Path) -> None:
    """Each match follows a plain read of the same file, and neither finds it in the kernel's cache."""
    rates, buffer = [], bytearray(16 << 20)

    def read_plainly() -> None:
        with (folder / "b.pages").open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            began = time.perf_counter()
            size = sum(iter(lambda: file.readinto(buffer), 0))
            rates.append(size / (time.perf_counter() - began) / 1e9)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    rate = from_tier(daemon, tokens, "disk", read_plainly)
    print(
        f"match of {tokens:,} tokens from disk: {rate:.2f} GB/s; a plain read {statistics.median(rates):.2f}"
    )


def replay(daemon: Daemon, requests: list[dict[str, Any]], room: int) -> tuple[float, float]:
    """The shares of prompt tokens that hit, in the daemon and in a plain LRU. A page stands for a block."""
    path = "/v2/caches/t"
    daemon.call("PUT", path, **SHAPE | {"page_size": 1}, num_pages=room, num_kv_heads=1, head_dim=8)
    for count in {len(request["hash_ids"]) for request in requests}:
        daemon.call("PUT", f"/v2/tensors/rows{count}?datatype=BF16&shape={count},1,8&fill=normal")
    lru: OrderedDict[int, None] = OrderedDict()
    ours = plain = 0
    for request in requests:
        ids, length = request["hash_ids"], request["input_length"]
        ours += min(daemon.call("POST", f"{path}/match", tokens=ids)["length"] * BLOCK_TOKENS, length)
        daemon.append("t", 1, f"rows{len(ids)}")
        daemon.call("POST", f"{path}/sequences/1/publish", tokens=ids)
        daemon.call("DELETE", f"{path}/sequences/1")

        plain += min(
            next((at for at, key in enumerate(ids) if key not in lru), len(ids)) * BLOCK_TOKENS, length
        )
        for key in reversed(ids):
            lru[key] = None
            lru.move_to_end(key)
        while len(lru) > room:
            lru.popitem(last=False)
    daemon.call("DELETE", path)
    total = sum(request["input_length"] for request in requests)
    return ours / total, plain / total


def replay_all(daemon: Daemon, traces: list[Path], chart: Path | None) -> None:
    curves = {}
    for trace in traces:
        requests = [json.loads(line) for line in trace.read_text("utf-8-sig").splitlines() if line.strip()]
        curves[trace.stem] = [replay(daemon, requests, room // BLOCK_TOKENS) for room in ROOMS]
        for room, (ours, plain) in zip(ROOMS, curves[trace.stem], strict=True):
            print(
                f"{trace.stem}, room for {room:,} tokens: {ours:.1%} hit; plain LRU {plain:.1%}", flush=True
            )
    if chart:
        from .peers.figures import draw_hits

        draw_hits(ROOMS, curves, chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="to bring back from a lower tier")
    parser.add_argument("--disk", type=Path, metavar="FOLDER", help="time the disk tier too, in this folder")
    parser.add_argument("--trace", type=Path, action="append", help="replay this Mooncake trace instead")
    parser.add_argument("--chart", type=Path, help="draw the traces' hits against capacity in this SVG file")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.disk) as folder,
        attnd.launch("--spill-dir", folder) as client,
    ):
        daemon = Daemon(client.address.removeprefix("unix:"))
        if arguments.trace:
            replay_all(daemon, arguments.trace, arguments.chart)
            return
        from_device(daemon)
        rate = from_tier(daemon, arguments.tokens, "host", lambda: None)
        print(f"match of {arguments.tokens:,} tokens from host memory: {rate:.1f} GB/s", flush=True)
        if arguments.disk:
            from_disk(daemon, arguments.tokens, Path(folder))


if __name__ == "__main__":
    main()
