"""The one connection to which a mapping and its leases belong."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from .._calls import Call, Response, to_json
from .._http import FIRST_READ_BYTES, Endpoint, read_response
from ..errors import ConnectionLost


def _shut_down(connection: socket.socket, process: int) -> None:
    if os.getpid() == process:  # a forked child shares the connection, and must not end it
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _watch(connection: socket.socket, on_hang_up: weakref.WeakMethod[Callable[[str], None]]) -> None:
    with connection:
        poller = select.poll()
        poller.register(connection, select.POLLRDHUP)
        poller.poll()
    if tell := on_hang_up():
        tell("the daemon has gone")


class Channel:
    """Closing the connection aborts its leases, and their pages may then be given to others. So it
    closes only when nobody is using it, even if it has failed; `on_close` is then called."""

    def __init__(self, endpoint: Endpoint, on_close: Callable[[], None]) -> None:
        try:
            self._socket = endpoint.connect()
        except OSError as error:
            raise ConnectionLost(f"cannot connect to attnd at {endpoint.address}: {error}") from error
        self._endpoint, self._on_close, self._process = endpoint, on_close, os.getpid()
        self._scratch = memoryview(bytearray(FIRST_READ_BYTES))
        self._shut_down = weakref.finalize(self, _shut_down, self._socket, self._process)
        self._shut_down.atexit = False  # kernels may still be writing
        self._lock = threading.RLock()
        self._users = 0
        self._reason_to_close: str | None = None
        watch = self._socket.dup(), weakref.WeakMethod(self.close)
        threading.Thread(target=_watch, args=watch, name="attnd-mapping", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._reason_to_close is None and os.getpid() == self._process

    def _lost(self) -> ConnectionLost:
        reason = self._reason_to_close or "it belongs to the parent process"
        return ConnectionLost(f"the mapping from attnd at {self._endpoint.address} has ended: {reason}")

    def acquire(self) -> None:
        with self._lock:
            if not self.is_open:
                raise self._lost()
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._reason_to_close:
                self.close(self._reason_to_close)

    def close(self, reason: str) -> None:
        with self._lock:
            self._reason_to_close = self._reason_to_close or reason
            if not self._users and self._shut_down.alive:
                self._on_close()
                self._shut_down()

    def ask(self, verb: str, path: str, fields: Any = None, descriptors: list[int] | None = None) -> Any:
        """Between `acquire` and `release`. File descriptors that come with the reply join `descriptors`."""
        call = Call(verb, path, [] if fields is None else [to_json(fields).encode()])
        for attempt in itertools.count():
            with self._lock:
                response = self._exchange(call, descriptors)
            if response.status == 200:
                return json.loads(response.body)
            time.sleep(self._endpoint.pause_after_refusal(call, response, attempt))

    def _exchange(self, call: Call, descriptors: list[int] | None) -> Response:
        if not self.is_open:
            raise self._lost()
        try:
            for chunk in self._endpoint.request_chunks(call):
                self._socket.sendall(chunk)
            reading = read_response(self._scratch)
            buffer = next(reading)
            if descriptors is not None:  # they come with the first byte
                data, received, _, _ = socket.recv_fds(self._socket, 1, 1)
                descriptors += received
                buffer[: len(data)] = data
                buffer = reading.send(len(data))
            while True:
                buffer = reading.send(self._socket.recv_into(buffer))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        except OSError as cause:
            self.close(f"no reply came ({cause})")
            error = self._lost()
            error.may_have_taken_effect = True
            raise error from cause
        except BaseException:
            self.close("a request was interrupted")
            raise
