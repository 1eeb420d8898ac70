"""Sparse MLA in attnd.kernels and the stand-in for flash_mla."""

import mmap
import re
import tempfile
import tracemalloc

import pytest
import torch
from attnd import kernels
from attnd.compat._flash_mla import flash_mla_with_kvcache, get_mla_metadata
from attnd.compat._flash_mla_sparse import flash_mla_sparse_fwd
from torch.utils._pytree import tree_map_only
from torch_cases import assert_close, assert_state

from bench.peers import formulas


def on(device, function):
    """Moves a call's tensors to the device, and its results back."""

    def moved(*arguments, **options):
        arguments, options = tree_map_only(torch.Tensor, lambda x: x.to(device), (arguments, options))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*arguments, **options))

    return moved


def engine_rows(row_bytes, pages, page_size, exponents=(-6, -3)):
    """A pool in an engine's format, and the keys that it holds, slot by slot."""
    count, width = (4, 128) if row_bytes == 656 else (7, 64)
    codes = (16 * torch.randn(pages, page_size, count, width)).to(torch.float8_e4m3fn)
    exponents, rest = (
        torch.randint(*exponents, (pages, page_size, 8)),
        torch.randn(pages, page_size, 64).bfloat16(),
    )
    scales = 2.0 ** exponents[..., :count]
    raw_codes, raw_rest = codes.view(torch.uint8).flatten(2), rest.view(torch.uint8)
    if row_bytes == 656:
        pool = torch.cat([raw_codes, scales.view(torch.uint8), raw_rest], 2)
    else:
        values = torch.cat([raw_codes, raw_rest], 2).flatten(1)
        pool = torch.cat([values, (exponents + 127).to(torch.uint8).flatten(1)], 1).view(
            pages, page_size, 584
        )
    keys = torch.cat([(codes.float() * scales[..., None]).flatten(2).bfloat16(), rest], 2)
    return pool, keys.flatten(0, 1)


@pytest.mark.parametrize("row_bytes", [656, 584])
@pytest.mark.parametrize("heads", [8, 100])
def test_mla_over_lists_of_an_engines_rows(device, row_bytes, heads):
    (pool, keys), (extra, extra_keys) = (
        engine_rows(row_bytes, 9, 16),
        engine_rows(row_bytes, 3, 2),
    )
    q, pages = torch.randn(3, heads, keys.shape[1]).bfloat16(), [7, 2, 5, 0, 8]
    positions, slots = torch.randint(-1, 75, (3, 90)), torch.tensor([[5, -1], [0, 1], [-1, -1]])
    got = on(device, kernels.mla)(
        q[..., :512],
        q[..., 512:] if row_bytes == 656 else None,
        pool,
        None,
        pages,
        kernels.PagedBatch([0], [75], [0, 3]),
        sm_scale=0.05,
        topk_indices=positions.int(),
        extra_indices=slots.tolist(),
        extra_ckv_cache=extra,
    )
    own = keys.view(9, 16, -1)[pages].flatten(0, 1)
    seen = [
        torch.cat([own[p[p >= 0]], extra_keys[s[s >= 0]]])[:, None]
        for p, s in zip(positions, slots, strict=True)
    ]
    rows = [formulas.attention(q[[i]], k, k[..., :512], sm_scale=0.05) for i, k in enumerate(seen)]
    assert_state(got, kernels.State(*map(torch.cat, zip(*rows, strict=True))))


