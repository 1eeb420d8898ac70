"""A transformers cache whose keys and values are in the daemon."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from transformers.cache_utils import Cache as TransformersCache
from transformers.cache_utils import CacheLayerMixin

from .._caches import Cache
from .._sequences import Sequence
from ..errors import AttndError, Conflict, Fenced, OutOfPages
from ._delta import CUT_TOKENS, FEWER_DRAFTS, check_drafts
from ._refusals import refuse
from ._steps import Steps

Row = list[Sequence]
"""One row of a batch: a sequence in each of the model's caches, all with the same id."""


class _Layer(CacheLayerMixin):
    """Stores nothing: it counts columns, and hands the new rows on to the attention function."""

    is_croppable = True
    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.columns = 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.columns

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length


class Columns(TransformersCache):
    """A context's length and padding, which is all that a model needs to know of it."""

    def __init__(self, num_layers: int) -> None:
        self._layers = [_Layer() for _ in range(num_layers)]
        super().__init__(layers=list(self._layers))

    def set_real(self, real: torch.Tensor) -> None:
        self.real = real
        """[batch, columns]: False for padding."""
        columns = real.shape[1]
        for layer in self._layers:
            layer.columns = columns

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key_states, value_states


def _fork(row: Row) -> Row:
    first = row[0].fork()
    return [first, *(sequence.fork(seq_id=first.id) for sequence in row[1:])]


def _delete(rows: Iterable[Row]) -> None:
    for row in rows:
        for sequence in row:
            with contextlib.suppress(Fenced):  # it is its claimant's now
                sequence.delete()


def _delete_quietly(rows: list[Row]) -> None:
    with contextlib.suppress(AttndError):  # the daemon may be gone by now
        _delete(rows)


