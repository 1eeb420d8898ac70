"""The page lists of a step's sequences, kept from one lease to the next."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
_SPARE_PAGES = 8


def runs(starts: Integers, counts: Integers) -> Integers:
    """counts[0] numbers from starts[0] on, then counts[1] from starts[1] on, and so forth."""
    offsets: Integers = np.repeat(starts - (counts.cumsum() - counts), counts)
    return np.arange(len(offsets)) + offsets


class PageTable:
    """Sequence b lists its pages in `indices` from starts[b] on, with room to grow behind them."""

    def __init__(self, num_sequences: int, page_size: int) -> None:
        self.indices: NDArray[np.int32] = np.zeros(0, np.int32)
        self.starts: Integers = np.zeros(num_sequences, np.int64)
        self.first_pos: Integers = self.starts
        """The first row that each sequence still has."""
        self._room, self._page_size = self.starts, page_size

    def update(self, lease: dict[str, Any]) -> None:
        """Takes a lease's lists, each of which may leave out its first pages."""
        indptr: Integers = np.array(lease["kv_indptr"], np.int64)
        counts = indptr[1:] - indptr[:-1]
        kept = np.array(lease["first_pages"], np.int64) if "first_pages" in lease else np.zeros_like(counts)
        if (kept + counts > self._room).any():
            known = self.indices[runs(self.starts, kept)]
            self._room = kept + counts + _SPARE_PAGES
            self.starts, self.indices = self._room.cumsum() - self._room, np.zeros(self._room.sum(), np.int32)
            self.indices[runs(self.starts, kept)] = known
        self.indices[runs(self.starts + kept, counts)] = lease["kv_indices"]
        if "first_pos" in lease:  # a window may have freed pages that the lists leave out
            first_pos = np.array(lease["first_pos"], np.int64)
            before, now = self.first_pos // self._page_size, first_pos // self._page_size
            self.indices[runs(self.starts + before, (now - before).clip(0))] = -1
            self.first_pos = first_pos

    def slots(self, positions: Integers, counts: Integers) -> Integers:
        """Where tokens go, of which the first counts[0] are sequence 0's, and so forth."""
        page, row = np.divmod(positions, self._page_size)
        pages = self.indices[np.repeat(self.starts, counts) + page].astype(np.int64)
        slots: Integers = pages * self._page_size + row
        return slots
