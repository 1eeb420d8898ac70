"""The lengths of a batch, on the host or on the device, and which entries of kv_indices they reach."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _abi
from ._arguments import Arguments, Integers, check_range, host_indptr, host_integers, shape_of

Int32s = NDArray[np.int32]

# The names of a Lengths' tensors, and the fields that they fill.
LENGTH_FIELDS = {name: f"lengths.{name}" for name in ("qo_indptr", "kv_lens", "kv_starts")}
NO_LENGTHS = (None, None, None)


class Bounds(NamedTuple):
    """What a plan is given in place of lengths, if its runs read them from the device."""

    batch_size: int
    max_rows: int  # of q and the results; those past qo_indptr[-1] are padding, and are not written
    max_kv_len: int


class Lengths(NamedTuple):
    """Lengths that stay on the device, as int32 tensors. Sequences may be empty.

    Paged KV needs kv_lens, and either kv_starts or a kv_indices of [sequences, pages]. Prefill needs
    kv_starts, which is its kv_indptr; its kv_lens may then leave out the end of each sequence's keys.
    """

    qo_indptr: Tensor
    kv_lens: Tensor | None = None
    kv_starts: Tensor | None = None


class PagedBatch:
    """Sequences over paged KV, copied to the host.

    Sequence b has kv_lens[b] tokens, and lists its pages in kv_indices from kv_starts[b] on; a
    kv_indptr serves as kv_starts. qo_indptr defaults to one query row for each sequence.

    shared_prefix has a (group, length) for each sequence. Those of one group, unless it is negative,
    hold their first `length` tokens in the same pages, which paged attention may then read once.
    """

    def __init__(
        self,
        kv_starts: Integers,
        kv_lens: Integers,
        qo_indptr: Integers | None = None,
        shared_prefix: Integers | Sequence[tuple[int, int]] | None = None,
    ) -> None:
        self._given: tuple[Any, ...] = kv_starts, kv_lens, qo_indptr, shared_prefix
        if not torch.compiler.is_compiling():  # which cannot trace the checks
            self._given = self._arrays

    @functools.cached_property
    def _arrays(self) -> tuple[Int32s, Int32s, Int32s, Int32s | None]:
        kv_starts, kv_lens, qo_indptr, prefix = self._given
        lens = host_integers("kv_lens", kv_lens)
        count = len(lens)
        starts = host_integers("kv_starts", kv_starts, count + (len(kv_starts) == count + 1))
        rows = (
            np.arange(count + 1, dtype=np.int32)
            if qo_indptr is None
            else host_indptr("qo_indptr", qo_indptr, count)
        )
        if prefix is not None:
            prefix = np.asarray(prefix.cpu() if isinstance(prefix, Tensor) else prefix)
            if count and prefix.shape != (count, 2):
                raise ValueError(f"shared_prefix has shape {list(prefix.shape)}; use [{count}, 2]")
            prefix = host_integers("shared_prefix", prefix.ravel(), 2 * count, -(2**31)).reshape(count, 2)
        return starts, lens, rows, prefix

    @property
    def num_tokens(self) -> int:
        """The number of query rows."""
        return int(self._arrays[2][-1])


def bounds_struct(bounds: Bounds) -> _abi.Struct:
    if bounds.max_rows < 1:
        raise ValueError(f"max_rows is {bounds.max_rows}; use 1 or more")
    return _abi.Bounds(max_rows=bounds.max_rows, max_kv_len=bounds.max_kv_len)


def refuse_lengths(*lengths: Tensor | None) -> _abi.Struct:
    if any(tensor is not None for tensor in lengths):
        raise ValueError("lengths are given, but the plan has its own; plan with Bounds")
    return _abi.Lengths()


def device_lengths(
    a: Arguments,
    bounds: Bounds,
    qo_indptr: Tensor | None,
    kv_lens: Tensor | None,
    kv_starts: Tensor | None,
    starts: int,
) -> _abi.Struct:
    """`starts` is the number of entries of kv_starts."""
    if qo_indptr is None:
        raise ValueError("the plan has only Bounds; give `lengths`")
    return _abi.Lengths(
        qo_indptr=a.indices("qo_indptr", qo_indptr, [bounds.batch_size + 1]),
        kv_lens=a.indices("kv_lens", kv_lens, [bounds.batch_size]),
        kv_starts=a.indices("kv_starts", kv_starts, [starts]),
    )


def check_within(bounds: Bounds, qo_indptr: Int32s, kv_lens: NDArray[np.integer]) -> None:
    check_range("qo_indptr", qo_indptr, 0, bounds.max_rows + 1)
    check_range("kv_lens", kv_lens, 0, bounds.max_kv_len + 1)


class HostPages:
    """A PagedBatch with its page size and window."""

    def __init__(self, batch: PagedBatch, page_size: int, window: int) -> None:
        starts, lens, rows, self._prefix = batch._arrays
        self._batch, self._page_size, self._window = batch, page_size, window
        self.num_rows = batch.num_tokens
        self.signature: object = (len(lens), self.num_rows, page_size, self._prefix is None)
        self.shared_prefix = 0 if self._prefix is None else self._prefix.ctypes.data
        self.bounds = _abi.Bounds()
        self.struct = _abi.PagedBatch(
            batch_size=len(lens),
            page_size=page_size,
            qo_indptr=rows.ctypes.data,
            kv_starts=starts.ctypes.data,
            kv_lens=lens.ctypes.data,
        )
        self._starts = starts[: len(lens)].astype(np.int64)
        self._ends = self._starts + (lens.astype(np.int64) + page_size - 1) // page_size
        self._needed = int(self._ends[lens > 0].max(initial=0))
        if len(starts) > len(lens):
            for b in np.flatnonzero(self._ends > starts[1:])[:1]:
                pages = starts[b + 1] - starts[b]
                raise ValueError(f"kv_lens[{b}] is {lens[b]}, but its {pages} pages hold {pages * page_size}")

    @functools.cached_property
    def _used(self) -> NDArray[np.bool_]:
        _, lens, rows, _ = self._batch._arrays
        first_keys = (
            np.maximum(lens.astype(np.int64) - np.diff(rows) - self._window + 1, 0) if self._window else 0
        )
        edges = np.zeros(self._needed + 1, np.int64)
        np.add.at(edges, np.minimum(self._starts + first_keys // self._page_size, self._needed), 1)
        np.add.at(edges, np.minimum(self._ends, self._needed), -1)
        return edges.cumsum()[:-1] > 0

    def require_entries(self, count: int) -> None:
        if count < self._needed:
            raise ValueError(f"kv_indices has {count} entries; the batch reads {self._needed}")

    def check(self, kv_indices: NDArray[np.integer], num_pages: int) -> None:
        check_range("kv_indices", kv_indices[: self._needed], 0, num_pages, self._used)
        first: dict[int, int] = {}
        for b, (group, length) in enumerate([] if self._prefix is None else self._prefix.tolist()):
            if group < 0 or self._window:
                continue
            ours, theirs = (
                kv_indices[self._starts[i] :][: -(-length // self._page_size)]
                for i in (b, first.setdefault(group, b))
            )
            if not np.array_equal(ours, theirs):
                raise ValueError(
                    f"shared_prefix puts sequences {first[group]} and {b} in a group, but their pages differ"
                )

    def describe(
        self, a: Arguments, kv_indices: Integers, num_pages: int, *lengths: Tensor | None
    ) -> dict[str, Any]:
        """The fields of a run's tensors."""
        self.require_entries(len(kv_indices))
        check = functools.partial(self.check, num_pages=num_pages)
        pointer = a.indices("kv_indices", kv_indices, [None], check)
        return {"num_pages": num_pages, "kv_indices": pointer, "lengths": refuse_lengths(*lengths)}


