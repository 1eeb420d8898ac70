"""What the Python client adds to a round trip."""

from __future__ import annotations

import time

import attnd
import numpy as np

from .daemon import Daemon, Json, Link, inference
from .decode import PAGE_SIZE, Heads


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
