"""Clients that each decode one GQA token on a context of their own, driven by wrk."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import attnd
import numpy as np

from .daemon import Daemon, Floats, Json, inference

PAGE_SIZE = 16
DISTINCT_QUERIES = 7  # prime, so that a reply sent to the wrong client is almost always wrong
WRK_START_S = 0.1
LONGEST_RUN_S = 60  # a run too short to get past its warm-up is doubled, up to this


@dataclass(frozen=True)
class Heads:
    queries: int = 32
    kv: int = 8
    size: int = 128


def attend(queries: Floats, keys: Floats, values: Floats, scale: float) -> Floats:
    """The reference, for rows of queries that all see every key."""
    scores = queries @ keys.T * np.float32(scale)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    result: Floats = weights @ values / weights.sum(axis=1, keepdims=True)
    return result


class DecodeLoad:
    """A filled cache, and for each sequence a request that writes its last token and attends."""

    def __init__(self, daemon: Daemon, sequences: int, context: int, heads: Heads) -> None:
        self.daemon, self.heads = daemon, heads
        self.kv_bytes = 2 * context * heads.kv * heads.size * 2  # that one request reads
        self.folder = Path(tempfile.mkdtemp(dir=daemon.folder.name))
        pages, shape = sequences * math.ceil(context / PAGE_SIZE), (context, heads.kv, heads.size)
        self.cache = daemon.client.create_cache("gqa", pages, num_kv_heads=heads.kv, head_dim=heads.size)
        self._write_requests(sequences, *daemon.fill(self.cache, sequences, {"k": shape, "v": shape}))

    def _write_requests(self, sequences: int, k: Floats, v: Floats) -> None:
        heads = self.heads
        shape = (DISTINCT_QUERIES, heads.kv, heads.queries // heads.kv, heads.size)
        q = attnd.bfloat16(2 * np.random.default_rng(0).standard_normal(shape, np.float32))
        expected = np.empty(shape, np.float32)
        for head in range(heads.kv):
            rows = np.asarray(q[:, head]).reshape(-1, heads.size)
            result = attend(rows, k[:, head], v[:, head], heads.size**-0.5)
            expected[:, head] = result.reshape(DISTINCT_QUERIES, -1, heads.size)
        for n in range(sequences):
            inputs = {
                "q": q.bits[n % DISTINCT_QUERIES].reshape(1, heads.queries, heads.size),
                "k": attnd.bfloat16(k[-1:]).bits,
                "v": attnd.bfloat16(v[-1:]).bits,
                "seq_ids": np.array([n]),
                "start_pos": np.array([len(k) - 1]),
            }
            request = inference("paged_attention", inputs, id=str(n), parameters={"cache": self.cache.name})
            (self.folder / f"{n}.http").write_bytes(request)
            (self.folder / f"{n}.expected").write_bytes(expected[n % DISTINCT_QUERIES].tobytes())

    def _batches(self) -> tuple[int, int]:
        stats = self.daemon.client.stats("paged_attention")[0]
        return stats["inference_count"], stats["execution_count"]

    def _wrk(self, connections: int, seconds: float, threads: int) -> Json:
        most_threads = max(1, min(threads, len(os.sched_getaffinity(0)) // 2, connections // 4))
        threads = max(count for count in range(1, most_threads + 1) if connections % count == 0)
        script = Path(__file__).with_name("replay.lua")
        command = ["wrk", f"-t{threads}", f"-c{connections}", f"-d{math.ceil(seconds) + 1}", "--timeout=60"]
        command += [f"-s{script}", self.daemon.url, "--", str(self.folder), str(threads), str(connections)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            time.sleep(WRK_START_S + seconds)  # wrk's own -d takes only whole seconds
            wrk.send_signal(signal.SIGINT)
            output = wrk.communicate()[0]
        if wrk.returncode == -signal.SIGINT:  # it had not even begun
            return {"requests_per_s": 0}
        if "{" not in output:
            raise RuntimeError(f"wrk gave no result:\n{output}")
        result: Json = json.loads(output[output.rindex("{") :])
        if result.pop("failed"):
            raise RuntimeError(f"replies were wrong or missing:\n{output}")
        return result

    def run(self, connections: int, seconds: float, threads: int = 4) -> Json:
        """Throughput, percentiles and the mean batch. Raises if any reply is wrong."""
        requests, launches = self._batches()
        while not (result := self._wrk(connections, seconds, threads))["requests_per_s"]:
            if (seconds := 2 * seconds) > LONGEST_RUN_S:
                raise RuntimeError("the daemon gives no replies")
        requests_after, launches_after = self._batches()
        mean_batch = round((requests_after - requests) / (launches_after - launches), 1)
        return {"connections": connections, **result, "mean_batch": mean_batch}

    def __enter__(self) -> DecodeLoad:
        return self

    def __exit__(self, *_: object) -> None:
        self.cache.delete()
