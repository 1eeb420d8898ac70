"""Head and page sizes, row ranges, shared prefixes and lengths on the device."""

import re

import pytest
import torch
from attnd import kernels
from torch_cases import Pages, assert_close, assert_state, indptr, ragged, randn

from bench.peers import formulas


def int32(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def on_device(pages, kv_lens):
    """A slice of a wider page table, padded with -1, and its lengths."""
    table = torch.full((len(kv_lens), pages.num_pages + 3), -1, dtype=torch.int32)
    for row, slots in zip(table, pages.slots, strict=True):
        own = slots[:: pages.page_size] // pages.page_size
        row[: len(own)] = own
    lengths = kernels.Lengths(int32(pages.device, pages.rows), int32(pages.device, kv_lens))
    return table.to(pages.device)[:, :-2], lengths


@pytest.mark.parametrize("dim, dim_v, page_size", [(72, 72, 5), (192, 128, 16), (512, 512, 544)])
def test_any_head_and_page_size(device, dim, dim_v, page_size):
    pages = Pages(device, [1, 70], [600, 90], page_size)
    q, k, v = randn(device, 71, 4, dim), pages.pool(2, dim), pages.pool(2, dim_v)
    got = kernels.paged_attention(q, k, v, pages.indices, pages.batch, causal=True)
    assert_state(got, pages.attend(q, k, v, causal=True))


def test_each_row_sees_its_own_range(device):
    q, k, v = (randn(device, 90, 2, 64) for _ in range(3))
    first, last = [p // 40 * 40 for p in range(90)], [p + 3 for p in range(90)]
    rows = [
        formulas.attention(q[[i]], k[first[i] : last[i] + 1], v[first[i] : last[i] + 1]) for i in range(90)
    ]
    want = kernels.State(*map(torch.cat, zip(*rows, strict=True)))
    assert_state(kernels.prefill(q, k, v, kv_first=first, kv_last=int32(device, last)), want)
    pools, batch = (k.view(9, 10, 2, 64), v.view(9, 10, 2, 64)), kernels.PagedBatch([0], [90], [0, 90])
    assert_state(kernels.paged_attention(q, *pools, range(9), batch, kv_first=first, kv_last=last), want)


def test_entries_behind_the_window_may_hold_anything(device):
    q, pool, batch = randn(device, 1, 2, 64), randn(device, 2, 16, 2, 64), kernels.PagedBatch([0], [64])
    got = kernels.paged_attention(q, pool, pool, [-1, 99, 0, 1], batch, window_left=31)
    assert_state(got, ragged(q, [0, 1], [(pool.flatten(0, 1),) * 2]))
    with pytest.raises(ValueError, match=r"kv_indices\[1\] is 99"):
        kernels.paged_attention(q, pool, pool, [-1, 99, 0, 1], batch, window_left=32)


def test_named_shared_prefixes_change_no_result(device):
    q, k, v = randn(device, 9, 8, 128), *randn(device, 2, 80, 16, 2, 128)
    indices = [page for b in range(9) for page in [*range(64), 64 + b]]
    starts, lens = range(0, 65 * 9, 65), [1024 + b for b in range(9)]
    want = kernels.paged_attention(q, k, v, indices, kernels.PagedBatch(starts, lens))
    named = kernels.PagedBatch(starts, lens, shared_prefix=[(0, 1024)] * 8 + [(-1, 0)])
    assert_state(kernels.paged_attention(q, k, v, indices, named), want)
    indices[70] = 79
    with pytest.raises(ValueError, match="sequences 0 and 1 in a group, but their pages differ"):
        kernels.paged_attention(q, k, v, indices, named)


@pytest.mark.parametrize("latent, rope, kv_dtype", [(256, 64, torch.bfloat16), (512, 0, torch.float8_e4m3fn)])
def test_mla_with_other_sizes_fp8_and_sinks(device, latent, rope, kv_dtype):
    pages = Pages(device, [1, 2], [300, 77], 48)
    q, pool = randn(device, 3, 16, latent + rope), pages.pool(latent + rope, dtype=kv_dtype)
    sinks, k_scale = randn(device, 16, dtype=torch.float32) * 4, 0.5 if kv_dtype.itemsize == 1 else 1.0
    halves = [part if part.shape[2] else None for x in (q, pool) for part in x.split([latent, rope], -1)]
    keys = pool.float()[:, :, None] * k_scale
    want = pages.attend(q, keys, keys[..., :latent], sm_scale=0.07, sinks=sinks)
    for where in (pages.indices, pages.batch), on_device(pages, [300, 77]):
        assert_state(kernels.mla(*halves, *where, sm_scale=0.07, sinks=sinks, k_scale=k_scale), want)


def test_kv_append_may_write_keys_alone(device):
    k, pool = randn(device, 2, 256), torch.zeros(2, 3, 256, dtype=torch.bfloat16, device=device)
    kernels.kv_append(k, None, pool, None, [4, 0])
    assert torch.equal(pool.view(6, 256)[[4, 0]], k) and not pool.view(6, 256)[[1, 2, 3, 5]].any()


def test_one_plan_serves_any_lengths_on_the_device_and_every_layer(device):
    heads = {"dtype": torch.bfloat16, "num_q_heads": 8, "num_kv_heads": 2, "head_dim": 128, "page_size": 16}
    plan = kernels.PagedAttentionPlan(device).plan(
        kernels.Bounds(3, 50, 2000), causal=True, find_shared_prefix=True, **heads
    )
    for q_lens, kv_lens in ([1, 0, 1], [2000, 0, 3]), ([40, 1, 2], [50, 700, 2]):
        pages, rows = Pages(device, q_lens, kv_lens, 16), sum(q_lens)
        table, lengths = on_device(pages, kv_lens)
        for layer in range(2):
            q, k, v = randn(device, 50, 8, 128), pages.pool(2, 128), pages.pool(2, 128)
            out = plan.run(q, k, v, table, lengths=lengths, reuse_table=layer > 0, out=torch.zeros_like(q))
            assert_close(out[:rows], pages.attend(q, k, v, causal=True).o)
            assert not out[rows:].any()


def test_prefill_with_lengths_on_the_device(device):
    rows, keys = indptr([130, 0, 9]), indptr([130, 4, 900])
    q, k, v = randn(device, 139, 4, 64), *randn(device, 2, keys[-1], 2, 64)
    for lens in None, [100, 0, 20]:
        lengths = kernels.Lengths(int32(device, rows), lens and int32(device, lens), int32(device, keys))
        contexts = [(k[a:][:n], v[a:][:n]) for a, n in zip(keys, lens or [130, 4, 900], strict=False)]
        assert_state(kernels.prefill(q, k, v, lengths=lengths), ragged(q, rows, contexts))


def test_a_call_like_an_earlier_one_uses_its_own_tensors_and_is_still_checked():
    pages = Pages("cpu", [1, 1], [40, 3], 8)
    plan = kernels.PagedAttentionPlan("cpu")
    plan.plan(pages.batch, dtype=torch.bfloat16, num_q_heads=2, num_kv_heads=2, head_dim=64, page_size=8)
    k = pages.pool(2, 64)
    for v in k, k, pages.pool(2, 64), pages.pool(2, 128)[..., :64]:
        q, indices = randn("cpu", 2, 2, 64), pages.indices.clone()
        assert_close(plan.run(q, k, v, indices), pages.attend(q, k, v).o)
    assert sum(map(len, plan._cache._entries.values())) == 2 and plan.run(q, k, v, indices).is_contiguous()
    with pytest.raises(ValueError, match="q requires a gradient"):
        plan.run(q.clone().requires_grad_(), k, v, indices)
    for other, message in (q.half(), "is torch.float16"), (q[:1], "has shape"), (q.to("meta"), "is on meta"):
        with pytest.raises(ValueError, match=f"q {message}"):
            plan.run(other, k, v, indices)
    with pytest.raises(ValueError, match="q is not aligned"):
        plan.run(randn("cpu", 257)[1:].view(q.shape), k, v, indices)
    indices[1] = 99
    with pytest.raises(ValueError, match=r"kv_indices\[1\] is 99"):
        plan.run(q, k, v, indices)


Q, POOL = randn("cpu", 2, 2, 64), randn("cpu", 3, 8, 2, 64)
HEADS = {"dtype": Q.dtype, "num_q_heads": 2, "num_kv_heads": 2, "head_dim": 64}


def paged(rows=(0, 1, 2), lens=(9, 8), table=((0, 1), (2, -1)), **options):
    plan = kernels.PagedAttentionPlan("cpu").plan(kernels.Bounds(2, 2, 20), page_size=8, **HEADS)
    options.setdefault("lengths", kernels.Lengths(int32("cpu", rows), lens and int32("cpu", lens)))
    return plan.run(Q, POOL, POOL, int32("cpu", table), **options)


REFUSALS = {
    "qo_indptr[2] is 3": lambda: paged(rows=[0, 1, 3]),
    "qo_indptr has shape [2]; use [3]": lambda: paged(rows=[0, 1]),
    "kv_lens[0] is 21": lambda: paged(lens=[21, 0]),
    "kv_lens[0] is 17, but its 2 pages hold 16": lambda: paged(lens=[17, 0]),
    "kv_indices[3] is -1": lambda: paged(lens=[9, 9]),
    "lengths has no kv_lens": lambda: paged(lens=None),
    "give `lengths`": lambda: paged(lengths=None),
    "no run of this plan has filled the table": lambda: paged(reuse_table=True),
    "kv_last is given, but": lambda: paged(kv_last=[0, 0]),
    "sequence 0 has 2 keys from row 1 on, but k has 2 rows": lambda: kernels.prefill(
        Q, Q, Q, lengths=kernels.Lengths(int32("cpu", [0, 2]), kv_starts=int32("cpu", [1, 3]))
    ),
    "shared_prefix has shape [2]; use [1, 2]": lambda: kernels.PagedBatch([0], [1], shared_prefix=[0, 1]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message]()
