"""A cache's memory as tensors."""

from __future__ import annotations

from typing import Any

import torch

from .._arrays import torch_dtype
from ._memory import find_device, map_bytes


class Pools:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.by_name: dict[str, torch.Tensor] = {}
        self.by_layer: list[tuple[torch.Tensor, ...]] = []

    def map(self, descriptor: int, layout: dict[str, Any]) -> None:
        self.device = find_device(layout["device"])
        with torch.inference_mode(False):  # so that they can be written in either mode
            memory = map_bytes(descriptor, layout["byte_size"], self.device)
            for pool in layout["pools"]:
                tensor = memory.new_empty(0, dtype=torch_dtype(pool["datatype"]))
                offset = pool["offset"] // tensor.itemsize
                self.by_name[pool["name"]] = tensor.set_(
                    memory.untyped_storage(), offset, pool["shape"], pool["strides"]
                )
            layers = ([layer.detach() for layer in pool] for pool in self.by_name.values())
            self.by_layer = list(zip(*layers, strict=True))

    @torch.inference_mode(False)
    def unmap(self) -> None:
        """Empties the tensors, so that the memory goes even if a caller or a traceback still has them."""
        for tensors in (self.by_name.values(), *self.by_layer):
            for tensor in tensors:
                tensor.data = tensor.new_empty(0)

    def copy_pages(self, copies: list[list[int]]) -> None:
        sources, targets = torch.tensor(copies, device=self.device).unbind(1)
        for pool in self.by_name.values():
            bits = pool.view(torch.uint8)
            bits[:, targets] = bits[:, sources]

    def finish_writing(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
