"""What the two FlashAttention stand-ins share. Lengths stay on the device, except in training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels import Lengths, State


class Scores(NamedTuple):
    """FlashAttention's arguments of these names."""

    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    attention_chunk: int = 0
    dropout_p: float = 0.0


def even_indptr(count: int, each: int, like: Tensor) -> Tensor:
    if not each:
        return like.new_zeros(count + 1, dtype=torch.int32)
    return torch.arange(0, count * each + 1, each, dtype=torch.int32, device=like.device)


def _locate(indptr: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its place in it. Padding goes on from the last sequence."""
    rows = torch.arange(num_rows, dtype=indptr.dtype, device=indptr.device)
    sequences = torch.searchsorted(indptr[1:-1], rows, right=True)
    return sequences, rows - indptr[sequences]


def _masks(scores: Scores, q: Tensor, lengths: Lengths, leftpad: Tensor | None = None) -> dict[str, Any]:
    """As attnd's arguments. Right windows, chunks and left padding become ranges of keys."""
    left, right = scores.window_size
    right, chunk = 0 if scores.causal else right, scores.attention_chunk
    options = {"causal": right == 0, "window_left": max(left, -1), "logits_soft_cap": scores.softcap}
    if right <= 0 and not chunk and leftpad is None:
        return options
    qo_indptr, kv_lens, kv_starts = lengths
    sequences, places = _locate(qo_indptr, len(q))
    lens: Any = kv_starts.diff() if kv_lens is None and kv_starts is not None else kv_lens
    positions = places + (lens - qo_indptr.diff())[sequences]
    first = None if leftpad is None else leftpad[sequences]
    last = positions + min(right, 2**30) if right > 0 else None
    if chunk:
        start = positions - (positions if first is None else positions - first) % chunk
        first = start if first is None else first.maximum(start)
        last = start + (chunk - 1) if last is None else last.minimum(start + (chunk - 1))
    return options | {"kv_first": first, "kv_last": last}


def _widen(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else pad(x, (0, size - x.shape[-1]))


def _aligned(x: Tensor) -> Tensor:
    """With heads padded to a multiple of 8, and strides that the kernels take."""
    *outer, last = x.stride()
    if x.shape[-1] % 8:
        return _widen(x, x.shape[-1] + -x.shape[-1] % 8).contiguous()
    fits = last == 1 and x.storage_offset() % 8 == 0 and all(stride and stride % 8 == 0 for stride in outer)
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def is_training(scores: Scores, *tensors: Tensor) -> bool:
    return scores.dropout_p > 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def train(qkv: Tensor, cu_seqlens: Tensor, scores: Scores, with_state: bool) -> tuple[Tensor, Any, Any]:
    """o, and if `with_state` lse and, under dropout, the softmax with dropped entries negative."""
    left, right = scores.window_size
    heads, dim = qkv.shape[2:]
    limits = {"window_size": left >= 0 or (right > 0 and not scores.causal), "softcap": scores.softcap}
    limits |= {"attention_chunk": scores.attention_chunk, "a head size above 128": dim > 128}
    for name in (name for name, is_set in limits.items() if is_set):
        raise NotImplementedError(f"attnd has no gradients or dropout with {name}")
    qkv = _widen(qkv, max(32, 1 << (dim - 1).bit_length()))
    plan = kernels.FmhaPlan(qkv.device).plan(
        cu_seqlens,
        dtype=qkv.dtype,
        num_heads=heads,
        head_dim=qkv.shape[3],
        sm_scale=dim**-0.5 if scores.softmax_scale is None else scores.softmax_scale,
        causal=scores.causal or right == 0,
        p_dropout=scores.dropout_p,
    )
    o, lse, probs = plan.run(qkv)[..., :dim], None, None
    if with_state:
        probs = qkv.new_empty(plan._probs_shape) if scores.dropout_p else None
        lse = plan.forward(qkv.detach().contiguous(), probs=probs).lse
    return o, lse, probs


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    scores: Scores,
    with_state: bool,
    leftpad: Tensor | None = None,
) -> tuple[Tensor, Any, Any]:
    """Over [tokens, heads, dim], with the results of `train`."""
    if is_training(scores, q, k, v):
        qo_indptr, kv_lens, kv_indptr = lengths
        same = kv_lens is None and kv_indptr is not None and torch.equal(qo_indptr, kv_indptr)
        if not same or q.shape[::2] != v.shape[::2]:
            raise NotImplementedError(
                "attnd has gradients and dropout only where q, k and v have the same lengths and head size; "
                "for inference, use torch.no_grad()"
            )
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return train(torch.stack([q, k, v], 1), qo_indptr, scores, with_state)
    sm_scale = q.shape[2] ** -0.5 if scores.softmax_scale is None else scores.softmax_scale
    masks = _masks(scores, q, lengths, leftpad)
    o, lse = kernels.prefill(
        _aligned(q), _aligned(k), _aligned(v), lengths=lengths, sm_scale=sm_scale, **masks
    )
    return o[..., : v.shape[2]].contiguous(), lse, None


def attend_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    lengths: Lengths,
    scores: Scores,
    leftpad: Tensor | None = None,
) -> State:
    if scores.dropout_p:
        raise NotImplementedError("attnd has no dropout over paged KV")
    masks = _masks(scores, q, lengths, leftpad)
    return kernels.paged_attention(_aligned(q), k, v, table, lengths, sm_scale=scores.softmax_scale, **masks)


