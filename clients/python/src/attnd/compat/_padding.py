"""The stand-in for flash_attn.bert_padding, which transformers imports."""

import torch
from torch import Tensor

__all__ = ["pad_input", "unpad_input"]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The rows under either mask, their flat indices, their indptr, the most of a sequence, and seqused."""
    kept = attention_mask.bool() if unused_mask is None else attention_mask.bool() | unused_mask.bool()
    counts, indices = kept.sum(1), kept.flatten().nonzero()[:, 0]
    indptr = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
    return (
        hidden_states.flatten(0, 1)[indices],
        indices,
        indptr,
        int(counts.max()),
        attention_mask.sum(1).int(),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    row = hidden_states.shape[1:]
    return (
        hidden_states.new_zeros(batch * seqlen, *row)
        .index_put((indices,), hidden_states)
        .view(batch, seqlen, *row)
    )
