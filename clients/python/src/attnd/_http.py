"""HTTP/1.1 without input or output: addresses, heads, replies and when to try again.

The client speaks HTTP itself because a model makes one call for each layer of each step: a call costs
70 µs this way, and 380 µs through `http.client`.
"""

from __future__ import annotations

import os
import random
import socket
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from ._calls import Call, Response
from .errors import ConnectionLost, error_from_reply

FIRST_READ_BYTES = 1 << 16
_JOINED_BYTES = 1 << 18  # below this, one copy costs less than a second system call
_CHUNK_BYTES = 1 << 22
_UNIX_SEND_BUFFER_BYTES = 1 << 21  # it does not grow by itself, as TCP's does
_REUSED_BYTES = range(1 << 20, 1 << 29)
_spare_buffers: deque[NDArray[np.uint8]] = deque(maxlen=2)


def _header(name: str, value: str | None) -> str:
    if value is None:
        return ""
    if not value or not value.isascii() or not value.isprintable():
        raise ValueError(f"the {name} header can hold only printable ASCII, and at least one character")
    return f"{name}: {value}\r\n"


@dataclass(frozen=True)
class Endpoint:
    """A daemon, and how patient to be with it."""

    address: str
    host_and_port: tuple[str, int] | None  # None for a Unix socket
    headers: str = field(repr=False)  # with the API key
    timeout: float | None
    retries: int

    @staticmethod
    def parse(
        address: str, api_key: str | None, session: str | None, timeout: float | None, retries: int
    ) -> Endpoint:
        host_and_port, host = None, "localhost"
        if not address.startswith("unix:"):
            url = urlsplit(address if "://" in address else f"http://{address}")
            if url.scheme != "http" or not url.hostname or url.path.strip("/") or url.username:
                raise ValueError(f"address is {address!r}; use HOST:PORT, http://HOST:PORT or unix:PATH")
            host_and_port, host = (url.hostname, url.port or 8000), url.netloc
        bearer = f"Bearer {api_key.lstrip(chr(0xFEFF)).strip()}" if api_key else None
        headers = _header("Host", host) + _header("Authorization", bearer) + _header("Attnd-Session", session)
        return Endpoint(address, host_and_port, headers, timeout, retries)

    def connect(self) -> socket.socket:
        if self.host_and_port:
            link = socket.create_connection(self.host_and_port, self.timeout)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return link
        link = socket.socket(socket.AF_UNIX)
        try:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_SEND_BUFFER_BYTES)
            link.connect(self.address.removeprefix("unix:"))
        except OSError:
            link.close()
            raise
        link.settimeout(self.timeout)
        return link

    def request_chunks(self, call: Call) -> Iterator[bytes | memoryview]:
        """The bytes of a request."""
        size = call.source.seek(0, os.SEEK_END) if call.source else sum(map(len, call.body))
        head = (
            f"{call.verb} {call.path} HTTP/1.1\r\n{self.headers}{call.headers}Content-Length: {size}\r\n\r\n"
        )
        if size <= _JOINED_BYTES and not call.source:
            yield b"".join([head.encode(), *call.body])
            return
        yield head.encode()
        for part in call.body:
            for at in range(0, len(part), _CHUNK_BYTES):
                yield memoryview(part)[at : at + _CHUNK_BYTES]
        if call.source:
            call.source.seek(0)
            while chunk := call.source.read(_CHUNK_BYTES):
                yield chunk

    def may_retry(self, call: Call, attempt: int) -> bool:
        return call.retries and attempt < self.retries

    def pause_after_refusal(self, call: Call, response: Response, attempt: int) -> float:
        """Seconds until the next attempt. Raises if there is to be none."""
        if response.status != 503 or not self.may_retry(call, attempt):
            error = error_from_reply(response.status, response.body)
            error.may_have_taken_effect |= call.attempts_lost > 0
            try:
                raise error
            finally:
                del error  # a cycle through this frame would keep the callers' sequences from being freed
        asked = response.headers.get(b"retry-after", b"")
        return min(int(asked), 30) * random.uniform(1, 1.25) if asked.isdigit() else _back_off(attempt)

    def pause_after_loss(self, call: Call, cause: OSError, was_sent: bool, attempt: int) -> float:
        call.attempts_lost += was_sent
        is_safe = call.is_repeatable or not was_sent
        if not is_safe or not self.may_retry(call, attempt) or isinstance(cause, TimeoutError):
            what = "no reply from" if was_sent else "cannot connect to"
            error = ConnectionLost(f"{what} attnd at {self.address}: {str(cause) or 'timed out'}")
            error.may_have_taken_effect = call.attempts_lost > 0
            raise error from cause
        return _back_off(attempt)


