"""Checks tensors and turns them into the library's pointers. The library sees no shapes, so every one
is checked here."""

import array
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _abi

Integers = Tensor | Sequence[int] | NDArray[np.integer]
Shape = Sequence[int | None]  # None stands for any size

_DTYPES = {
    torch.float16: _abi.FP16,
    torch.bfloat16: _abi.BF16,
    torch.float32: _abi.FP32,
    torch.float8_e4m3fn: _abi.FP8_E4M3,
}


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise ValueError(f"{name} is {dtype}; attnd computes on {', '.join(map(str, _DTYPES))}")
    return _DTYPES[dtype]


def scale(name: str, value: float | None) -> float:
    """The library reads 0 as its default, so a 0 that was asked for must be refused here."""
    if value is not None and abs(value) < 2.0**-126:
        raise ValueError(f"{name} is {value}; use a positive number")
    return value or 0.0


def shape_of(name: str, tensor: Tensor, shape: Shape) -> torch.Size:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; use a torch.Tensor")
    if tensor.dim() != len(shape) or any(
        want not in (None, got) for got, want in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; use [{wanted}]")
    return tensor.shape


def as_tensor(values: Any) -> Tensor | None:
    return (
        values
        if values is None or isinstance(values, Tensor)
        else torch.as_tensor(values, dtype=torch.int64, device="cpu")
    )


def host_integers(name: str, values: Integers, count: int | None = None, least: int = 0) -> NDArray[np.int32]:
    """A private copy in host memory. Fetching one from a GPU waits for it."""
    copy = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if copy.ndim != 1 or count not in (None, len(copy)):
        raise ValueError(f"{name} has shape {list(copy.shape)}; use [{'any' if count is None else count}]")
    if copy.size and copy.dtype.kind not in "iu":
        raise ValueError(f"{name} holds {copy.dtype} values; use integers")
    check_range(name, copy, least, 2**31)
    return copy.astype(np.int32)


def host_indptr(name: str, values: Integers, count: int | None = None) -> NDArray[np.int32]:
    """The bounds of `count` runs."""
    indptr = host_integers(name, values, None if count is None else count + 1)
    if len(indptr) == 0 or indptr[0] != 0:
        raise ValueError(f"{name} starts with {indptr[:1].tolist()}; it must start at 0")
    for i in np.flatnonzero(np.diff(indptr) < 0)[:1]:
        raise ValueError(f"{name}[{i + 1}] is {indptr[i + 1]}, after {indptr[i]}; it must never fall")
    return indptr


def check_range(
    name: str, values: NDArray[np.integer], least: int, end: int, where: NDArray[np.bool_] | bool = True
) -> None:
    used = values if where is True else values[where]
    if not used.size or (least <= used.min() and used.max() < end):
        return
    for at in np.argwhere(((values < least) | (values >= end)) & where)[:1]:
        raise ValueError(
            f"{name}{at.tolist()} is {values[tuple(at)]}; use at least {least} and less than {end}"
        )


class Arguments:
    """The tensors of one call. It keeps any that it had to copy until the call has been launched."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copies: list[Tensor] = []
        self.value_checks: list[Callable[[Mapping[str, Any]], object]] = []

    def check(self, name: str, tensor: Tensor, dtype: torch.dtype, shape: Shape) -> None:
        shape_of(name, tensor, shape)
        if tensor.dtype != dtype:
            raise ValueError(f"{name} is {tensor.dtype}; use {dtype}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}; move it to {self.device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which this call does not give; use torch.no_grad()"
            )

    def new(self, given: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device) if given is None else given

    def packed(self, name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int | None) -> int:
        if tensor is None:
            return 0
        self.check(name, tensor, dtype, shape)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} has strides {list(tensor.stride())}; use {name}.contiguous()")
        return tensor.data_ptr()

    def strides(self, name: str, tensor: Tensor, dtype: torch.dtype, shape: Shape) -> list[int]:
        """In the library's terms: 0, which means packed, for a dimension that is never stepped along."""
        self.check(name, tensor, dtype, shape)
        stepped = [size > 1 and tensor.numel() > 0 for size in tensor.shape]
        if any(steps and stride == 0 for steps, stride in zip(stepped, tensor.stride(), strict=True)):
            raise ValueError(
                f"{name} is broadcast, with strides {list(tensor.stride())}; use {name}.contiguous()"
            )
        return [stride * steps for steps, stride in zip(stepped, tensor.stride(), strict=True)]

    def _outer_strides(self, name: str, tensor: Tensor, dtype: torch.dtype, shape: Shape) -> list[int]:
        *outer, last = self.strides(name, tensor, dtype, shape)
        if last > 1:
            raise ValueError(f"{name} has strides {list(tensor.stride())}; the last must be 1")
        return outer

    def rows(self, name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> _abi.Struct:
        """[tokens, heads, dim], or [tokens, dim] for one head."""
        token, head, *_ = *self._outer_strides(name, tensor, dtype, shape), 0
        return _abi.Rows(data=tensor.data_ptr(), token_stride=token, head_stride=head)

    def pool(self, name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> _abi.Struct:
        """[pages, page_size, heads, dim], or [pages, page_size, dim] for one head."""
        page, token, head, *_ = *self._outer_strides(name, tensor, dtype, shape), 0
        return _abi.Pool(data=tensor.data_ptr(), page_stride=page, token_stride=token, head_stride=head)

    def check_on_host(self, tensors: Mapping[str, Any], check: Callable[[Mapping[str, Any]], object]) -> None:
        """Checks values, now and in every later call like this one, unless some are on a GPU."""
        if all(tensor is None or tensor.is_cpu for tensor in tensors.values()):
            check(tensors)
            self.value_checks.append(check)

    def indices(
        self,
        name: str,
        values: Integers | None,
        shape: Shape,
        allowed: range | Callable[[NDArray[np.integer]], object] = range(-(2**31), 2**31),
        *,
        dtype: torch.dtype = torch.int32,
    ) -> int:
        """Indices on the device. Those that come from the host are checked, by a range or a function."""
        if values is None:
            return 0
        tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values), device="cpu")
        shape_of(name, tensor, shape)
        if tensor.numel() and tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} is {tensor.dtype}; use torch.int32 or torch.int64")
        if tensor.is_cpu and is_capturing(self.device):
            raise ValueError(
                f"{name} is on the host, which a CUDA graph cannot read; move it to {self.device}"
            )
        if not tensor.is_cpu and tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}; move it to {self.device}")
        check = (
            functools.partial(check_range, name, least=allowed.start, end=allowed.stop)
            if isinstance(allowed, range)
            else allowed
        )
        self.check_on_host({name: tensor}, lambda given: check(given[name].numpy()))
        placed = tensor.to(self.device, dtype).contiguous()
        if placed is not values:
            self.copies.append(placed)
        return placed.data_ptr()


