"""A frontend that maps a cache and writes rows under leases, with nothing between it and the wire.

Every element of a token's row holds one number, as in tokens.py."""

import contextlib
import ctypes
import json
import mmap
import os
import socket
import tempfile

import numpy as np
from harness import Daemon, Link, Refused, frame


@contextlib.contextmanager
def local_daemon(*flags, kind=Daemon, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        kind("--allow-shm", "--listen", f"unix:{folder}/s", *flags, **options) as daemon,
    ):
        daemon.socket_path = f"{folder}/s"
        yield daemon


class HostMemory:
    def __init__(self, fd, size):
        self.memory = mmap.mmap(fd, size)

    def read(self, at, size):
        return self.memory[at : at + size]

    def write(self, at, data):
        self.memory[at : at + len(data)] = data

    def close(self):
        self.memory.close()


class GpuMemory:
    def __init__(self, fd, size):
        self.driver, self.size = ctypes.CDLL("libcuda.so.1"), size
        context, handle, address = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context.value)
        self.call("cuMemImportFromShareableHandle", ctypes.byref(handle), fd, 1)
        self.call("cuMemAddressReserve", ctypes.byref(address), size, 0, 0, 0)
        self.address = address.value
        self.call("cuMemMap", self.address, size, 0, handle.value, 0)
        self.call("cuMemSetAccess", self.address, size, (ctypes.c_int * 3)(1, 0, 3), 1)
        self.call("cuMemRelease", handle.value)

    def call(self, name, *arguments):
        wide = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
        assert getattr(self.driver, name)(*wide) == 0, name

    def read(self, at, size):
        data = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoH_v2", data, self.address + at, size)
        return data.raw

    def write(self, at, data):
        self.call("cuMemcpyHtoD_v2", self.address + at, data, len(data))
        self.call("cuCtxSynchronize")

    def close(self):
        self.call("cuMemUnmap", self.address, self.size)


class Frontend:
    """For a cache of FP16."""

    def __init__(self, daemon, path, maps=True):
        self.path, self.link, self.memory = path, Link(daemon.socket_path), None
        if maps:
            self.map()

    def map(self):
        self.link.send(frame("POST", f"{self.path}/map"))
        ancillary = self.link.socket.recvmsg(1, socket.CMSG_SPACE(4), socket.MSG_PEEK)[1]
        self.layout = self.receive()
        fd = int.from_bytes(ancillary[0][2], "little")
        kind = HostMemory if self.layout["device"] == "cpu" else GpuMemory
        self.memory = kind(fd, self.layout["byte_size"])
        os.close(fd)

    def receive(self):
        reply = self.link.receive()
        if reply.status != 200:
            raise Refused(reply)
        return reply.json()

    def call(self, method, path, **fields):
        self.link.send(frame(method, self.path + path, json.dumps(fields).encode() if fields else b""))
        return self.receive()

    def lease(self, seq, start, count, **fields):
        return self.call("POST", "/leases", seq_ids=[seq], start_pos=[start], counts=[count], **fields)

    def commit(self, lease, **fields):
        return self.call("POST", f"/leases/{lease['lease']}/commit", **fields)

    def abort(self, lease):
        return self.call("DELETE", f"/leases/{lease['lease']}")

    def rows(self, page, slot):
        """The place and size in bytes of a token's row, for each pool and layer."""
        for pool in self.layout["pools"]:
            for layer in range(pool["shape"][0]):
                at = 2 * int(np.dot(pool["strides"][:3], (layer, page, slot)))
                yield pool["offset"] + at, 2 * int(np.prod(pool["shape"][3:]))

    def write(self, lease, tokens):
        """Makes the copies of a lease of one sequence, and fills its last rows."""
        page_size = self.layout["pools"][0]["shape"][2]
        for source, target in lease["copies"]:
            for slot in range(page_size):
                for (at, size), (to, _) in zip(self.rows(source, slot), self.rows(target, slot), strict=True):
                    self.memory.write(to, self.memory.read(at, size))
        for position, token in enumerate(tokens, lease["kv_lens"][0] - len(tokens)):
            page = lease["kv_indices"][position // page_size - lease["first_pages"][0]]
            for at, size in self.rows(page, position % page_size):
                self.memory.write(at, np.full(size // 2, token, "<f2").tobytes())

    def append(self, seq, start, tokens, **fields):
        lease = self.lease(seq, start, len(tokens), **fields)
        self.write(lease, tokens)
        self.commit(lease)
        return lease

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()
        if self.memory:
            self.memory.close()