def test_no_list_or_second_pool_is_ignored(device):
    q, pool = (torch.zeros(1, 8, 512, dtype=torch.bfloat16, device=device) for _ in range(2))
    batch, tensors = kernels.PagedBatch([0], [8]), (q, None, pool, None, [0])
    plan = kernels.MlaPlan(device).plan(
        batch, dtype=q.dtype, num_heads=8, page_size=8, sm_scale=1, rope_dim=0
    )
    for given, message in [
        ({"topk_indices": [[]]}, "use lists of 1 to 65536"),
        ({"extra_indices": [[]], "extra_ckv_cache": pool}, "use lists of 1 to 65536"),
        ({"extra_ckv_cache": pool}, "without extra_indices"),
        ({"extra_kpe_cache": pool}, "without extra_indices"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.mla(*tensors, batch, sm_scale=1, **given)
        with pytest.raises(ValueError, match=message):
            plan.run(*tensors, **given)
    with pytest.raises(ValueError, match="the plan's topk"):
        plan.run(*tensors, topk_indices=[[0]])


def whole(*shape):
    """Small whole numbers, whose scores are exact and often equal."""
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize("way", ["host", "device", "compiled", "engine"])
def test_mla_index(device, way):
    q, weights, keys, pages = whole(3, 4, 32), whole(3, 4), whole(6, 16, 1, 32), [4, 0, 5, 2, 1]
    dtype, pool = torch.bfloat16, keys.bfloat16()
    if way == "engine":
        dtype, scales = torch.float8_e4m3fn, torch.randint(1, 4, (6, 16)).float()
        parts = keys.to(dtype).view(torch.uint8).flatten(1), scales.view(torch.uint8)
        pool, keys = torch.cat(parts, 1).view(6, 16, 1, 36), keys * scales[..., None, None]
    table, batch = torch.tensor(pages, dtype=torch.int32), kernels.PagedBatch([0], [75], [0, 3])
    if way in ("device", "compiled"):
        table, batch = table[None], kernels.Lengths(torch.tensor([0, 3]).int(), torch.tensor([75]).int())
    function = (
        torch.compile(kernels.mla_index, fullgraph=True, backend="aot_eager")
        if way == "compiled"
        else kernels.mla_index
    )
    options = {"topk": 20, "causal": True, "kv_last": [100, 7, 100]}
    got = on(device, function)(q.to(dtype), weights, pool, table, batch, **options)

    scores = torch.einsum("th,thk->tk", weights, (q @ keys[pages].view(80, 32).T).relu())
    scores = scores.masked_fill(torch.arange(80) > torch.tensor([[72], [7], [74]]), -torch.inf)
    best, order = (each[:, :20] for each in scores.sort(descending=True, stable=True))
    assert torch.equal(got.scores, best)
    assert torch.equal(got.topk_indices, order.masked_fill(best.isinf(), -1).int())


SINKS = torch.tensor([-torch.inf, torch.inf, 0, 3, -2, 5, 1, 8])


def assert_as_flash_mla(q, keys, o, lse, max_logits=None):
    """For one token. The sink scales o alone, and with no key the lse is +inf."""
    if not len(keys):
        assert not o.any() and (lse == torch.inf).all()
        assert max_logits is None or (max_logits == -torch.inf).all()
        return
    scores = 0.05 * q.double() @ keys.double().T
    shares = 1 / (1 + (SINKS.repeat(len(q) // 8) - scores.logsumexp(1)).exp())
    assert_close(o, (shares[:, None] * scores.softmax(1) @ keys[:, :512].double()).float())
    torch.testing.assert_close(lse, scores.logsumexp(1).float())
    assert max_logits is None or torch.allclose(max_logits, scores.amax(1).float(), atol=1e-5)


@pytest.mark.parametrize("row_bytes", [656, 584])
def test_flash_mla_decodes_over_slots(device, row_bytes):
    (pool, keys), (extra, extra_keys) = engine_rows(row_bytes, 5, 16), engine_rows(row_bytes, 3, 2)
    q, lengths = torch.randn(3, 2, 8, keys.shape[1]).bfloat16(), torch.tensor([[30, 7, 0], [4, 1, 0]]).int()
    slots, more = torch.randint(-1, 80, (3, 2, 30)).int(), torch.randint(-1, 6, (3, 2, 4)).int()
    sparse = True, slots, SINKS, extra[:, :, None].view(torch.float8_e4m3fn), more, *lengths
    o, lse = on(device, flash_mla_with_kvcache)(
        q, pool[:, :, None], None, None, 512, *get_mla_metadata(), 0.05, False, *sparse
    )
    for b in range(3):
        for row in range(2):
            first, second = slots[b, row, : lengths[0, b]], more[b, row, : lengths[1, b]]
            seen = torch.cat([keys[first[first >= 0]], extra_keys[second[second >= 0]]])
            assert_as_flash_mla(q[b, row], seen, o[b, row], lse[b, :, row])


@pytest.mark.parametrize(
    "dim, heads, keys, topk", [(576, 8, 50, 20), (512, 8, 500, 20), (576, 64, 50, 700), (512, 16, 50, 700)]
)
def test_flash_mla_sparse_fwd(device, dim, heads, keys, topk):
    q, kv = torch.randn(5, heads, dim).bfloat16(), torch.randn(keys, 1, dim).bfloat16()
    indices = torch.randint(-5, keys + 10, (5, 1, topk)).int()
    lengths, sinks = torch.tensor([topk, 0, 9, topk, 3]).int(), SINKS.repeat(heads // 8)
    o, max_logits, lse = on(device, flash_mla_sparse_fwd)(q, kv, indices, 0.05, 512, sinks, lengths)
    for row in range(5):
        chosen = indices[row, 0, : lengths[row]]
        seen = kv[chosen[(chosen >= 0) & (chosen < keys)], 0]
        assert_as_flash_mla(q[row], seen, o[row], lse[row], max_logits[row])


def test_a_graph_captures_flash_mla_over_slots(gpu):
    q, kv = (torch.randn(shape, device=gpu).bfloat16() for shape in [(4, 8, 576), (90, 1, 576)])
    indices, graph = torch.randint(90, (4, 1, 200), device=gpu).int(), torch.cuda.CUDAGraph()
    flash_mla_sparse_fwd(q, kv, indices, 0.05)
    with torch.cuda.graph(graph):
        got = flash_mla_sparse_fwd(q, kv, indices, 0.05)
    indices.random_(-30, 90)
    graph.replay()
    assert all(map(torch.equal, got, flash_mla_sparse_fwd(q, kv, indices, 0.05)))


@pytest.mark.parametrize("lists", [{}, {"topk_indices": [[0]]}], ids=["dense", "listed"])
@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("row_bytes", [656, 584])
@pytest.mark.parametrize("exponent", [-100, -20, 7, 8, 50])
def test_an_engines_scales_may_be_of_any_size(device, exponent, row_bytes, heads, lists):
    pool, keys = engine_rows(row_bytes, 1, 2, exponents=(exponent, exponent + 1))
    q, batch = torch.zeros(1, heads, keys.shape[1]).bfloat16(), kernels.PagedBatch([0], [1])
    q_pe = q[..., 512:] if row_bytes == 656 else None
    o, _ = on(device, kernels.mla)(q[..., :512], q_pe, pool, None, [0], batch, sm_scale=1, **lists)
    assert torch.equal(o, keys[0, :512].expand_as(o))


@pytest.mark.parametrize("exponent", [-60, -20, 20, 60])
def test_queries_beyond_the_range_of_fp16_attend_to_an_engines_rows(device, exponent):
    pool, keys = engine_rows(656, 4, 16, exponents=(-6 - exponent, -3 - exponent))
    q = torch.randn(1, 8, 576).bfloat16()
    q[..., :512] *= 2.0**exponent
    q[:, 1] = 0
    tensors = q[..., :512], q[..., 512:], pool, None, [0, 1, 2, 3], kernels.PagedBatch([0], [64])
    got = on(device, kernels.mla)(*tensors, sm_scale=0.05, topk_indices=[list(range(64))])
    o, lse = formulas.attention(q, keys[:, None], keys[:, None, :512], sm_scale=0.05)
    assert_state(kernels.State(got.o * 2.0**exponent, got.lse), kernels.State(o * 2.0**exponent, lse))


def test_flash_mla_reads_a_few_slots_of_a_vast_pool_at_no_cost():
    q, key = torch.randn(1, 8, 512).bfloat16(), torch.randn(1, 1, 512).bfloat16()
    with tempfile.TemporaryFile() as file:  # which is all holes
        file.truncate(2**24 * key.nbytes)
        kv = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=key.dtype).view(-1, 1, 512)
    kv[-1] = key
    tracemalloc.start()
    o, _, _ = flash_mla_sparse_fwd(q, kv, torch.tensor([[[len(kv) - 1, len(kv)]]]).int(), 0.05)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert torch.equal(o, key.expand(1, 8, 512)) and peak < len(kv)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"indices": zeros(3, 2, 4)}, "indices has shape [3, 2, 4]; use [2, 3, any]"),
        ({"indices": zeros(2, 3, 0)}, "use lists of 1 to 65536"),
        ({"topk_length": zeros(1)}, "topk_length has shape [1]; use [2]"),
        ({"attn_sink": torch.zeros(1)}, "attn_sink has shape [1]; use [8]"),
        ({"k_cache": torch.zeros(4, 2, 1, 576).bfloat16()}, "use [any, any, 1, 512]"),
        ({"extra_topk_length": zeros(2)}, "needs both extra_k_cache and"),
    ],
)
def test_flash_mla_names_what_is_wrong(change, message):
    good = {"k_cache": torch.zeros(4, 2, 1, 512).bfloat16(), "indices": zeros(2, 3, 4), "head_dim_v": 512}
    good |= dict.fromkeys(["block_table", "cache_seqlens", "tile_scheduler_metadata"])
    with pytest.raises(ValueError, match=re.escape(message)):
        flash_mla_with_kvcache(torch.zeros(2, 3, 8, 512).bfloat16(), **good | change)