class Past(Columns):
    """Pass it as `past_key_values` to keep a context between calls. Each row of the batch is one
    sequence in the daemon, which holds no padding. Leaving a `with` block deletes them."""

    def __init__(
        self,
        cache: Cache,
        sequences: Iterable[Sequence] = (),
        *others: tuple[Cache, Iterable[Sequence]],
        num_layers: int = 0,
        window: int = 0,
    ) -> None:
        """A model whose layers differ in shape has `others`: further caches, each with its sequences.

        window: How many keys a token sees, at most, in those of the caches that have `keep_tokens`.
        """
        super().__init__(max(num_layers, cache.num_layers))
        self.cache = cache
        self.caches = [cache, *(other for other, _ in others)]
        self.rows = [list(row) for row in zip(sequences, *(more for _, more in others), strict=True)]
        self.steps = Steps()
        self.tokens: torch.Tensor | None = None
        """Those of the first columns, while `generate` is publishing them."""
        self.was_causal = True
        """Whether no token of the last pass saw a later one."""
        self._window, self._was_evicted = window, False
        # A frontend that died within a step has written some layers and not others.
        lengths = torch.tensor(
            [min(min(s.lengths) for s in row) for row in self.rows], dtype=torch.long, device="cpu"
        )
        columns = int(lengths.max()) if self.rows else 0
        self.set_real(torch.arange(columns, device="cpu") >= columns - lengths[:, None])

    @property
    def sequences(self) -> list[Sequence]:
        """Those in `cache`."""
        return [row[0] for row in self.rows]

    @property
    def seq_ids(self) -> list[int]:
        """With these, `Attachment.past` resumes the context in another process."""
        return [sequence.id for sequence in self.sequences]

    def delete_when_collected(self) -> None:
        weakref.finalize(self, _delete_quietly, self.rows)

    def evict(self) -> None:
        """Deletes the sequences behind the holder's back, so that using them again is an error."""
        self._was_evicted = True
        _delete_quietly(self.rows)
        self.rows.clear()

    def _require_held(self) -> None:
        if self._was_evicted:
            raise OutOfPages(
                "this output's past_key_values was freed, to make room or by detach(); "
                "raise max_tokens, or pass the attachment's past(), which is never freed unasked"
            )

    def _require_committed(self) -> None:
        self._require_held()
        self.steps.commit()

    def _require_window(self, sequence: Sequence, length: int) -> None:
        """The token that follows a cut to `length` must still find its keys."""
        first_pos = sequence.refresh()["first_pos"] if length and sequence._cache.keep_tokens else 0
        if first_pos and length < (shortest := first_pos + self._window - 1):
            raise Conflict(
                f"free_windows has freed the keys that a context of {length} tokens needs; "
                f"crop to {shortest} or more, or attach with a larger keep_tokens",
                seq_ids=[sequence.id],
            )

    def _require_state(self, sequence: Sequence, length: int, held: int) -> None:
        """A step that failed may have gone far beyond `held`, and can always be cut back to there."""
        earliest = sequence.refresh()["earliest_cut"] if length and sequence._cache.kind == "delta" else 0
        if length < (earliest := min(earliest, held)):
            raise Conflict(
                f"a recurrent state goes back {CUT_TOKENS} tokens at most, so a context cannot be "
                f"cropped to {length}; crop to {earliest} or more, or fork the past before it goes on. "
                f"For assisted decoding, {FEWER_DRAFTS}",
                seq_ids=[sequence.id],
            )

    def with_columns(self, shape: torch.Size, new: torch.Tensor | None) -> torch.Tensor:
        """`real`, followed by new columns of this shape, all real by default."""
        new = torch.ones(shape, dtype=torch.bool, device="cpu") if new is None else new.cpu().bool()
        if new.shape != shape:
            raise refuse("a custom attention mask, or one that does not span the old and new tokens")
        fits = len(self.real) == len(new)  # or else `begin_rows` refuses the batch
        return torch.cat([self.real if fits else new.new_ones(len(new), self.real.shape[1]), new], 1)

    def begin_rows(self, real: torch.Tensor, num_old: int) -> list[int]:
        """Checks a step's padding against what is stored, and returns each sequence's position."""
        self._require_held()
        if not self.rows:
            ids = [self.cache.sequence().id for _ in range(len(real))]
            self.rows += [[cache.sequence(seq_id) for cache in self.caches] for seq_id in ids]
            self.real = real[:, :0]
        if len(real) != len(self.rows):
            raise ValueError(
                f"the batch has {len(real)} rows and the past has {len(self.rows)}; "
                "for beams or several samples, call past.batch_repeat_interleave first"
            )
        if not torch.equal(real[:, :num_old], self.real[:, :num_old]):
            raise NotImplementedError("attnd cannot change the attention mask of tokens that it has cached")
        return real[:, :num_old].sum(1).tolist()

    def fork(self) -> Past:
        """A second context that shares this one's pages until either is written."""
        self._require_committed()
        others = ((cache, ()) for cache in self.caches[1:])
        fork = Past(self.cache, (), *others, num_layers=len(self), window=self._window)
        fork.rows += map(_fork, self.rows)
        fork.set_real(self.real)
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> Past:
        return self.fork()

    def __enter__(self) -> Past:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reset()

    # What transformers calls.

    def reset(self) -> None:
        """Deletes the sequences."""
        self._was_evicted = False
        self.batch_select_indices(torch.zeros(0, dtype=torch.long, device="cpu"))
        self.set_real(self.real[:, :0])
        self.tokens = None

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **_: Any) -> None:
        """Says how many drafts a crop may reject."""
        if self.caches[-1].kind == "delta":
            check_drafts(recurrent_states_to_keep)

    def crop(self, tokens_to_remove: int) -> None:
        """Removes -n columns, or keeps the first n."""
        self._require_committed()
        real = self.real[:, : tokens_to_remove or None]
        cuts = [
            (sequence, length, held)
            for row, length, held in zip(
                self.rows, real.sum(1).tolist(), self.real.sum(1).tolist(), strict=True
            )
            for sequence in row
            if sequence.length > length
        ]
        for sequence, length, held in cuts:
            self._require_window(sequence, length)
            self._require_state(sequence, length, held)
        self.set_real(real)
        if self.tokens is not None:
            self.tokens = self.tokens[:, : real.shape[1]]
        for sequence, length, _ in cuts:
            sequence.truncate(length)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """A row that is chosen again is forked, and one that is not chosen is deleted."""
        self._require_committed()
        chosen = torch.arange(len(self.rows), device="cpu")[indices.cpu()]
        unused = dict(enumerate(self.rows))
        self.rows[:] = [unused.pop(i) if i in unused else _fork(self.rows[i]) for i in chosen.tolist()]
        self.real = self.real[chosen]
        if self.tokens is not None:
            self.tokens = self.tokens[chosen]
        _delete(unused.values())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.rows), device="cpu").repeat_interleave(repeats))
