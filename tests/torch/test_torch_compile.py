"""torch.compile(fullgraph=True) gives the bits of eager calls."""

import pytest
import torch
from attnd import kernels
from torch_cases import Pages, randn

HEADS = {"dtype": torch.bfloat16, "num_q_heads": 4, "num_kv_heads": 2, "head_dim": 64}


def assert_compiles(function, *arguments, backend="aot_eager"):
    torch.compiler.reset()
    got = torch.compile(function, fullgraph=True, backend=backend)(*arguments)
    torch.testing.assert_close(got, function(*arguments), rtol=0, atol=0)


def test_the_functions_of_attention(device):
    pages = Pages(device, [1, 3], [40, 9], 8)
    q, k, v = randn(device, 4, 4, 64), pages.pool(2, 64), pages.pool(2, 64)
    q_mla, latents = randn(device, 4, 16, 576), pages.pool(576)

    def attend(q):
        dense = kernels.prefill(q, q, q, [0, 1, 4], causal=True, sm_scale=0.3)
        paged = kernels.paged_attention(q, k, v, pages.indices, pages.batch, window_left=5)
        batch = kernels.PagedBatch([0, 5], [40, 9], [0, 1, 4])
        latent = kernels.mla(
            *q_mla.split(512, -1), *latents.split(512, -1), pages.indices, batch, sm_scale=0.1
        )
        return kernels.merge_states(
            torch.stack([dense.o, paged.o]), torch.stack([dense.lse, paged.lse])
        ), latent.o

    assert_compiles(attend, q)


def test_lengths_on_the_device(device):
    q, pool = randn(device, 2, 4, 64), randn(device, 4, 8, 2, 64)
    rows, lens, table = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 1, 2], [9, 3], [[1, 2], [3, 0]])
    )
    plan = kernels.PagedAttentionPlan(device).plan(kernels.Bounds(2, 2, 16), page_size=8, **HEADS)

    def attend(q, lens):
        lengths = kernels.Lengths(rows, lens)
        return kernels.paged_attention(
            plan.run(q, pool, pool, table, lengths=lengths), pool, pool, table, lengths
        )

    assert_compiles(attend, q, lens)


def test_a_compiled_layer_follows_its_plan_and_writes_its_cache(device):
    plan, indices = kernels.PagedAttentionPlan(device), torch.arange(4, dtype=torch.int32, device=device)

    def layer(mixed, cache, slots):
        sizes = {
            "num_q_heads": 4,
            "num_k_heads": 2,
            "num_v_heads": 2,
            "head_q": 64,
            "head_k": 64,
            "head_v": 64,
        }
        q, k, v = (x[0] for x in kernels.qkv_split(mixed, **sizes))
        kernels.kv_append(k, v, cache[0], cache[1], slots)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        return plan.run(q, cache[0], cache[1], indices, lse=lse) * 2, lse

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    caches = torch.zeros(2, 2, 4, 8, 2, 64, dtype=torch.bfloat16, device=device).unbind()
    for start, end in (0, 5), (5, 12), (12, 15):
        plan.plan(kernels.PagedBatch([0], [end], [0, end - start]), page_size=8, causal=True, **HEADS)
        mixed, slots = randn(device, end - start, 512), torch.arange(start, end, device=device)
        got, want = compiled(mixed, caches[0], slots), layer(mixed, caches[1], slots)
        torch.testing.assert_close((got, caches[0]), (want, caches[1]), rtol=0, atol=0)


def test_gemm_and_moe(device):
    x, w, ids = (
        randn(device, 5, 32),
        randn(device, 2, 32, 32),
        torch.tensor([[0], [1], [1], [0], [-1]], device=device),
    )
    experts = ids, torch.ones(5, 1, device=device), w.repeat(1, 2, 1), w
    gemm, moe = kernels.GroupedGemmPlan(device).plan(x, w, [0, 2, 5]), kernels.MoePlan(device).plan(x, ids, w)

    def multiply(x):
        wide = kernels.grouped_gemm(x, w, [0, 5], [1], out_dtype=torch.float32, w_layout="kn")
        return wide, gemm.run(x, w, [0, 2, 5]), kernels.moe(x, *experts), moe.run(x, *experts)

    assert_compiles(multiply, x)


@pytest.mark.parametrize("planned", [False, True])
def test_fmha_and_its_gradient(device, planned):
    qkv, options = randn(device, 20, 3, 2, 32).requires_grad_(), {"p_dropout": 0.3, "seed": 2**63 + 5}
    plan = kernels.FmhaPlan(device).plan([0, 7, 20], dtype=qkv.dtype, num_heads=2, head_dim=32, **options)

    def attend(qkv):
        return plan.run(qkv) if planned else kernels.fmha(qkv, [0, 7, 20], **options)

    torch.compiler.reset()
    results = torch.compile(attend, fullgraph=True, backend="aot_eager")(qkv), attend(qkv)
    got, want = ((o, *torch.autograd.grad(o.square().sum(), qkv)) for o in results)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_inductor_keeps_the_order_of_a_write_and_a_read(device):
    q, k, indices = (
        randn(device, 1, 4, 64),
        randn(device, 1, 2, 64),
        torch.zeros(1, dtype=torch.int32, device=device),
    )
    plan = kernels.PagedAttentionPlan(device).plan(kernels.PagedBatch([0], [1]), page_size=8, **HEADS)
    pools, slots = [randn(device, 1, 8, 2, 64) for _ in range(2)], indices.long()

    def layer(q, k):
        kernels.kv_append(k, k, *pools, slots)
        return plan.run(q, *pools, indices)

    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, fullgraph=True)(q, k), k.repeat_interleave(2, 1))
