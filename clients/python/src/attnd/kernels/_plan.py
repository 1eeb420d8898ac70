"""Devices, and what all plans share: the library's handle, and the table and workspace on the device."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Hashable, Iterator
from typing import ClassVar

import torch
from torch import Tensor

from . import _abi
from ._arguments import Arguments, is_capturing

_ALIGNMENT = 256
_REPLAY_TABLE_BYTES, _REPLAY_WORKSPACE_BYTES = 1 << 20, 64 << 20


def _resolve(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; use cpu or cuda")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@contextlib.contextmanager
def _current_stream(device: torch.device) -> Iterator[ctypes.c_void_p]:
    """Also makes the device current."""
    if device.type == "cpu":
        yield ctypes.c_void_p()
        return
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # gives a context to a new thread, such as autograd's
        yield ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


@functools.cache
def _open(device: torch.device, kernels: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    with _current_stream(device):
        _abi.call("device_open", str(device).encode(), kernels.encode(), ctypes.byref(handle))
    return handle


os.register_at_fork(after_in_child=_open.cache_clear)  # a child has none of the CPU device's threads


def _handle(device: torch.device, kernels: str | None) -> ctypes.c_void_p:
    default = os.environ.get("ATTND_KERNELS") if device.type == "cuda" else None
    return _open(device, kernels or default or "auto")


def family(device: torch.device | str, kernels: str | None = None) -> str:
    """The first kernel family that the device tries: "sm90", "portable" or "cpu"."""
    name: bytes = _abi.library().attnd_device_family(_handle(_resolve(device), kernels))
    return name.decode()


def launch(op: str, device: torch.device, arguments: _abi.Struct) -> None:
    """Runs an op that has no plan."""
    handle = _handle(_resolve(device), None)
    with _current_stream(device) as stream:
        _abi.call(op, handle, arguments, stream)


class Plan:
    """Plan once, then run any number of times, on one stream at a time.

    kernels: "auto" or "portable"; the default is $ATTND_KERNELS, or "auto".
    batch_invariant: a sequence's bits do not depend on the other sequences of its batch.
    replayable: a captured `run` serves the lengths of later calls of `plan`, whose other arguments and
        number of sequences and of query rows must stay the same. Keep the plan as long as the graph.
    reserve_bytes: workspace to set aside, since it cannot grow once captured; 64 MiB if replayable.
    """

    _op: ClassVar[str]

    def __init__(
        self,
        device: torch.device | str,
        *,
        kernels: str | None = None,
        batch_invariant: bool = False,
        replayable: bool = False,
        reserve_bytes: int | None = None,
    ) -> None:
        self.device = _resolve(device)
        self._replayable = replayable
        self._handle = ctypes.c_void_p()
        _abi.call("plan_create", _handle(self.device, kernels), ctypes.byref(self._handle))
        weakref.finalize(self, _abi.library().attnd_plan_destroy, self._handle)
        options = _abi.PlanOptions(batch_invariant=batch_invariant, replayable=replayable)
        _abi.call("plan_configure", self._handle, options)
        self._info = _abi.library().attnd_plan_info(self._handle).contents
        self._table = self._allocate(replayable * _REPLAY_TABLE_BYTES)
        self._workspace = self._allocate(
            replayable * _REPLAY_WORKSPACE_BYTES if reserve_bytes is None else reserve_bytes
        )
        self._signature: Hashable = None
        self._planned = self._captured = False

    @property
    def kernel(self) -> str:
        """The name of the kernel that the latest `plan` chose."""
        self._require_planned()
        return str(self._info.kernel.decode())

    def _allocate(self, size: int) -> Tensor:
        memory = torch.empty(size and size + _ALIGNMENT, dtype=torch.uint8, device=self.device)
        return memory[-memory.data_ptr() % _ALIGNMENT :][:size]

    def _fit(self, name: str, memory: Tensor, size: int) -> Tensor:
        if size <= memory.numel():
            return memory
        if self._captured:
            raise ValueError(
                f"these lengths need {size} bytes of {name}, but the graph has {memory.numel()}; "
                "capture a new plan with such lengths, or with more reserve_bytes"
            )
        return self._allocate(size)

    def _plan(self, problem: _abi.Struct, signature: Hashable = None) -> None:
        """`signature` is what a captured run has fixed; None if that is everything."""
        if is_capturing(self.device):
            raise ValueError(
                f"{self._op} cannot be planned in a CUDA graph; plan first, and capture only `run`"
            )
        if self._captured and not (self._replayable and signature and signature == self._signature):
            reason = (
                "only its lengths may change" if self._replayable and signature else "it is not replayable"
            )
            raise ValueError(f"a CUDA graph has captured this plan, and {reason}; use a new plan")
        self._planned = False
        with _current_stream(self.device) as stream:
            _abi.call(f"{self._op}_plan", self._handle, problem)
            self._workspace = self._fit("workspace", self._workspace, self._info.workspace_bytes)
            self._table = self._fit("table", self._table, self._info.table_bytes)
            if self._info.table_bytes:
                to, source = ctypes.c_void_p(self._table.data_ptr()), ctypes.c_void_p(self._info.table)
                _abi.call(
                    "copy",
                    _handle(self.device, None),
                    to,
                    source,
                    ctypes.c_size_t(self._info.table_bytes),
                    stream,
                )
        self._signature = signature
        self._planned = True

    def _require_planned(self) -> None:
        if not self._planned:
            raise ValueError(f"the plan holds no {self._op} problem; call `plan` first")

    def _arguments(self) -> Arguments:
        self._require_planned()
        return Arguments(self.device)

    def _run(self, tensors: _abi.Struct) -> None:
        with _current_stream(self.device) as stream:
            self._captured |= is_capturing(self.device)
            where = _abi.Launch(
                stream=stream, table=self._table.data_ptr(), workspace=self._workspace.data_ptr()
            )
            _abi.call(f"{self._op}_run", self._handle, tensors, where)
