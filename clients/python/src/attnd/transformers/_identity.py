"""What decides a model's KV besides its tokens. Prefixes are shared only where all of it is the same."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from ..mapped import fingerprint
from ._refusals import refuse

_BOOKKEEPING = {*vars(torch.nn.Module()), "_is_hf_initialized"} - {"_parameters", "_buffers"}
_PROVENANCE = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
_TRUSTED = "torch.", "transformers.", __name__
"""Whose hooks are not watched."""


def _follows_length(module: Any) -> bool:
    """Whether it is a rotary embedding whose frequencies change once a context is long enough."""
    kind = str(getattr(module, "rope_type", ""))  # may be one for each type of layer
    return "dynamic" in kind or "longrope" in kind


def stable_length(decoder: Any) -> float:
    """In contexts shorter than this, a token's KV does not depend on how many tokens follow it."""
    lengths = []
    for module in filter(_follows_length, decoder.modules()):
        rope = module.config.rope_parameters
        lengths.append(module.config.max_position_embeddings)
        for each in [rope] if "rope_type" in rope else rope.values():
            if each and each["rope_type"] == "longrope":
                lengths.append(each["original_max_position_embeddings"])
    return min(lengths, default=float("inf"))


def _home(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def why_unrepeatable(decoder: Any) -> str | None:
    """What makes the KV depend on more than `identity` and the tokens, if that is known in advance."""
    modules = list(decoder.modules())
    # A fresh adapter's dropout is on, even in a model that is in eval mode.
    if decoder.training or any(m.training and m.p for m in modules if isinstance(m, torch.nn.Dropout)):
        return "the model is in training mode"
    if any(_home(hook).startswith("peft.") for m in modules for hook in m._forward_pre_hooks.values()):
        return "PEFT chooses adapters row by row"
    return None


def identity(model: Any, decoder: Any) -> str:
    """A digest of the configuration, of every tensor, and of each module's type and plain attributes,
    which say such things as which adapter is active and at what scale."""
    tensors: dict[int, Tensor] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[id(value)] = value
            return str(value.dtype), value.shape
        if isinstance(value, dict):
            return {str(key): describe(value[key]) for key in sorted(value, key=str)}
        if isinstance(value, list | tuple | set):
            return [describe(item) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
        if value is None or isinstance(value, str | int | float):
            return value
        return getattr(value, "__qualname__", type(value).__qualname__)

    def state(module: torch.nn.Module) -> dict[str, Any]:
        if isinstance(module, PreTrainedModel):  # its other attributes are notes of earlier calls
            return {**module._parameters, **module._buffers}
        return {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}

    config = {key: value for key, value in decoder.config.to_dict().items() if key not in _PROVENANCE}
    modules = [(type(module), state(module)) for module in model.modules() if not _follows_length(module)]
    settings = describe([config, modules])
    return fingerprint(tensors.values(), settings)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return a is b


def _watch(hook: Callable[..., Any], is_before: bool, module: Any, *values: Any) -> Any:
    given = values if is_before else values[-1]
    before = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(given)]
    result = hook(module, *values)
    after = tree_leaves(given if result is None else result)
    if len(before) != len(after) or not all(map(_is_same, before, after)):
        raise refuse(f"prefix_cache with a hook that changes what a {type(module).__name__} takes or gives")
    return result


@contextlib.contextmanager
def watching_hooks(decoder: Any) -> Iterator[None]:
    """No digest can tell what a hook does, so one that does more than look is refused as it runs."""
    everywhere: Any = torch.nn.modules.module
    tables = [(everywhere._global_forward_pre_hooks, True), (everywhere._global_forward_hooks, False)]
    for module in decoder.modules():
        tables += (module._forward_pre_hooks, True), (module._forward_hooks, False)
    watched = [
        (table, key, hook, is_before)
        for table, is_before in tables
        for key, hook in table.items()
        if not _home(hook).startswith(_TRUSTED)
    ]
    for table, key, hook, is_before in watched:
        table[key] = functools.partial(_watch, hook, is_before)
    try:
        yield
    finally:
        for table, key, hook, _ in watched:
            if key in table:
                table[key] = hook
