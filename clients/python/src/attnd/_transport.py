"""Sends calls over pooled connections, blocking or with asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Awaitable
from typing import TypeVar

from ._calls import Call, Response, Steps
from ._http import FIRST_READ_BYTES, Endpoint, is_stale, read_response

T = TypeVar("T")


class _Connection:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.scratch = memoryview(bytearray(FIRST_READ_BYTES))
        self.process = os.getpid()
        self.timed_out = False

    def time_out(self) -> None:
        """Wakes whoever waits for the socket."""
        self.timed_out = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class _Pool:
    """Idle connections. Each call takes one for itself, so threads and tasks can share a client."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._idle: list[_Connection] = []

    def take(self, call: Call) -> _Connection | None:
        with contextlib.suppress(IndexError):
            while link := self._idle.pop():
                # A repeatable call finds out by trying, which spares it the system calls.
                can_retry = call.is_repeatable and self.endpoint.may_retry(call, 0)
                if link.process == os.getpid() and (can_retry or not is_stale(link.socket)):
                    return link
                link.socket.close()
        return None

    def settle(self, link: _Connection, response: Response | None) -> None:
        if response and response.headers.get(b"connection") != b"close":
            self._idle.append(link)
            return
        link.socket.close()
        if not response:  # the others are probably dead too
            self.close()

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for link in idle:
            link.socket.close()

    __del__ = close


class BlockingTransport(_Pool):
    def run(self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    response = self._send(call)
                except Exception as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(response)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            steps.close()  # tells them at once of an interruption

    def _send(self, call: Call) -> Response:
        attempt = 0
        while True:
            link = None
            try:
                link = self.take(call) or _Connection(self.endpoint.connect())
                response = self._exchange(link, call)
            except OSError as error:
                pause = self.endpoint.pause_after_loss(call, error, link is not None, attempt)
            else:
                if response.status == 200:
                    return response
                pause = self.endpoint.pause_after_refusal(call, response, attempt)
            time.sleep(pause)
            attempt += 1

    def _exchange(self, link: _Connection, call: Call) -> Response:
        response: Response | None = None
        try:
            with contextlib.suppress(ConnectionError):  # an early refusal may still be there to read
                for chunk in self.endpoint.request_chunks(call):
                    link.socket.sendall(chunk)
            reading = read_response(link.scratch)
            buffer = next(reading)
            while True:
                buffer = reading.send(link.socket.recv_into(buffer))
        except StopIteration as stop:
            response = stop.value
            return stop.value  # type: ignore[no-any-return]
        finally:
            self.settle(link, response)


class AsyncTransport(_Pool):
    async def run(self, steps: Steps[T]) -> T:
        try:
            call = next(steps)
            while True:
                try:
                    response = await self._send(call)
                except Exception as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(response)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            steps.close()  # tells them at once of an interruption

    async def _send(self, call: Call) -> Response:
        await asyncio.sleep(0)  # a task can be cancelled even if its replies never keep it waiting
        attempt = 0
        while True:
            link = None
            try:
                link = self.take(call) or await self._connect()
                response = await self._exchange(link, call)
            except OSError as error:
                pause = self.endpoint.pause_after_loss(call, error, link is not None, attempt)
            else:
                if response.status == 200:
                    return response
                pause = self.endpoint.pause_after_refusal(call, response, attempt)
            await asyncio.sleep(pause)
            attempt += 1

    async def _connect(self) -> _Connection:
        connection = await asyncio.to_thread(self.endpoint.connect)
        connection.setblocking(False)
        return _Connection(connection)

    async def _in_time(self, link: _Connection, waiting: Awaitable[T]) -> T:
        """Before Python 3.12, `asyncio.wait_for` drops a cancellation that arrives with the result."""
        if self.endpoint.timeout is None:
            return await waiting
        timer = asyncio.get_running_loop().call_later(self.endpoint.timeout, link.time_out)
        try:
            result = await waiting
        except OSError:
            if not link.timed_out:
                raise
        finally:
            timer.cancel()
        if link.timed_out:
            raise TimeoutError
        return result

    async def _exchange(self, link: _Connection, call: Call) -> Response:
        loop = asyncio.get_running_loop()
        response: Response | None = None
        try:
            with contextlib.suppress(ConnectionError):
                for chunk in self.endpoint.request_chunks(call):
                    await self._in_time(link, loop.sock_sendall(link.socket, chunk))
            reading = read_response(link.scratch)
            buffer = next(reading)
            while True:
                buffer = reading.send(await self._in_time(link, loop.sock_recv_into(link.socket, buffer)))
        except StopIteration as stop:
            response = stop.value
            return stop.value  # type: ignore[no-any-return]
        finally:
            self.settle(link, response)
