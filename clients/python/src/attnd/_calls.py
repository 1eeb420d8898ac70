"""One definition of each method for both the blocking and the asyncio client.

A method is written as a generator that yields a `Call` and is sent the `Response`. `@method` turns
it into a plain function on `Blocking` objects and into a coroutine function on `Awaiting` ones.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import IO, Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar, overload
from urllib.parse import quote

from .errors import NotFound

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(slots=True)
class Call:
    verb: str
    path: str
    body: Sequence[bytes | memoryview] = ()
    headers: str = ""
    is_repeatable: bool = True
    """Whether it is safe to send again when the first may have taken effect."""
    source: IO[bytes] | None = None
    """A file that is the body, read in chunks."""
    retries: bool = True
    """False for a probe, whose first answer counts."""
    attempts_lost: int = 0


@dataclass(slots=True)
class Response:
    status: int
    headers: dict[bytes, bytes]
    body: bytearray
    tensors: bytearray | memoryview
    """What follows the JSON of an inference reply."""


Steps: TypeAlias = Generator[Call, Response, T]


def _plain(value: Any) -> Any:
    """Lets JSON hold the scalars and small arrays of numpy and PyTorch."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r:.60} cannot be sent as JSON")


to_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=_plain
).encode


def segment(name: object) -> str:
    """A name as one part of a path, whatever it holds."""
    if name == "":
        raise ValueError("a name cannot be empty")
    return quote(str(name), safe="")


def json_body(fields: dict[str, Any] | None) -> list[bytes]:
    """Fields that are None are left out."""
    return [] if fields is None else [to_json({k: v for k, v in fields.items() if v is not None}).encode()]


def call_json(
    verb: str, path: str, fields: dict[str, Any] | None = None, is_repeatable: bool = True
) -> Steps[Any]:
    response = yield Call(verb, path, json_body(fields), is_repeatable=is_repeatable)
    return json.loads(response.body or b"{}")


def call_delete(path: str, missing_ok: bool) -> Steps[None]:
    call = Call("DELETE", path)
    try:
        yield call
    except NotFound:
        if not missing_ok and not call.attempts_lost:
            raise


class Blocking:
    def _run(self, steps: Steps[T]) -> T:
        raise NotImplementedError


class Awaiting:
    async def _run(self, steps: Steps[T]) -> T:
        raise NotImplementedError


class method(Generic[P, T]):
    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        @functools.wraps(steps)
        def blocking(owner: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return owner._run(steps(owner, *args, **kwargs))

        @functools.wraps(steps)
        async def awaiting(owner: Awaiting, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await owner._run(steps(owner, *args, **kwargs))

        self._blocking, self._awaiting = blocking, awaiting

    @overload
    def __get__(self, owner: Blocking, kind: object = None) -> Callable[P, T]: ...

    @overload
    def __get__(self, owner: Awaiting, kind: object = None) -> Callable[P, Coroutine[Any, Any, T]]: ...

    def __get__(self, owner: Blocking | Awaiting | None, kind: Any = None) -> Callable[..., Any]:
        function = self._awaiting if issubclass(kind or type(owner), Awaiting) else self._blocking
        return function if owner is None else MethodType(function, owner)
