"""Registers functions with torch.library, so that torch.compile can put them in its graphs.

An eager call goes straight to the function, since PyTorch's dispatcher costs more than a short kernel.
While tracing, it becomes a call of torch.ops.attnd.<name>, whose schema follows from the annotations.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._arguments import Integers, as_tensor
from ._batch import Lengths, PagedBatch
from ._plan import PLANS

P = ParamSpec("P")
R = TypeVar("R")


class _Kind(NamedTuple):
    """How one Python argument is spread over an op's arguments, and put together again."""

    types: Sequence[str]
    spread: Callable[[Any], Sequence[Any]] = lambda value: [value]
    gather: Callable[..., Any] = lambda value: value


def _spread_batch(batch: PagedBatch | Lengths | None) -> list[Any]:
    if isinstance(batch, PagedBatch):
        return [True, *[as_tensor(values) for values in batch._given]]
    return [False, *(batch or (None, None, None)), None]


def _gather_batch(on_host: bool, *tensors: Any) -> PagedBatch | Lengths | None:
    if on_host:
        return PagedBatch(*tensors)
    return None if tensors[0] is None else Lengths(*tensors[:3])


_SCALARS = {bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType"}


def _kind(name: str, annotation: Any, mutated: bool) -> _Kind:
    choices = set(typing.get_args(annotation) or [annotation])
    if name == "self":
        return _Kind(["SymInt"], lambda plan: [plan._id], PLANS.__getitem__)
    if choices & {PagedBatch, Lengths}:
        return _Kind(["bool", *["Tensor?"] * 4], _spread_batch, _gather_batch)
    if choices >= set(typing.get_args(Integers)):
        return _Kind(["Tensor?"], lambda values: [as_tensor(values)])
    if Tensor in choices:
        return _Kind([f"Tensor({name}!)?" if mutated else "Tensor?"])
    literal = typing.get_origin(annotation) is typing.Literal
    (scalar,) = {str} if literal else choices - {type(None)}
    return _Kind([_SCALARS[scalar] + "?"])


def _parameters(function: Callable[..., Any]) -> dict[str, tuple[Any, Any]]:
    """The annotation and default of each. Those of `**options: Unpack[SomeTypedDict]` default to None."""
    found: dict[str, tuple[Any, Any]] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(parameter.annotation)
            found |= {option: (kind, None) for option, kind in options.__annotations__.items()}
        else:
            found[name] = parameter.annotation, parameter.default
    return found


def torch_op(
    name: str, results: Callable[..., Any] | None = None, *, mutates: Sequence[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`results` takes the arguments by name, and makes empty tensors like those that the function returns.

    A function that writes to `out` returns it, and `results` then makes one if it is not given.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        parameters = _parameters(function)
        names = list(parameters)
        kinds = [_kind(key, parameters[key][0], key in mutates) for key in names]
        defaults = {key: default for key, (_, default) in parameters.items()}
        required = [key for key in names if defaults[key] is inspect.Parameter.empty]
        defaults = {key: default for key, default in defaults.items() if key not in required}
        returned: Any = None if mutates else function.__annotations__["return"]
        count = len(getattr(returned, "_fields", typing.get_args(returned)))
        named = hasattr(returned, "_fields")
        make: Any = results

        def gather(flat: Sequence[Any], build: bool) -> dict[str, Any]:
            values = iter(flat)
            groups = [[next(values) for _ in kind.types] for kind in kinds]
            return {
                key: kind.gather(*group) if build else group[0]
                for key, kind, group in zip(names, kinds, groups, strict=True)
            }

        def run(*flat: Any) -> Any:
            given = gather(flat, True)
            result = typing.cast(Any, function)(
                **{k: v for k, v in given.items() if v is not None or k in required}
            )
            return None if mutates else tuple(result) if count else result

        arguments = ", ".join(
            f"{kind} {key.replace('self', 'plan')}{i or ''}"
            for key, (types, *_) in zip(names, kinds, strict=True)
            for i, kind in enumerate(types)
        )
        outputs = "()" if mutates else f"({', '.join(['Tensor'] * count)})" if count else "Tensor"
        op = torch.library.custom_op(
            f"attnd::{name}", run, mutates_args=mutates, schema=f"({arguments}) -> {outputs}"
        )
        op.register_fake(lambda *flat: None if mutates else make(**gather(flat, False)))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if not is_compiling():
                return function(*args, **kwargs)
            given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
            if len(given) != len(names) or len(args) > len(names):
                raise TypeError(f"{name} takes {names}")
            if "out" in mutates and given["out"] is None:
                given["out"] = make(**given)
            result = op(
                *[value for key, kind in zip(names, kinds, strict=True) for value in kind.spread(given[key])]
            )
            return given.get("out") if mutates else returned(*result) if named else result

        return call

    return register
