"""What a lease costs a frontend in Python."""

import statistics
import time

import attnd

from .shapes import Json

SEQUENCES, CONTEXT, STEPS, AHEAD = 256, 1024, 200, 32


def measure(client: attnd.Client, device: str) -> Json:
    """Sequences cross page boundaries at different steps. No kernel runs, so the rows stay as they are."""
    pages = SEQUENCES * ((CONTEXT + 2 * STEPS) // 16 + 2)
    advances, blocks = [], []
    with (
        client.create_cache(
            "gqa", pages, num_layers=2 if device == "cpu" else 32, num_kv_heads=1, head_dim=32
        ) as cache,
        cache.map() as mapped,
    ):
        sequences = [cache.sequence() for _ in range(SEQUENCES)]
        with mapped.step(sequences, [CONTEXT + i % 16 for i in range(SEQUENCES)]) as step:
            for _ in range(STEPS):
                began = time.perf_counter()
                step.advance()
                advances.append(time.perf_counter() - began)
        for _ in range(STEPS // 10):
            began = time.perf_counter()
            with mapped.step(sequences):
                pass
            blocks.append(time.perf_counter() - began)
        with mapped.step(sequences, ahead=AHEAD) as step:
            began = time.perf_counter()
            for _ in range(3 * (AHEAD + 1)):
                step.advance()
            ahead_us = round(1e6 * (time.perf_counter() - began) / (3 * (AHEAD + 1)))
    times = {"advance_us": advances, "block_us": blocks}
    medians = {name: round(1e6 * statistics.median(each)) for name, each in times.items()}
    return {"sequences": SEQUENCES, "context": CONTEXT, **medians, "ahead": AHEAD, "ahead_us": ahead_us}
