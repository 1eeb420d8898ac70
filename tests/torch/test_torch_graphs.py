"""CUDA graphs and streams."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from attnd import kernels
from torch_cases import assert_close, randn

HEADS = {"dtype": torch.bfloat16, "num_q_heads": 8, "num_kv_heads": 2, "head_dim": 128}


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay():
        graph.replay()
        return result

    return replay


def batch(*kv_lens):
    return kernels.PagedBatch([0] * len(kv_lens), kv_lens)


def test_a_captured_mla_serves_new_lengths(gpu):
    tensors = (
        *randn(gpu, 3, 32, 576).split(512, -1),
        *randn(gpu, 400, 16, 576).split(512, -1),
        torch.randperm(400, device=gpu),
    )
    plan, options = (
        kernels.MlaPlan(gpu, replayable=True),
        {"dtype": torch.bfloat16, "num_heads": 32, "page_size": 16, "sm_scale": 0.07},
    )
    plan.plan(batch(1, 1, 1), **options)
    replay = captured(lambda: plan.run(*tensors))
    for lengths in batch(6400, 0, 33), batch(5, 900, 2000):
        plan.plan(lengths, **options)
        assert_close(replay(), kernels.mla(*tensors, lengths, sm_scale=0.07).o)


def test_a_captured_paged_attention_serves_new_lengths(gpu):
    tensors = randn(gpu, 3, 8, 128), *randn(gpu, 2, 400, 16, 2, 128), torch.randperm(400, device=gpu)
    plan = kernels.PagedAttentionPlan(gpu, replayable=True).plan(batch(1, 1, 1), page_size=16, **HEADS)
    replay = captured(lambda: plan.run(*tensors))
    for lengths in batch(6400, 0, 33), batch(5, 900, 2000):
        plan.plan(lengths, page_size=16, **HEADS)
        assert_close(replay(), kernels.paged_attention(*tensors, lengths).o)
    with pytest.raises(ValueError, match="only its lengths may change"):
        plan.plan(batch(1, 1), page_size=16, **HEADS)


def test_a_captured_prefill_serves_new_lengths(gpu):
    tensors = randn(gpu, 600, 8, 128), *randn(gpu, 2, 600, 2, 128)
    plan = kernels.PrefillPlan(gpu, replayable=True).plan([0, 300, 600], causal=True, **HEADS)
    replay = captured(lambda: plan.run(*tensors))
    plan.plan([0, 7, 600], causal=True, **HEADS)
    assert_close(replay(), kernels.prefill(*tensors, [0, 7, 600], causal=True).o)


def test_a_captured_gemm_serves_new_segments(gpu):
    x, w, segments = randn(gpu, 100, 64), randn(gpu, 2, 32, 64), torch.tensor([0, 50, 100], device=gpu)
    plan = kernels.GroupedGemmPlan(gpu).plan(x, w, segments)
    replay = captured(lambda: plan.run(x, w, segments))
    segments[1] = 3
    assert_close(replay(), kernels.grouped_gemm(x, w, [0, 3, 100]))
    with pytest.raises(ValueError, match="not replayable"):
        plan.plan(x, w, segments)


def test_both_passes_of_fmha_can_be_captured(gpu):
    qkv, d_o = randn(gpu, 300, 3, 2, 64), randn(gpu, 300, 2, 64)
    options = {"dtype": qkv.dtype, "num_heads": 2, "head_dim": 64, "p_dropout": 0.1, "seed": 7}
    plan = kernels.FmhaPlan(gpu, replayable=True).plan([0, 150, 300], **options)
    replay = captured(lambda: plan.backward(qkv, plan.forward(qkv), d_o))
    plan.plan([0, 10, 300], **options)
    kernels.fmha(qkv.requires_grad_(), [0, 10, 300], p_dropout=0.1, seed=7).backward(d_o)
    assert_close(replay().flatten(1), qkv.grad.flatten(1))


def test_planning_in_a_graph_is_refused(gpu):
    q = randn(gpu, 10, 2, 64)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="plan first"):
        kernels.prefill(q + 1, q, q)


def test_work_goes_to_the_current_stream(gpu):
    source = randn(gpu, 64, 2, 64)
    q, want = torch.zeros_like(source), kernels.prefill(source, source, source).o
    plan = kernels.PrefillPlan(gpu).plan([0, 64], dtype=q.dtype, num_q_heads=2, num_kv_heads=2, head_dim=64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        q.copy_(source)
        assert torch.equal(plan.run(q, q, q), want)


def test_a_thread_that_has_not_used_cuda_can_run_a_plan(gpu):
    q = randn(gpu, 300, 2, 64)
    plan = kernels.PrefillPlan(gpu).plan([0, 300], dtype=q.dtype, num_q_heads=2, num_kv_heads=2, head_dim=64)
    want, out = plan.run(q, q, q), torch.zeros_like(q)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(plan.run, q, q, q, out=out).result()
    assert torch.equal(out, want)


def test_fifty_captured_plans_share_one_workspace(gpu):
    q, pool, indices = (
        randn(gpu, 50, 8, 128),
        randn(gpu, 400, 16, 2, 128),
        torch.arange(400, device=gpu).int(),
    )
    out, before, kept = torch.empty_like(q), torch.cuda.memory_allocated(), []
    for size in range(1, 51):
        plan = kernels.PagedAttentionPlan(gpu, replayable=True).plan(
            batch(*[6400] * size), page_size=16, **HEADS
        )
        work = functools.partial(plan.run, q[:size], pool, pool, indices, out=out[:size])
        kept.append((plan, captured(work)))
    assert torch.cuda.memory_allocated() - before < 256 << 20
    assert_close(kept[2][1](), kernels.paged_attention(q[:3], pool, pool, indices, batch(*[6400] * 3)).o)


def test_a_captured_function_reads_its_lengths_from_the_device(gpu):
    q, pool, table = randn(gpu, 3, 8, 128), randn(gpu, 400, 16, 2, 128), torch.randperm(400, device=gpu).int()
    lengths = kernels.Lengths(torch.arange(4, device=gpu).int(), torch.ones(3, device=gpu).int())
    rows = table.repeat(3, 1)
    replay = captured(lambda: kernels.paged_attention(q, pool, pool, rows, lengths).o)
    for kv_lens in (6400, 0, 33), (5, 900, 2000):
        lengths.kv_lens.copy_(torch.tensor(kv_lens))
        assert_close(replay(), kernels.paged_attention(q, pool, pool, table, batch(*kv_lens)).o)
