"""One forward pass of an attached model: each layer's tensors on their way to attnd and back."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._arrays import torch_dtype
from ..kernels._layers import PagedLayers, layout_of
from ..mapped import Step
from ._delta import DeltaInputs, check_padding, recurring_with
from ._dispatch import attending_with
from ._mask import Mask, check_mask
from ._past import Past
from ._probe import Layer, Layout
from ._ranges import RangeCheck
from ._refusals import check_absorbable, check_options, refuse
from ._sparse import Indexing, take_indexing
from ._steps import Requests
from ._storage import Storage

_SIMPLE_SCORES = {"sm_scale", "causal", "window_left", "logits_soft_cap"}


class _Rows:
    """Moves the real tokens between [batch, heads, columns, dim] and attnd's [tokens, heads, dim]."""

    def __init__(self, real: Tensor) -> None:
        self._shape, self._is_wide = real.shape, real.shape[1] > 1
        self._places = None if real.all() else real.flatten().nonzero()[:, 0]

    def take(self, states: Tensor) -> Tensor:
        return self.pick(states.transpose(1, 2).flatten(0, 1) if self._is_wide else states.squeeze(2))

    def pick(self, rows: Tensor) -> Tensor:
        """Of [batch * columns, ...]."""
        if self._places is None:
            return rows.contiguous()
        self._places = self._places.to(rows.device)
        return rows.index_select(0, self._places)

    def put_back(self, rows: Tensor) -> Tensor:
        """[batch, columns, heads, dim], as layers expect it."""
        if self._places is not None:
            rows = rows.new_zeros(self._shape.numel(), *rows.shape[1:]).index_copy_(0, self._places, rows)
        return (torch.unflatten(rows, 0, self._shape) if self._is_wide else rows.unsqueeze(1)).contiguous()