def _back_off(attempt: int) -> float:
    return min(0.05 * 2.0**attempt, 5) * random.uniform(0.5, 1)


def is_stale(link: socket.socket) -> bool:
    """Whether the daemon has closed a connection that lay idle."""
    timeout = link.gettimeout()
    link.setblocking(False)
    try:
        link.recv(1)
    except BlockingIOError:
        link.settimeout(timeout)
        return False
    except OSError:
        pass
    return True


Reading = Generator[memoryview, int, Any]
"""Yields a buffer to receive into, and is sent how many bytes came."""


def _reused_buffer(size: int) -> memoryview:
    """Memory that is used again once no array refers to it: page faults cost more than receiving does."""
    try:
        while not size <= len(buffer := _spare_buffers.pop()) <= 2 * size:
            pass
    except IndexError:
        buffer = np.empty(size, np.uint8)
    weakref.finalize(view := buffer[:size], _spare_buffers.append, buffer).atexit = False
    return view.data


class _Reader:
    def __init__(self, scratch: memoryview) -> None:
        self.scratch = scratch
        self.pending = bytearray()

    def until(self, end: bytes) -> Reading:
        while (at := self.pending.find(end)) < 0:
            count = yield self.scratch
            if not count:
                raise ConnectionResetError("the connection closed")
            self.pending += self.scratch[:count]
        found = bytes(self.pending[:at])
        del self.pending[: at + len(end)]
        return found

    def exactly(self, size: int, room: memoryview | None = None) -> Reading:
        filled = min(size, len(self.pending))
        body = room or (self.pending[:size] if filled == size else bytearray(size))
        if room or filled < size:
            body[:filled] = self.pending[:filled]
        del self.pending[:filled]
        while filled < size:
            count = yield memoryview(body)[filled:]
            if not count:
                raise ConnectionResetError("the connection closed within the reply")
            filled += count
        return body

    def chunks(self) -> Reading:
        body = bytearray()
        while size := int((yield from self.until(b"\r\n")).partition(b";")[0], 16):
            body += yield from self.exactly(size)
            yield from self.until(b"\r\n")
        while (yield from self.until(b"\r\n")):
            pass
        return body

    def rest(self) -> Reading:
        while count := (yield self.scratch):
            self.pending += self.scratch[:count]
        return self.pending


def read_response(scratch: memoryview) -> Generator[memoryview, int, Response]:
    reader = _Reader(scratch)
    status_line, *lines = (yield from reader.until(b"\r\n\r\n")).lower().split(b"\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    json_bytes, tensors = headers.get(b"inference-header-content-length"), bytearray()
    try:
        status = int(status_line.removeprefix(b"http/1.")[2:5])
        if b"content-length" in headers:
            size = int(headers[b"content-length"])
            body = yield from reader.exactly(int(json_bytes or size))
            if size := size - len(body):
                tensors = yield from reader.exactly(
                    size, _reused_buffer(size) if size in _REUSED_BYTES else None
                )
        elif headers.get(b"transfer-encoding") == b"chunked":
            body = yield from reader.chunks()
        else:
            body, headers[b"connection"] = (yield from reader.rest()), b"close"
        if json_bytes and len(body) > int(json_bytes):  # a proxy has reframed it
            body, tensors = body[: int(json_bytes)], body[int(json_bytes) :]
    except ValueError as error:
        raise ConnectionAbortedError(f"the reply is not HTTP: {status_line[:60]!r}") from error
    return Response(status, headers, body, tensors)
