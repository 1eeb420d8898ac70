"""Caches as objects, whose ops fill in the positions and steps of their sequences."""

from __future__ import annotations

import itertools
from collections import abc
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ._calls import Awaiting, Blocking, Steps, call_delete, call_json, method, segment
from ._codec import Input, Options, Reply, infer
from ._prefixes import Tokens, prompt_fields
from ._routes import Fields
from ._sequences import AsyncSequence, Sequence, _Sequence, may_have_taken_effect
from .errors import Conflict, InvalidArgument

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .mapped import MappedCache

T = TypeVar("T")


Sequences: TypeAlias = "_Sequence | abc.Sequence[_Sequence]"
Counts: TypeAlias = "int | abc.Sequence[int] | None"
"""A number for each sequence, or one for all."""


def one_for_each(name: str, values: Any, num_sequences: int) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values
    numbers = list(values) if isinstance(values, abc.Iterable) else [values] * num_sequences
    if len(numbers) != num_sequences:
        raise InvalidArgument(f"{name} has {len(numbers)} entries for {num_sequences} sequences")
    whole = [int(number) for number in numbers]
    if whole != numbers:
        raise InvalidArgument(f"{name} is {values!r:.60}; use whole numbers")
    return whole


class _Cache:
    """A paged KV cache in the daemon.

    Its ops take one sequence or a list, and rows that are packed in that order: all rows for a lone
    sequence, one for each of several, or `counts[i]` for the ith. New rows go to the end of each
    sequence's `layer`, or to `start_pos`, which cuts the layer back first. A refused call changes
    nothing, and any call can be repeated after `ConnectionLost`.
    """

    def __init__(self, client: Any, fields: Fields) -> None:
        self.client = client
        self.name: str = fields["name"]
        self.kind: str = fields["kind"]
        self.datatype: str = fields["datatype"]
        self.num_layers: int = fields["num_layers"]
        self.num_pages: int = fields["num_pages"]
        self.page_size: int = fields["page_size"]
        self.metadata: str = fields.get("metadata", "")
        self.prefix_cache: bool = fields.get("prefix_cache", False)
        self.host_bytes: int = fields.get("host_bytes", 0)
        self.disk_bytes: int = fields.get("disk_bytes", 0)
        self.keep_tokens: int = fields.get("keep_tokens", 0)
        k_scale = fields.get("k_scale")
        v_scale = fields.get("v_scale", k_scale)  # an MLA cache has one for both parts
        layers = (s if isinstance(s, list) else [s] * self.num_layers for s in (k_scale, v_scale))
        self.scales: list[tuple[Any, Any]] = list(zip(*layers, strict=True))
        """K's and V's for each layer, or None where the cache has none."""
        self._fields = fields
        self._path = f"/v2/caches/{segment(self.name)}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, kind={self.kind!r})"

    @method
    def info(self) -> Steps[Fields]:
        """Its configuration, `free_pages`, `cached_pages` and `num_sequences`."""
        return call_json("GET", self._path)

    @method
    def seq_ids(self) -> Steps[list[int]]:
        ids: list[int] = []
        query = ""
        while page := (yield from call_json("GET", f"{self._path}/sequences{query}"))["seq_ids"]:
            ids += page
            query = f"?after={ids[-1]}"
        return ids

    @method
    def delete(self) -> Steps[None]:
        """Frees the cache and all of its sequences, for every client."""
        return call_delete(self._path, missing_ok=True)

    @method
    def match(
        self,
        tokens: Tokens | None = None,
        *,
        keys: abc.Iterable[str] | None = None,
        salt: str | None = None,
        to: _Sequence | None = None,
    ) -> Steps[int]:
        """The length of the longest published prefix of `tokens`, or of `keys`, a string for each page.

        to: A new sequence of this cache, which then holds that prefix. Without it, only recency changes.
        """
        fields = prompt_fields(tokens, keys, self.page_size) | {"salt": salt}
        if to is None:
            return int((yield from call_json("POST", f"{self._path}/match", fields))["length"])
        if not isinstance(to, _Sequence):
            raise TypeError(f"to is {to!r:.60}; use a sequence from the cache's sequence()")
        return (yield from self._own(to)[0]._match(fields))

    def _own(self, sequences: Sequences) -> list[_Sequence]:
        group = [sequences] if isinstance(sequences, _Sequence) else list(sequences)
        for sequence in group:
            if sequence._cache.name != self.name:
                raise ValueError(f"{sequence} belongs to cache {sequence._cache.name}, not {self.name}")
        return group

    def _infer(
        self,
        op: str,
        sequences: Sequences,
        inputs: dict[str, Input],
        new_rows: Input,
        parameters: dict[str, Any],
        counts: Counts,
        start_pos: Counts,
        options: Options,
    ) -> Steps[Reply]:
        group = self._own(sequences)
        layer = parameters["layer"]
        if not 0 <= layer < self.num_layers:
            raise ValueError(f"layer is {layer}; cache {self.name} has layers 0 to {self.num_layers - 1}")
        for sequence in group:
            reads_unconfirmed = new_rows is None and layer in sequence._unconfirmed
            if (reads_unconfirmed or sequence._may_be_replaced) and layer in (
                yield from sequence._reconcile()
            ):
                raise Conflict(
                    f"layer {layer} of {sequence} holds a write whose reply was lost; "
                    "repeat that write, or call truncate() to drop it or refresh() to keep it",
                    seq_ids=[sequence.id],
                )
        parameters["cache"] = self.name
        inputs["seq_ids"] = [sequence.id for sequence in group]
        if counts is not None:
            counts = one_for_each("counts", counts, len(group))
            inputs["qo_indptr"] = list(itertools.accumulate(counts, initial=0))
        if new_rows is None:
            inputs["start_pos"] = start_pos
            return (yield from infer(op, inputs, parameters, options))

        if counts is None:
            if len(group) == 1 and not hasattr(new_rows, "shape"):
                raise ValueError("counts is needed where the new rows have no shape here, as resident ones")
            counts = [new_rows.shape[0]] if len(group) == 1 else [1] * len(group)
        starts = (
            [s.lengths[layer] for s in group]
            if start_pos is None
            else one_for_each("start_pos", start_pos, len(group))
        )
        for sequence in group:
            sequence._step += 1
        inputs["start_pos"], inputs["steps"] = starts, [sequence._step for sequence in group]
        if any(epochs := [sequence.epoch for sequence in group]):
            inputs["epochs"] = epochs
        written = [entry for entry in zip(group, starts, counts, strict=True) if entry[2]]
        try:
            reply = yield from infer(op, inputs, parameters, options)
            for sequence, start, count in written:
                sequence.lengths[layer] = start + count
                sequence._unconfirmed.discard(layer)
        except BaseException as error:
            if may_have_taken_effect(error):
                for sequence, start, _ in written:
                    sequence._leave_unconfirmed(start, [layer])
            raise
        return reply

    @method
    def append(
        self,
        sequences: Sequences,
        k: Input,
        v: Input = None,
        *,
        layer: int = 0,
        counts: Counts = None,
        start_pos: Counts = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Writes rows without attending. In an MLA cache they are `ckv` and `kpe`."""
        inputs = dict(ckv=k, kpe=v) if self.kind == "mla" else dict(k=k, v=v)
        return self._infer("kv_append", sequences, inputs, k, dict(layer=layer), counts, start_pos, options)

    @method
    def mla(
        self,
        sequences: Sequences,
        q_nope: Input,
        q_pe: Input,
        ckv: Input = None,
        kpe: Input = None,
        *,
        sm_scale: float,
        causal: bool | None = None,
        sinks: Input = None,
        layer: int = 0,
        counts: Counts = None,
        start_pos: Counts = None,
        topk_indices: Input = None,
        extra_indices: Input = None,
        extra_ckv_cache: Input = None,
        extra_kpe_cache: Input = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Appends `ckv` and `kpe`, if given, and attends to the sequences. Returns `o`."""
        inputs = dict(q_nope=q_nope, q_pe=q_pe, ckv=ckv, kpe=kpe, sinks=sinks)
        inputs.update(topk_indices=topk_indices, extra_indices=extra_indices)
        inputs.update(extra_ckv_cache=extra_ckv_cache, extra_kpe_cache=extra_kpe_cache)
        parameters = dict(layer=layer, sm_scale=sm_scale, causal=causal)
        return self._infer("mla", sequences, inputs, ckv, parameters, counts, start_pos, options)

    @method
    def mla_index(
        self,
        sequences: Sequences,
        q: Input,
        weights: Input,
        k: Input = None,
        *,
        topk: int,
        causal: bool | None = None,
        kv_last: Input = None,
        layer: int = 0,
        counts: Counts = None,
        start_pos: Counts = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Appends `k`, if given, and finds the best keys for each row. Returns `topk_indices`."""
        inputs = dict(q=q, weights=weights, k=k, kv_last=kv_last)
        parameters = dict(layer=layer, topk=topk, causal=causal)
        return self._infer("mla_index", sequences, inputs, k, parameters, counts, start_pos, options)

    @method
    def paged_attention(
        self,
        sequences: Sequences,
        q: Input,
        k: Input = None,
        v: Input = None,
        *,
        sm_scale: float | None = None,
        causal: bool | None = None,
        window_left: int | None = None,
        logits_soft_cap: float | None = None,
        sinks: Input = None,
        kv_first: Input = None,
        kv_last: Input = None,
        layer: int = 0,
        counts: Counts = None,
        start_pos: Counts = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Appends `k` and `v`, if given, and attends to the sequences. Returns `o`."""
        inputs = dict(q=q, k=k, v=v, sinks=sinks, kv_first=kv_first, kv_last=kv_last)
        parameters = dict(layer=layer, sm_scale=sm_scale, causal=causal)
        parameters.update(window_left=window_left, logits_soft_cap=logits_soft_cap)
        return self._infer("paged_attention", sequences, inputs, k, parameters, counts, start_pos, options)

    @method
    def gated_delta(
        self,
        sequences: Sequences,
        mixed_qkv: Input,
        a: Input,
        b: Input,
        conv_weight: Input,
        a_log: Input,
        dt_bias: Input,
        *,
        decay_lower_bound: float | None = None,
        layer: int = 0,
        counts: Counts = None,
        start_pos: Counts = None,
        **options: Unpack[Options],
    ) -> Steps[Reply]:
        """Takes the sequences of a cache of kind delta through new tokens. Returns `o`."""
        inputs = dict(mixed_qkv=mixed_qkv, a=a, b=b, conv_weight=conv_weight, a_log=a_log, dt_bias=dt_bias)
        parameters = dict(layer=layer, decay_lower_bound=decay_lower_bound)
        return self._infer(
            "gated_delta", sequences, inputs, mixed_qkv, parameters, counts, start_pos, options
        )


class Cache(_Cache, Blocking):
    __doc__ = f"{_Cache.__doc__}\n    Leaving a `with` block deletes the cache.\n"

    def _run(self, steps: Steps[T]) -> T:
        return self.client._run(steps)  # type: ignore[no-any-return]

    def sequence(self, seq_id: int | None = None) -> Sequence:
        """A new, empty sequence, with a random id unless one is given."""
        return Sequence(self, seq_id)

    def resume(self, seq_id: int, claim: bool = False) -> Sequence:
        """A sequence that the daemon holds already. A claim shuts out those who wrote it before."""
        return self._run(Sequence(self, seq_id)._resume(claim))

    def map(self) -> MappedCache:
        """The cache's memory as PyTorch tensors. Needs a Unix socket, and a daemon with --allow-shm."""
        from .mapped import MappedCache

        return MappedCache(self)

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.delete()


class AsyncCache(_Cache, Awaiting):
    """A `Cache` whose methods are awaited, but for `sequence`."""

    async def _run(self, steps: Steps[T]) -> T:
        return await self.client._run(steps)  # type: ignore[no-any-return]

    def sequence(self, seq_id: int | None = None) -> AsyncSequence:
        return AsyncSequence(self, seq_id)

    async def resume(self, seq_id: int, claim: bool = False) -> AsyncSequence:
        return await self._run(AsyncSequence(self, seq_id)._resume(claim))

    async def __aenter__(self) -> AsyncCache:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.delete()
