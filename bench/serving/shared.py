"""An MLA decode step whose queries and results lie in shared memory."""

from __future__ import annotations

import base64
import ctypes
import json
import time
from collections.abc import Callable

import numpy as np

from .daemon import Daemon, Json, inference, post
from .decode import attend

LATENT, ROTARY, SM_SCALE = 512, 64, 192**-0.5


class Cuda:
    """The driver's interface, on the first GPU."""

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: object) -> None:
        if error := getattr(self.driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {error}")

    def allocate(self, function: str, size: int) -> int:
        address = ctypes.c_void_p()
        self.call(function, ctypes.byref(address), ctypes.c_size_t(size))
        return address.value or 0

    def copy(self, to: int, source: int, size: int) -> None:
        self.call("cuMemcpy", ctypes.c_void_p(to), ctypes.c_void_p(source), ctypes.c_size_t(size))
        self.call("cuCtxSynchronize")

    def copies_us(self, bytes_in: int, bytes_out: int) -> float:
        """The median time of one pinned copy each way."""
        size = max(bytes_in, bytes_out)
        host, device = self.allocate("cuMemAllocHost_v2", size), self.allocate("cuMemAlloc_v2", size)
        times_us = []
        for _ in range(25):
            began = time.perf_counter()
            self.call("cuMemcpyAsync", *map(ctypes.c_void_p, (device, host, bytes_in, None)))
            self.call("cuMemcpyAsync", *map(ctypes.c_void_p, (host, device, bytes_out, None)))
            self.call("cuCtxSynchronize")
            times_us.append((time.perf_counter() - began) * 1e6)
        return round(float(np.median(times_us)), 1)


class MlaStep:
    """A filled FP16 cache with pages of one token, and one query token for each sequence."""

    def __init__(self, daemon: Daemon, batch: int, context: int, heads: int) -> None:
        self.daemon = daemon
        self.cache = daemon.client.create_cache("mla", batch * context, dtype="FP16", page_size=1)
        self.ckv, self.kpe = daemon.fill(
            self.cache, batch, {"ckv": (context, LATENT), "kpe": (context, ROTARY)}
        )
        self.q = np.random.default_rng(0).standard_normal((batch, heads, LATENT + ROTARY)).astype(np.float16)
        self.bytes_in, self.bytes_out = self.q.nbytes, self.q[..., :LATENT].nbytes

    def through_system_memory(self, seconds: float) -> Json:
        with self.daemon.client.shared_tensor([self.bytes_in + self.bytes_out], np.uint8) as shared:
            return self._run(shared.region, shared.array.ctypes.data, ctypes.memmove, seconds)

    def through_cuda_memory(self, cuda: Cuda, seconds: float) -> Json:
        size, handle = self.bytes_in + self.bytes_out, ctypes.create_string_buffer(64)
        address = cuda.allocate("cuMemAlloc_v2", size)
        cuda.call("cuIpcGetMemHandle", handle, ctypes.c_void_p(address))
        fields = {
            "raw_handle": {"b64": base64.b64encode(handle.raw).decode()},
            "device_id": 0,
            "byte_size": size,
        }
        self.daemon.link.ask(post("/v2/cudasharedmemory/region/mla/register", json.dumps(fields).encode()))
        return self._run("mla", address, cuda.copy, seconds)

    def _request(self, region: str) -> bytes:
        def at(offset: int, size: int) -> Json:
            return dict(
                shared_memory_region=region, shared_memory_offset=offset, shared_memory_byte_size=size
            )

        batch, heads, _ = self.q.shape
        nope, rotary = at(0, self.bytes_out), at(self.bytes_out, self.bytes_in - self.bytes_out)
        return inference(
            "mla",
            {
                "q_nope": {"datatype": "FP16", "shape": [batch, heads, LATENT], "parameters": nope},
                "q_pe": {"datatype": "FP16", "shape": [batch, heads, ROTARY], "parameters": rotary},
                "seq_ids": np.arange(batch),
            },
            parameters={"cache": self.cache.name, "sm_scale": SM_SCALE},
            outputs=[{"name": "o", "parameters": at(self.bytes_in, self.bytes_out)}],
        )

    def _run(
        self, region: str, address: int, copy: Callable[[int, int, int], object], seconds: float
    ) -> Json:
        """Round trips over the Unix socket. `copy` takes a destination, a source and a size."""
        queries = np.concatenate([self.q[..., :LATENT].ravel(), self.q[..., LATENT:].ravel()])
        copy(address, queries.ctypes.data, self.bytes_in)
        result = self.daemon.link.round_trips(self._request(region), seconds)
        o = np.empty((*self.q.shape[:2], LATENT), np.float16)
        copy(o.ctypes.data, address + self.bytes_in, self.bytes_out)
        expected = attend(
            self.q[:, -1].astype(np.float32), np.hstack([self.ckv, self.kpe]), self.ckv, SM_SCALE
        )
        np.testing.assert_allclose(o[:, -1], expected, atol=0.005 * np.abs(expected).max())
        return result
