"""A worker's half: copies blocks on two threads of its own, so that no step waits for the daemon.

A save does not hold its blocks. The scheduler names those that it hands out again, before the step that
writes them is launched, and a copy is published only if none of its blocks had been named when it ended.
"""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from .plan import Plan, Transfer
from .settings import Settings
from .store import Blocks, Shard, Store

T = TypeVar("T")

MAX_WAITING_SAVES = 1024
_IDLE_WAIT_S = 0.005


class _Copier:
    """A thread with its own connection and stream."""

    def __init__(self, name: str, store: Store, device: torch.device) -> None:
        self.store = store
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self._thread = ThreadPoolExecutor(1, name, self._take_stream)

    def _take_stream(self) -> None:
        """For good: a thread starts on GPU 0, and going back there would create a context on it."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """The copies of `work` follow all that the engine has launched so far."""
        stream = self._stream
        if stream is None:
            return self._thread.submit(work, *arguments)
        launched = torch.cuda.current_stream(stream.device).record_event()

        def run() -> T:
            stream.wait_event(launched)
            return work(*arguments)

        return self._thread.submit(run)

    def close(self) -> None:
        self._thread.shutdown()
        self.store.close()


class Worker:
    def __init__(self, shard: Shard, settings: Settings, blocks: Blocks) -> None:
        self.shard, self.blocks = shard, blocks
        self._loader = _Copier("attnd-load", Store(shard, settings), blocks.device)
        self._saver = _Copier("attnd-save", Store(shard, settings), blocks.device)
        self._loads: dict[str, Future[bool]] = {}
        self._room_for_saves = threading.Semaphore(MAX_WAITING_SAVES)
        self._step = 0
        self._overwritten_in: dict[int, int] = {}
        """The last step in which each block was handed out."""

    def connect(self) -> None:
        """Creates the cache and maps it, which the first request would otherwise wait for."""
        for copier in (self._saver, self._loader):
            copier.submit(copier.store.connect).result()

    def close(self) -> None:
        """Finishes the copies that are waiting."""
        self._loader.close()
        self._saver.close()

    def begin_step(self, plan: Plan) -> None:
        self._step += 1
        self._overwritten_in.update(dict.fromkeys(plan.overwritten, self._step))

    def start_loads(self, plan: Plan) -> None:
        for load in plan.loads:
            self._loads[load.request_id] = self._loader.submit(
                self._loader.store.load, load.keys, plan.salt, load.first, load.blocks, self.blocks
            )

    def start_saves(self, plan: Plan) -> None:
        for save in plan.saves:
            if self._room_for_saves.acquire(blocking=False):
                self._saver.submit(self._save, save, plan.salt, self._step)

    def _save(self, save: Transfer, salt: str, step: int) -> None:
        def are_intact(blocks: list[int]) -> bool:
            return all(self._overwritten_in.get(block, 0) <= step for block in blocks)

        self._room_for_saves.release()
        self._saver.store.save(save.keys, salt, save.blocks, self.blocks, are_intact)

    def take_ended_loads(self, is_idle: bool) -> dict[str, bool]:
        """Whether each succeeded. An idle engine waits a little, since its loop would starve the thread."""
        if is_idle and self._loads:
            wait(self._loads.values(), _IDLE_WAIT_S, FIRST_COMPLETED)
        ended = [name for name, load in self._loads.items() if load.done()]
        return {name: self._loads.pop(name).result() for name in ended}