class ForwardPass:
    """Its columns join the past when `run` ends, so a pass that fails can be taken again."""

    def __init__(self, layout: Layout, storage: list[Storage], dtype: torch.dtype, past: Past) -> None:
        self._layers, self._storage, self._dtype, self._past = iter(layout.layers), storage, dtype, past
        self._config = layout.decoder.config
        self._recurrent, self._has_mask = enumerate(layout.recurrent), False
        self._ranges = RangeCheck()
        self._steps: list[Requests | Step] = []
        self._launchers: dict[Hashable, tuple[Step, PagedLayers]] = {}
        """For layers whose tensors go to the kernels as they are. An eager step is bound by the host, so
        only the first layer of each kind is prepared."""

    def _take_mask(self, mask: Mask, device: torch.device) -> None:
        if mask.num_old != self._past.get_seq_length():
            raise refuse("keys that the daemon does not hold; use the attachment's past() as past_key_values")
        if mask.is_plainly_causal and not getattr(self._config, "layer_types", None):
            window = getattr(self._config, "sliding_window", None)
            if window and mask.num_old >= window:  # transformers' own cache would have dropped keys
                raise refuse("a context longer than a sliding_window that the model's mask leaves out")
        self._has_mask = True
        if not self._steps:
            self._begin(mask.real, device)
        elif not torch.equal(mask.real, self._real):  # a recurrent layer has begun the step
            raise refuse("a mask that changes the padding of cached tokens, or pads a pass of one column")

    def _begin(self, real: Tensor, device: torch.device) -> None:
        num_old = self._past.get_seq_length()
        self._real, new = real, real[:, num_old:]
        self._rows, self._past.was_causal = _Rows(new), True
        start_pos, counts = self._past.begin_rows(real, num_old), new.sum(1).tolist()
        places = [
            (storage.cache, storage.mapping_on(device), [row[index] for row in self._past.rows])
            for index, storage in enumerate(self._storage)
        ]
        self._steps = self._past.steps.begin(places, counts, start_pos)

    def run(self, forward: Callable[[], Any]) -> Any:
        steps = self._past.steps
        try:
            with attending_with(self._attend), recurring_with(self._recur):
                output = forward()
            if next(self._layers, None) or next(self._recurrent, None):
                raise refuse("a forward pass that skips layers; attach the model again if it has changed")
            self._ranges.check()
        except BaseException as error:
            steps.abort(error)
            raise
        if not steps.ahead:
            steps.commit()
        self._past.set_real(self._real)
        return output

    def _attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Takes what transformers gives an attention function."""
        layer = next(self._layers, None)
        if layer is None or layer.module is not module:
            raise refuse(f"a {type(module).__name__} that did not attend here when the model was attached")
        indexing = take_indexing(options)
        check_options(module, (query, key, value), options)
        mask = indexing.mask if indexing else check_mask(attention_mask)
        if not self._has_mask:
            self._take_mask(mask, query.device)
        kind = layer.cache, layer.writes, mask, scaling, softcap, s_aux is None, layout_of(query, key, value)
        if kind in self._launchers:
            step, launcher = self._launchers[kind]
            return self._rows.put_back(step._launch(launcher, layer.index, query, key, value))
        scores = {"sm_scale": query.shape[-1] ** -0.5 if scaling is None else scaling, **mask.rules}
        self._past.was_causal &= scores["causal"]
        if "kv_first" in scores and self._storage[layer.cache].cache.keep_tokens:
            scores["window_left"] = mask.reach  # which tells the daemon that no freed row is read
        if softcap:
            scores["logits_soft_cap"] = softcap
        if s_aux is not None:
            scores["sinks"] = s_aux.float()
        if indexing:
            scores["topk_indices"] = self._choose(layer.indexer, indexing)
        if dropped := key.shape[2] - query.shape[2]:  # a layer that only reads may drop its first queries
            query = torch.nn.functional.pad(query, (0, 0, dropped, 0))
        if self._storage[layer.cache].cache.kind == "mla":
            states = self._rows.put_back(self._latent(layer, query, key, value, scores))
        else:
            states = self._rows.put_back(self._grouped(layer, (query, key, value), scores, kind))
        return states[:, dropped:] if dropped else states

    def _recur(self, module: torch.nn.Module, inputs: DeltaInputs, padding: Tensor | None) -> Tensor:
        """A recurrent layer is given only the padding of the new columns."""
        index, expected = next(self._recurrent, (0, None))
        if module is not expected:
            raise refuse(f"a {type(module).__name__} that runs out of its turn")
        if not self._steps:
            self._begin(self._past.with_columns(inputs.b.shape[:2], padding), inputs.b.device)
        if index == 0:
            check_padding(self._real, self._past.get_seq_length())
        dtype, step = torch_dtype(self._storage[-1].cache.datatype), self._steps[-1]
        rows = [self._rows.pick(tensor.flatten(0, 1)) for tensor in inputs[:3]]
        conv_weight = inputs.conv_weight.detach().clone()  # in a mapped checkpoint it may be unaligned
        halves = [self._narrow(tensor, dtype) for tensor in (*rows, conv_weight)]
        o = step.gated_delta(index, *halves, *(gate.detach().float() for gate in inputs[-2:]))
        if dtype == torch.float16 != inputs.b.dtype:
            self._ranges.watch(o)
        return self._rows.put_back(o.to(inputs.b.dtype))

    def _narrow(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if rows.dtype != dtype:
            rows = rows.to(dtype)
            if dtype == torch.float16:
                self._ranges.watch(rows)
        return rows

    def _fit(self, rows: Tensor, dim: int) -> Tensor:
        rows = self._narrow(rows, self._dtype)
        return rows if dim == rows.shape[-1] else torch.nn.functional.pad(rows, (0, dim - rows.shape[-1]))

    def _new_rows(
        self, layer: Layer, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        storage = self._storage[layer.cache]
        rows: tuple[Tensor, Tensor] | tuple[None, None] = None, None
        if layer.writes:
            k, v = self._rows.take(key), self._rows.take(value)
            if storage.cache.kind == "mla":
                k, v = k[:, 0], v[:, 0]
            rows = k, v = self._fit(k, storage.k_dim), self._fit(v, storage.v_dim)
            if storage.cache.datatype == "FP8_E4M3":
                number, (k_scale, v_scale) = (
                    getattr(layer.module, "layer_idx", layer.index),
                    storage.cache.scales[layer.index],
                )
                self._ranges.watch(k, ("k_scale", number, k_scale))
                self._ranges.watch(
                    v, ("k_scale" if storage.cache.kind == "mla" else "v_scale", number, v_scale)
                )
        if isinstance(self._steps[layer.cache], Requests):  # unlike a lease, a request cannot be aborted
            self._ranges.check()
        return rows

    def _choose(self, indexer: Layer | None, indexing: Indexing) -> Tensor | None:
        """A layer with no indexer of its own has the lists of an earlier one."""
        if indexer:
            step, dim = self._steps[indexer.cache], self._storage[indexer.cache].k_dim
            q, k = self._fit(indexing.q, dim), self._fit(indexing.k, dim)
            if isinstance(step, Requests):
                self._ranges.check()
            indexing.topk_indices = step.mla_index(
                indexer.index, q, indexing.weights, k, topk=indexing.topk, causal=True
            )
        elif indexing.topk_indices is None:
            raise refuse("an indexer that did not run when the model was attached")
        return indexing.topk_indices

    def _grouped(
        self, layer: Layer, given: tuple[Tensor, Tensor, Tensor], scores: dict[str, Any], kind: Hashable
    ) -> Tensor:
        (query, key, value), step, storage = given, self._steps[layer.cache], self._storage[layer.cache]
        q, (k, v) = self._fit(self._rows.take(query), storage.k_dim), self._new_rows(layer, key, value)
        o = step.paged_attention(layer.index, q, k, v, **scores)
        if isinstance(step, Step) and k is not None and v is not None:
            are_views = all(a.data_ptr() == b.data_ptr() for a, b in zip((q, k, v), given, strict=True))
            if are_views and scores.keys() <= _SIMPLE_SCORES and storage.cache.datatype != "FP8_E4M3":
                self._launchers[kind] = step, step._launcher(layer.index, q, k, v, **scores)
        if o.shape[-1] != value.shape[-1]:
            o = o[..., : value.shape[-1]]
        return o if o.dtype == query.dtype else o.to(query.dtype)

    def _latent(
        self, layer: Layer, query: Tensor, ckv: Tensor, kpe: Tensor, scores: dict[str, Any]
    ) -> Tensor:
        """kv_b_proj never expands the latents: its key half goes into the queries, and its value half is
        applied to the result."""
        module: Any = layer.module
        check_absorbable(module.kv_b_proj, ckv)
        if unknown := scores.keys() - {"sm_scale", "causal", "sinks", "topk_indices"}:
            raise refuse(f"{min(unknown)} in latent attention")
        storage, q, rank = self._storage[layer.cache], self._rows.take(query), ckv.shape[-1]
        weight = module.kv_b_proj.weight.view(q.shape[1], -1, rank)
        w_k, w_v = weight.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
        q_nope = torch.einsum("thd,hdc->thc", q[..., : module.qk_nope_head_dim], w_k).contiguous()
        q_pe = q[..., module.qk_nope_head_dim :].contiguous()
        queries = self._fit(q_nope, storage.k_dim), self._fit(q_pe, storage.v_dim)
        o = self._steps[layer.cache].mla(layer.index, *queries, *self._new_rows(layer, ckv, kpe), **scores)
        return torch.einsum("thc,hdc->thd", o[..., :rank].to(query.dtype), w_v)
