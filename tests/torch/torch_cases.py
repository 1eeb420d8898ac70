"""Inputs and comparisons that the tests share."""

import itertools

import torch
from attnd import kernels

from bench.peers import formulas


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).to(device)


def indptr(lengths):
    return [0, *itertools.accumulate(lengths)]


def assert_close(got, want, roundings=4):
    assert got.shape == want.shape and want.numel() > 0
    assert formulas.error(got, want) <= roundings * formulas.roundoff(got.dtype)


class Pages:
    """Sequences on shuffled pages."""

    def __init__(self, device, q_lens, kv_lens, page_size):
        starts = indptr(-(-length // page_size) for length in kv_lens)
        self.device, self.page_size, self.num_pages = device, page_size, starts[-1] + 2
        self.rows = indptr(q_lens)
        self.batch = kernels.PagedBatch(starts, kv_lens, self.rows)
        order = torch.randperm(self.num_pages, dtype=torch.int32)
        self.indices = order.to(device)
        self.slots = [
            (order[start:, None].long() * page_size + torch.arange(page_size)).flatten()[:length]
            for start, length in zip(starts, kv_lens, strict=False)
        ]

    def pool(self, *shape, dtype=torch.bfloat16):
        """Random in the sequences' slots, and NaN elsewhere."""
        pool, used = torch.full((self.num_pages * self.page_size, *shape), torch.nan), torch.cat(self.slots)
        pool[used] = torch.randn(len(used), *shape)
        return pool.unflatten(0, (-1, self.page_size)).to(dtype).to(self.device)

    def attend(self, q, k_pool, v_pool, **scores):
        k, v = (pool.float().flatten(0, 1) for pool in (k_pool, v_pool))
        return ragged(q, self.rows, [(k[slots], v[slots]) for slots in self.slots], **scores)


def ragged(q, rows, contexts, **scores):
    states = [
        formulas.attention(q[rows[b] : rows[b + 1]], k, v, **scores) for b, (k, v) in enumerate(contexts)
    ]
    return kernels.State(*map(torch.cat, zip(*states, strict=True)))


def assert_state(got, want):
    assert_close(got.o, want.o)
    torch.testing.assert_close(got.lse, want.lse, atol=5e-3, rtol=1e-4)
