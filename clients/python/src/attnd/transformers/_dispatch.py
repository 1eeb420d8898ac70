"""Registers attnd with transformers. A layer's attention goes to whoever runs the model on this thread."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ._mask import Mask
from ._refusals import refuse

IMPLEMENTATION = "attnd"
PAST_NAMES = ("past_key_values", "cache")  # transformers is moving from the first to the second

Attend = Callable[..., torch.Tensor]
_current: ContextVar[Attend | None] = ContextVar("attend", default=None)


@contextlib.contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def _attend(module: Any, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    attend = _current.get()
    if attend is None:
        raise refuse(f"a {type(module).__name__} that runs outside an attached model's decoder")
    return attend(module, *arguments, **options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, Mask)


def past_keyword(model: Any) -> str:
    """The name under which a model's `forward` takes its cache."""
    return PAST_NAMES["cache" in inspect.signature(model.forward).parameters]
