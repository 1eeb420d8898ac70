"""Starts a daemon, fills an MLA cache over HTTP, decodes from it, and checks and times the result."""

import os
import statistics
import time

import attnd
import numpy as np
from numpy.typing import NDArray

BATCH, TOKENS, HEADS, SM_SCALE = 16, 1024, 128, 192**-0.5
rng = np.random.default_rng(0)


def random(*shape: int) -> NDArray[np.float16]:
    return rng.standard_normal(shape, np.float32).astype(np.float16)


def exact_attention(q: NDArray[np.float16], kv: NDArray[np.float16]) -> NDArray[np.float64]:
    scores = SM_SCALE * q.astype(np.float64) @ kv.astype(np.float64).T
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(weights @ kv[:, :512].astype(np.float64) / weights.sum(1, keepdims=True))


def main() -> None:
    started = time.perf_counter()
    with attnd.launch() as client:
        print(f"The daemon was ready in {time.perf_counter() - started:.2f} s:\n{client.log().rstrip()}\n")
        cache = client.create_cache("mla", BATCH * TOKENS // 64, dtype=np.float16, page_size=64)
        sequences = [cache.sequence() for _ in range(BATCH)]
        kv = random(BATCH, TOKENS, 576)
        for sequence, rows in zip(sequences, kv, strict=True):
            cache.append(sequence, rows[:, :512], rows[:, 512:])
        print(f"Filled a cache with {BATCH} sequences of {TOKENS} tokens.")

        q = random(BATCH, HEADS, 576)
        q_nope, q_pe = q[..., :512].copy(), q[..., 512:].copy()
        replies, round_trips = [], []
        for _ in range(15):
            started = time.perf_counter()
            replies.append(cache.mla(sequences, q_nope, q_pe, sm_scale=SM_SCALE))
            round_trips.append(time.perf_counter() - started)

    want = np.stack([exact_attention(*pair) for pair in zip(q, kv, strict=True)])
    error = (np.linalg.norm(replies[-1].o - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()
    if not error < 2e-3:
        raise SystemExit(f"The result is wrong: a row's relative error is {error:.1e}.")
    print(f"Decoded one token of each with {HEADS} heads, on the kernel {replies[-1].kernel}.")
    print(f"Checked against float64: the worst row's relative error is {error:.1e}.")
    print(
        f"Median of {len(replies)}: {statistics.median(reply.compute_us for reply in replies):.0f} us on the "
        f"device, {1e6 * statistics.median(round_trips):.0f} us for the round trip."
    )
    print(f"\nTo keep a daemon running:\n\n    {os.environ.get('ATTND_BIN', 'attnd')} serve")


if __name__ == "__main__":
    main()
