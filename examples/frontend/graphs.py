"""Decode steps as CUDA graphs. A graph has fixed addresses, so each step's lease is copied into them."""

import numpy as np
import torch
from attnd import kernels
from attnd.mapped import MappedCache, Step
from torch import Tensor

from .llama import Llama


class DecodeGraph:
    """Serves up to `size` sequences, with one token each. Spare rows have no slot and no context."""

    def __init__(self, model: Llama, mapped: MappedCache, size: int) -> None:
        self.model, self.size, self.page_size = model, size, mapped.cache.page_size
        self.k, self.v = mapped.pools["k"], mapped.pools["v"]
        self.tokens, self.positions, self.slots = torch.zeros(3, size, dtype=torch.long, device=model.device)
        self.kv_indices = torch.zeros(0, dtype=torch.int32, device=model.device)
        self.plan = kernels.PagedAttentionPlan(model.device, replayable=True)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_warm = False

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kernels.kv_append(k, v, self.k[layer], self.v[layer], self.slots)
        return self.plan.run(q, self.k[layer], self.v[layer], self.kv_indices)

    def _forward(self) -> Tensor:
        return self.model.logits(self.model.hidden(self.tokens, self.positions, self._attend))

    def _load(self, step: Step, tokens: list[int]) -> None:
        model, count, pages = self.model, len(tokens), len(step.kv_indices)
        if pages > len(self.kv_indices):  # the table moves, so the graph is captured again
            self.kv_indices, self.graph = self.kv_indices.new_zeros(max(2 * pages, 1 << 16)), None
        self.kv_indices[:pages] = step.kv_indices
        self.tokens[:count] = torch.tensor(tokens)
        self.positions[:count] = step.positions
        self.slots[:count], self.slots[count:] = step.slots, -1
        spare = np.zeros(self.size - count, np.int64)
        self.plan.plan(
            kernels.PagedBatch(np.append(step.kv_starts, spare), np.append(step.kv_lens, spare)),
            dtype=model.dtype,
            num_q_heads=model.heads,
            num_kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            page_size=self.page_size,
        )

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
