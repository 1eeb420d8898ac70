"""Tensors in memory that a client and a daemon on the same machine both map."""

from __future__ import annotations

import base64
import contextlib
import ctypes
import math
import mmap
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._arrays import Array, datatype_of, from_wire, is_torch, storage_of
from ._calls import Steps, call_json


@dataclass(eq=False)
class SharedTensor:
    """An op's input, or the place for an output, whose bytes never cross the socket.

    Leaving a `with` (or `async with`) block unregisters it.
    """

    array: Array
    """The memory: write inputs and read outputs here."""
    datatype: str
    shape: tuple[int, ...]
    nbytes: int
    family: str
    offset: int = 0
    region: str = field(default_factory=lambda: f"py-{secrets.token_hex(8)}")
    _run: Callable[[Steps[None]], Any] | None = field(default=None, repr=False)

    def finish_writing(self) -> None:
        """The protocol has no fences, so kernels that write the tensor must end before a request."""
        if self.family == "cudasharedmemory":
            sys.modules["torch"].cuda.current_stream(self.array.device).synchronize()

    def _post(self, action: str, **fields: Any) -> Steps[None]:
        path = f"/v2/{self.family}/region/{self.region}/{action}"
        yield from call_json("POST", path, fields or None, is_repeatable=not fields)

    def unregister(self) -> Any:
        """Await the result if the tensor came from an AsyncClient."""
        assert self._run
        return self._run(self._post("unregister"))

    def __enter__(self) -> SharedTensor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unregister()

    async def __aenter__(self) -> SharedTensor:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.unregister()


def _admit_daemon(file: int, address: str) -> None:
    """A daemon of another user reaches the file through the group of its socket."""
    if (
        address.startswith("unix:")
        and (owner := os.stat(address.removeprefix("unix:"))).st_uid != os.geteuid()
    ):
        if owner.st_gid not in (os.getegid(), *os.getgroups()) and os.geteuid() != 0:
            raise PermissionError(
                f"to share memory with a daemon of another user, join group {owner.st_gid}, its socket's"
            )
        os.fchown(file, -1, owner.st_gid)
        os.fchmod(file, 0o660)


def share_system(shape: Sequence[int], dtype: Any, address: str) -> Steps[SharedTensor]:
    datatype = datatype_of(dtype)
    nbytes = math.prod(shape) * storage_of(datatype).itemsize
    key = f"attnd-{secrets.token_hex(12)}"
    with contextlib.ExitStack() as stack:
        # The name is needed only until the daemon has opened the file, so a crash leaves nothing.
        file = os.open(f"/dev/shm/{key}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        stack.callback(os.close, file)
        stack.callback(os.unlink, f"/dev/shm/{key}")
        _admit_daemon(file, address)
        os.posix_fallocate(file, 0, max(nbytes, 1))
        memory = memoryview(mmap.mmap(file, 0))[:nbytes]
        array = from_wire(datatype, shape, memory, "cpu" if str(dtype).startswith("torch.") else None)
        shared = SharedTensor(array, datatype, tuple(shape), nbytes, "systemsharedmemory")
        yield from shared._post("register", key=f"/{key}", offset=0, byte_size=max(nbytes, 1))
    return shared


def _ipc_handle(address: int) -> tuple[bytes, int]:
    """The handle of the allocation around a device address, and how far into it that lies."""
    driver = ctypes.CDLL("libcuda.so.1")
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.create_string_buffer(64)
    error = driver.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
    if error or (error := driver.cuIpcGetMemHandle(handle, base)):
        raise ValueError(
            f"CUDA cannot share this tensor (error {error}); expandable segments cannot be shared"
        )
    return handle.raw, address - base.value


def share_cuda(tensor: Any, device_id: int | None) -> Steps[SharedTensor]:
    if not is_torch(tensor) or not tensor.is_cuda or not tensor.is_contiguous() or not tensor.numel():
        raise ValueError(
            "only a contiguous PyTorch tensor on a GPU, with at least one element, can be shared"
        )
    torch = sys.modules["torch"]
    with torch.cuda.device(tensor.device):
        torch.cuda.synchronize()  # also makes the context current on this thread
        handle, offset = _ipc_handle(tensor.data_ptr())
    shape = tuple(tensor.shape)
    shared = SharedTensor(tensor, datatype_of(tensor.dtype), shape, tensor.nbytes, "cudasharedmemory", offset)
    yield from shared._post(
        "register",
        raw_handle={"b64": base64.b64encode(handle).decode()},
        device_id=tensor.device.index if device_id is None else device_id,
        byte_size=offset + tensor.nbytes,
    )
    return shared
