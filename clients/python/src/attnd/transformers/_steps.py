"""A past's step in each of its caches: under a lease where the cache is mapped, and else as requests."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from .._caches import Cache
from .._sequences import Sequence
from ..errors import OutOfPages
from ..mapped import MappedCache, Step


@contextlib.contextmanager
def _naming_room(cache: Cache) -> Iterator[None]:
    """The daemon's advice is a larger cache, and `max_tokens` does not enlarge that of the states."""
    try:
        yield
    except OutOfPages as error:
        if cache.kind == "delta":
            error.args = (f"{error}. This one holds the recurrent states: raise max_sequences",)
        raise


@dataclass
class Requests:
    """A step whose layers are computed by the daemon, with one request each."""

    cache: Cache
    sequences: list[Sequence]
    counts: list[int]
    start_pos: list[int]

    def _send(
        self,
        op: Any,
        layer: int,
        tensors: tuple[Tensor | None, ...],
        options: dict[str, Any],
        output: str = "o",
    ) -> Tensor:
        start_pos = None if tensors[-1] is None else self.start_pos
        o: Tensor = op(
            self.sequences, *tensors, layer=layer, counts=self.counts, start_pos=start_pos, **options
        )[output]
        return o

    def paged_attention(self, layer: int, /, *tensors: Tensor | None, **options: Any) -> Tensor:
        return self._send(self.cache.paged_attention, layer, tensors, options)

    def mla(self, layer: int, *tensors: Tensor | None, **options: Any) -> Tensor:
        return self._send(self.cache.mla, layer, tensors, options)

    def mla_index(self, layer: int, *tensors: Tensor | None, **options: Any) -> Tensor:
        return self._send(self.cache.mla_index, layer, tensors, options, "topk_indices")

    def gated_delta(self, layer: int, *tensors: Tensor) -> Tensor:
        with _naming_room(self.cache):
            return self._send(self.cache.gated_delta, layer, tensors, {})


class Steps:
    def __init__(self) -> None:
        self.ahead = 0
        """Tokens to lease in advance. If any, the leases stay open from one forward pass to the next."""
        self._open: list[Requests | Step] = []
        self._leases = contextlib.ExitStack()

    def begin(
        self,
        places: list[tuple[Cache, MappedCache | None, list[Sequence]]],
        counts: list[int],
        start_pos: list[int],
    ) -> list[Requests | Step]:
        with contextlib.suppress(OutOfPages):
            if self._open and all(isinstance(step, Step) for step in self._open):
                for step in self._open:
                    cast(Step, step).advance(counts)
                return self._open
        self.commit()
        for cache, mapped, sequences in places:
            if mapped is None:
                self._open.append(Requests(cache, sequences, counts, start_pos))
                continue
            try:
                step = self._leases.enter_context(mapped.step(sequences, counts, start_pos, self.ahead))
            except OutOfPages:
                self.ahead = 0
                with _naming_room(cache):
                    step = self._leases.enter_context(mapped.step(sequences, counts, start_pos))
            self._open.append(step)
        return self._open

    def commit(self) -> None:
        self._open = []
        self._leases.close()

    def abort(self, error: BaseException) -> None:
        self._open = []
        self._leases.__exit__(type(error), error, error.__traceback__)
