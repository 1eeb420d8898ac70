"""The caches that hold a model's KV: one for each shape of layer."""

from __future__ import annotations

import contextlib
from collections import abc
from typing import Any

import torch

from .. import kernels
from .._caches import Cache
from .._client import Client
from .._routes import Fields
from ..errors import AttndError, NotFound
from ..mapped import MappedCache, fingerprint
from ._delta import open_states
from ._probe import Layout, Shape
from ._refusals import refuse

LATENT_DIM, ROPE_DIM = 512, 64
_MAX_HEAD_DIM = 512
_DIM_FIELDS = {
    "gqa": ("head_dim", "head_dim_v"),
    "mla": ("latent_dim", "rope_dim"),
    "index": ("head_dim", ""),
}
_DEFAULT_TOKENS = 16384
_KEPT = "page_size", "k_scale", "v_scale", "ttl_s", "prefix_cache", "host_bytes", "disk_bytes"
_REWIND_TOKENS = 64
_DEFAULT_WINDOWS, _MIN_WINDOW_TOKENS = 4, 4096


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _dims(fields: Fields) -> tuple[int, int]:
    k_name, v_name = _DIM_FIELDS.get(fields["kind"], ("", ""))
    return fields.get(k_name, 0), fields.get(v_name, 0)


class Storage:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.k_dim, self.v_dim = _dims(cache._fields)
        """Smaller rows are padded with zeros up to these."""
        self.mapped: MappedCache | None = None

    def mapping_on(self, device: torch.device) -> MappedCache | None:
        """None if the daemon is to compute. A mapping that has ended, as by a restart, is made again."""
        if self.mapped and not self.mapped.is_open:
            self.cache.info()  # waits for the daemon as any call does
            self.mapped = self.cache.map()
        return self.mapped if self.mapped and self.mapped.device == device else None

    def unmap(self) -> None:
        if self.mapped:
            self.mapped.close()
        self.mapped = None


def map_storage(storage: list[Storage], layout: Layout) -> str | None:
    """Maps every cache, or none and says why."""
    devices = {weight.device for layer in layout.layers for weight in layer.module.parameters()}
    try:
        for each in storage:
            each.mapped = each.cache.map()
            if devices != {each.mapped.device}:
                places = " and ".join(sorted(map(str, devices)))
                raise RuntimeError(f"the model is on {places}, and the cache on {each.mapped.device}")
            kernels.family(each.mapped.device)  # loads the library
    except (AttndError, OSError, RuntimeError) as error:
        for each in storage:
            each.unmap()
        return str(error)
    return None


