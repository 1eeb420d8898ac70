"""Devices, and what all plans share: the library's handle, the table and the workspace."""

import array
import contextlib
import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from ctypes import c_size_t, c_void_p
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from . import _abi
from ._arguments import ArgumentCache, Arguments, is_capturing

_ALIGNMENT = 256
_REPLAY_TABLE_BYTES, _REPLAY_WORKSPACE_BYTES = 1 << 20, 64 << 20
_MOST_CACHED_PLANS = 128

# A compiled graph names its plans by number.
PLANS: "weakref.WeakValueDictionary[int, Plan]" = weakref.WeakValueDictionary()
_plan_ids = itertools.count(2)  # torch.compile would specialise on 0 and 1
_workspaces: dict[tuple[torch.device, int], Tensor] = {}  # by device and stream
_thread = threading.local()


def _resolve(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; use cpu or cuda")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _stream(device: torch.device) -> int:
    # torch.cuda.current_stream takes several microseconds.
    return 0 if device.index is None else int(torch._C._cuda_getCurrentRawStream(device.index))


@contextlib.contextmanager
def _current_stream(device: torch.device) -> Iterator[c_void_p]:
    """Also makes the device current."""
    if device.type == "cpu":
        yield c_void_p()
        return
    with torch.cuda.device(device):
        torch.cuda.set_device(device)  # gives a context to a new thread, such as autograd's
        _thread.device = device.index
        yield c_void_p(_stream(device))


def _call_on(device: torch.device, function: Callable[..., int], *arguments: Any) -> None:
    """Calls into the library with `device` current, which it usually is already."""
    index = device.index
    if index is None or index == getattr(_thread, "device", None) == torch._C._cuda_getDevice():
        status = function(*arguments)
    else:
        with _current_stream(device):
            status = function(*arguments)
    if status:
        raise _abi.error(status)


@functools.cache
def _open(device: torch.device, kernels: str) -> c_void_p:
    handle = c_void_p()
    with _current_stream(device):
        _abi.call("device_open", str(device).encode(), kernels.encode(), ctypes.byref(handle))
    return handle


_cached_plans: dict[Hashable, "dict[int, Plan]"] = {}  # by problem and stream, the oldest first
_captured_plans: dict[Hashable, "Plan"] = {}

# A child has none of the CPU device's threads.
os.register_at_fork(after_in_child=_open.cache_clear)
os.register_at_fork(after_in_child=_cached_plans.clear)


def _handle(device: torch.device, kernels: str | None) -> c_void_p:
    return _open(device, kernels or (device.type == "cuda" and os.environ.get("ATTND_KERNELS")) or "auto")


def family(device: torch.device | str, kernels: str | None = None) -> str:
    """The first kernel family that the device tries: "sm90", "portable" or "cpu"."""
    name: bytes = _abi.library().attnd_device_family(_handle(_resolve(device), kernels))
    return name.decode()


def launch(
    op: str, device: torch.device, words: "array.array[int] | _abi.Struct", kernels: str | None = None
) -> None:
    """Runs an op that has no plan."""
    if not isinstance(words, array.array):
        words = array.array("Q", bytes(words))
    if device.index is None:
        device = _resolve(device)
    address, count = words.buffer_info()
    function = _abi.sized_function(op, c_void_p)
    _call_on(device, function, _handle(device, kernels), address, 8 * count, _stream(device))


def _allocate(device: torch.device, size: int) -> Tensor:
    memory = torch.empty(size and size + _ALIGNMENT, dtype=torch.uint8, device=device)
    return memory[-memory.data_ptr() % _ALIGNMENT :][:size]


def _shared_workspace(device: torch.device, stream: int, size: int) -> Tensor:
    """One for each stream, or on the CPU for each thread. A graph keeps any that this one replaces."""
    held = _workspaces if device.index is not None else _thread.__dict__.setdefault("workspaces", {})
    workspace = held.get((device, stream))
    if workspace is None or workspace.numel() < size:
        workspace = held[device, stream] = _allocate(device, 1 << (size - 1).bit_length())
    return workspace


class Plan:
    """Plan once, then run any number of times, on one stream at a time.

    kernels: "auto" or "portable"; the default is $ATTND_KERNELS, or "auto".
    batch_invariant: a sequence's bits do not depend on the other sequences of its batch.
    replayable: a captured `run` serves the lengths of later calls of `plan`, whose other arguments and
        number of sequences and of query rows must stay the same. Keep the plan as long as the graph.
    reserve_bytes: gives the plan a workspace of its own, of at least this size. By default the plans of a
        stream share one, of which a captured replayable plan has 64 MiB or more.
    """

    _op: ClassVar[str]
    # For `_launch`: the op's struct of tensors, and the field for each tensor that `_describe` takes.
    _tensors: ClassVar[tuple[type[_abi.Struct], Mapping[str, str]]] = (_abi.Launch, {})
    _describe: Callable[..., _abi.Struct]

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
        self._handle = c_void_p()
        _abi.call("plan_create", _handle(self.device, kernels), ctypes.byref(self._handle))
        weakref.finalize(self, _abi.library().attnd_plan_destroy, self._handle)
        options = _abi.PlanOptions(batch_invariant=batch_invariant, replayable=replayable)
        _abi.call("plan_configure", self._handle, options)
        self._info = _abi.library().attnd_plan_info(self._handle).contents
        self._table = _allocate(self.device, replayable * _REPLAY_TABLE_BYTES)
        self._own_workspace = None if reserve_bytes is None else _allocate(self.device, reserve_bytes)
        self._captured: dict[int, Tensor] = {}  # the workspaces that graphs hold, by address
        self._signature: Hashable = None
        self._planned = self._has_run = False
        self._cache, self._where = ArgumentCache(*self._tensors), _abi.Launch()
        self._where_span = ctypes.addressof(self._where), ctypes.sizeof(self._where)
        self._function = _abi.sized_function(f"{self._op}_run", c_void_p, c_size_t)
        self._id = next(_plan_ids)
        PLANS[self._id] = self

    @property
    def kernel(self) -> str:
        """The name of the kernel that the latest `plan` chose."""
        self._require_planned()
        return str(self._info.kernel.decode())

    def _fit(self, name: str, memory: Tensor, size: int) -> Tensor:
        if size <= memory.numel():
            return memory
        if self._captured:
            raise ValueError(
                f"these lengths need {size} bytes of {name}, but the graph has {memory.numel()}; "
                "capture a new plan with such lengths, or with more reserve_bytes"
            )
        return _allocate(self.device, size)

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
        self._planned = self._has_run = False
        self._cache.clear()
        with _current_stream(self.device) as stream:
            _abi.call(f"{self._op}_plan", self._handle, problem)
            self._workspace_bytes, table_bytes = self._info.workspace_bytes, self._info.table_bytes
            for workspace in self._captured.values():
                self._fit("workspace", workspace, self._workspace_bytes)
            if self._own_workspace is not None:
                self._own_workspace = self._fit("workspace", self._own_workspace, self._workspace_bytes)
            self._table = self._fit("table", self._table, table_bytes)
            self._where.table = self._table.data_ptr()
            if table_bytes:
                to, source = c_void_p(self._where.table), c_void_p(self._info.table)
                _abi.call("copy", _handle(self.device, None), to, source, c_size_t(table_bytes), stream)
        self._signature = signature
        self._planned = True

    def _require_planned(self) -> None:
        if not self._planned:
            raise ValueError(f"the plan holds no {self._op} problem; call `plan` first")

    def _arguments(self) -> Arguments:
        self._require_planned()
        return Arguments(self.device)

    def _launch(
        self, tensors: Sequence[Any], *scalars: Any, reuse_table: bool = False, profile: Tensor | None = None
    ) -> None:
        """Runs with the struct that `_describe` makes of these, or made for an earlier call like this one."""
        words, _copies = self._cache.pack(self._describe, self.device, tensors, scalars)
        self._run(words, reuse_table, profile)

    def _run(
        self,
        words: "array.array[int] | _abi.Struct",
        reuse_table: bool = False,
        profile: Tensor | None = None,
    ) -> None:
        if not isinstance(words, array.array):
            words = array.array("Q", bytes(words))
        if reuse_table and not self._has_run:
            raise ValueError("reuse_table is set, but no run of this plan has filled the table")
        where, device, size = self._where, self.device, self._workspace_bytes
        where.stream = stream = _stream(device)
        capturing = stream and torch.cuda.is_current_stream_capturing()  # the default stream never is
        if size or capturing:
            workspace = self._own_workspace
            if workspace is None:
                reserved = _REPLAY_WORKSPACE_BYTES if capturing and self._replayable else 1
                workspace = _shared_workspace(device, stream, max(size, reserved))
            where.workspace = workspace.data_ptr()
            if capturing:
                self._captured[workspace.data_ptr()] = workspace
        where.reuse_table = reuse_table
        if profile is not None or where.profile_bytes:
            where.profile = profile is not None and Arguments(device).packed(
                "profile", profile, profile.dtype, None
            )
            where.profile_bytes = 0 if profile is None else profile.nbytes
        address, count = words.buffer_info()
        _call_on(device, self._function, self._handle, address, 8 * count, *self._where_span)
        self._has_run = True


AnyPlan = TypeVar("AnyPlan", bound=Plan)


def cached_plan(kind: type[AnyPlan], device: torch.device, bounds: Hashable, **options: Hashable) -> AnyPlan:
    """A plan that depends on no lengths, kept for later calls on this stream, or this CPU thread.

    Planning cannot be captured, so a graph takes over the plan of the call that warmed it up.
    """
    key: Any = (kind, device, os.environ.get("ATTND_KERNELS"), bounds, *options.items())
    owner = threading.get_ident() if device.type != "cuda" else _stream(device)
    plan: Any
    if is_capturing(device):
        if (key, owner) not in _captured_plans:
            if not _cached_plans.get(key):
                raise ValueError(
                    f"{kind._op} has not run with these shapes; call it once before capturing it"
                )
            _captured_plans[key, owner] = _cached_plans[key].popitem()[1]
        plan = _captured_plans[key, owner]
    elif not (plan := _cached_plans.get(key, {}).get(owner)):
        plan = kind(device)
        plan.plan(bounds, **options)
        for oldest in list(_cached_plans)[:-_MOST_CACHED_PLANS]:
            _cached_plans.pop(oldest, None)
        _cached_plans.setdefault(key, {})[owner] = plan
    return plan  # type: ignore[no-any-return]
