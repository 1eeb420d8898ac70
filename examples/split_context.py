"""One context is held half and half by two daemons. Only queries and partial results travel."""

import asyncio

import attnd
import numpy as np
from numpy.typing import NDArray

TOKENS, HEADS, KV_HEADS, DIM = 8192, 32, 8, 128
Halves = NDArray[np.float16]


async def attend_to_part(address: str, q: Halves, k: Halves, v: Halves) -> attnd.Reply:
    async with (
        attnd.AsyncClient(address) as client,
        await client.create_cache(
            "gqa", len(k) // 16, dtype=k.dtype, num_kv_heads=KV_HEADS, head_dim=DIM
        ) as cache,
    ):
        sequence = cache.sequence()
        await cache.append(sequence, k, v)
        return await cache.paged_attention(sequence, q, outputs=["o", "lse"])


async def main() -> None:
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, HEADS, DIM), np.float32).astype(np.float16)
    k, v = rng.standard_normal((2, TOKENS, KV_HEADS, DIM), np.float32).astype(np.float16)
    half = TOKENS // 2
    # With two GPUs, add --device cuda:0 and --device cuda:1.
    with attnd.launch("--memory-limit", "1G") as first, attnd.launch("--memory-limit", "1G") as second:
        parts = await asyncio.gather(
            attend_to_part(first.address, q, k[:half], v[:half]),
            attend_to_part(second.address, q, k[half:], v[half:]),
        )
        merged = first.merge_states(
            np.stack([part.o for part in parts]), np.stack([part.lse for part in parts])
        )
        whole = first.prefill(q, k, v).o.astype(np.float32)
    error = np.linalg.norm(merged.o - whole) / np.linalg.norm(whole)
    print(f"two halves of {half} tokens, merged, differ from the whole by {error:.1e}")


if __name__ == "__main__":
    asyncio.run(main())