class DevicePages:
    """Bounds with their page size and window."""

    shared_prefix = 0
    _on_host = HostPages

    def __init__(self, bounds: Bounds, page_size: int, window: int) -> None:
        self._bounds, self._page_size, self._window = bounds, page_size, window
        self.num_rows = bounds.max_rows
        self.signature: object = (bounds, page_size)
        self.bounds = bounds_struct(bounds)
        self.struct = _abi.PagedBatch(batch_size=bounds.batch_size, page_size=page_size)

    def _check(self, given: Mapping[str, Any], num_pages: int) -> None:
        table, starts = given["kv_indices"], given["kv_starts"]
        if starts is None:
            starts = np.arange(len(table) + 1) * table.shape[1]
        batch = PagedBatch(starts, given["kv_lens"], given["qo_indptr"])
        check_within(self._bounds, batch._arrays[2], batch._arrays[1])
        pages = self._on_host(batch, self._page_size, self._window)
        pages.require_entries(table.numel())
        pages.check(table.numpy().ravel(), num_pages)

    def describe(
        self, a: Arguments, kv_indices: Any, num_pages: int, *given: Tensor | None
    ) -> dict[str, Any]:
        (qo_indptr, kv_lens, kv_starts), count = given, self._bounds.batch_size
        starts = count + (kv_starts is not None and len(kv_starts) == count + 1)
        lengths = device_lengths(a, self._bounds, qo_indptr, kv_lens, kv_starts, starts)
        if kv_lens is None:
            raise ValueError("lengths has no kv_lens; paged KV needs them")
        shape = shape_of("kv_indices", kv_indices, [count, None] if kv_starts is None else [None])
        if (
            kv_starts is None
            and kv_indices.dtype == torch.int32
            and kv_indices.stride(1) == 1
            and kv_indices.stride(0)
        ):
            a.check("kv_indices", kv_indices, torch.int32, shape)  # a slice of a wider table serves as it is
            pointer, lengths.table_stride = kv_indices.data_ptr(), kv_indices.stride(0)
        else:
            pointer, lengths.table_stride = (
                a.indices("kv_indices", kv_indices, shape),
                shape[-1] * (kv_starts is None),
            )
        a.check_on_host(
            {"kv_indices": kv_indices, **dict(zip(LENGTH_FIELDS, given, strict=True))},
            functools.partial(self._check, num_pages=num_pages),
        )
        return {"num_pages": num_pages, "kv_indices": pointer, "lengths": lengths}


def pages_of(batch: PagedBatch | Bounds, page_size: int, window: int = 0) -> HostPages | DevicePages:
    if page_size < 1:
        raise ValueError(f"page_size is {page_size}; use 1 to {_abi.MAX_PAGE_SIZE}")
    return (
        DevicePages(batch, page_size, window)
        if isinstance(batch, Bounds)
        else HostPages(batch, page_size, window)
    )


def bounds_for(lengths: Lengths, q: Tensor, capacity: int) -> Bounds:
    """Bounds from shapes alone. The context's is a power of two, so that a growing one keeps its plan."""
    count = shape_of("qo_indptr", lengths.qo_indptr, [None])[0] - 1
    return Bounds(count, q.shape[0], capacity and min(1 << (capacity - 1).bit_length(), 2**30))
