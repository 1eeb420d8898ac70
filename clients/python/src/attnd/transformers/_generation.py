"""The forward passes of `generate` under `prefix_cache` or `free_windows`.

A pass on text alone can be cut between any two columns. Its first columns may then come from the prefix
cache, and the rest can go in chunks that fit the windows' cache. Any other pass runs as it is.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
from typing import Any

import torch
from torch import Tensor

from ..errors import OutOfMemory
from ._dispatch import PAST_NAMES
from ._identity import identity, stable_length, watching_hooks, why_unrepeatable
from ._past import Past
from ._prefixes import publish, restore
from ._refusals import GENERATE_OPTIONS, refuse

_PUBLISHED_EVERY = 256
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
_PER_COLUMN = "input_ids", "position_ids", "cache_position", *_TOKEN_TYPES
_SETTINGS = "attention_mask", "use_cache", "return_dict", *PAST_NAMES, *GENERATE_OPTIONS
_log = logging.getLogger("attnd")


def _other_input(inputs: dict[str, Any]) -> str | None:
    """The name of an argument that makes a pass more than text, or that asks for every column's outputs."""
    for name, value in inputs.items():
        if name in _TOKEN_TYPES:
            is_text = value is None or not value.any()
        elif name == "logits_to_keep":
            is_text = not isinstance(value, Tensor)
        else:
            is_text = name in _PER_COLUMN or name in _SETTINGS or not (isinstance(value, Tensor) or value)
        if not is_text:
            return name
    return None


def _cut(inputs: dict[str, Any], num_old: int, start: int, end: int) -> dict[str, Any]:
    columns = slice(start - num_old, end - num_old)
    cut = {name: inputs[name][..., columns] for name in _PER_COLUMN if inputs.get(name) is not None}
    if inputs.get("attention_mask") is not None:
        cut["attention_mask"] = inputs["attention_mask"][:, :end]
    return inputs | {name: value.contiguous() for name, value in cut.items()}


def _fitting_chunk(past: Past, real: Tensor, start: int) -> int:
    """The most columns in a pass for which each cache of windows has room, or all if none is small enough.

    Pages are freed behind the start of the last write, so a row holds its window and two chunks.
    """
    width = chunk = real.shape[1] - start
    for cache in past.caches:
        if cache.keep_tokens and chunk > cache.page_size:
            room = cache.info()["free_pages"] * cache.page_size
            room += int(real[:, :start].sum(1).clamp(max=cache.keep_tokens).sum())
            room -= 2 * len(real) * (cache.page_size + past.steps.ahead)
            while real.sum(1).clamp(max=cache.keep_tokens + 2 * chunk).sum() > room:
                chunk //= 2
                if not chunk:
                    return width
    return chunk