def _shape_fields(shape: Shape, existing: Fields) -> Fields:
    """An existing cache's rows if they hold the model's, or else the smallest that do."""
    if max(shape.k_dim, shape.v_dim) > _MAX_HEAD_DIM:
        raise refuse(f"heads of more than {_MAX_HEAD_DIM} dimensions")
    if shape.kind == "index":
        return {"head_dim": _round_up(shape.k_dim, 16)}
    if shape.kind == "mla":
        fields, dims = {}, (_round_up(shape.k_dim, LATENT_DIM // 2), ROPE_DIM)
    else:
        fields, dims = (
            {"num_kv_heads": shape.num_heads},
            (_round_up(shape.k_dim, 8), _round_up(shape.v_dim, 8)),
        )
    if existing and all(held >= needed for held, needed in zip(_dims(existing), dims, strict=True)):
        dims = _dims(existing)
    return fields | dict(zip(_DIM_FIELDS[shape.kind], dims, strict=True))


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


def _unquantised(fields: Fields, latents: Cache, dtype: Any) -> Fields:
    """Index keys stay in 16 bits: they are few bytes, and rounding them changes which tokens are seen."""
    kept = {name: value for name, value in fields.items() if name not in ("k_scale", "v_scale")}
    return kept | {"dtype": dtype if latents.datatype == "FP8_E4M3" else latents.datatype}


def _own_tiers(layout: Layout, cache: int, options: Fields) -> Fields:
    """The caches divide each tier so that all hold the same number of tokens."""
    widths = [
        layout.num_layers(index) * shape.num_heads * (shape.k_dim + shape.v_dim)
        for index, shape in enumerate(layout.shapes)
    ]
    tiers = {"host_bytes", "disk_bytes"} & options.keys()
    return {name: options[name] * widths[cache] // sum(widths) for name in tiers}


def _keep_tokens(shape: Shape, page_size: int, asked: int | None) -> int:
    """A match ends at a page's end, and is then cut to where the prompt needs it; hence the extra page."""
    if asked and asked < shape.window + page_size:
        raise ValueError(
            f"keep_tokens is {asked}; use at least the window and a page, {shape.window + page_size}"
        )
    return _round_up(asked or shape.window + max(page_size, _REWIND_TOKENS), page_size)


def _num_pages(
    fields: Fields, existing: Fields, max_tokens: int | None, max_window_tokens: int | None
) -> int:
    keep_tokens = fields.get("keep_tokens")
    tokens = max_window_tokens if keep_tokens else max_tokens
    if tokens is None:
        if existing:
            return int(existing["num_pages"])
        tokens = _DEFAULT_TOKENS if max_tokens is None else max_tokens
        if keep_tokens:
            tokens = min(tokens, max(_DEFAULT_WINDOWS * keep_tokens, _MIN_WINDOW_TOKENS))
    return int(-(-tokens // fields["page_size"]))


def _identity(layout: Layout) -> str:
    config = layout.decoder.config
    settings = [getattr(config, name, None) for name in ("rope_parameters", "sliding_window")]
    return f"{config.model_type} {fingerprint(layout.decoder.parameters(), settings)}"


def _existing_fields(client: Client, name: str | None) -> Fields:
    try:
        return client.open_cache(name)._fields if name else {}
    except NotFound:
        return {}


def open_storage(
    client: Client,
    layout: Layout,
    name: str | None,
    max_tokens: int | None,
    max_window_tokens: int | None,
    max_sequences: int | None,
    dtype: torch.dtype,
    options: Fields,
) -> list[Storage]:
    """Caches after the first are named NAME.1, NAME.2 and so on. One that exists keeps its layout, as
    far as `max_tokens` and `options` leave that open; `dtype` is for those that do not."""
    if name and "metadata" not in options:
        options["metadata"] = _identity(layout)
    storage: list[Storage] = []
    keep_tokens = options.pop("keep_tokens", None)
    with contextlib.ExitStack() as on_failure:
        for index, shape in enumerate(layout.shapes):
            own_name = f"{name}.{index}" if name and index else name
            existing = _existing_fields(client, own_name)
            fields = {
                "dtype": existing.get("datatype", dtype),
                "page_size": 16,
                **_shape_fields(shape, existing),
            }
            fields |= {key: existing[key] for key in _KEPT if key in existing}
            fields |= options | _own_scales(layout, index, options) | _own_tiers(layout, index, options)
            fields |= {"name": own_name, "num_layers": layout.num_layers(index)}
            if shape.kind == "index":
                fields = _unquantised(fields, storage[0].cache, existing.get("datatype", dtype))
            if shape.window:
                fields["keep_tokens"] = _keep_tokens(
                    shape, fields["page_size"], keep_tokens or existing.get("keep_tokens")
                )
            pages = _num_pages(fields, existing, max_tokens, max_window_tokens)
            storage.append(Storage(client.create_cache(shape.kind, pages, **fields)))
            if not name:
                on_failure.callback(storage[-1].cache.delete)
        if layout.recurrent:
            own_name = name and f"{name}.{len(storage)}"
            existing, stored = _existing_fields(client, own_name), storage[0].cache.datatype
            fields = {
                key: value for key, value in (existing | options).items() if key in ("ttl_s", "metadata")
            }
            fields |= {
                "name": own_name,
                "dtype": existing.get("datatype", dtype) if stored == "FP8_E4M3" else stored,
            }
            storage.append(Storage(open_states(client, layout.recurrent, existing, max_sequences, **fields)))
        on_failure.pop_all()
    return storage
