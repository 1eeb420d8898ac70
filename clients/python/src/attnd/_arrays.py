"""Arrays of numpy, ml_dtypes and PyTorch as the bytes that travel, and back.

PyTorch is never imported here: whoever passes a tensor has imported it already.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = Any
"""A numpy array, a PyTorch tensor or `Bits`."""

# The name of each datatype in numpy or ml_dtypes, and in PyTorch.
_NAMES = {
    "BOOL": "bool",
    **{f"{kind.upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "COMPLEX64": "complex64",
    "BF16": "bfloat16",
    "FP8_E4M3": "float8_e4m3fn",
    "FP8_E5M2": "float8_e5m2",
    "FP8_E8M0": "float8_e8m0fnu",
    "FP8_E4M3FNUZ": "float8_e4m3fnuz",
    "FP8_E5M2FNUZ": "float8_e5m2fnuz",
}
_DATATYPES = {name: datatype for datatype, name in _NAMES.items()}


def _numpy_lacks(datatype: str) -> bool:
    return datatype == "BF16" or datatype.startswith("FP8")


@functools.cache
def storage_of(datatype: str) -> np.dtype[Any]:
    """The numpy type that holds a datatype's values or, where numpy lacks it, its bits."""
    if datatype not in _NAMES:
        raise TypeError(f"no array can hold the datatype {datatype!r}; use one of {', '.join(_NAMES)}")
    if _numpy_lacks(datatype):
        return np.dtype("u2" if datatype == "BF16" else "u1")
    return np.dtype(_NAMES[datatype])


@functools.cache
def datatype_of(dtype: Any) -> str:
    """The datatype of a numpy or PyTorch dtype. A datatype's own name stands for itself."""
    if isinstance(dtype, str) and dtype.upper() in _NAMES:
        return dtype.upper()
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else str(dtype).removeprefix("torch.")
    if name not in _DATATYPES:
        raise TypeError(f"attnd has no datatype for {dtype}")
    return _DATATYPES[name]


@dataclass(frozen=True)
class Resident:
    """A tensor that lives in the daemon: an op's input, or where an output is to be kept."""

    name: str


@dataclass(frozen=True, eq=False)
class Bits:
    """The bit patterns of a type that numpy lacks, for programs without ml_dtypes or PyTorch.

    `numpy.asarray` turns BF16 into float32.
    """

    datatype: str
    bits: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, index: Any) -> Bits:
        return Bits(self.datatype, np.asarray(self.bits[index]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.datatype != "BF16":
            raise TypeError(f"reading {self.datatype} values needs the package ml_dtypes")
        return np.asarray((self.bits.astype(np.uint32) << np.uint32(16)).view(np.float32), dtype)


def bfloat16(values: ArrayLike) -> Bits:
    """Rounds to the nearest BF16 numbers."""
    wide = np.asarray(values, np.float32)
    bits = wide.view(np.uint32).astype(np.int64)
    rounded = np.where(np.isnan(wide), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return Bits("BF16", rounded.astype(np.uint16))


def torch_dtype(datatype: str) -> Any:
    return getattr(sys.modules["torch"], _NAMES[datatype])


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_wire(value: Array) -> tuple[str, Sequence[int], memoryview]:
    """A value's datatype, shape and packed bytes. A list is taken as whole numbers."""
    if isinstance(value, np.ndarray):
        datatype = datatype_of(value.dtype)
        array = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder())
    elif isinstance(value, Bits):
        datatype, array = value.datatype, np.asarray(value.bits, storage_of(value.datatype))
    elif is_torch(value):
        datatype, torch = datatype_of(value.dtype), sys.modules["torch"]
        tensor = value.detach().cpu()
        if _numpy_lacks(datatype):
            tensor = tensor.view(torch.int16 if datatype == "BF16" else torch.uint8)
        array = tensor.numpy()
    else:
        datatype, array = "INT64", np.asarray(value)
        if array.size and array.dtype.kind != "i":
            raise TypeError(f"{value!r:.60} is neither an array nor a list of 64-bit whole numbers")
        array = array.astype(np.int64, copy=False)
    return datatype, array.shape, array.ravel().view(np.uint8).data


@functools.cache
def _ml_dtype(datatype: str) -> Any:
    try:
        return getattr(importlib.import_module("ml_dtypes"), _NAMES[datatype], None)
    except ImportError:
        return None


def from_wire(datatype: str, shape: Sequence[int], data: Any, torch_device: Any = None) -> Array:
    """A numpy array over `data`, or a tensor on `torch_device` if there is one."""
    array = np.frombuffer(data, storage_of(datatype)).reshape(shape)
    if not array.flags.aligned:
        array = array.copy()
    if torch_device is not None:
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(array.view(np.int16) if datatype == "BF16" else array)
        return tensor.view(torch_dtype(datatype)).to(torch_device)
    if _numpy_lacks(datatype):
        return array.view(_ml_dtype(datatype)) if _ml_dtype(datatype) else Bits(datatype, array)
    return array
