"""The scheduler's half: finds prompts in the daemon, and plans the loads and saves."""

import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from .plan import Plan, Transfer
from .settings import Settings
from .store import Shard, Store

_WAIT_S = 0.005
"""The longest that a step waits for its lookups. Requests whose answer is later wait for the next step."""


def _is_shareable(request: Any) -> bool:
    """vLLM's hashes name adapters, and sometimes media, in ways that can mean another after a restart."""
    return not request.lora_request and not request.mm_features


def _keys(request: Any, count: int) -> list[str]:
    return [block_hash.hex() for block_hash in request.block_hashes[:count]]


class Scheduler:
    def __init__(self, settings: Settings, block_size: int, loads: bool, saves: bool) -> None:
        self._settings, self._block_size, self._loads, self._saves = settings, block_size, loads, saves
        self._stores: list[Store] = []
        self._thread = ThreadPoolExecutor(1, "attnd-lookup")
        self._plan = Plan()
        self._deadline: float | None = None
        self._lookups: dict[str, Future[int]] = {}
        """By request, from the first question until it has its blocks."""
        self._first_missing: dict[str, int] = {}
        self._loaded_in: dict[str, int] = {}
        """How often each request had been preempted at its last load. One that failed is not tried again."""
        self._unsaved: dict[str, Any] = {}

    def connect(self, shards: list[Shard]) -> None:
        self._stores = [Store(shard, self._settings) for shard in shards]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for store in self._stores:
            store.close()

    def forget_all(self) -> None:
        """The weights may have changed, so from now on this engine shares with no other."""
        self._plan.salt = secrets.token_hex(16)
        self._lookups.clear()

    def forget(self, request_id: str) -> None:
        for table in (self._lookups, self._first_missing, self._loaded_in, self._unsaved):
            table.pop(request_id, None)

    def count_loadable(self, request: Any, num_computed_tokens: int) -> int | None:
        """Tokens beyond those computed, or None until the daemon has answered."""
        name, first = request.request_id, num_computed_tokens // self._block_size
        most = min(request.get_max_cache_hit_length() // self._block_size, len(request.block_hashes))
        has_tried = self._loaded_in.get(name) == request.num_preemptions
        if not self._loads or first >= most or has_tried or not _is_shareable(request):
            return 0
        if name not in self._lookups or first < self._first_missing[name]:
            self._lookups[name] = self._thread.submit(
                self._lookup, _keys(request, most), self._plan.salt, first
            )
        self._first_missing[name] = first
        self._deadline = self._deadline or time.monotonic() + _WAIT_S
        if wait([self._lookups[name]], max(self._deadline - time.monotonic(), 0)).not_done:
            return None
        return max(self._lookups[name].result() - first, 0) * self._block_size

    def _lookup(self, keys: list[str], salt: str, first: int) -> int:
        return min(store.lookup(keys, salt, first) for store in self._stores)

    def admit(self, request: Any, blocks: Any, num_loadable: int) -> None:
        name = request.request_id
        self._lookups.pop(name, None)
        if num_loadable:
            first = self._first_missing[name]
            end = first + num_loadable // self._block_size
            ids = blocks.get_block_ids()[0][:end]
            self._plan.loads.append(Transfer(name, _keys(request, end), ids, first))
            self._plan.overwritten += ids[first:]
            self._loaded_in[name] = request.num_preemptions
        if self._saves and _is_shareable(request):
            self._unsaved[name] = request

    def plan(self, output: Any) -> Plan:
        plan, self._plan, self._deadline = self._plan, Plan(self._plan.salt), None
        plan.is_idle = not output.total_num_scheduled_tokens
        for new in output.scheduled_new_reqs:
            plan.overwritten += new.block_ids[0][new.num_computed_tokens // self._block_size :]
        for added in filter(None, output.scheduled_cached_reqs.new_block_ids):
            plan.overwritten += added[0]
        for name in self._unsaved.keys() & output.num_scheduled_tokens.keys():
            request = self._unsaved[name]
            if request.num_computed_tokens + output.num_scheduled_tokens[name] >= request.num_prompt_tokens:
                del self._unsaved[name]
                if keys := _keys(request, request.num_prompt_tokens // self._block_size):
                    blocks = output.kv_connector_block_state.get_block_ids(name)[0]
                    plan.saves.append(Transfer(name, keys, blocks[: len(keys)]))
        return plan
