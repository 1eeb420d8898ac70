"""What one eager call of attnd.kernels costs the host: python -m bench.binding

The problems are so small that the GPU keeps up. Each figure is the median of 7 rounds of 100 calls.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from attnd import kernels


def host_us(call: Callable[[], object]) -> float:
    rounds = []
    for _ in range(7):
        call()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(100):
            call()
        rounds.append((time.perf_counter() - began) * 1e6 / 100)
    return statistics.median(rounds)


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def int32(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def main() -> None:
    q, k, pools = randn(1, 32, 128), randn(1, 8, 128), randn(2, 4, 16, 8, 128).unbind()
    pages, slots, batch = int32(0, 1, 2, 3), int32(3).long(), kernels.PagedBatch([0], [20])
    table, lengths, out = pages[None], kernels.Lengths(int32(0, 1), int32(20)), torch.empty_like(q)
    heads: dict[str, Any] = {"dtype": q.dtype, "num_q_heads": 32, "num_kv_heads": 8, "head_dim": 128}
    paged = kernels.PagedAttentionPlan("cuda").plan(batch, page_size=16, **heads)
    bounded = kernels.PagedAttentionPlan("cuda").plan(kernels.Bounds(1, 1, 64), page_size=16, **heads)
    prefill = kernels.PrefillPlan("cuda").plan([0, 1], **heads)
    mla = kernels.MlaPlan("cuda").plan(batch, dtype=q.dtype, num_heads=16, page_size=16, sm_scale=0.1)
    latents = randn(1, 16, 512), randn(1, 16, 64), randn(4, 16, 512), randn(4, 16, 64)
    x, w, segments = randn(8, 64), randn(1, 64, 64), int32(0, 8)
    gemm = kernels.GroupedGemmPlan("cuda").plan(x, w, segments)
    k_cache, v_cache, by_head = pools[0], pools[1], q[:, :, None]
    calls: dict[str, Callable[[], object]] = {
        "kv_append": lambda: kernels.kv_append(k, k, k_cache, v_cache, slots),
        "paged attention": lambda: paged.run(q, k_cache, v_cache, pages),
        "the same with Bounds and out": lambda: bounded.run(
            q, k_cache, v_cache, table, lengths=lengths, out=out
        ),
        "and with reuse_table": lambda: bounded.run(
            q, k_cache, v_cache, table, lengths=lengths, out=out, reuse_table=True
        ),
        "prefill": lambda: prefill.run(q, k, k),
        "mla": lambda: mla.run(*latents, pages),
        "grouped GEMM": lambda: gemm.run(x, w, segments),
        "PyTorch's attention": lambda: torch.nn.functional.scaled_dot_product_attention(
            by_head, by_head, by_head
        ),
    }
    for name, call in calls.items():
        print(f"{name:30}{host_us(call):6.1f} µs")


if __name__ == "__main__":
    main()
