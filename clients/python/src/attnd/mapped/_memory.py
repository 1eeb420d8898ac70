"""Turns the file descriptor of a cache's memory into a tensor of bytes."""

from __future__ import annotations

import ctypes
import functools
import mmap
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

_POSIX_FILE_DESCRIPTOR, _ON_A_DEVICE, _READ_AND_WRITE = 1, 1, 3  # as cuda.h numbers them


def find_device(name: str) -> torch.device:
    """`name` is "cpu", or a GPU's UUID, since the daemon may number its GPUs differently."""
    if name == "cpu":
        return torch.device("cpu")
    for index in range(torch.cuda.device_count()):
        if str(torch.cuda.get_device_properties(index).uuid) == name.removeprefix("GPU-"):
            return torch.device("cuda", index)
    raise RuntimeError(f"the cache is on {name}, which this process cannot see")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if error := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"cannot map the cache: {function} gave CUDA error {error}")


def _unmap(device: torch.device, address: c_uint64, size: c_size_t) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # also makes the context current on this thread
        _driver().cuMemUnmap(address, size)
        _driver().cuMemAddressFree(address, size)


class _CudaMapping:
    """Lasts as long as any tensor over it."""

    def __init__(self, descriptor: int, byte_size: int, device: torch.device) -> None:
        handle, address, size = c_uint64(), c_uint64(), c_size_t(byte_size)
        torch.cuda.synchronize()
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _POSIX_FILE_DESCRIPTOR)
        try:
            _call("cuMemAddressReserve", byref(address), size, c_size_t(), c_uint64(), c_uint64())
            weakref.finalize(self, _unmap, device, address, size).atexit = False
            _call("cuMemMap", address, size, c_size_t(), handle, c_uint64())
        finally:
            _driver().cuMemRelease(handle)  # the mapping holds the memory
        _call(
            "cuMemSetAccess",
            address,
            size,
            (c_int * 3)(_ON_A_DEVICE, device.index, _READ_AND_WRITE),
            c_size_t(1),
        )
        self.__cuda_array_interface__ = dict(
            shape=(byte_size,), typestr="|u1", data=(address.value, False), version=2
        )


def map_bytes(descriptor: int, byte_size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer(mmap.mmap(descriptor, byte_size), dtype=torch.uint8)
    with torch.cuda.device(device):
        return torch.as_tensor(_CudaMapping(descriptor, byte_size, device), device=device)
