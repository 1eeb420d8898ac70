"""The caches that hold a model's KV: one for each shape of layer."""

from __future__ import annotations

import contextlib
from collections import abc
from dataclasses import dataclass
from typing import Any

import torch

from .._caches import Cache
from .._client import Client
from .._routes import Fields
from ._probe import Layout, Shape
from ._refusals import refuse

LATENT_DIM, ROPE_DIM = 512, 64
_HEAD_DIMS = (32, 64, 80, 96, 128, 256)


@dataclass
class Storage:
    cache: Cache
    k_dim: int
    v_dim: int
    """Smaller rows are padded with zeros up to these."""
    scales: list[tuple[float, float]] | None
    """K's and V's for each layer, if the cache is FP8."""

    @staticmethod
    def of(cache: Cache) -> Storage:
        fields = cache.info()
        k_dim, v_dim = (LATENT_DIM, ROPE_DIM) if cache.kind == "mla" else (fields["head_dim"],) * 2
        if cache.datatype != "FP8_E4M3":
            return Storage(cache, k_dim, v_dim, None)
        k, v = (
            torch.tensor(fields[name]).expand(cache.num_layers).tolist() for name in ("k_scale", "v_scale")
        )
        return Storage(cache, k_dim, v_dim, list(zip(k, v, strict=True)))


def _shape_fields(shape: Shape) -> Fields:
    if shape.kind == "mla":
        return {}
    dim = max(shape.k_dim, shape.v_dim)
    if dim > _HEAD_DIMS[-1]:
        raise refuse(f"heads of more than {_HEAD_DIMS[-1]} dimensions")
    return {"num_kv_heads": shape.num_heads, "head_dim": min(d for d in _HEAD_DIMS if d >= dim)}


def _own_scales(layout: Layout, cache: int, options: Fields) -> Fields:
    """A list of scales has one for each layer of the model that writes; this cache takes its own."""
    owners = [layer.cache for layer in layout.layers if layer.writes]
    own = {}
    for name in ("k_scale", "v_scale"):
        scales = options[name].tolist() if hasattr(options.get(name), "tolist") else options.get(name)
        if isinstance(scales, abc.Sequence):
            if len(scales) != len(owners):
                raise ValueError(f"{name} has {len(scales)} entries; {len(owners)} layers write KV")
            own[name] = [scale for scale, owner in zip(scales, owners, strict=True) if owner == cache]
    return own


def open_storage(
    client: Client, layout: Layout, name: str | None, max_tokens: int, **options: Any
) -> list[Storage]:
    """Caches after the first are named NAME.1, NAME.2 and so on."""
    storage = []
    with contextlib.ExitStack() as on_failure:
        for index, shape in enumerate(layout.shapes):
            fields = options | _shape_fields(shape) | _own_scales(layout, index, options)
            fields |= {
                "name": f"{name}.{index}" if name and index else name,
                "num_layers": layout.num_layers(index),
            }
            cache = client.create_cache(shape.kind, -(-max_tokens // fields["page_size"]), **fields)
            if not name:
                on_failure.callback(cache.delete)
            storage.append(Storage.of(cache))
        on_failure.pop_all()
    return storage
