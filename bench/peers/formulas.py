"""The ops as plain PyTorch in FP32, to check results against."""

from typing import Any

import torch
from torch import Tensor


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding once."""
    return torch.finfo(dtype).eps / 2


def error(got: Tensor, want: Tensor) -> float:
    """The worst row's error, relative to the norm that it should have. NaN is infinitely wrong."""
    got, want = got.detach().float(), want.detach().float()
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=1e-6)
    return float(errors.nan_to_num(torch.inf, torch.inf).max()) if errors.numel() else 0.0


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    positions: Tensor | None = None,
    sm_scale: float | None = None,
    causal: bool = False,
    window_left: int = -1,
    logits_soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    dropout: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One sequence's o and lse, from [tokens, heads, dim].

    The queries stand at `positions`, by default the last. `dropout` multiplies the probabilities.
    """
    keys = torch.arange(len(k), device=q.device)
    if positions is None:
        positions = torch.arange(len(k) - len(q), len(k), device=q.device)
    grouped = torch.unflatten(q.float(), 1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()).flatten(0, 1) * (
        sm_scale or q.shape[2] ** -0.5
    )
    if logits_soft_cap:
        scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
    if causal:
        scores = scores.masked_fill(keys > positions[:, None], -torch.inf)
    if window_left >= 0:
        scores = scores.masked_fill(keys < positions[:, None] - window_left, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks[:, None])
    weights = (scores - lse.nan_to_num(neginf=0)[..., None]).exp()
    if dropout is not None:
        weights = weights * dropout
    o = torch.einsum("hgqk,khd->qhgd", torch.unflatten(weights, 0, (k.shape[1], -1)), v.float())
    return o.flatten(1, 2), lse.T


def from_fp8_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    factors = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return codes.float() * factors[..., : codes.shape[-2], : codes.shape[-1]]


def from_mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).view(*exponents.shape, 32).long()
    values = torch.cat([magnitudes, -magnitudes])[nibbles]
    return (values * torch.exp2(exponents.float() - 127)[..., None]).flatten(-2)


def moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, w_gate_up: Tensor, w_down: Tensor, **options: Any
) -> Tensor:
    """Takes the options of attnd.kernels.moe, and ignores quantize_activations."""

    def project(rows: Tensor, name: str, w: Tensor, expert: int) -> Tensor:
        matrix, scales, biases = w[expert], options.get(f"w_{name}_scale"), options.get(f"b_{name}")
        if scales is not None:
            matrix = (from_mxfp4 if w.dtype == torch.uint8 else from_fp8_blocks)(matrix, scales[expert])
        return rows.float() @ matrix.float().T + (0 if biases is None else biases[expert].float())

    y, limit = torch.zeros_like(x, dtype=torch.float32), options.get("activation_limit") or torch.inf
    ids = topk_ids - options.get("expert_offset", 0)
    for expert in set(ids.flatten().tolist()) & set(range(len(w_down))):
        both = project(x, "gate_up", w_gate_up, expert)
        gate, up = (both[:, ::2], both[:, 1::2]) if options.get("gate_interleaved") else both.chunk(2, -1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + options.get("activation_offset", 0)
        hidden = gate * torch.sigmoid(options.get("activation_alpha", 1) * gate) * up
        y += (topk_weights * (ids == expert)).sum(-1, keepdim=True) * project(hidden, "down", w_down, expert)
    return y


def gated_delta(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor,
    decay_lower_bound: float = 0.0,
) -> Tensor:
    """One sequence's o."""
    (heads, dim_k, dim_v), rows = state.shape, torch.cat([conv_state, mixed_qkv]).float()
    mixed = torch.nn.functional.silu((rows.unfold(0, 4, 1) * conv_weight).sum(2))
    keys = mixed[:, : -heads * dim_v].view(len(a), 2, -1, dim_k)
    keys = keys * (keys.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    q, k = keys.repeat_interleave(heads // keys.shape[2], 2)[..., None].unbind(1)
    v, beta = mixed[:, -heads * dim_v :].view(-1, heads, 1, dim_v), b.float().sigmoid()[..., None, None]
    gate, rate = (a.float() + dt_bias).view(len(a), heads, -1, 1), a_log.exp()[:, None, None]
    softplus = torch.nn.functional.softplus
    g = decay_lower_bound * (rate * gate).sigmoid() if decay_lower_bound else -rate * softplus(gate)
    outputs = []
    for t, decay in enumerate(g.exp()):
        state = decay * state
        state = state + k[t] * beta[t] * (v[t] - (k[t] * state).sum(1, keepdim=True))
        outputs.append((q[t] * state).sum(1))
    return torch.stack(outputs) * float(dim_k**-0.5)
