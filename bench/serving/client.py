"""What the Python client adds to a round trip, and how fast it moves large tensors."""

from __future__ import annotations

import time

import attnd
import numpy as np

from .daemon import Daemon, Json, Link, inference
from .decode import PAGE_SIZE, Heads, attend


def client_overhead(daemon: Daemon, context: int, seconds: float) -> Json:
    """The same token through the client and as ready bytes on a bare socket, alternately."""
    heads, rng = Heads(), np.random.default_rng(0)
    q = rng.standard_normal((1, heads.queries, heads.size)).astype(np.float16)
    k, v = rng.standard_normal((2, context, heads.kv, heads.size)).astype(np.float16)
    shape: attnd.CacheOptions = {"dtype": "FP16", "num_kv_heads": heads.kv, "head_dim": heads.size}
    with (
        attnd.Client(daemon.url) as client,
        client.create_cache("gqa", context // PAGE_SIZE, **shape) as cache,
    ):
        sequence, link = cache.sequence(), Link(daemon.address)
        cache.append(sequence, k, v)
        k, v, last = k[-1:], v[-1:], [context - 1]
        inputs = {"q": q, "k": k, "v": v, "seq_ids": np.array([sequence.id]), "start_pos": np.array(last)}
        request = inference("paged_attention", inputs, parameters={"cache": cache.name})

        times_us: list[tuple[float, float]] = []
        end = time.perf_counter() + seconds
        while (began := time.perf_counter()) < end or len(times_us) < 5:
            bare = link.ask(request)
            between = time.perf_counter()
            reply = cache.paged_attention(sequence, q, k, v, start_pos=last)
            times_us.append(((between - began) * 1e6, (time.perf_counter() - between) * 1e6))
            if not bare.endswith(reply.o.tobytes()):
                raise RuntimeError("the client's result differs from the bare socket's")
    bare_us, client_us = np.median(times_us, axis=0).round(1)
    return {"socket_p50_us": bare_us, "client_p50_us": client_us, "added_us": round(client_us - bare_us, 1)}


def large_prefill(daemon: Daemon, tokens: int, seconds: float) -> Json:
    """A causal prefill whose tensors all cross a Unix socket. The last token's result is checked."""
    heads, rng = Heads(), np.random.default_rng(0)
    q = rng.standard_normal((tokens, heads.queries, heads.size), np.float32).astype(np.float16)
    k, v = rng.standard_normal((2, tokens, heads.kv, heads.size), np.float32).astype(np.float16)
    query, keys, values = (rows.astype(np.float32) for rows in (q[-1, :1], k[:, 0], v[:, 0]))
    expected = attend(query, keys, values, heads.size**-0.5)

    def round_trip_us() -> float:
        began = time.perf_counter()
        reply = daemon.client.prefill(q, k, v, causal=True)
        elapsed_us = (time.perf_counter() - began) * 1e6
        if not np.allclose(reply.o[-1, :1], expected, atol=0.01):
            raise RuntimeError("the prefill's result is wrong")
        return elapsed_us

    def repeat() -> list[float]:
        times_us, end = [round_trip_us()], time.perf_counter() + seconds
        while time.perf_counter() < end:
            times_us.append(round_trip_us())
        return times_us

    first_us = repeat()[0]  # a warm-up, for the pools of both ends
    p50, p99 = np.percentile(repeat(), [50, 99])
    size = 2 * q.nbytes + k.nbytes + v.nbytes
    times = {"p50_us": round(p50), "p99_us": round(p99), "first_us": round(first_us)}
    return times | {"mib": size / 2**20, "gb_per_s": round(size / p50 / 1e3, 2)}
