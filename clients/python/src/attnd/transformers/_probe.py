"""Learns how a model attends by running three tokens through it.

A configuration does not say enough: models repeat their KV heads, attend twice in a layer, give layers
different head sizes, or reuse another layer's keys.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from transformers import PreTrainedModel

from ._delta import give_zeros, recurring_with
from ._dispatch import attending_with, past_keyword
from ._mask import check_mask
from ._past import Columns
from ._refusals import check_absorbable, check_options, refuse
from ._sparse import Indexing, take_indexing


class Shape(NamedTuple):
    """Of a layer's KV rows. Layers of one shape share a cache."""

    kind: Literal["mla", "gqa", "index"]
    num_heads: int
    k_dim: int
    v_dim: int
    window: int = 0
    """If the pages behind it are to be freed, the most keys that a token sees."""


@dataclass(frozen=True)
class Layer:
    """One call of the attention function in a forward pass, and where its KV is."""

    module: torch.nn.Module
    cache: int
    """An index into `Layout.shapes`."""
    index: int
    """The layer of that cache."""
    writes: bool
    """False if it reads the rows of an earlier layer."""
    indexer: Layer | None = None
    """Where the keys of its indexer are, if it has one of its own."""


@dataclass
class Layout:
    decoder: PreTrainedModel
    """The smallest model that holds all the layers. One call of its `forward` is one step."""
    shapes: list[Shape]
    layers: list[Layer]
    recurrent: list[torch.nn.Module] = field(default_factory=list)
    """The layers of the gated delta rule. Their cache follows those of `shapes`."""

    @property
    def window(self) -> int:
        return max(shape.window for shape in self.shapes)

    def num_layers(self, cache: int) -> int:
        indexers = [layer.indexer for layer in self.layers if layer.indexer]
        return sum(layer.writes and layer.cache == cache for layer in self.layers + indexers)


class _Recorder(Columns):
    """Both the cache and the attention function of one forward pass."""

    def __init__(
        self,
        num_layers: int,
        latent_modules: list[torch.nn.Module],
        num_old: int,
        finds_windows: bool = False,
    ) -> None:
        """finds_windows: A layer that no longer sees the first key has a window of `num_old`."""
        super().__init__(num_layers)
        self.set_real(torch.ones(1, num_old, dtype=torch.bool, device="cpu"))
        self._updated: set[int] = set()
        self.shapes: list[Shape] = []
        self.calls: list[Layer] = []
        self._written: list[tuple[torch.Tensor, torch.Tensor, Layer]] = []
        self._indexings: dict[Indexing, Shape] = {}
        self._latent_modules, self._num_old, self._finds_windows = latent_modules, num_old, finds_windows

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx in self._updated:
            raise refuse("layers that overwrite one another's keys")
        self._updated.add(layer_idx)
        return key_states, value_states

    def _place_indexer(self, module: Any, indexing: Indexing | None) -> Layer | None:
        if indexing is None or indexing in self._indexings:
            return None
        shape = Shape("index", 1, indexing.k.shape[-1], 0)
        if shape not in self.shapes:
            self.shapes.append(shape)
        index = list(self._indexings.values()).count(shape)
        self._indexings[indexing] = shape
        return Layer(module, self.shapes.index(shape), index, writes=True)

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **options: Any,
    ) -> torch.Tensor:
        if indexing := take_indexing(options):
            attention_mask = indexing.mask
            if module not in self._latent_modules:
                raise refuse("sparse attention on latents that are wider than mla's")
        check_options(module, (query, key, value), options)
        source = next((layer for k, v, layer in self._written if k is key and v is value), None)
        keys = {id(k) for k, _, _ in self._written} | {id(key)}
        if (
            check_mask(attention_mask).num_old != self._num_old
            or (source is None and key.shape[2] != query.shape[2])
            or len(keys) > len(self._updated)
        ):
            raise refuse("layers that keep their keys outside past_key_values")
        is_latent = module in self._latent_modules
        if is_latent:
            check_absorbable(module.kv_b_proj, torch.ones_like(key))  # the token's own may be zeros
        shape = Shape("mla" if is_latent else "gqa", key.shape[1], key.shape[3], value.shape[3])
        if source:
            shape = self.shapes[source.cache]
        elif self._finds_windows and check_mask(attention_mask).reach < self._num_old:
            shape = shape._replace(window=self._num_old)
        if shape not in self.shapes:
            self.shapes.append(shape)
        cache = self.shapes.index(shape)
        index = source.index if source else sum(layer.cache == cache for _, _, layer in self._written)
        self.calls.append(Layer(module, cache, index, source is None, self._place_indexer(module, indexing)))
        if source is None:
            self._written.append((key, value, self.calls[-1]))
        batch, heads, columns, _ = query.shape
        return query.new_zeros(batch, columns, heads, module.v_head_dim if is_latent else shape.v_dim)


def _record(model: Any, recorder: _Recorder, count: int) -> _Recorder:
    tokens = torch.zeros(1, count, dtype=torch.long, device=model.device)
    try:
        with torch.no_grad(), attending_with(recorder.attend), recurring_with(give_zeros):
            model(
                input_ids=tokens, use_cache=True, output_attentions=False, **{past_keyword(model): recorder}
            )
    except (NotImplementedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise refuse(f"a model that needs more than tokens and a KV cache ({cause})") from error
    return recorder


def window_of(config: Any) -> int:
    """The longest window or chunk that a configuration names, or 0 if no context can outgrow one."""
    sizes = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    longest = getattr(config, "max_position_embeddings", None) or math.inf
    return max((size for size in sizes if isinstance(size, int) and size < longest), default=0)


def probe(model: Any, num_layers: int, latent_modules: list[torch.nn.Module], window: int = 0) -> Layout:
    """The model's attention must be attnd's already. Layers within `window` get their own shapes."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        prompt = _record(model, _Recorder(num_layers, latent_modules, num_old=0), 2)
        step = found = _record(model, _Recorder(num_layers, latent_modules, num_old=2), 1)
        if window:
            found = _record(model, _Recorder(num_layers, latent_modules, window, finds_windows=True), 1)
    finally:
        for module in training:
            module.training = True
    if not prompt.calls:
        raise refuse("a model whose attention cannot be replaced")
    if step.calls != prompt.calls:
        raise refuse("a model whose layers change from step to step")
    modules = {layer.module for layer in step.calls}
    holders = [m for m in model.modules() if isinstance(m, PreTrainedModel) and modules <= set(m.modules())]
    return Layout(holders[-1], found.shapes, found.calls)
