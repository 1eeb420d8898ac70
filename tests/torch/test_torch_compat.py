"""The stand-in modules against plain PyTorch, by each package's own conventions."""

import math
import os
import subprocess
import sys

import pytest
import torch
from attnd import compat
from attnd.compat import _flash_attn_2 as fa2
from attnd.compat import _flash_attn_3 as fa3
from attnd.compat import _flash_mla as flash_mla
from attnd.compat import _flashinfer_attention as flashinfer
from attnd.compat._flashinfer_gemm import SegmentGEMMWrapper
from attnd.compat._flashinfer_tools import _MLA_EVENTS, bench_gpu_time, export_to_perfetto_trace
from attnd.compat._padding import pad_input, unpad_input
from torch_cases import Pages, assert_close, indptr, ragged, randn


def int32(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def formula(q, k, v, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0):
    """One sequence's o, and its lse as [heads, rows]."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) / math.sqrt(q.shape[2])
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    j, p = (
        torch.arange(len(k), device=q.device),
        torch.arange(len(k) - len(q), len(k), device=q.device)[:, None],
    )
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (j < p - left) & (left >= 0) | (j > p + right) & (right >= 0)
    if attention_chunk:
        hidden |= j // attention_chunk != p // attention_chunk
    scores = scores.masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def assert_result(o, lse, want, empty=-torch.inf):
    assert_close(o, want[0])
    torch.testing.assert_close(lse, want[1].masked_fill(want[1].isinf(), empty), atol=5e-3, rtol=1e-4)


def batched(qs, ks, vs, **masks):
    results = [formula(q, k, v, **masks) for q, k, v in zip(qs, ks, vs, strict=True)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


MASKS = [{}, {"causal": True, "softcap": 2.0}, {"window_size": (9, 4)}, {"window_size": (-1, 0)}]


@pytest.mark.parametrize("masks", MASKS, ids=str)
@pytest.mark.parametrize("rows, keys, dim", [(20, 45, 64), (30, 7, 59)])
def test_dense_functions(device, masks, rows, keys, dim):
    q, kv = randn(device, 2, 4, rows, dim).transpose(1, 2), randn(device, 2, keys, 2, 2, dim)
    want = batched(q, *kv.unbind(2), **masks)
    assert_result(*fa2.flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **masks)[:2], want, torch.inf)
    assert_result(*fa3.flash_attn_func(q, *kv.unbind(2), return_attn_probs=True, **masks), want)


@pytest.mark.parametrize("masks", [*MASKS, {"attention_chunk": 16, "window_size": (-1, 3)}], ids=str)
def test_varlen_functions(device, masks):
    q_lens, room, used = [20, 0, 5], [30, 3, 50], [25, 3, 2]
    q, k, v = randn(device, 25, 4, 64), *randn(device, 2, 83, 2, 64)
    lengths = int32(device, indptr(q_lens)), int32(device, indptr(room)), 20, 50

    def want(lens):
        parts = [
            formula(a, b[:n], c[:n], **masks)
            for a, b, c, n in zip(q.split(q_lens), k.split(room), v.split(room), lens, strict=True)
        ]
        return torch.cat([o for o, _ in parts]), torch.cat([lse for _, lse in parts], 1)

    assert_result(
        *fa3.flash_attn_varlen_func(
            q, k, v, *lengths, seqused_k=int32(device, used), return_attn_probs=True, **masks
        ),
        want(used),
    )
    if "attention_chunk" not in masks:
        assert_result(
            *fa2.flash_attn_varlen_func(q, k, v, *lengths, return_attn_probs=True, **masks)[:2],
            want(room),
            torch.inf,
        )


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_kvcache_appends_and_attends(device, version, paged):
    lens, owners, leftpad = [40, 0, 13], [2, 0, 3], [5, 0, 0]
    q, (k, v), rows = (
        randn(device, 3, 2, 4, 64),
        randn(device, 2, 3, 2, 2, 64),
        randn(device, 2, 4, 48, 2, 64),
    )
    table, caches, after = torch.randperm(12, device=device).int().view(4, 3), rows.clone(), rows.clone()
    options = {
        "cache_seqlens": int32(device, lens),
        "cache_batch_idx": int32(device, owners),
        "cache_leftpad": int32(device, leftpad),
    }
    if paged:
        caches = caches.view(2, 12, 16, 2, 64)[:, table.flatten().argsort()]
        options["block_table" if version == 2 else "page_table"] = table
    got = {2: fa2, 3: fa3}[version].flash_attn_with_kvcache(
        q, *caches, k, v, causal=True, return_softmax_lse=True, **options
    )
    for b, (owner, n) in enumerate(zip(owners, lens, strict=True)):
        after[0, owner, n : n + 2], after[1, owner, n : n + 2] = k[b], v[b]
    assert torch.equal(caches[:, table].flatten(2, 3) if paged else caches, after)
    seen = [
        [part[owner, first : n + 2] for owner, first, n in zip(owners, leftpad, lens, strict=True)]
        for part in after
    ]
    assert_result(*got, batched(q, *seen, causal=True))


def test_ragged_queries_over_pages(device):
    q, pool, table = randn(device, 9, 4, 64), randn(device, 4, 16, 2, 64), int32(device, [[3, 1], [0, -1]])
    keys = [pool[[3, 1]].flatten(0, 1)[:30], pool[0, :4]]
    want = torch.cat(
        [formula(rows, k, k, causal=True)[0] for rows, k in zip(q.split([8, 1]), keys, strict=True)]
    )
    rows = int32(device, [0, 8, 9])
    assert_close(
        fa2.flash_attn_varlen_func(
            q, pool, pool, rows, int32(device, [0, 30, 34]), 8, 30, causal=True, block_table=table
        ),
        want,
    )
    assert_close(
        fa3.flash_attn_with_kvcache(
            q,
            pool,
            pool,
            cache_seqlens=int32(device, [30, 4]),
            page_table=table,
            cu_seqlens_q=rows,
            causal=True,
        ),
        want,
    )


TRAINED = {
    "packed": lambda qkv: fa2.flash_attn_qkvpacked_func(qkv, causal=True),
    "packed 3": lambda qkv: fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), causal=True, num_heads_q=2),
    "apart": lambda qkv: fa2.flash_attn_func(*qkv.unbind(2), causal=True),
    "varlen": lambda qkv: fa2.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), int32(qkv.device, [0, 20, 40]), 20, causal=True
    ).unflatten(0, (2, 20)),
}


@pytest.mark.parametrize("name", TRAINED)
def test_gradients(device, name):
    qkv, d_o = randn(device, 2, 20, 3, 2, 40).requires_grad_(), randn(device, 2, 20, 2, 40)
    got, want = TRAINED[name](qkv), batched(*qkv.unbind(2), causal=True)[0]
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(o, qkv, d_o.to(o.dtype))[0].flatten(2) for o in (got, want)))
    assert_close(TRAINED[name](qkv.detach()), want)


def test_dropout_reports_its_mask(device):
    qkv = randn(device, 1, 50, 3, 2, 32)
    o, _, probs = fa2.flash_attn_qkvpacked_func(qkv, 0.25, return_attn_probs=True)
    assert 0.2 < probs.signbit().float().mean() < 0.3
    assert_close(o, torch.einsum("bhqk,bkhd->bqhd", probs.float().relu() / 0.75, qkv[:, :, 2].float()))


def test_padding_goes_and_comes_back():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 1], [0, 0, 0, 1]])
    rows, indices, bounds, longest, used = unpad_input(x, mask)
    assert (bounds.tolist(), longest, used.tolist()) == ([0, 3, 4], 3, [3, 1])
    assert torch.equal(pad_input(rows, indices, 2, 4), x * mask[..., None])


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_flash_mla(device, kv_heads):
    q, pool = randn(device, 2, 2, 16, 576), randn(device, 3, 64, kv_heads, 576)
    got = flash_mla.flash_mla_with_kvcache(
        q,
        pool,
        int32(device, [[2, 0], [1, -1]]),
        int32(device, [100, 1]),
        512,
        *flash_mla.get_mla_metadata(),
        causal=True,
    )
    keys = [pool[[2, 0]].flatten(0, 1)[:100], pool[1, :1]]
    assert_result(*got, batched(q, keys, [k[..., :512] for k in keys], causal=True), torch.inf)


def page_table(pages, kv_lens):
    starts = indptr(-(-n // pages.page_size) for n in kv_lens)
    last = [(n - 1) % pages.page_size + 1 if n else 0 for n in kv_lens]
    return int32(pages.device, starts), pages.indices[: starts[-1]], int32(pages.device, last)


def assert_base_2(got, want):
    assert_close(got[0], want.o)
    torch.testing.assert_close(got[1] * math.log(2), want.lse, atol=5e-3, rtol=1e-4)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_flashinfer_grouped_query_wrappers(device, layout, graph):
    space, types = torch.empty(1, device=device), {"q_data_type": "bfloat16"}
    buffers = [int32(device, [0] * n) if graph else None for n in (4, 4, 100, 3)]
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, layout, graph, *buffers)
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(space, layout, graph, True, *buffers[1:])
    dense = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(space, layout, graph, backend="cutlass")

    def laid(x):
        return x.transpose(-3, -2).contiguous() if layout == "HND" else x

    for kv_lens in [70, 0, 5], [9, 200, 30]:
        pages = Pages(device, [9, 1, 2], kv_lens, 5)
        q, k, v, rows = (
            randn(device, 12, 4, 64),
            pages.pool(2, 64),
            pages.pool(2, 64),
            int32(device, pages.rows),
        )
        prefill.plan(
            rows, *page_table(pages, kv_lens), 4, 2, 64, 5, causal=True, logits_soft_cap=3.0, **types
        )
        want = pages.attend(q, k, v, causal=True, logits_soft_cap=3.0)
        assert_base_2(prefill.run(q, laid(torch.stack([k, v], 1)), return_lse=True), want)

        dense.plan(rows, int32(device, indptr(kv_lens)), 4, 2, 64, causal=True, logits_soft_cap=3.0, **types)
        assert_base_2(
            dense.run(q, *(laid(x.flatten(0, 1)[torch.cat(pages.slots)]) for x in (k, v)), return_lse=True),
            want,
        )

        decode.plan(*page_table(pages, kv_lens), 4, 2, 64, 5, window_left=20, **types)
        contexts = [(k.flatten(0, 1)[slots] * 0.5, v.flatten(0, 1)[slots] * 2) for slots in pages.slots]
        got = decode.run(q[:3], (laid(k), laid(v)), k_scale=0.5, v_scale=2.0, return_lse=True)
        assert_base_2(got, ragged(q, range(4), contexts, window_left=20))


def test_flashinfer_mla_and_its_profiler(device, tmp_path):
    pages, lens = Pages(device, [1, 2], [300, 7], 1), int32(device, [300, 7])
    q, pool = randn(device, 3, 64, 576), pages.pool(576)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(torch.empty(1, device=device), backend="fa3")
    wrapper.plan(
        int32(device, pages.rows),
        *page_table(pages, [300, 7])[:2],
        lens,
        64,
        512,
        64,
        1,
        True,
        0.07,
        q.dtype,
        q.dtype,
        use_profiler=True,
    )
    profile, path = torch.zeros(1 << 18, dtype=torch.uint64, device=device), tmp_path / "trace"
    got = wrapper.run(*q.split(512, -1), *pool.split(512, -1), return_lse=True, profiler_buffer=profile)
    assert_base_2(got, pages.attend(q, pool[:, :, None], pool[:, :, None, :512], sm_scale=0.07, causal=True))
    export_to_perfetto_trace(profile, _MLA_EVENTS.split(), str(path))
    assert (b"gemm-qk" if wrapper._host_plan.kernel.startswith("sm90") else b"mla") in path.read_bytes()


@pytest.mark.parametrize("column_major", [True, False])
def test_segment_gemm(device, column_major):
    x, w = randn(device, 10, 32), randn(device, 3, 32, 48)
    wrapper, given = SegmentGEMMWrapper(torch.empty(1)), w.mT.contiguous() if column_major else w
    for first in 3, 9:
        lens, chosen = torch.tensor([[first, 10 - first], [2, 0]], device=device)
        want = torch.cat([x[:first].float() @ w[2].float(), x[first:].float() @ w[0].float()])
        assert_close(wrapper.run(x, given, 2, column_major, seg_lens=lens, weight_indices=chosen), want)


@pytest.mark.parametrize("graph", [False, True])
def test_bench_gpu_time_measures_the_gpu(gpu, graph):
    short, long = (
        min(bench_gpu_time(torch.cuda._sleep, 1, 5, input_args=[cycles], use_cuda_graph=graph))
        for cycles in (100_000, 4_000_000)
    )
    assert 0 < short < long and long > 1


X = randn("cpu", 1, 4, 2, 64)
BOUNDS = int32("cpu", [0, 4])


def ragged_plan(**options):
    flashinfer.BatchPrefillWithRaggedKVCacheWrapper(X).plan(BOUNDS, BOUNDS, 2, 2, 64, **options)


REFUSALS = {
    "alibi_slopes": lambda: fa2.flash_attn_func(X, X, X, alibi_slopes=torch.ones(2)),
    "rotary_cos": lambda: fa2.flash_attn_with_kvcache(X, X, X, rotary_cos=X),
    "k_descale": lambda: fa3.flash_attn_func(X, X, X, k_descale=torch.ones(1, 2)),
    "window_size": lambda: fa2.flash_attn_func(X, X, X, 0.1, window_size=(2, 0)),
    "same lengths": lambda: fa2.flash_attn_func(X[:, :2].clone().requires_grad_(), X, X),
    "attn_sink": lambda: flash_mla.flash_mla_with_kvcache(X, X, X, X, 512, None, attn_sink=X),
    "pos_encoding_mode": lambda: ragged_plan(pos_encoding_mode="ALIBI"),
    "prefix_len_ptr": lambda: ragged_plan(prefix_len_ptr=BOUNDS),
    "o_data_type": lambda: ragged_plan(o_data_type=torch.bfloat16),
    "event_names": lambda: export_to_perfetto_trace(X, ["mine"], "unwritten"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_be_honoured_raises(name):
    with pytest.raises(NotImplementedError, match=name):
        REFUSALS[name]()


def run_script(folder, text, *flags):
    (folder / "script.py").write_text(text)
    command = [sys.executable, "-m", "attnd.compat", *flags, folder / "script.py", "--replace", "x"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    return done.stdout.split(), done.stderr


def test_a_script_finds_every_module_and_its_own_arguments(tmp_path):
    imports = "; ".join(f"import {name}" for name in compat._MODULES if name != "flashinfer.mla")
    text = f"""{imports}
import importlib.metadata as m, sys
print(__name__, *sys.argv[1:], flashinfer.mla.BatchMLAPagedAttentionWrapper.__name__[:8])
print(m.version("flash_attn"), *m.packages_distributions()["flash_attn_interface"])
print(hasattr(flashinfer, "norm"))
"""
    assert run_script(tmp_path, text, "--replace")[0] == [
        "__main__",
        "--replace",
        "x",
        "BatchMLA",
        "2.8.4+attnd",
        "flash-attn-3",
        "False",
    ]


def test_a_real_package_is_replaced_only_on_request(tmp_path):
    (tmp_path / "flash_mla.py").write_text("__version__ = 'real'")
    text = "import flash_mla; print(flash_mla.__version__)"
    printed, warned = run_script(tmp_path, text)
    assert printed == ["real"] and "flash_mla is installed, and stays in use" in warned
    assert run_script(tmp_path, text, "--replace")[0] == ["1.0.0+attnd"]