def _layout_test(tensor: Tensor) -> Callable[[Tensor], bool]:
    """Tells whether a tensor has this one's shape, strides, type, device and need of a gradient.

    It is torch.compile's own test of its inputs, and several times as fast as one in Python.
    """
    make: Any = torch._C._dynamo.guards.TensorGuards
    guards = make(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


class _Checked(NamedTuple):
    words: "array.array[int]"
    pointers: list[tuple[int, int, Callable[[Tensor], bool]]]  # each tensor's place, word and test
    value_checks: list[Callable[[Mapping[str, Any]], object]]


class ArgumentCache:
    """Argument structs that have been checked.

    Checking takes longer than most kernels, so a call that is like an earlier one only puts its own
    pointers into a copy of that one's struct. `fields` names each tensor and the field of its pointer.
    """

    _MOST_KEYS, _MOST_LAYOUTS = 256, 8

    def __init__(self, struct: type[_abi.Struct], fields: Mapping[str, str]) -> None:
        self._names = list(fields)
        self._words = [_abi.offset_of(struct, path) // 8 for path in fields.values()]
        self._entries: dict[Hashable, list[_Checked]] = {}  # the newest first

    def clear(self) -> None:
        self._entries.clear()

    def pack(
        self,
        describe: Callable[..., _abi.Struct],
        device: torch.device,
        tensors: Sequence[Any],
        scalars: Sequence[Any],
    ) -> tuple["array.array[int]", object]:
        """describe(arguments, *tensors, *scalars) as 64-bit words, and what must outlive the launch."""
        key = (*map(type, tensors), *scalars, torch.is_grad_enabled())
        for checked_words, pointers, value_checks in self._entries.get(key, ()):
            words = checked_words[:]
            for place, word, fits in pointers:
                tensor = tensors[place]
                if not fits(tensor):
                    break
                words[word] = tensor.data_ptr()
            else:
                for check in value_checks:
                    check(dict(zip(self._names, tensors, strict=True)))
                return words, None

        arguments = Arguments(device)
        words = array.array("Q", bytes(describe(arguments, *tensors, *scalars)))
        if not arguments.copies:  # so all are tensors
            if len(self._entries) >= self._MOST_KEYS:
                self._entries.clear()
            pointers = [(i, self._words[i], _layout_test(t)) for i, t in enumerate(tensors) if t is not None]
            checked = _Checked(words, pointers, arguments.value_checks)
            self._entries[key] = [checked, *self._entries.get(key, ())][: self._MOST_LAYOUTS]
        return words, arguments.copies


def template(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """For torch.empty_like, which is three times as fast as torch.empty. It holds one element."""
    return torch.empty(1, dtype=dtype, device=device).expand(shape)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
