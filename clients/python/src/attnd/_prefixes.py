"""A prompt as the fields of `match` and `publish`."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ._arrays import is_torch
from ._routes import Fields
from .errors import InvalidArgument

Tokens: TypeAlias = Any
"""Whole numbers in a list, a numpy array or a PyTorch tensor, with one dimension."""


def _as_base64(tokens: Tokens, limit: int | None) -> str:
    array = np.asarray(tokens.detach().cpu() if is_torch(tokens) else tokens)
    if array.ndim != 1:
        raise InvalidArgument(f"tokens has the shape {array.shape}; give one prompt's, in one dimension")
    if array.size and (array.dtype.kind not in "iu" or array.min() < -(2**31) or array.max() >= 2**31):
        raise InvalidArgument(f"tokens is {tokens!r:.60}; use whole numbers that fit INT32")
    return base64.b64encode(array[:limit].astype("<i4").tobytes()).decode()


def prompt_fields(
    tokens: Tokens | None, keys: Iterable[str] | None, page_size: int, limit: int | None = None
) -> Fields:
    """`limit` leaves out all but that many tokens."""
    if (tokens is None) == (keys is None) or isinstance(keys, str):
        raise InvalidArgument("give either tokens, or keys with a string for each page")
    if keys is None:
        return {"tokens": _as_base64(tokens, limit)}
    return {"keys": list(keys)[: None if limit is None else limit // page_size]}
