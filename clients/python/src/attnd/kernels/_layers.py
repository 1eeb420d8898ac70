"""An append and an attention that are checked once, and then launched for each of a model's layers.

An eager model's step is bound by the host, where looking every argument up again for each layer would
cost more than both launches.
"""

from collections.abc import Hashable
from ctypes import c_void_p

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _abi
from ._attention import PagedAttentionPlan
from ._batch import NO_LENGTHS
from ._movement import _APPENDS, _describe_append
from ._plan import _call_on, _handle, _stream

_K, _V, _K_POOL, _V_POOL, _SLOTS = (
    _abi.offset_of(_abi.KvAppend, name) // 8 for name in ("k", "v", "k_pool", "v_pool", "slots")
)
_Q, _O, _KEYS, _VALUES = (
    _abi.offset_of(_abi.PagedAttentionTensors, name) // 8 for name in ("q", "o", "k", "v")
)


def layout_of(*tensors: Tensor) -> Hashable:
    return *[
        (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors
    ], torch.is_grad_enabled()


class PagedLayers:
    """Serves rows with the `layout_of` those that it was made with, and pools that are laid out alike."""

    def __init__(
        self,
        plan: PagedAttentionPlan,
        rows: tuple[Tensor, Tensor, Tensor],
        pools: tuple[Tensor, Tensor],
        slots: Tensor,
        kv_indices: Tensor,
        scales: tuple[float | None, float | None],
    ) -> None:
        (q, k, v), device = rows, plan.device
        self._plan, self._device, self._like_out = plan, device, plan._like_out
        out = torch.empty_like(self._like_out)
        self._append, append_copies = _APPENDS.pack(_describe_append, device, (k, v, *pools, slots), scales)
        tensors = *pools, kv_indices, *NO_LENGTHS, q, None, out, None, None, None
        self._run, run_copies = plan._cache.pack(plan._describe, device, tensors, scales)
        self._append, self._run = self._append[:], self._run[:]  # the caches keep theirs
        self._slots, self._held = slots, (kv_indices, append_copies, run_copies)
        self._append_call = _abi.sized_function("kv_append", c_void_p), _handle(device, None)

    def move(self, slots: Tensor, kv_lens: NDArray[np.int64]) -> None:
        """Goes on to as many other tokens of the same sequences, whose pages `kv_indices` lists already."""
        if slots is not self._slots:
            problem, lengths = self._plan._problem, kv_lens.astype(np.int32)
            problem.batch.kv_lens = lengths.ctypes.data
            self._plan._plan(problem)
            self._slots, self._append[_SLOTS] = slots, slots.data_ptr()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, k_pool: Tensor, v_pool: Tensor) -> Tensor:
        append, run, device = self._append, self._run, self._device
        append[_K], append[_V] = k.data_ptr(), v.data_ptr()
        append[_K_POOL] = run[_KEYS] = k_pool.data_ptr()
        append[_V_POOL] = run[_VALUES] = v_pool.data_ptr()
        address, count = append.buffer_info()
        _call_on(device, *self._append_call, address, 8 * count, _stream(device))
        out = torch.empty_like(self._like_out)
        run[_Q], run[_O] = q.data_ptr(), out.data_ptr()
        self._plan._run(run)
        return out
