import pytest
import torch
from attnd import kernels
from torch_cases import Pages, assert_close, assert_state, indptr, ragged, randn

SCORES = [{}, {"causal": True}, {"causal": True, "window_left": 70, "logits_soft_cap": 2.0, "sm_scale": 0.3}]


@pytest.mark.parametrize("dtype, heads, page_size", [(torch.float16, 128, 1), (torch.bfloat16, 5, 64)])
def test_mla_reads_both_halves_of_one_pool(device, dtype, heads, page_size):
    pages = Pages(device, [1, 3, 0, 1], [1300, 77, 5, 0], page_size)
    q, pool = randn(device, 5, heads, 576, dtype=dtype), pages.pool(576, dtype=dtype)
    halves = (*q.split(512, -1), *pool.split(512, -1))
    got = kernels.mla(*halves, pages.indices, pages.batch, sm_scale=0.07, causal=True)
    assert_state(got, pages.attend(q, pool[:, :, None], pool[:, :, None, :512], sm_scale=0.07, causal=True))


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("dim, dim_v", [(64, 64), (192, 128)])
def test_prefill_takes_ragged_strided_batches(device, dim, dim_v, scores):
    rows, keys = indptr([200, 0, 9, 33]), indptr([200, 4, 1500, 20])
    q, sinks = randn(device, 6, rows[-1], dim).transpose(0, 1), randn(device, 6, dtype=torch.float32)
    k, v = randn(device, keys[-1], 2, dim + dim_v).split([dim, dim_v], -1)
    contexts = [(k[a:b], v[a:b]) for a, b in zip(keys, keys[1:], strict=False)]
    got = kernels.prefill(q, k, v, rows, torch.tensor(keys, device=device), sinks=sinks, **scores)
    assert_state(got, ragged(q, rows, contexts, sinks=sinks, **scores))


def test_prefill_agrees_with_pytorchs_own_attention(device):
    q, k, v = (randn(device, 150, 4, 128) for _ in range(3))
    heads_first = (x.float().transpose(0, 1) for x in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    assert_close(kernels.prefill(q, k, v, causal=True).o, want.transpose(0, 1))


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_paged_attention_mixes_decode_and_prefill(device, kv_dtype, scores):
    pages = Pages(device, [1, 140, 1], [2500, 300, 1], 16)
    q, k, v = (
        randn(device, 142, 8, 128),
        pages.pool(2, 128, dtype=kv_dtype),
        pages.pool(2, 128, dtype=kv_dtype),
    )
    k_scale, v_scale = (0.5, 3.0) if kv_dtype.itemsize == 1 else (1.0, 1.0)
    got = kernels.paged_attention(
        q, k, v, pages.indices, pages.batch, k_scale=k_scale, v_scale=v_scale, **scores
    )
    assert_state(got, pages.attend(q, k.float() * k_scale, v.float() * v_scale, **scores))


def test_merging_the_parts_of_a_context_gives_the_whole(device):
    q, k, v = randn(device, 7, 4, 64), randn(device, 300, 2, 64), randn(device, 300, 2, 64)
    parts = [kernels.prefill(q, k[a:b], v[a:b]) for a, b in [(0, 100), (100, 100), (100, 300)]]
    got = kernels.merge_states(*map(torch.stack, zip(*parts, strict=True)))
    assert_state(got, ragged(q, [0, 7], [(k, v)]))


def test_a_plan_serves_many_runs_and_batches(device):
    plan = kernels.PagedAttentionPlan(device)
    for kv_lens in [40, 3], [9000, 700]:
        pages = Pages(device, [1, 1], kv_lens, 8)
        plan.plan(pages.batch, dtype=torch.bfloat16, num_q_heads=4, num_kv_heads=1, head_dim=64, page_size=8)
        assert plan.kernel.startswith("cpu" if device == "cpu" else ("sm90", "portable"))
        for _layer in range(2):
            q, k, v = randn(device, 2, 4, 64), pages.pool(1, 64), pages.pool(1, 64)
            out = torch.empty_like(q)
            assert plan.run(q, k, v, pages.indices.cpu().long(), out=out) is out
            assert_close(out, pages.attend(q, k, v).o)


def test_a_batch_invariant_sequence_ignores_its_neighbours(device):
    q, ckv = randn(device, 40, 16, 576), randn(device, 40, 64, 576)
    plan, results = kernels.MlaPlan(device, batch_invariant=True), []
    for count in 1, 40:
        plan.plan(
            kernels.PagedBatch([0] * count, [2500] * count),
            dtype=q.dtype,
            num_heads=16,
            page_size=64,
            sm_scale=0.1,
        )
        results.append(plan.run(*q[:count].split(512, -1), *ckv.split(512, -1), range(40))[0])
    assert torch.equal(*results)


def test_empty_batches_are_legal(device):
    q, pool = randn(device, 0, 4, 64), randn(device, 0, 16, 4, 64)
    assert kernels.prefill(q, q, q, [0]).o.shape == q.shape
    assert kernels.paged_attention(q, pool, pool, [], kernels.PagedBatch([], [])).lse.shape == (0, 4)