class _Call:
    """One call of `generate`."""

    def __init__(
        self, past: Past, decoder: Any, prompt_columns: int, chunk: int | None, salts: list[Any] | None
    ) -> None:
        self._past, self._decoder, self._prompt_columns, self._chunk = past, decoder, prompt_columns, chunk
        self._stable_length = stable_length(decoder)
        self._salts, self._salt = salts, ""
        self._is_sharing = salts is not None
        self._published = 0
        # A window's pages have to be published before they are freed.
        self._interval = min(_PUBLISHED_EVERY, *(c.keep_tokens or _PUBLISHED_EVERY for c in past.caches))

    def _stop_sharing(self, cause: str | None) -> None:
        if cause and self._is_sharing:
            _log.info("no prefix is shared from column %d on: %s", self._past.get_seq_length(), cause)
            self._is_sharing = False

    def _obstacle(self, real: Tensor, num_old: int, positions: Tensor | None) -> str | None:
        """Why the rows of this pass might not be those that the same tokens give in any other."""
        if real.shape[1] >= self._stable_length:
            return "the rotary embedding changes with the context's length"
        if (real[:, :-1] > real[:, 1:]).any():
            return "there is padding after tokens"
        if not num_old and real.sum(1).min() < 2:
            return "a prompt of one token does not show whether attention is causal"
        counts_padding = positions is None or getattr(self._decoder.config, "attn_temperature_tuning", False)
        if counts_padding and not real.all():
            return "the model's positions may count padding"
        if (
            positions is not None
            and ((positions.cpu() != real.cumsum(1)[:, num_old:] - 1) & real[:, num_old:]).any()
        ):
            return "position_ids do not count the tokens from 0"
        return None

    def forward(self, forward: Any, inputs: dict[str, Any]) -> Any:
        past, tokens, mask = self._past, inputs.get("input_ids"), inputs.get("attention_mask")
        start = num_old = past.get_seq_length()
        other = _other_input(inputs)
        if other or tokens is None or not (mask is None or mask.shape[1:] == (num_old + tokens.shape[1],)):
            self._stop_sharing(f"the pass has {other or 'unusual inputs'}")
            return forward(**inputs)
        end = num_old + tokens.shape[1]
        real = (
            torch.ones(len(tokens), end, dtype=torch.bool, device="cpu")
            if mask is None
            else mask.cpu().bool()
        )
        # The last chunk has every column whose logits are used, such as those of drafts.
        last_start = max(min(end - (inputs.get("logits_to_keep") or 1), self._prompt_columns - 1), num_old)
        if self._is_sharing:
            self._stop_sharing(self._obstacle(real, num_old, inputs.get("position_ids")))
        if self._is_sharing and not num_old:
            self._salt = json.dumps(
                [self._salts, [name for name in _TOKEN_TYPES if inputs.get(name) is not None]]
            )
            start = restore(past, tokens, real, last_start, self._salt)
            past.tokens = tokens[:, :start]
            _log.info("%d of %d columns come from the prefix cache", start, end)
        chunk = self._chunk or end
        if last_start > start and end < self._stable_length:
            chunk = min(chunk, _fitting_chunk(past, real, start))
        for first, stop in itertools.pairwise([*range(start, last_start + 1, chunk), end]):
            is_whole = (first, stop) == (num_old, end)
            output = forward(**(inputs if is_whole else _cut(inputs, num_old, first, stop)))
            if not past.was_causal:
                if not is_whole:
                    raise refuse("a prefill in chunks where tokens see later ones; raise max_window_tokens")
                self._stop_sharing("tokens see later ones")
            if self._is_sharing and past.tokens is not None:
                past.tokens = torch.cat([past.tokens, tokens[:, first - num_old : stop - num_old]], 1)
                if first < self._prompt_columns or stop - self._published >= self._interval:
                    self.publish()
        return output

    def publish(self) -> None:
        tokens = self._past.tokens
        if tokens is not None and tokens.numel():
            self._published = tokens.shape[1]
            try:
                publish(self._past, self._salt)
            except OutOfMemory as error:  # of the daemon's index, without which the answer is still right
                self._stop_sharing(str(error))


class Generation:
    """Its methods wrap the model's `generate` and the `forward` that it calls."""

    def __init__(self, model: Any, decoder: Any, prefix_cache: bool, salt: str | None) -> None:
        self._model, self._decoder, self._prefix_cache, self._salt = model, decoder, prefix_cache, salt
        self._calls: dict[Past, _Call] = {}

    def forward(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        past = _past_among(kwargs)
        if past is None or past not in self._calls or args:
            return forward(*args, **kwargs)
        return self._calls[past].forward(forward, kwargs)

    def _salts(self, past: Past, salt: str | None, kwargs: dict[str, Any]) -> list[Any] | None:
        """None if this call shares nothing."""
        if not self._prefix_cache or past.get_seq_length() or kwargs.get("custom_generate"):
            return None
        if cause := why_unrepeatable(self._decoder):
            _log.info("no prefix is shared: %s", cause)
            return None
        if salt is None is self._salt and any(weight.is_meta for weight in self._decoder.parameters()):
            raise refuse("prefix_cache with weights that are elsewhere, unless a salt names them")
        return [identity(self._model, self._decoder), self._salt, salt]

    def generate(self, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        salt = check_salt(kwargs.pop("salt", None), self._prefix_cache)
        if (past := _past_among(kwargs)) is None:
            return generate(*args, **kwargs)
        tensors = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        prompts = [*args[:1], *map(tensors.get, ("inputs", "input_ids", "attention_mask"))]
        prompt_columns = max((prompt.shape[-1] for prompt in prompts if prompt is not None), default=0)
        salts, chunk = self._salts(past, salt, kwargs), None
        tensors.pop("inputs", None)
        if salts and not _other_input(tensors):  # transformers would show the cache only the first chunk
            settings = kwargs.get("generation_config") or self._model.generation_config
            if chunk := kwargs.get("prefill_chunk_size", settings.prefill_chunk_size):
                kwargs["prefill_chunk_size"] = None
        call = self._calls[past] = _Call(past, self._decoder, prompt_columns, chunk, salts)
        try:
            with watching_hooks(self._decoder) if salts else contextlib.nullcontext():
                result = generate(*args, **kwargs)
            call.publish()
            return result
        finally:
            past.tokens = None
            del self._calls[past]


def _past_among(kwargs: dict[str, Any]) -> Past | None:
    return next((past for name in PAST_NAMES if isinstance(past := kwargs.get(name), Past)), None)


def check_salt(salt: Any, prefix_cache: bool) -> str | None:
    if salt is not None and not (isinstance(salt, str) and prefix_cache):
        raise ValueError(f"salt is {salt!r:.60}; use a string, and attach with prefix_cache=True")
    return salt
