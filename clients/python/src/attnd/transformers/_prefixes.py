"""Starts a past from published prefixes, and publishes one."""

from __future__ import annotations

import itertools

from torch import Tensor

from ..errors import OutOfPages
from ._past import Past

_ROUNDS = 4


def _match(past: Past, prompts: list[Tensor], padding: list[int], columns: int, salt: str) -> int:
    """Returns how many of `columns` every row has in every cache.

    A window cannot be cut far back. So when another row or cache has less, it is matched again at that
    length, where it may have less itself.
    """
    places = sorted(
        itertools.product(range(len(past.caches)), range(len(prompts))),
        key=lambda place: past.caches[place[0]].keep_tokens,
    )
    for attempt in range(_ROUNDS):
        asked = columns
        for index, row in places:
            cache, sequence = past.caches[index], past.rows[row][index]
            length = max(-(-(columns - padding[row]) // cache.page_size), 0) * cache.page_size
            if not attempt or (cache.keep_tokens and sequence.length > length):
                if sequence.length:
                    sequence.delete()
                if length:
                    cache.match(prompts[row][:length], salt=salt, to=sequence)
            columns = min(columns, padding[row] + sequence.length)
        if columns == asked:
            return columns if columns > min(padding) else 0
    return 0


def restore(past: Past, tokens: Tensor, real: Tensor, columns: int, salt: str) -> int:
    """Fills an empty past with at most `columns` of a left-padded batch, and returns how many.

    The model computes a rectangle, so the row that lacks the most tokens decides for all.
    """
    past.begin_rows(real, 0)
    padding = (~real).sum(1).tolist()
    prompts = [row[count:] for row, count in zip(tokens.cpu(), padding, strict=True)]
    try:
        try:
            columns = _match(past, prompts, padding, columns, salt)
        except OutOfPages:  # the prefill may still fit, in chunks or once outputs have been freed
            columns = 0
        for row, count in zip(past.rows, padding, strict=True):
            for sequence in row:
                if sequence.length > (length := max(columns - count, 0)):
                    sequence.truncate(length)
    except BaseException:
        past.reset()
        raise
    past.set_real(real[:, :columns])
    return columns


def publish(past: Past, salt: str) -> None:
    """As far as its tokens are known."""
    assert past.tokens is not None
    past.steps.commit()
    for row, tokens, real in zip(past.rows, past.tokens.cpu(), past.real, strict=True):
        known = tokens[real[: len(tokens)]]
        for sequence, cache in zip(row, past.caches, strict=True):
            if len(known) >= cache.page_size:
                sequence.publish(known, salt=salt)
