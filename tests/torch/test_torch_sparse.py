"""Sparse MLA in attnd.kernels. Only the cpu family has it."""

import pytest
import torch
from attnd import kernels
from torch_cases import assert_state

from bench.peers import formulas


def engine_rows(row_bytes, pages, page_size):
    """A pool in an engine's format, and the keys that it holds, slot by slot."""
    count, width = (4, 128) if row_bytes == 656 else (7, 64)
    codes = (16 * torch.randn(pages, page_size, count, width)).to(torch.float8_e4m3fn)
    exponents, rest = (
        torch.randint(-6, -3, (pages, page_size, 8)),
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
def test_mla_over_lists_of_an_engines_rows(row_bytes):
    torch.manual_seed(1)
    (pool, keys), (extra, extra_keys) = (
        engine_rows(row_bytes, 9, 16),
        engine_rows(row_bytes, 3, 2),
    )
    q, pages = torch.randn(3, 8, keys.shape[1]).bfloat16(), [7, 2, 5, 0, 8]
    positions, slots = torch.randint(-1, 75, (3, 90)), torch.tensor([[5, -1], [0, 1], [-1, -1]])
    got = kernels.mla(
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


def test_a_gpu_refuses_lists_by_name(gpu):
    q, pool = (torch.zeros(1, 8, 512, dtype=torch.bfloat16, device=gpu) for _ in range(2))
    with pytest.raises(ValueError, match="no GPU kernel for topk_indices"):
        kernels.mla(q, None, pool, None, [0], kernels.PagedBatch([0], [8]), sm_scale=1, topk_indices=[[0]])
    q, weights = q[..., :128], torch.zeros(1, 8, device=gpu)
    with pytest.raises(ValueError, match="mla_index has no GPU kernel"):
        kernels.mla_index(q, weights, q[:, :, None], [0], kernels.PagedBatch([0], [8]), topk=1)


def whole(*shape):
    """Small whole numbers, whose scores are exact and often equal."""
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize("way", ["host", "device", "compiled", "engine"])
def test_mla_index(way):
    torch.manual_seed(1)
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
    got = function(q.to(dtype), weights, pool, table, batch, topk=20, causal=True, kv_last=[100, 7, 100])

    scores = torch.einsum("th,thk->tk", weights, (q @ keys[pages].view(80, 32).T).relu())
    scores = scores.masked_fill(torch.arange(80) > torch.tensor([[72], [7], [74]]), -torch.inf)
    best, order = (each[:, :20] for each in scores.sort(descending=True, stable=True))
    assert torch.equal(got.scores, best)
    assert torch.equal(got.topk_indices, order.masked_fill(best.isinf(), -1).int())
