"""Points a model's attention at a daemon, and back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache as TransformersCache

from .._arrays import torch_dtype
from .._caches import Cache
from .._client import Client
from ..errors import OutOfPages
from ._attention import ForwardPass
from ._delta import LAYER_TYPE, check_drafts, check_prefix_cache, delta_forward, find_delta_layers
from ._dispatch import IMPLEMENTATION, PAST_NAMES, past_keyword
from ._generation import Generation, check_salt
from ._past import Past
from ._probe import Layout, probe, window_of
from ._refusals import refuse
from ._sparse import INDEXED, find_indexers, note_indexing
from ._storage import LATENT_DIM, ROPE_DIM, Storage, map_storage, open_storage

if TYPE_CHECKING:
    from typing_extensions import Self

_TOKENS_AHEAD = 32
_CACHE_SIZES = "host_bytes", "disk_bytes", "keep_tokens"
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", INDEXED}


def _check_model(model: Any, config: Any) -> list[torch.nn.Module]:
    """Returns its layers of the gated delta rule."""
    if IMPLEMENTATION in (model.config._attn_implementation, config._attn_implementation):
        raise ValueError("the model is attached already")
    recurrent = find_delta_layers(model, config)
    known = _LAYER_TYPES | {LAYER_TYPE} if recurrent else _LAYER_TYPES
    if unknown := set(getattr(config, "layer_types", None) or ()) - known:
        raise refuse(f"layers of type {min(unknown)}")
    if getattr(model, "_is_stateful", False) and not recurrent:
        raise refuse("layers with a recurrent state")
    if getattr(model.config, "is_encoder_decoder", False):
        raise refuse("an encoder-decoder model")
    return recurrent


def _override(undo: contextlib.ExitStack, owner: Any, name: str, function: Callable[..., Any]) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, function)


def _replace_attention(undo: contextlib.ExitStack, model: Any, config: Any) -> None:
    """Of the text model alone: a vision or audio tower keeps its own."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and any(module.config is c for c in (model.config, config)):
            undo.callback(module.set_attn_implementation, {"": module.config._attn_implementation})
            module.set_attn_implementation({"": IMPLEMENTATION})


def _keep_latents(undo: contextlib.ExitStack, model: Any) -> list[torch.nn.Module]:
    """Makes the layers of latent attention that `mla` can serve hand over their latents unexpanded."""
    modules = [
        module
        for module in model.modules()
        if hasattr(module, "kv_b_proj")
        and hasattr(module, "expand_kv")
        and module.kv_lora_rank <= LATENT_DIM
        and module.qk_rope_head_dim <= ROPE_DIM
    ]
    for module in modules:
        _override(undo, module, "expand_kv", lambda latent, rotary: (latent, rotary))
    return modules


