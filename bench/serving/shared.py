"""An MLA decode step whose queries and results lie in shared memory."""

from __future__ import annotations

import base64
import ctypes
import mmap
import os
import time
from pathlib import Path

import numpy as np

from .daemon import Daemon, Json, inference
from .decode import attend

LATENT, ROTARY, SM_SCALE = 512, 64, 192**-0.5


class SystemRegion:
    """Host memory that is registered with the daemon under the name "mla"."""

    def __init__(self, daemon: Daemon, size: int) -> None:
        file = Path("/dev/shm") / f"attnd-load-{os.getpid()}"
        try:
            with file.open("x+b") as opened:
                opened.truncate(size)
                self.memory = mmap.mmap(opened.fileno(), size)
            body = {"key": f"/{file.name}", "offset": 0, "byte_size": size}
            daemon.link.call("POST", "/v2/systemsharedmemory/region/mla/register", body)
        finally:
            file.unlink()

    def write(self, data: bytes) -> None:
        self.memory[: len(data)] = data

    def read(self, offset: int, size: int) -> bytes:
        return self.memory[offset : offset + size]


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


class CudaRegion:
    def __init__(self, daemon: Daemon, size: int, cuda: Cuda) -> None:
        self.cuda, self.address = cuda, cuda.allocate("cuMemAlloc_v2", size)
        handle = ctypes.create_string_buffer(64)
        cuda.call("cuIpcGetMemHandle", handle, ctypes.c_void_p(self.address))
        body = {
            "raw_handle": {"b64": base64.b64encode(handle.raw).decode()},
            "device_id": 0,
            "byte_size": size,
        }
        daemon.link.call("POST", "/v2/cudasharedmemory/region/mla/register", body)

    def write(self, data: bytes) -> None:
        self.cuda.copy(self.address, np.frombuffer(data, np.uint8).ctypes.data, len(data))

    def read(self, offset: int, size: int) -> bytes:
        data = np.empty(size, np.uint8)
        self.cuda.copy(data.ctypes.data, self.address + offset, size)
        return data.tobytes()


def _in_region(offset: int, size: int) -> Json:
    return {"shared_memory_region": "mla", "shared_memory_offset": offset, "shared_memory_byte_size": size}


class MlaStep:
    """A filled FP16 cache with pages of one token, and one query token for each sequence."""

    def __init__(self, daemon: Daemon, batch: int, context: int, heads: int) -> None:
        self.daemon, self.batch = daemon, batch
        cache = {"kind": "mla", "datatype": "FP16", "num_pages": batch * context, "page_size": 1}
        daemon.link.call("PUT", "/v2/caches/mla", cache)
        daemon.random_tensor("ckv", "FP16", (context, LATENT), seed=1)
        daemon.random_tensor("kpe", "FP16", (context, ROTARY), seed=2)
        daemon.fill("mla", batch, {"ckv": "ckv", "kpe": "kpe"})
        self.q = np.random.default_rng(0).standard_normal((batch, heads, LATENT + ROTARY), np.float32)
        self.q = self.q.astype(np.float16)
        self.bytes_in, self.bytes_out = self.q.nbytes, self.q[..., :LATENT].nbytes

    def _request(self) -> bytes:
        batch, heads, _ = self.q.shape
        nope = _in_region(0, self.bytes_out)
        rotary = _in_region(self.bytes_out, self.bytes_in - self.bytes_out)
        return inference(
            "mla",
            {
                "q_nope": {"datatype": "FP16", "shape": [batch, heads, LATENT], "parameters": nope},
                "q_pe": {"datatype": "FP16", "shape": [batch, heads, ROTARY], "parameters": rotary},
                "seq_ids": np.arange(batch),
            },
            parameters={"cache": "mla", "sm_scale": SM_SCALE},
            outputs=[{"name": "o", "parameters": _in_region(self.bytes_in, self.bytes_out)}],
        )

    def _check(self, region: SystemRegion | CudaRegion) -> None:
        o = np.frombuffer(region.read(self.bytes_in, self.bytes_out), np.float16).reshape(
            self.batch, -1, LATENT
        )
        ckv, kpe = self.daemon.tensor_values("ckv"), self.daemon.tensor_values("kpe")
        expected = attend(self.q[:, -1].astype(np.float32), np.hstack([ckv, kpe]), ckv, SM_SCALE)
        np.testing.assert_allclose(o[:, -1], expected, atol=0.005 * np.abs(expected).max())

    def run(self, region: SystemRegion | CudaRegion, seconds: float) -> Json:
        """Round trips over the Unix socket. Unregisters the region afterwards."""
        region.write(self.q[..., :LATENT].tobytes() + self.q[..., LATENT:].tobytes())
        result = self.daemon.link.round_trips(self._request(), seconds)
        self._check(region)
        for kind in ("system", "cuda"):
            self.daemon.link.call("POST", f"/v2/{kind}sharedmemory/unregister")
        return result
