"""Reduces the mask that a model asks for to what attnd applies: padding, and a run of keys for each row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ._refusals import refuse

_CHECKED_AT_ONCE = 1 << 24


class _NotATensor(NotImplementedError, AttributeError):
    """An AttributeError too, since libraries look for a tensor's methods with `hasattr`."""

    def __init__(self) -> None:
        super().__init__(*refuse("layers that compute with their attention mask").args)


class Mask:
    """What transformers hands to each layer in place of a tensor. Models also make masks that none of
    their layers use, so nothing is evaluated or refused until a layer asks."""

    def __init__(
        self,
        batch_size: int,
        q_length: int,
        kv_length: int,
        q_offset: int,
        kv_offset: int,
        mask_function: Callable[..., Any],
        attention_mask: torch.Tensor | None = None,
        device: Any = "cpu",
        use_vmap: bool = False,
        **_: Any,
    ) -> None:
        self.num_old = int(q_offset)
        self._shape = batch_size, kv_length
        self._spans_all = not kv_offset and kv_length == self.num_old + q_length
        self.is_plainly_causal = mask_function is causal_mask_function
        self._function, self._use_vmap = mask_function, use_vmap
        self._padding, self._device = attention_mask, device

    @functools.cached_property
    def real(self) -> torch.Tensor:
        """[batch, old + new columns], on the CPU: False for padding."""
        padding = self._padding
        real = (
            torch.ones(self._shape, dtype=torch.bool, device="cpu")
            if padding is None
            else padding.cpu().bool()
        )
        if not self.num_old and real.shape[-1] > self._shape[1]:
            raise refuse(
                "an attention mask over earlier tokens, with no past_key_values that holds them; "
                "Phi-3's LongRoPE drops them at original_max_position_embeddings in older transformers"
            )
        if not self._spans_all or real.shape != self._shape:
            raise refuse("a custom attention mask, or one that does not span the old and new tokens")
        return real

    @functools.cached_property
    def _runs(self) -> torch.Tensor:
        """[4, new real tokens]: the position of each, of its first and last key, and how many it sees.

        The model's own mask function says so, so that no kind of mask can be mistaken for another.
        """
        real, (batch_size, columns) = self.real.to(self._device), self._shape
        positions = real.cumsum(1) - 1
        runs = []
        rows_at_once = max(_CHECKED_AT_ONCE // real.numel(), 1)
        for row in range(self.num_old, columns, rows_at_once):
            count = min(rows_at_once, columns - row)
            visible = sdpa_mask(
                batch_size=batch_size,
                q_length=count,
                kv_length=columns,
                q_offset=row,
                mask_function=self._function,
                allow_is_causal_skip=False,
                use_vmap=self._use_vmap,
                device=self._device,
            )
            assert visible is not None
            seen = (visible[:, 0] & real[:, None]).to(torch.uint8)
            first = positions.gather(1, seen.argmax(2))
            last = positions.gather(1, columns - 1 - seen.flip(2).argmax(2))
            runs.append(torch.stack([positions[:, row : row + count], first, last, seen.sum(2)]))
        return torch.cat(runs, 2).cpu()[:, self.real[:, self.num_old :]]

    @functools.cached_property
    def reach(self) -> int:
        """How far back any new token sees."""
        position, first, _, _ = self._runs
        return int((position - first).max())

    @functools.cached_property
    def rules(self) -> dict[str, Any]:
        """The arguments of `paged_attention` that say which keys a row sees."""
        if self.is_plainly_causal:
            return {"causal": True}
        position, first, last, count = self._runs
        if not torch.equal(count, last - first + 1):
            raise refuse("a mask under which a token's keys are not one unbroken run")
        if torch.equal(last, position):
            if not first.any():
                return {"causal": True}
            if torch.equal(first, (position - self.reach).clamp(min=0)):
                return {"causal": True, "window_left": self.reach}
        kv_first, kv_last = (bound.to(self._device, torch.int32) for bound in (first, last))
        return {"causal": bool((last <= position).all()), "kv_first": kv_first, "kv_last": kv_last}

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotATensor

    def __getitem__(self, index: object) -> Mask:
        """Layers that reuse another's keys may keep only the last rows, as their queries then show."""
        match index:
            case (slice(), slice(), slice(stop=None, step=None), slice(start=None, stop=None, step=None)):
                return self
        raise _NotATensor

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise _NotATensor


def check_mask(mask: object) -> Mask:
    if not isinstance(mask, Mask):
        raise refuse("a prepared attention mask; pass the usual one of [batch, tokens]")
    return mask
