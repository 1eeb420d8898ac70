"""Points a model's attention at a daemon, and back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from .._caches import Cache
from .._client import Client
from ..errors import AttndError
from ._attention import LATENT_DIM, ROPE_DIM, Target, attend, targets
from ._mask import make_mask
from ._past import Past

if TYPE_CHECKING:
    from typing_extensions import Self

_IMPLEMENTATION = "attnd"
_HEAD_DIMS = (32, 64, 80, 96, 128, 256)
_PAST_NAMES = ("past_key_values", "cache")  # transformers is moving from the first to the second
_LAYER_TYPES = {"full_attention", "sliding_attention"}

AttentionInterface.register(_IMPLEMENTATION, attend)
AttentionMaskInterface.register(_IMPLEMENTATION, make_mask)


def _latent_modules(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def _check_model(model: Any, config: Any) -> None:
    if model.config._attn_implementation == _IMPLEMENTATION:
        raise ValueError("the model is attached already")
    if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise NotImplementedError(f"attnd cannot serve layers of type {min(unknown)}")
    if getattr(model.config, "is_encoder_decoder", False) or getattr(config, "num_kv_shared_layers", 0):
        raise NotImplementedError("attnd serves decoder-only models whose layers each have their own KV")
    for module in _latent_modules(model):
        if not hasattr(module, "expand_kv"):
            raise NotImplementedError("this model's latent attention has no expand_kv; upgrade transformers")
        if type(module.kv_b_proj) is not torch.nn.Linear or module.kv_b_proj.bias is not None:
            raise NotImplementedError(
                "attnd can absorb only a plain kv_b_proj, not a quantised or adapted one"
            )
        if module.kv_lora_rank > LATENT_DIM or module.qk_rope_head_dim > ROPE_DIM:
            raise NotImplementedError(f"attnd's latents have at most {LATENT_DIM} + {ROPE_DIM} dimensions")


def _grouped_heads(config: Any) -> dict[str, int]:
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if dim > _HEAD_DIMS[-1]:
        raise NotImplementedError(
            f"the model's heads have {dim} dimensions; attnd has up to {_HEAD_DIMS[-1]}"
        )
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return {"num_kv_heads": kv_heads, "head_dim": min(d for d in _HEAD_DIMS if d >= dim)}


class Attachment:
    """A model's tie to a daemon. Leaving a `with` block detaches it."""

    def __init__(self, model: Any, target: Target, owns_cache: bool) -> None:
        self.model = model
        self.cache: Cache = target.cache
        self._owns_cache = owns_cache
        self._former_implementation = model.config._attn_implementation
        self._overridden: list[tuple[Any, str]] = []

        model.set_attn_implementation(_IMPLEMENTATION)
        if model.config._attn_implementation != _IMPLEMENTATION:
            self.detach()
            raise NotImplementedError(f"{type(model).__name__} does not let its attention be replaced")
        for module in model.modules():
            if getattr(module, "layer_idx", None) is not None:
                targets[module] = target
        for module in _latent_modules(model):
            self._override(module, "expand_kv", lambda latent, rotary: (latent, rotary))
        if hasattr(model, "generate"):
            self._override(model, "generate", functools.partial(self._generate, model.generate))

    def _override(self, owner: Any, name: str, function: Any) -> None:
        setattr(owner, name, function)
        self._overridden.append((owner, name))

    def _generate(self, generate: Any, *args: Any, **kwargs: Any) -> Any:
        """Gives `generate` a past of its own, unless the caller has one under either of its names."""
        settings = kwargs.get("generation_config") or self.model.generation_config
        given = [past for name in _PAST_NAMES if (past := kwargs.pop(name, None)) is not None]
        keyword = _PAST_NAMES["cache" in inspect.signature(self.model.forward).parameters]
        if given:
            return generate(*args, **kwargs, **{keyword: given[0]})
        if kwargs.get("use_cache", settings.use_cache) is False:
            return generate(*args, **kwargs)
        if kwargs.get("cache_implementation"):
            raise NotImplementedError("attnd cannot honour cache_implementation: the KV is in the daemon")
        past = self.past()
        kwargs.update({keyword: past, "cache_implementation": None})
        if kwargs.get("return_dict_in_generate", settings.return_dict_in_generate):
            weakref.finalize(past, _delete_quietly, vars(past))  # the result carries it
            return generate(*args, **kwargs)
        with past:
            return generate(*args, **kwargs)

    def past(self, seq_ids: Iterable[int] = ()) -> Past:
        """An empty context, or the one that `Past.seq_ids` named. Shorter rows are padded on the left."""
        return Past(self.cache, [self.cache.resume(seq_id) for seq_id in seq_ids])

    def detach(self) -> None:
        """Gives the model its own attention back, and deletes the cache unless it has a name."""
        for owner, name in self._overridden:
            delattr(owner, name)
        self._overridden = []
        for module in self.model.modules():
            targets.pop(module, None)
        self.model.set_attn_implementation(self._former_implementation)
        if self._owns_cache:
            self.cache.delete()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def _delete_quietly(state_of_past: dict[str, Any]) -> None:
    with contextlib.suppress(AttndError):  # the daemon may be gone by now
        for sequence in state_of_past["sequences"]:
            sequence.delete()


def attach(
    model: Any,
    client: Client,
    *,
    max_tokens: int = 16384,
    name: str | None = None,
    dtype: torch.dtype | None = None,
    kv_dtype: Any = None,
    page_size: int = 16,
    **cache_options: Any,
) -> Attachment:
    """Creates a cache for the model in the daemon, and makes its layers attend there.

    max_tokens: What the cache holds, over all sequences.
    name: A cache with a name outlives the attachment, and other frontends can attach to it too.
    dtype: Of the attention: torch.float16 or torch.bfloat16. Default: the model's, or FP16 for FP32.
    kv_dtype: "FP8_E4M3" halves a grouped-query cache. Default: `dtype`.
    cache_options: For `Client.create_cache`, such as ttl_s, k_scale and v_scale.
    """
    config = model.config.get_text_config(decoder=True)
    _check_model(model, config)
    dtype = dtype or (torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float16)
    heads = {} if _latent_modules(model) else _grouped_heads(config)
    cache_options.update(heads, name=name, dtype=kv_dtype or dtype, page_size=page_size)
    cache = client.create_cache(
        "gqa" if heads else "mla",
        -(-max_tokens // page_size),
        num_layers=config.num_hidden_layers,
        **cache_options,
    )
    return Attachment(model, Target(cache, dtype, heads.get("head_dim", 0)), owns_cache=name is None)
