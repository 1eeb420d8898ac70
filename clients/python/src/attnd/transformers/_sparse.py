"""Takes the place of a sparse model's indexer, from the point where it would score its keys.

The indexer's own code makes its queries, keys and weights, so its projections, norms and rotary
embedding stay the model's. Its cache then gives it a stand-in for the keys, which notes what they are
multiplied with. What it noted travels to the attention function in place of the chosen indices.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._dispatch import PAST_NAMES
from ._mask import Mask
from ._refusals import refuse

INDEXED = "indexed_attention"
# These take the index_topk best of the causal keys, and nothing else.
_INDEXERS = {"AXK2Indexer", "DeepseekV32Indexer", "GlmMoeDsaIndexer", "HYV4Indexer"}


@dataclass(eq=False)
class Indexing:
    """One call of an indexer, on the real tokens alone. Later layers may share it."""

    q: Tensor
    weights: Tensor
    k: Tensor
    topk: int
    mask: Mask
    topk_indices: Tensor | None = None
    """Once a layer has had them chosen."""


class _Scored(Exception):
    """Ends an indexer's forward, with its queries, weights and new keys."""


def _unknown_scores() -> NotImplementedError:
    return refuse("an indexer whose score is not a weighted sum of ReLU(q . k)")


class _Keys:
    """Stands for the indexer's cache, then its keys, and then their products with the queries."""

    def __init__(self) -> None:
        self._q: Tensor | None = None
        self._is_rectified = False

    def update_compressed_states(self, keys: Tensor, layer_idx: int, mask: Tensor, columns: int) -> _Keys:
        self._new = keys
        return self

    def _same(self, *axes: int) -> _Keys:
        return self

    transpose = unsqueeze = float = _same

    def __mul__(self, factor: object) -> _Keys:
        """A positive factor changes no key's place."""
        if not (isinstance(factor, int | float) and factor > 0):
            raise _unknown_scores()
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Keys:
        keys = args[-1]
        if not isinstance(keys, _Keys):
            raise _unknown_scores()
        if function is torch.matmul and keys._q is None:
            keys._q = args[0]
        elif function is torch.nn.functional.relu and keys._q is not None:
            keys._is_rectified = True
        elif function is torch.matmul and keys._is_rectified:
            raise _Scored(keys._q, args[0].squeeze(-2), keys._new)
        else:
            raise _unknown_scores()
        return keys


def find_indexers(model: Any, config: Any) -> list[Any]:
    indexers = [module for module in model.modules() if type(module).__name__ in _INDEXERS]
    if not indexers and INDEXED in (getattr(config, "layer_types", None) or ()):
        raise refuse(f"layers of type {INDEXED}")
    if indexers and not hasattr(masking_utils, "create_compression_mask"):
        raise refuse("sparse attention before transformers 5.26; upgrade transformers")
    return indexers


def note_indexing(indexer: Any, forward: Any, /, **inputs: Any) -> Tensor:
    """Wraps an indexer's forward. Its result is empty, so the dense mask that is made of it is too."""
    counts = inputs["attention_mask"]  # of the real tokens before each column, and after the last
    if counts.ndim != 2:
        raise refuse("packed sequences in sparse attention")
    try:
        forward(**inputs | {name: _Keys() for name in PAST_NAMES if name in inputs})
    except _Scored as scored:
        q, weights, k = scored.args
    else:
        raise _unknown_scores()
    real, (batch_size, columns) = counts.diff() > 0, q.shape[:2]
    num_old = real.shape[1] - columns
    causal = masking_utils.causal_mask_function
    mask = Mask(batch_size, columns, real.shape[1], num_old, 0, causal, real, q.device)
    new = real[:, num_old:]
    filled = torch.arange(columns, device=k.device) < new.sum(1, keepdim=True)  # padding comes last in k
    indices: Any = q.new_empty(0, 0, 0, dtype=torch.int32)
    indices.indexing = Indexing(q[new], weights[new].float(), k[filled][:, None], indexer.index_topk, mask)
    return indices  # type: ignore[no-any-return]


def take_indexing(options: dict[str, Any]) -> Indexing | None:
    """From the options of an attention function. Indices of another origin stay there, to be refused."""
    indexing: Indexing | None = getattr(options.get("indices"), "indexing", None)
    if indexing:
        del options["indices"]
    return indexing
