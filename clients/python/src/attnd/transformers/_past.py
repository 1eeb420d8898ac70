"""A transformers cache whose keys and values are in the daemon."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch
from transformers.cache_utils import Cache as TransformersCache
from transformers.cache_utils import CacheLayerMixin

from .._caches import Cache
from .._sequences import Sequence

# A layer's attention follows its cache update on the same thread, but is not told which cache.
_latest = threading.local()


def take_updated_past(layer: int) -> Past | None:
    past, updated_layer = vars(_latest).pop("update", (None, None))
    return past if updated_layer == layer else None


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


class Past(TransformersCache):
    """Pass it as `past_key_values` to keep a context between calls. Each row of the batch is one
    sequence in the daemon, which holds no padding. Leaving a `with` block deletes them."""

    def __init__(self, cache: Cache, sequences: Iterable[Sequence] = ()) -> None:
        self._layers = [_Layer() for _ in range(cache.num_layers)]
        super().__init__(layers=list(self._layers))
        self.cache = cache
        self.sequences = list(sequences)
        # A frontend that died within a step has written some layers and not others.
        lengths = torch.tensor([min(sequence.lengths) for sequence in self.sequences], dtype=torch.long)
        columns = int(lengths.max()) if self.sequences else 0
        self._set_real(torch.arange(columns) >= columns - lengths[:, None])

    def _set_real(self, real: torch.Tensor) -> None:
        self.real = real
        """[batch, columns]: False for padding."""
        for layer in self._layers:
            layer.columns = real.shape[1]

    @property
    def seq_ids(self) -> list[int]:
        """With these, `Attachment.past` resumes the context in another process."""
        return [sequence.id for sequence in self.sequences]

    def begin_rows(self, real: torch.Tensor, num_old: int) -> list[int]:
        """Checks a step's padding against what is stored, and returns each sequence's position."""
        if not self.sequences:
            self.sequences = [self.cache.sequence() for _ in real]
            self.real = real[:, :0]
        if len(real) != len(self.sequences):
            raise ValueError(
                f"the batch has {len(real)} rows and the past has {len(self.sequences)}; "
                "for beams or several samples, call past.batch_repeat_interleave first"
            )
        if not torch.equal(real[:, :num_old], self.real[:, :num_old]):
            raise NotImplementedError("attnd cannot change the attention mask of tokens that it has cached")
        return real[:, :num_old].sum(1).tolist()

    def end_rows(self, layer: int, real: torch.Tensor) -> None:
        """Columns count once the last layer has them, so a step that fails can be taken again."""
        if layer == len(self._layers) - 1:
            self._set_real(real)

    def fork(self) -> Past:
        """A second context that shares this one's pages until either is written."""
        fork = Past(self.cache, [sequence.fork() for sequence in self.sequences])
        fork._set_real(self.real)
        return fork

    def __deepcopy__(self, memo: dict[int, Any]) -> Past:
        return self.fork()

    def __enter__(self) -> Past:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reset()

    # What transformers calls.

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        _latest.update = self, layer_idx
        return key_states, value_states

    def reset(self) -> None:
        """Deletes the sequences."""
        self.batch_select_indices(torch.zeros(0, dtype=torch.long))
        self._set_real(self.real[:, :0])

    def crop(self, tokens_to_remove: int) -> None:
        """Removes -n columns, or keeps the first n."""
        self._set_real(self.real[:, : tokens_to_remove or None])
        for sequence, length in zip(self.sequences, self.real.sum(1).tolist(), strict=True):
            if sequence.length > length:
                sequence.truncate(length)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """A row that is chosen again is forked, and one that is not chosen is deleted."""
        rows = torch.arange(len(self.sequences))[indices.cpu()]
        unused = dict(enumerate(self.sequences))
        self.sequences = [
            unused.pop(row) if row in unused else self.sequences[row].fork() for row in rows.tolist()
        ]
        self.real = self.real[rows]
        for sequence in unused.values():
            sequence.delete()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.sequences)).repeat_interleave(repeats))
