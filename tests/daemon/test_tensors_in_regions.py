"""Inference with inputs and outputs in system shared memory."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from harness import Daemon, Refused, refused
from samples import OPS, SMALL_CACHE, as_typed, small_request

REGION_BYTES = 1 << 16


@pytest.fixture(scope="module")
def daemon():
    with Daemon("--allow-shm") as running:
        running.call("PUT", "/v2/caches/small", SMALL_CACHE)
        yield running


@pytest.fixture
def memory(daemon):
    """The bytes of the region "r"."""
    path = Path(f"/dev/shm/attnd-tensors-{os.getpid()}")
    mapped = np.memmap(path, "u1", "w+", shape=REGION_BYTES)
    try:
        daemon.call(
            "POST", "/v2/systemsharedmemory/region/r/register", {"key": path.name, "byte_size": REGION_BYTES}
        )
        yield mapped
        daemon.call("POST", "/v2/systemsharedmemory/unregister")
    finally:
        path.unlink()


def place(offset, size, region="r"):
    names = ("shared_memory_region", "shared_memory_offset", "shared_memory_byte_size")
    return {"parameters": dict(zip(names, (region, offset, size), strict=True))}


def put(memory, offset, value):
    datatype, bits = as_typed(value)
    memory[offset : offset + bits.nbytes] = np.frombuffer(bits.tobytes(), "u1")
    return {"datatype": datatype, "shape": bits.shape} | place(offset, bits.nbytes)


@pytest.mark.parametrize("op", OPS)
def test_any_tensor_may_lie_at_any_offset(daemon, memory, op):
    inputs, parameters = small_request(op)
    direct, offset = daemon.infer(op, inputs, parameters).tensors(), 1
    for name, value in inputs.items():
        inputs[name] = put(memory, offset, value)
        offset += as_typed(value).bits.nbytes
    wanted, outputs = memory.copy(), []
    for name, bits in direct.items():
        outputs.append({"name": name} | place(offset, bits.nbytes + 3))
        put(wanted, offset, ("any", bits))
        offset += bits.nbytes + 3
    assert daemon.infer(op, inputs, parameters, outputs).tensors() == {}
    assert np.array_equal(memory, wanted)


def test_an_output_may_replace_an_input(daemon, memory):
    inputs, parameters = small_request("prefill")
    o = daemon.infer("prefill", inputs, parameters).tensors()["o"]
    inputs["q"] = put(memory, 0, inputs["q"])
    daemon.infer("prefill", inputs, parameters, [{"name": "o"} | place(0, o.nbytes)])
    assert memory[: o.nbytes].tobytes() == o.tobytes()


def test_misplaced_tensors_are_refused_and_nothing_is_written(daemon, memory):
    inputs, parameters = small_request("prefill")
    q, size = put(memory, 0, inputs["q"]), inputs["q"].bits.nbytes
    o, before = {"name": "o"} | place(4096, size), memory.copy()
    for status, words, changed, outputs in (
        (404, "q other", q | place(0, size, "other"), [o]),
        (400, "q shared_memory_byte_size", q | place(0, size - 2), [o]),
        (400, "q", q | place(REGION_BYTES - size + 1, size), [o]),
        (400, "shared_memory_offset", q | place(2**64 - 1, size), [o]),
        (400, "o shared_memory_byte_size", q, [o | place(4096, size - 1)]),
        (400, "o", q, [o | place(REGION_BYTES - size + 1, size)]),
        (400, "lse overlaps", q, [o, {"name": "lse"} | place(4096 + size - 1, size)]),
    ):
        with refused(status, *words.split()):
            daemon.infer("prefill", inputs | {"q": changed}, parameters, outputs)
    with refused(400, "bind"):
        daemon.infer("prefill", inputs, parameters | {"bind.o": "kept"}, [o])
    with refused(400, "trace"):
        daemon.infer("mla", *small_request("mla"), [o | {"name": "trace"}])
    assert np.array_equal(memory, before)


def test_indices_that_change_in_flight_are_used_as_they_were_checked(daemon, memory):
    inputs, parameters = small_request("mla")
    o, stop = daemon.infer("mla", inputs, parameters).tensors()["o"], threading.Event()
    inputs["kv_indices"], outcomes = put(memory, 0, inputs["kv_indices"]), set()

    def flip():
        while not stop.wait(0.0001):
            memory[3] ^= 0x40

    flipper = threading.Thread(target=flip)
    flipper.start()
    try:
        for _ in range(300):
            try:
                outcomes.add(daemon.infer("mla", inputs, parameters).tensors()["o"].tobytes())
            except Refused as refusal:
                refusal.reply.assert_error(400, "kv_indices[0]")
                outcomes.add("refused")
    finally:
        stop.set()
        flipper.join()
    assert outcomes == {o.tobytes(), "refused"}


def test_regions_need_the_flag():
    inputs, parameters = small_request("prefill")
    with Daemon() as daemon, refused(403, "--allow-shm"):
        daemon.infer("prefill", inputs, parameters, [{"name": "o"} | place(0, 4096)])
