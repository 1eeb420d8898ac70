"""Decode steps as CUDA graphs. A graph has fixed addresses, so each step's lease is copied into them."""

import numpy as np
import torch
from attnd import kernels
from attnd.mapped import MappedCache, Step
from torch import Tensor

from .llama import Llama


class DecodeGraph:
    """Serves up to `size` sequences, with one token each. Spare rows have no slot and no context.

    The plan is made once, from bounds, and each replay reads its lengths on the device.
    """

    def __init__(self, model: Llama, mapped: MappedCache, size: int) -> None:
        self.model, self.k, self.v = model, mapped.pools["k"], mapped.pools["v"]
        self.inputs = torch.zeros(4, size, dtype=torch.int32, device=model.device)
        self.tokens, self.positions, kv_lens, kv_starts = self.inputs
        qo_indptr = torch.arange(size + 1, dtype=torch.int32, device=model.device)
        self.lengths = kernels.Lengths(qo_indptr, kv_lens, kv_starts)
        self.slots = torch.zeros(size, dtype=torch.long, device=model.device)
        self.kv_indices = torch.zeros(0, dtype=torch.int32, device=model.device)
        self.plan = kernels.PagedAttentionPlan(model.device).plan(
            kernels.Bounds(size, size, mapped.cache.num_pages * mapped.cache.page_size),
            dtype=model.dtype,
            num_q_heads=model.heads,
            num_kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            page_size=mapped.cache.page_size,
        )
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_warm = False

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kernels.kv_append(k, v, self.k[layer], self.v[layer], self.slots)
        pages = self.k[layer], self.v[layer], self.kv_indices
        return self.plan.run(q, *pages, lengths=self.lengths, reuse_table=layer > 0)

    def _forward(self) -> Tensor:
        return self.model.logits(self.model.hidden(self.tokens, self.positions, self._attend))

    def _load(self, step: Step, tokens: list[int]) -> None:
        count, pages = len(tokens), len(step.kv_indices)
        if pages > len(self.kv_indices):  # the table moves, so the graph is captured again
            self.kv_indices, self.graph = self.kv_indices.new_zeros(max(2 * pages, 1 << 16)), None
        self.kv_indices[:pages] = step.kv_indices
        inputs = np.zeros(self.inputs.shape, np.int32)
        inputs[:, :count] = tokens, step.start_pos, step.kv_lens, step.kv_starts
        self.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        self.slots[:count], self.slots[count:] = step.slots, -1

    def logits(self, step: Step, tokens: list[int]) -> Tensor:
        """The first call runs eagerly, which loads the kernels that the second then captures."""
        self._load(step, tokens)
        if not self.is_warm or self.model.device.type == "cpu":
            self.is_warm = True
            return self._forward()[: len(tokens)]
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.output = self._forward()
        self.graph.replay()
        return self.output[: len(tokens)]
