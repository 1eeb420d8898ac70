"""Sequences as objects that keep track of their lengths and steps.

A write whose reply never came, after a timeout, Ctrl-C or a cancellation, counts as not made, so that
it can be repeated. The daemon may have made it all the same. The layer is then *unconfirmed*: the next
write to it replaces those rows, and whatever would read them first cuts them off.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from ._calls import Awaiting, Blocking, Call, Steps, call_delete, call_json, json_body, method
from ._prefixes import Tokens, prompt_fields
from ._routes import Fields, send_file
from .errors import AlreadyExists, AttndError, Fenced, SequenceNotFound

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._caches import _Cache

T = TypeVar("T")


def may_have_taken_effect(error: BaseException) -> bool:
    """False for a refusal, whether the daemon's or that of this package's own checks."""
    if isinstance(error, AttndError):
        return error.may_have_taken_effect
    return not isinstance(error, TypeError | ValueError | OSError)


class _Sequence:
    """One context in a cache. It comes to exist in the daemon with its first write."""

    def __init__(self, cache: _Cache, seq_id: int | None = None) -> None:
        self._cache = cache
        self.id = secrets.randbits(53) if seq_id is None else int(seq_id)
        self._lengths: int | list[int] = 0
        """One number if it is every layer's, which a step can then set without making a list."""
        self.epoch = 0
        """Raised by a claim. The daemon refuses changes that carry a lower one with `Fenced`."""
        self._step = 0
        self._unconfirmed: set[int] = set()
        """The layers in which the daemon may hold more than `lengths` says."""
        self._may_be_replaced = False
        """Whether an import went unanswered, so that only the daemon knows the lengths."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id}, length={self.length})"

    @property
    def lengths(self) -> list[int]:
        """Tokens in each layer. The next write to a layer starts there."""
        if isinstance(self._lengths, int):
            self._lengths = [self._lengths] * self._cache.num_layers
        return self._lengths

    @lengths.setter
    def lengths(self, lengths: list[int]) -> None:
        self._lengths = lengths

    @property
    def length(self) -> int:
        """Tokens in the longest layer."""
        return self._lengths if isinstance(self._lengths, int) else max(self._lengths)

    @property
    def _shortest(self) -> int:
        return self._lengths if isinstance(self._lengths, int) else min(self._lengths)

    @property
    def _path(self) -> str:
        return f"{self._cache._path}/sequences/{self.id}"

    def _adopt(self, fields: Fields) -> Fields:
        self.lengths, self._step = list(fields["lengths"]), max(self._step, *fields["steps"])
        self._unconfirmed, self._may_be_replaced = set(), False
        return fields

    def _leave_unconfirmed(self, length: int, layers: Iterable[int] | None = None) -> None:
        """A request that cuts these layers, or all, to `length` went unanswered."""
        for layer in range(len(self.lengths)) if layers is None else layers:
            self.lengths[layer] = min(self.lengths[layer], length)
            self._unconfirmed.add(layer)

    def _reconcile(self) -> Steps[list[int]]:
        """Brings the daemon and `lengths` into agreement, and returns the layers where that failed.

        The daemon cuts all layers to one length, so it cannot shorten one that others are ahead of.
        Layers stay unconfirmed until a write with a later step shuts out the unanswered one.
        """
        if not self._unconfirmed and not self._may_be_replaced:
            return []
        try:
            fields = yield from call_json("GET", self._path)
        except SequenceNotFound:
            return []
        if self._may_be_replaced or max(fields["steps"]) > self._step:  # or another client has written
            self._adopt(fields)
        if any(fields["lengths"][layer] > self.length for layer in self._unconfirmed):
            fields = yield from self._cut(self.length)
        return sorted(layer for layer in self._unconfirmed if fields["lengths"][layer] > self.lengths[layer])

    def _cut(self, length: int) -> Steps[Fields]:
        return call_json("POST", f"{self._path}/truncate", {"length": length, "epoch": self.epoch})

    def _refresh(self) -> Steps[Fields]:
        return self._adopt((yield from call_json("GET", self._path)))

    @method
    def refresh(self) -> Steps[Fields]:
        """Takes over the daemon's lengths and steps, and returns all that it says, such as `first_pos`."""
        return self._refresh()

    def _resume(self, claim: bool) -> Steps[Self]:
        fields = yield from (
            call_json("POST", f"{self._path}/claim") if claim else call_json("GET", self._path)
        )
        self.epoch = self._adopt(fields).get("epoch", 0)
        return self

    @method
    def claim(self) -> Steps[None]:
        """Takes the sequence over as it is. Whoever wrote it before can no longer change it."""
        yield from self._resume(claim=True)

    def _fork(self, length: int | None, seq_id: int | None) -> Steps[Self]:
        yield from self._reconcile()
        fork = type(self)(self._cache, seq_id)
        if self.length or length:  # an empty sequence may not exist yet
            call = Call("POST", f"{self._path}/fork", json_body({"to": fork.id, "length": length}))
            try:
                fork._adopt(json.loads((yield call).body))
            except AlreadyExists:
                if not call.attempts_lost:
                    raise
                yield from fork._refresh()  # an attempt whose reply was lost made it
        return fork

    def _match(self, fields: Fields) -> Steps[int]:
        if self._unconfirmed and not self.length:  # an unanswered match or write may have created it
            yield from call_delete(f"{self._path}?epoch={self.epoch}", missing_ok=True)
        call = Call("POST", f"{self._cache._path}/match", json_body({**fields, "to": self.id}))
        was_empty = not self.length
        try:
            self._lengths = int(json.loads((yield call).body)["length"])
            self._unconfirmed.clear()
        except BaseException as error:
            if was_empty and isinstance(error, AlreadyExists) and call.attempts_lost:
                yield from self._refresh()  # an attempt whose reply was lost made it
                return self.length
            if was_empty and may_have_taken_effect(error):
                self._leave_unconfirmed(0)
            raise
        return self.length

    @method
    def publish(
        self,
        tokens: Tokens | None = None,
        *,
        keys: Iterable[str] | None = None,
        salt: str | None = None,
        start: int = 0,
    ) -> Steps[int]:
        """Lets `match` find its whole pages under `tokens`, or under `keys`, a string for each page.

        Returns the length that can now be found. The daemon trusts that the rows are those tokens'.

        start: A multiple of the page size. The list begins there, after pages that this sequence has
            published or matched, whose salt carries on.
        """
        yield from self._reconcile()
        limit = max(self._shortest - start, 0) if self._unconfirmed else None
        fields = prompt_fields(tokens, keys, self._cache.page_size, limit)
        fields.update(salt=salt, start=start, epoch=self.epoch)
        return int((yield from call_json("POST", f"{self._path}/publish", fields))["length"])

    @method
    def truncate(self, length: int) -> Steps[None]:
        """Cuts every layer back to at most `length` tokens."""
        yield from self._reconcile()
        try:
            if self.length or length:
                yield from self._cut(length)
            self.lengths = [min(n, length) for n in self.lengths]
        except BaseException as error:
            if may_have_taken_effect(error):
                self._leave_unconfirmed(length)
            raise

    @method
    def export_kv(self) -> Steps[bytes]:
        """The sequence as a safetensors file, which any cache of the same kind can import."""
        yield from self._reconcile()
        return bytes((yield Call("GET", f"{self._path}/kv")).body)

    @method
    def import_kv(self, file: bytes | str | os.PathLike[str]) -> Steps[None]:
        """Replaces the sequence with an exported one."""
        try:
            fields = yield from send_file("PUT", f"{self._path}/kv?epoch={self.epoch}", file, False)
            self.epoch = self._adopt(fields)["epoch"]
        except BaseException as error:
            self._may_be_replaced |= may_have_taken_effect(error)
            raise

    @method
    def delete(self) -> Steps[None]:
        """Frees its pages, if it has any."""
        try:
            yield from call_delete(f"{self._path}?epoch={self.epoch}", missing_ok=True)
            self.lengths = [0] * len(self.lengths)
        except BaseException as error:
            if may_have_taken_effect(error):
                self._leave_unconfirmed(0)
            raise


class Sequence(_Sequence, Blocking):
    """One context in a `Cache`. Leaving a `with` block deletes it, unless another has claimed it."""

    def _run(self, steps: Steps[T]) -> T:
        return self._cache.client._run(steps)  # type: ignore[no-any-return]

    def fork(self, length: int | None = None, *, seq_id: int | None = None) -> Sequence:
        """A new sequence that shares this one's pages, or those of its first `length` tokens.

        Its id is random unless one is given.
        """
        return self._run(self._fork(length, seq_id))

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(Fenced):
            self.delete()


class AsyncSequence(_Sequence, Awaiting):
    """A `Sequence` whose methods are awaited."""

    async def _run(self, steps: Steps[T]) -> T:
        return await self._cache.client._run(steps)  # type: ignore[no-any-return]

    async def fork(self, length: int | None = None, *, seq_id: int | None = None) -> AsyncSequence:
        return await self._run(self._fork(length, seq_id))

    async def __aenter__(self) -> AsyncSequence:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with contextlib.suppress(Fenced):
            await self.delete()
