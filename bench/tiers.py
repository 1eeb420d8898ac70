"""Times prefix matches against a daemon of its own, on a cache of Qwen3-8B's shape, or replays a trace.

python3 -m bench.tiers
"""

import argparse
import base64
import http.client
import json
import socket
import statistics
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any

import attnd
import numpy as np

PAGE_SIZE, HEADS, HEAD_DIM = 16, 8, 128
BLOCK_TOKENS = 512  # that one id of a trace stands for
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


def from_host(daemon: Daemon, tokens: int, layers: int = 36) -> None:
    size = tokens * layers * 4 * HEADS * HEAD_DIM
    fields = {"num_layers": layers, "num_kv_heads": HEADS, "head_dim": HEAD_DIM, "host_bytes": size}
    daemon.call("PUT", "/v2/caches/b", **SHAPE, **fields, num_pages=tokens // PAGE_SIZE)
    body, times = daemon.store("b", layers, tokens, HEADS, HEAD_DIM), []
    for _ in range(3):
        daemon.append("b", 1, "rows")  # takes every page of the device
        daemon.call("DELETE", "/v2/caches/b/sequences/1")
        times.append(daemon.match_s("b", body, tokens))
    print(f"match of {tokens:,} tokens from host memory: {size / statistics.median(times) / 1e9:.1f} GB/s")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="to bring back from host memory")
    parser.add_argument("--trace", type=Path, help="replay this Mooncake trace instead")
    arguments = parser.parse_args()
    with attnd.launch() as client:
        daemon = Daemon(client.address.removeprefix("unix:"))
        if arguments.trace:
            requests = [
                json.loads(line)
                for line in arguments.trace.read_text("utf-8-sig").splitlines()
                if line.strip()
            ]
            for room in (500_000, 3_000_000, 10_000_000):
                ours, plain = replay(daemon, requests, room // BLOCK_TOKENS)
                print(f"room for {room:,} tokens: {ours:.1%} hit; plain LRU {plain:.1%}", flush=True)
            return
        from_device(daemon)
        from_host(daemon, arguments.tokens)


if __name__ == "__main__":
    main()
