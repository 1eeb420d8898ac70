"""The ops as plain PyTorch in FP32, to check results against."""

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


def moe(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(topk_ids.flatten().tolist()) - {-1}:
        gate, up = (x.float() @ w_gate_up[expert].float().T).chunk(2, -1)
        weights = (topk_weights * (topk_ids == expert)).sum(-1, keepdim=True)
        y += weights * ((torch.nn.functional.silu(gate) * up) @ w_down[expert].float().T)
    return y
