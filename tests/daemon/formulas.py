"""What each op computes, written as plain loops over float64 arrays."""

from itertools import pairwise

import numpy as np


def spans(indptr):
    return [slice(begin, end) for begin, end in pairwise(indptr)]


def head_weights(q, k, scale, causal=False, window_left=-1, logits_soft_cap=0.0, sink=-np.inf):
    """Softmax weights [queries, keys] and their log denominators, for one head of one sequence."""
    scores = scale * q @ k.T
    if logits_soft_cap:
        scores = np.tanh(scores / logits_soft_cap) * logits_soft_cap
    weights, lse = np.zeros_like(scores), np.empty(len(q))
    for row in range(len(q)):
        position = row + len(k) - len(q)
        first = max(position - window_left, 0) if window_left >= 0 else 0
        end = max(position + 1, 0) if causal else len(k)
        lse[row] = np.logaddexp.reduce(np.append(scores[row, first:end], sink))
        weights[row, first:end] = np.exp(scores[row, first:end] - lse[row])
    return weights, lse


def attend(q, k, v, sm_scale=None, sinks=None, **masking):
    """`o` and `lse` of one sequence."""
    tokens, heads, dim = q.shape
    o, lse = np.empty((tokens, heads, v.shape[2])), np.empty((tokens, heads))
    for head in range(heads):
        shared = head * k.shape[1] // heads
        sink = -np.inf if sinks is None else sinks[head]
        weights, lse[:, head] = head_weights(
            q[:, head], k[:, shared], sm_scale or dim**-0.5, sink=sink, **masking
        )
        o[:, head] = weights @ v[:, shared]
    return o, lse


def attend_batch(q, k, v, qo_indptr, kv_indptr, **options):
    results = [
        attend(q[rows], k[keys], v[keys], **options)
        for rows, keys in zip(spans(qo_indptr), spans(kv_indptr), strict=True)
    ]
    return np.concatenate([o for o, _ in results]), np.concatenate([lse for _, lse in results])


def mla_batch(q_nope, q_pe, ckv, kpe, qo_indptr, kv_indptr, **options):
    q, k = np.dstack([q_nope, q_pe]), np.hstack([ckv, kpe])
    return attend_batch(q, k[:, None], ckv[:, None], qo_indptr, kv_indptr, **options)


def mla_index(q, weights, k, topk, causal=False, kv_last=None):
    """`topk_indices` and `scores` of one sequence."""
    lists, scores = np.full((len(q), topk), -1), np.full((len(q), topk), -np.inf)
    for row in range(len(q)):
        end = row + 1 + len(k) - len(q) if causal else len(k)
        end = end if kv_last is None else min(end, kv_last[row] + 1)
        every = weights[row] @ np.maximum(q[row] @ k[: max(end, 0), 0].T, 0)
        best = np.argsort(-every, kind="stable")[:topk]
        lists[row, : len(best)], scores[row, : len(best)] = best, every[best]
    return lists, scores


def merge(o_parts, lse_parts):
    counted = np.isfinite(lse_parts)
    lse = np.logaddexp.reduce(np.where(counted, lse_parts, -np.inf), axis=0)
    o = np.zeros(o_parts.shape[1:])
    for part, *row in np.argwhere(counted):
        o[(*row,)] += np.exp(lse_parts[(part, *row)] - lse[(*row,)]) * o_parts[(part, *row)]
    return o, lse


def grouped_gemm(x, w, seg_indptr, weight_indices=None):
    y = np.empty((len(x), w.shape[1]))
    for segment, rows in enumerate(spans(seg_indptr)):
        y[rows] = x[rows] @ w[segment if weight_indices is None else weight_indices[segment]].T
    return y


def moe(x, topk_ids, topk_weights, w_gate_up, w_down, b_gate_up=None, b_down=None, **options):
    y, limit = np.zeros(x.shape), options.get("activation_limit", np.inf)
    for expert in range(len(w_down)):
        chosen = topk_ids == expert + options.get("expert_offset", 0)
        share = np.where(chosen, topk_weights, 0).sum(axis=1, keepdims=True)
        both = x @ w_gate_up[expert].T + (0 if b_gate_up is None else b_gate_up[expert])
        gate, up = (both[:, ::2], both[:, 1::2]) if options.get("gate_interleaved") else np.split(both, 2, 1)
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit) + options.get("activation_offset", 0)
        hidden = gate * up * (1 + np.tanh(options.get("activation_alpha", 1) * gate / 2)) / 2
        y += share * (hidden @ w_down[expert].T + (0 if b_down is None else b_down[expert]))
    return y


def gated_delta(mixed_qkv, a, b, conv_weight, a_log, dt_bias, state=None, conv_state=None, **options):
    """`o`, `final_state` and `final_conv_state` of one sequence."""
    (tokens, heads), dim = b.shape, options["head_dim_k"]
    key_heads, bound = options["num_k_heads"], options.get("decay_lower_bound", 0)
    rows = np.vstack([np.zeros((3, len(conv_weight))) if conv_state is None else conv_state, mixed_qkv])
    mixed = sum(rows[tap : tap + tokens] * conv_weight[:, tap] for tap in range(4))
    q, k, v = np.split(mixed / (1 + np.exp(-mixed)), [key_heads * dim, 2 * key_heads * dim], axis=1)
    q, k = (x.reshape(tokens, key_heads, dim).repeat(heads // key_heads, axis=1) for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(axis=2, keepdims=True) + 1e-6) for x in (q, k))
    v = v.reshape(tokens, heads, v.shape[1] // heads)
    gate, rate = np.atleast_3d(a + dt_bias), np.exp(a_log)[:, None]
    g = bound / (1 + np.exp(-rate * gate)) if bound else -rate * np.logaddexp(0, gate)
    o, state = np.empty(v.shape), np.zeros((heads, dim, v.shape[2])) if state is None else state
    for t in range(tokens):
        state = np.exp(g[t, :, :, None]) * state
        u = (v[t] - np.einsum("hkv,hk->hv", state, k[t])) / (1 + np.exp(-b[t, :, None]))
        state = state + k[t, :, :, None] * u[:, None]
        o[t] = np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(dim)
    return o, state, rows[-3:]


def fmha(qkv, cu_seqlens, d_o, dropped=None, p_dropout=0.0, causal=False):
    """`o`, `lse` and `dqkv`. `dropped` is [B, H, S, S]."""
    scale = qkv.shape[3] ** -0.5
    o, lse, dqkv = np.empty(d_o.shape), np.empty(d_o.shape[:2]), np.empty(qkv.shape)
    for index, rows in enumerate(spans(cu_seqlens)):
        length = rows.stop - rows.start
        for head in range(qkv.shape[2]):
            q, k, v = (qkv[rows, part, head] for part in range(3))
            p, lse[rows, head] = head_weights(q, k, scale, causal)
            gain = 1 if dropped is None else ~dropped[index, head, :length, :length] / (1 - p_dropout)
            o[rows, head] = (p * gain) @ v
            dp = d_o[rows, head] @ v.T * gain
            ds = p * (dp - (p * dp).sum(axis=1, keepdims=True)) * scale
            dqkv[rows, 0, head], dqkv[rows, 1, head] = ds @ k, ds.T @ q
            dqkv[rows, 2, head] = (p * gain).T @ d_o[rows, head]
    return o, lse, dqkv