def _wrap(undo: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    wrapped = getattr(owner, name)
    _override(undo, owner, name, functools.update_wrapper(functools.partial(wrapper, wrapped), wrapped))


def _replace_indexers(undo: contextlib.ExitStack, model: Any, config: Any) -> None:
    for indexer in find_indexers(model, config):
        _wrap(undo, indexer, "forward", functools.partial(note_indexing, indexer))


def _wrap_generation(
    undo: contextlib.ExitStack, model: Any, decoder: Any, prefix_cache: bool, salt: str | None
) -> None:
    """The model may be a wrapper, as PEFT's is, that adds hooks before it calls the real `generate`."""
    inner = next((m for m in model.modules() if isinstance(m, GenerationMixin)), None)
    if inner is not None:
        generation = Generation(inner, decoder, prefix_cache, salt)
        _wrap(undo, inner, "forward", generation.forward)
        _wrap(undo, inner, "generate", generation.generate)
    elif prefix_cache:
        raise refuse("prefix_cache on a model that has no generate")


class Attachment:
    """A model's tie to a daemon. Leaving a `with` block detaches it."""

    def __init__(
        self,
        model: Any,
        layout: Layout,
        storage: list[Storage],
        dtype: torch.dtype,
        undo: contextlib.ExitStack,
        reason: str | None,
    ) -> None:
        self.model = model
        self.path = "http" if reason else "mapped"
        """With "mapped", this process computes on the daemon's memory; with "http", the daemon does."""
        self.reason = reason
        """Why the cache is not mapped."""
        self.caches: list[Cache] = [each.cache for each in storage]
        """One for each shape of layer that the model has. That of any recurrent states is the last."""
        self.cache = self.caches[0]
        self._layout, self._storage, self._dtype = layout, storage, dtype
        self._num_layers = model.config.get_text_config(decoder=True).num_hidden_layers
        self._past_keyword = past_keyword(layout.decoder)
        names = [*inspect.signature(layout.decoder.forward).parameters, self._past_keyword]
        self._past_position = names.index(self._past_keyword)
        self._unused_pasts: weakref.WeakSet[Past] = weakref.WeakSet()
        """Those that outputs carry unasked, and that nobody has continued yet."""
        undo.callback(self._evict_unused_pasts)
        _wrap(undo, layout.decoder, "forward", self._forward)
        if hasattr(model, "generate"):
            _wrap(undo, model, "generate", self._generate)
        self._undo = undo.pop_all()

    def __repr__(self) -> str:
        reason = f", reason={self.reason!r}" if self.reason else ""
        return f"Attachment(cache={self.cache.name!r}, path={self.path!r}{reason})"

    def _evict_unused_pasts(self) -> bool:
        pasts = list(self._unused_pasts)
        self._unused_pasts.clear()
        for past in pasts:
            past.evict()
        return bool(pasts)

    def _run(self, past: Past, forward: Callable[[], Any]) -> Any:
        while True:
            try:
                return ForwardPass(self._layout, self._storage, self._dtype, past).run(forward)
            except OutOfPages:
                if not self._evict_unused_pasts():
                    raise

    def _forward(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the decoder as one step. Where it would make a cache of its own, it is given a past."""
        given = next(
            (value for value in (*args, *kwargs.values()) if isinstance(value, TransformersCache)), None
        )
        if isinstance(given, Past):
            if given.cache.name != self.cache.name:
                raise ValueError("past_key_values belongs to another attachment")
            self._unused_pasts.discard(given)
            return self._run(given, lambda: forward(*args, **kwargs))

        use_cache = kwargs.get("use_cache")
        if use_cache is None:
            use_cache = getattr(self._layout.decoder.config, "use_cache", False)
        with contextlib.ExitStack() as stack:
            past = stack.enter_context(self.past())
            if given is not None or not use_cache or len(args) > self._past_position:
                return self._run(past, lambda: forward(*args, **kwargs))
            kwargs = {name: value for name, value in kwargs.items() if name not in PAST_NAMES}
            output = self._run(past, lambda: forward(*args, **kwargs, **{self._past_keyword: past}))
            stack.pop_all()
        past.delete_when_collected()
        self._unused_pasts.add(past)
        return output

    def _generate(self, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Gives `generate` a past of its own, unless the caller has one under either of its names."""
        settings = kwargs.get("generation_config") or self.model.generation_config
        if self._layout.recurrent and getattr(settings, "is_assistant", False):
            check_drafts(kwargs.get("max_new_tokens"))
        given = [past for name in PAST_NAMES if (past := kwargs.pop(name, None)) is not None]
        keyword = self._past_keyword
        if given:
            return generate(*args, **kwargs, **{keyword: given[0]})
        if kwargs.get("use_cache", settings.use_cache) is False:
            return generate(*args, **kwargs)
        if kwargs.get("cache_implementation"):
            raise refuse("cache_implementation: the KV is in the daemon")
        past = self.past()
        kwargs.update({keyword: past, "cache_implementation": None})
        with contextlib.ExitStack() as stack:
            stack.enter_context(past)
            past.steps.ahead = _TOKENS_AHEAD  # nobody else knows these sequences, so their commits can wait
            result = generate(*args, **kwargs)
            past.steps.ahead = 0
            past.steps.commit()
            if kwargs.get("return_dict_in_generate", settings.return_dict_in_generate):
                past.delete_when_collected()  # the result carries it
                stack.pop_all()
            return result

    def past(self, seq_ids: Iterable[int] = (), claim: bool = False) -> Past:
        """An empty context, or the one that `Past.seq_ids` named. Shorter rows are padded on the left.

        claim: Shuts out the frontends that wrote it before, as a successor should after a crash.
        """
        ids = list(seq_ids)
        first, *others = [(cache, [cache.resume(seq_id, claim) for seq_id in ids]) for cache in self.caches]
        return Past(*first, *others, num_layers=self._num_layers, window=self._layout.window)

    def detach(self) -> None:
        """Gives the model its own attention back, and deletes the cache unless it has a name."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def attach(
    model: Any,
    client: Client,
    *,
    max_tokens: int | None = None,
    name: str | None = None,
    dtype: torch.dtype | None = None,
    kv_dtype: Any = None,
    page_size: int | None = None,
    path: Literal["auto", "mapped", "http"] = "auto",
    prefix_cache: bool = False,
    salt: str | None = None,
    free_windows: bool = False,
    max_window_tokens: int | None = None,
    max_sequences: int | None = None,
    **cache_options: Any,
) -> Attachment:
    """Creates a cache for the model in the daemon, and makes its layers attend there.

    max_tokens: What the cache holds, over all sequences. Default: 16,384.
    name: A cache with a name outlives the attachment, and other frontends can attach to it too. It
        refuses other weights than its first model's, and keeps its layout where none is asked for.
    dtype: Of the attention: torch.float16 or torch.bfloat16. Default: the model's, or FP16 for FP32.
    kv_dtype: "FP8_E4M3" halves the cache. Default: `dtype`.
    path: "mapped" computes here on the daemon's memory, and "http" sends each layer to the daemon.
        "auto" maps the cache if it can.
    prefix_cache: `generate` starts from the longest prefix that the cache holds, and publishes its own.
    salt: Only calls with the same one share prefixes. `generate` takes a `salt` too.
    free_windows: Layers with a window get a cache of their own, which frees the pages behind it.
    max_window_tokens: What that cache holds. Default: four windows or 4,096, within `max_tokens`.
    max_sequences: How many have room for their recurrent states, in a hybrid model. Default: 8.
    cache_options: For `Client.create_cache`, such as ttl_s, k_scale, v_scale, host_bytes and disk_bytes.
    """
    config = model.config.get_text_config(decoder=True)
    if recurrent := _check_model(model, config):
        check_prefix_cache(prefix_cache)
    sizes = {"max_tokens": max_tokens, "max_window_tokens": max_window_tokens, "max_sequences": max_sequences}
    sizes |= {"page_size": page_size} | {key: cache_options.get(key) for key in _CACHE_SIZES}
    for key, size in sizes.items():
        if isinstance(size, str):
            raise ValueError(f"{key} is the string {size!r:.60}; use a number")
    if max_sequences is not None and max_sequences < 1:
        raise ValueError(f"max_sequences is {max_sequences}; use 1 or more")
    if path not in ("auto", "mapped", "http"):
        raise ValueError(f'path is {path!r}; use "auto", "mapped" or "http"')
    check_salt(salt, prefix_cache)
    if not free_windows and (max_window_tokens is not None or cache_options.get("keep_tokens")):
        raise ValueError("max_window_tokens and keep_tokens need free_windows=True")
    usual = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float16
    with contextlib.ExitStack() as undo:
        _replace_indexers(undo, model, config)
        _replace_attention(undo, model, config)
        if config._attn_implementation != IMPLEMENTATION:
            raise refuse("a model whose attention cannot be replaced")
        window = window_of(config) if free_windows else 0
        for layer in recurrent:
            _override(undo, layer, "forward", functools.partial(delta_forward, layer))
        layout = probe(model, config.num_hidden_layers, _keep_latents(undo, model), window)
        layout.recurrent = recurrent
        if prefix_cache or layout.window:
            _wrap_generation(undo, model, layout.decoder, prefix_cache, salt)
        cache_options.update(dtype=kv_dtype or dtype, page_size=page_size, prefix_cache=prefix_cache or None)
        options = {key: value for key, value in cache_options.items() if value is not None}
        storage = open_storage(
            client, layout, name, max_tokens, max_window_tokens, max_sequences, dtype or usual, options
        )
        for each in storage:
            if not name:
                undo.callback(each.cache.delete)
            undo.callback(each.unmap)
        reason = 'path is "http"' if path == "http" else map_storage(storage, layout)
        if reason and path == "mapped":
            raise ValueError(f"attnd cannot map the cache: {reason}")
        stored = storage[0].cache.datatype
        dtype = dtype or (usual if stored == "FP8_E4M3" else torch_dtype(stored))
        attachment = Attachment(model, layout, storage, dtype, undo, reason)
    logging.getLogger("attnd").info("%r", attachment)
    return attachment
