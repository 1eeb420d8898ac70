"""Reduces the mask that a model asks for to what the daemon applies: padding and a window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_CHECKED_AT_ONCE = 1 << 24


@dataclass
class Mask:
    real: torch.Tensor
    """[batch, old + new columns], on the CPU: False for padding."""
    num_old: int
    window_left: int | None
    refusal: str | None = None
    """Why the daemon cannot apply it. Models also make masks that none of their layers use."""


def _has_holes(real: torch.Tensor) -> bool:
    starts = real[:, 1:] & ~real[:, :-1]
    return bool((starts.sum(1) + real[:, 0] > 1).any())


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    mask_function: Callable[..., torch.Tensor],
    attention_mask: torch.Tensor | None = None,
    device: Any = "cpu",
    use_vmap: bool = False,
    **_: Any,
) -> Mask:
    """Evaluates the model's own mask function, so that no kind of mask can be mistaken for another."""
    num_old = int(q_offset)
    real = (
        torch.ones(batch_size, kv_length, dtype=torch.bool)
        if attention_mask is None
        else attention_mask.cpu().bool()
    )
    mask = Mask(real, num_old, None)
    if use_vmap or kv_offset or kv_length != num_old + q_length or real.shape != (batch_size, kv_length):
        mask.refusal = "a custom attention mask, or one that does not span the old and new tokens"
        return mask

    batches, keys = torch.arange(batch_size, device=device), torch.arange(kv_length, device=device)

    def visible(rows: torch.Tensor) -> torch.Tensor:
        head = batches[:1, None, None, None]
        return mask_function(
            batches[:, None, None, None], head, rows[None, None, :, None], keys[None, None, None]
        )

    window = int(visible(keys[-1:])[0].sum())
    for rows in keys[num_old:].split(max(_CHECKED_AT_ONCE // (batch_size * kv_length), 1)):  # type: ignore[no-untyped-call]
        behind = rows[:, None] - keys
        if not window or bool((visible(rows) != ((behind >= 0) & (behind < window))).any()):
            mask.refusal = (
                "a mask that is neither causal nor a sliding window (bidirectional, chunked or packed)"
            )
    if window < kv_length:
        mask.window_left = window - 1
        if _has_holes(real):
            mask.refusal = "padding between real tokens under a sliding window"
    return mask
