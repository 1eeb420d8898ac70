"""An engine's blocks in the daemon. Nothing here imports vLLM.

A page holds the bytes of one block in all layers. vLLM's hash of a block covers all tokens before it, so a
prompt can be stored in segments, each a prefix of its own. The daemon's device memory then needs room only
for the segments that are on their way, however long the prompt is.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import Cache, Client, Sequence, errors
from ...mapped import MappedCache, Step
from .settings import Settings

T = TypeVar("T")

SEGMENT_TOKENS = 2048
PAUSE_S = 5.0
"""How long a daemon that has failed is left alone."""
_LEAST_SEGMENTS = 4  # a load and a save for each of two engines
_HEAD_DIM = 512
_HEAD_BYTES = 2 * _HEAD_DIM * 2  # K and V in 16 bits
_TTL_S = 60  # of the sequences that a dead engine leaves

logger = logging.getLogger("vllm.attnd")


@dataclass(frozen=True)
class Shard:
    """Where one worker's part of the blocks is kept."""

    address: str
    block_size: int
    block_bytes: int
    salt: str

    @property
    def heads(self) -> int:
        return math.ceil(self.block_bytes / (self.block_size * _HEAD_BYTES))

    @property
    def page_bytes(self) -> int:
        return self.block_size * self.heads * _HEAD_BYTES

    @property
    def cache_name(self) -> str:
        """Models whose blocks have one size share a cache, so a retired model's pages age out."""
        return f"vllm-{self.block_size}x{self.page_bytes // self.block_size}"

    @property
    def segment_blocks(self) -> int:
        return max(SEGMENT_TOKENS // self.block_size, 1)

    def segments(self, first: int, end: int) -> Iterator[slice]:
        """Those that hold the blocks from `first` to `end`."""
        for start in range(first - first % self.segment_blocks, end, self.segment_blocks):
            yield slice(start, min(start + self.segment_blocks, end))


class Blocks:
    """An engine's KV cache as 64-bit words. Each layer is a tensor whose first index is the block."""

    def __init__(self, layers: list[Tensor]) -> None:
        self.device = layers[0].device
        self._layers = [layer.view(torch.int64) for layer in layers]
        self._words = [layer[0].numel() for layer in self._layers]
        self.block_bytes = 8 * sum(self._words)

    def copy(self, blocks: list[int], pool: Tensor, pages: Tensor, to_pool: bool) -> None:
        """One layer at a time, so that little of the engine's memory is borrowed."""
        ids, pages = torch.tensor(blocks, device=self.device), pages.long()
        try:
            parts = pool[:, : sum(self._words)].split_with_sizes(self._words, 1)
            for layer, part in zip(self._layers, parts, strict=True):
                if to_pool:
                    part[pages] = layer[ids].flatten(1).to(pool.device)
                else:
                    layer[ids] = part[pages].to(self.device).view(-1, *layer.shape[1:])
        finally:
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()


def _whole_pages(mapped: MappedCache) -> Tensor:
    """[pages, words]. A page's V follows its K."""
    k = mapped.pools["k"][0].flatten(1).view(torch.int64)
    return k.as_strided((len(k), k.stride(0)), k.stride())


class Store:
    """One thread's connection to a shard. No method raises: what fails is a miss, with a line in the log."""

    def __init__(self, shard: Shard, settings: Settings) -> None:
        self._shard, self._settings = shard, settings
        self._client = Client(shard.address, timeout=settings.timeout_s, retries=0)
        self._cache: Cache | None = None
        self._mapped: MappedCache | None = None
        self._paused_until = 0.0
        self._last_failure = ""

    def connect(self) -> None:
        self._attempt("start", self._map)

    def close(self) -> None:
        if self._mapped:
            self._mapped.close()
        self._cache = self._mapped = None
        self._client.close()

    def lookup(self, keys: list[str], salt: str, first: int) -> int:
        """How many of a prompt's blocks can be had, if the engine has those before `first`."""

        def count() -> int:
            cache = self._cache = self._cache or self._client.open_cache(self._shard.cache_name)
            for segment in self._shard.segments(first, len(keys)):
                end: int = segment.start + self._match(cache, keys[segment], salt)
                if end < segment.stop:
                    return end
            return len(keys)

        return max(self._attempt("look for a prompt", count) or 0, first)

    def load(self, keys: list[str], salt: str, first: int, blocks: list[int], engine: Blocks) -> bool:
        """Fills a prompt's blocks from `first` on. If that fails, they may hold anything."""

        def fill() -> bool:
            mapped = self._map()
            for segment in self._shard.segments(first, len(keys)):
                with mapped.cache.sequence() as sequence:
                    if self._match(mapped.cache, keys[segment], salt, sequence) < len(keys[segment]):
                        return False
                    with mapped.step(sequence, 0) as step:
                        rest = slice(max(first, segment.start), segment.stop)
                        engine.copy(blocks[rest], _whole_pages(mapped), _pages(step, segment, rest), False)
            return True

        return bool(self._attempt("load a prompt", fill))

    def save(
        self,
        keys: list[str],
        salt: str,
        blocks: list[int],
        engine: Blocks,
        are_intact: Callable[[list[int]], bool],
    ) -> None:
        """Publishes a prompt's blocks, as far as the engine has not begun to overwrite them."""

        def publish() -> None:
            mapped = self._map()
            for segment in self._shard.segments(0, len(keys)):
                known = self._match(mapped.cache, keys[segment], salt)
                if segment.start + known == segment.stop:
                    continue
                with mapped.cache.sequence() as sequence:
                    known = known and self._match(mapped.cache, keys[segment], salt, sequence)
                    rest = slice(segment.start + known, segment.stop)
                    if not blocks[rest]:  # another engine has just published them
                        continue
                    with mapped.step(sequence, len(blocks[rest]) * self._shard.block_size) as step:
                        engine.copy(blocks[rest], _whole_pages(mapped), _pages(step, segment, rest), True)
                    if not are_intact(blocks[rest]):
                        return
                    sequence.publish(keys=keys[segment], salt=self._shard.salt + salt)

        self._attempt("save a prompt", publish)

    def _match(self, cache: Cache, keys: list[str], salt: str, to: Sequence | None = None) -> int:
        return cache.match(keys=keys, salt=self._shard.salt + salt, to=to) // self._shard.block_size

    def _map(self) -> MappedCache:
        if not (self._mapped and self._mapped.is_open):
            self._mapped = self._create().map()
        return self._mapped

    def _create(self) -> Cache:
        shard, settings = self._shard, self._settings
        layout: dict[str, Any] = {
            "page_size": shard.block_size,
            "num_layers": 1,
            "num_kv_heads": shard.heads,
            "head_dim": _HEAD_DIM,
            "head_dim_v": _HEAD_DIM,
            "keep_tokens": 0,
            "prefix_cache": True,
        }
        wanted_pages = int(settings.device_gib * 2**30) // shard.page_bytes
        try:
            return self._client.create_cache(
                "gqa",
                max(wanted_pages, _LEAST_SEGMENTS * shard.segment_blocks),
                name=shard.cache_name,
                ttl_s=_TTL_S,
                host_bytes=int(settings.host_gib * 2**30),
                disk_bytes=int(settings.disk_gib * 2**30),
                **layout,
            )
        except errors.Conflict:
            cache = self._client.open_cache(shard.cache_name)
            if cache.datatype != "BF16" or not layout.items() <= cache.info().items():
                raise
            logger.info("attnd has the cache %s already, and keeps its sizes", cache.name)
            return cache

    def _attempt(self, what: str, work: Callable[[], T]) -> T | None:
        if time.monotonic() < self._paused_until:
            return None
        try:
            with torch.inference_mode():
                result = work()
        except Exception as error:
            if not isinstance(error, errors.OutOfPages | errors.NotFound | errors.NotMapped):
                self._paused_until = time.monotonic() + PAUSE_S
            if not isinstance(error, errors.OutOfPages):
                self.close()
            if self._last_failure != type(error).__name__:
                logger.warning("attnd could not %s, so vLLM goes on without it: %s", what, error)
            self._last_failure = type(error).__name__
            return None
        self._last_failure = ""
        return result


def _pages(step: Step, segment: slice, part: slice) -> Tensor:
    """The pages of a segment's sequence that hold `part` of the prompt."""
    return step.kv_indices[part.start - segment.start : part.stop - segment.start]
