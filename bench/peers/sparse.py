"""Trials of MLA over index lists, and of its indexer."""

from functools import partial

import torch
from attnd import kernels
from torch import Tensor

from . import flash_mla, formulas
from .attention import MLA_SCALE, ROUNDINGS, Pages
from .case import Target, Trial, Work, sample, wrongness

PAGE_SIZE, TOPK, INDEX_DIM = 64, 2048, 128
FP8 = torch.float8_e4m3fn


def _scaled_rows(on: Target, pages: Pages) -> Tensor:
    """Rows of 656 bytes, whose scales are no powers of two."""
    scales = torch.rand(*pages.shape, 4, device=on.device) + 0.5
    parts = on.randn(*pages.shape, 512, dtype=FP8), scales, on.randn(*pages.shape, 64)
    return torch.cat([part.view(torch.uint8) for part in parts], 2)


def _keys_of(rows: Tensor) -> Tensor:
    if rows.dtype != torch.uint8:
        return rows
    codes, scales, rotary = torch.split(rows, [512, 16, 128], 1)
    latent = codes.view(FP8).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([latent.bfloat16(), rotary.view(torch.bfloat16)], 1)


def mla(on: Target, batch: int, queries: int, length: int, heads: int, fp8: bool) -> Trial:
    """Each list has TOPK different positions, at random."""
    pages, tokens = Pages(on, [length] * batch, queries, PAGE_SIZE), batch * queries
    q = on.randn(tokens, heads, 576)
    pool = _scaled_rows(on, pages) if fp8 else on.randn(*pages.shape, 576)
    ckv, kpe = (pool, None) if fp8 else (pool[..., :512], pool[..., 512:])
    lists = torch.rand(tokens, length, device=on.device).topk(TOPK).indices.int()
    plan = kernels.MlaPlan(on.device, kernels=on.kernels).plan(
        pages.batch,
        dtype=q.dtype,
        num_heads=heads,
        page_size=PAGE_SIZE,
        sm_scale=MLA_SCALE,
        row_bytes=656 * fp8,
        topk=TOPK,
    )

    def judge(o: Tensor, token: int) -> float:
        keys = _keys_of(pages.context(pool, token // queries)[lists[token]])[:, None]
        want, _ = formulas.attention(q[[token]], keys, keys[..., :512], sm_scale=MLA_SCALE)
        return wrongness(o[[token]], want, ROUNDINGS)

    def flash() -> Work:
        positions = lists.view(batch, -1).long()
        slots = pages.indices.view(batch, -1).gather(1, positions // PAGE_SIZE) * PAGE_SIZE
        slots = (slots + positions % PAGE_SIZE).int().view(batch, queries, TOPK)
        return flash_mla.sparse(q, pool, slots, MLA_SCALE)

    has_peer = heads >= flash_mla.LEAST_HEADS and flash_mla.library()
    return Trial(
        plan.kernel,
        partial(plan.run, q[..., :512], q[..., 512:], ckv, kpe, pages.indices, topk_indices=lists),
        wrongness=lambda o: max(judge(o, token) for token in sample(tokens, 4)),
        flop=2 * tokens * TOPK * heads * (576 + 512),
        bytes=batch * min(length, queries * TOPK) * pool[0, 0].nbytes + 2 * tokens * heads * (576 + 512),
        peers={"FlashMLA (vLLM)": flash} if has_peer else {},
    )


def index(on: Target, batch: int, queries: int, length: int, heads: int) -> Trial:
    """Causal, with FP8 queries and an engine's FP8 keys."""
    pages, tokens = Pages(on, [length] * batch, queries, PAGE_SIZE), batch * queries
    q, weights = on.randn(tokens, heads, INDEX_DIM, dtype=FP8), on.randn(tokens, heads, dtype=torch.float32)
    codes = on.randn(*pages.shape, INDEX_DIM, dtype=FP8)
    scales = torch.rand(*pages.shape, 1, device=on.device) + 0.5
    pool = torch.cat([part.view(torch.uint8).flatten(1) for part in (codes, scales)], 1)
    plan = kernels.MlaIndexPlan(on.device, kernels=on.kernels).plan(
        pages.batch,
        dtype=FP8,
        num_heads=heads,
        head_dim=INDEX_DIM,
        page_size=PAGE_SIZE,
        topk=TOPK,
        causal=True,
        row_bytes=INDEX_DIM + 4,
    )

    def judge(lists: Tensor, token: int) -> float:
        """The listed keys' scores against the best, allowing for FP32's rounding."""
        b, visible = token // queries, length - (queries - 1 - token % queries)
        keys = (pages.context(codes, b).double() * pages.context(scales, b))[:visible]
        scores = weights[token].double() @ (q[token].double() @ keys.T).relu()
        best = scores.topk(min(TOPK, visible)).values
        return float((scores[lists[token, : len(best)]] - best).abs().max() / (1e-5 * scores.abs().max()))

    return Trial(
        plan.kernel,
        partial(plan.run, q, weights, pool.view(*pages.shape, 1, -1), pages.indices),
        wrongness=lambda lists: max(judge(lists, token) for token in sample(tokens, 4)),
        flop=2 * tokens * (length - (queries - 1) / 2) * heads * INDEX_DIM,
        bytes=pool.nbytes + q.nbytes + 4 * tokens * TOPK,
    )