def by_batch(batch: int, rows: int, o: Tensor, lse: Any, probs: Any = None) -> tuple[Tensor, Any, Any]:
    """o as [batch, rows, heads, dim], and lse as [batch, heads, rows]."""
    lse = None if lse is None else lse.view(batch, rows, lse.shape[1]).transpose(1, 2)
    return o.reshape(batch, rows, *o.shape[1:]), lse, probs


def dense(q: Tensor, k: Tensor, v: Tensor, scores: Scores, with_state: bool) -> tuple[Tensor, Any, Any]:
    """Over [batch, rows, heads, dim]."""
    batch, rows = q.shape[:2]
    lengths = Lengths(even_indptr(batch, rows, q), kv_starts=even_indptr(batch, k.shape[1], q))
    return by_batch(
        batch, rows, *attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), lengths, scores, with_state)
    )


def dense_packed(qkv: Tensor, scores: Scores, with_state: bool) -> tuple[Tensor, Any, Any]:
    """Over [batch, rows, 3, heads, dim]."""
    batch, rows = qkv.shape[:2]
    if not is_training(scores, qkv):
        return dense(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], scores, with_state)
    return by_batch(
        batch,
        rows,
        *train(qkv.flatten(0, 1), torch.arange(batch + 1, device="cpu") * rows, scores, with_state),
    )


def _append(
    caches: tuple[Tensor, Tensor],
    k: Tensor,
    v: Tensor,
    indptr: Tensor,
    lens: Tensor,
    rows: Tensor | None,
    table: Tensor | None,
) -> None:
    """`rows` says which row of the caches, or of their page table, each sequence has."""
    sequences, places = _locate(indptr, len(k))
    positions, page_size = (lens[sequences] + places).long(), caches[0].shape[1]
    owners = sequences if rows is None else rows[sequences]
    if table is None:
        caches[0][owners, positions], caches[1][owners, positions] = k, v
        return
    slots = table[owners, positions // page_size].long() * page_size + positions % page_size
    skipped = (positions < 0) | (slots < 0) | (places >= indptr.diff()[sequences])
    kernels.kv_append(_aligned(k), _aligned(v), *caches, slots.masked_fill(skipped, -1))


def with_kvcache(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    k: Tensor | None,
    v: Tensor | None,
    scores: Scores,
    *,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Appends k and v if given, and returns o and lse. With cu_seqlens_q, lse is [heads, tokens]."""
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new keys need k, v and cache_seqlens")
    if cache_seqlens is None:
        cache_seqlens = caches[0].shape[1] * (1 if table is None else table.shape[1])
    lens = (
        cache_seqlens
        if isinstance(cache_seqlens, Tensor)
        else q.new_full((batch,), cache_seqlens, dtype=torch.int32)
    )
    rows, qo_indptr = (
        (q.flatten(0, 1), even_indptr(batch, q.shape[1], q)) if cu_seqlens_q is None else (q, cu_seqlens_q)
    )
    with torch.no_grad():  # as in FlashAttention, this function has no backward pass
        if k is not None and v is not None:
            if cu_seqlens_k_new is None:
                cu_seqlens_k_new, k, v = even_indptr(batch, k.shape[1], q), k.flatten(0, 1), v.flatten(0, 1)
            _append(caches, k, v, cu_seqlens_k_new, lens, cache_batch_idx, table)
            lens = lens + cu_seqlens_k_new.diff()
        if table is not None:
            table = table[:batch] if cache_batch_idx is None else table[cache_batch_idx]
            o, lse = attend_pages(rows, *caches, table, Lengths(qo_indptr, lens), scores, cache_leftpad)
        else:
            size = caches[0].shape[1]
            starts = (
                even_indptr(batch, size, q)
                if cache_batch_idx is None
                else pad(cache_batch_idx * size, (0, 1))
            )
            keys, values = (cache.flatten(0, 1) for cache in caches)
            o, lse, _ = attend(
                rows, keys, values, Lengths(qo_indptr, lens, starts), scores, True, cache_leftpad
            )
    return by_batch(batch, q.shape[1], o, lse)[:2] if cu_seqlens_q is None else (o, lse.T)


def infinite_if_empty(lse: Tensor) -> Tensor:
    """Contiguous, with +inf for a row that sees no key."""
    return lse.contiguous().nan_to_num(torch.nan, torch.inf, torch.inf)
