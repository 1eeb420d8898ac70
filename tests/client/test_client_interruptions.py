"""Timeouts, Ctrl-C, cancellation and signals leave the client and the daemon in agreement."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import attnd
import numpy as np
import pytest
from harness import BINARY, ROOT, eventually

ONE_HEAD = {"dtype": np.float16, "num_kv_heads": 1, "head_dim": 32, "page_size": 4}


def rows(value, count=1):
    return np.full((count, 1, 32), value, np.float16)


def mean_value(cache, sequence, layer=0):
    """With keys of zero, attention is the mean of the values that the daemon holds."""
    return float(cache.paged_attention(sequence, rows(0), layer=layer).o.flat[0])


@pytest.fixture(params=["timeout", "ctrl-c"])
def unanswered(request, relay):
    """A client, and a block whose one request reaches the daemon but gets no reply."""

    @contextlib.contextmanager
    def block():
        relay.script += ["stall" if request.param == "timeout" else "interrupt"]
        with pytest.raises(attnd.ConnectionLost if request.param == "timeout" else KeyboardInterrupt):
            yield

    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    with attnd.Client(relay.address, timeout=1) as client:
        yield client, block
    signal.signal(signal.SIGINT, former)


@pytest.mark.parametrize("then", ["read", "fork", "export", "repeat"])
def test_an_unanswered_write_counts_as_not_made(unanswered, then):
    client, block = unanswered
    with client.create_cache("gqa", 16, **ONE_HEAD) as cache:
        sequence = cache.sequence()
        cache.append(sequence, rows(0, 4), rows(1, 4))
        with block():
            cache.append(sequence, rows(0, 4), rows(9, 4))
        assert (sequence.length, cache.resume(sequence.id).length) == (4, 8)
        if then == "fork":
            sequence = sequence.fork()
        elif then == "export":
            file, sequence = sequence.export_kv(), cache.sequence()
            sequence.import_kv(file)
        elif then == "repeat":
            cache.append(sequence, rows(0, 4), rows(9, 4))
        assert (mean_value(cache, sequence), sequence.length) == ((5, 8) if then == "repeat" else (1, 4))
        assert cache.resume(sequence.id).length == sequence.length


def test_an_unanswered_rewind_truncation_or_import(unanswered):
    client, block = unanswered
    with client.create_cache("gqa", 16, **ONE_HEAD) as cache:
        sequence = cache.sequence()
        cache.append(sequence, rows(0, 8), rows(1, 8))
        file = sequence.export_kv()
        with block():
            sequence.truncate(7)
        assert sequence.length == 7
        with block():
            cache.append(sequence, rows(0, 2), rows(9, 2), start_pos=5)
        assert (sequence.length, mean_value(cache, sequence)) == (5, 1)
        with block():
            sequence.import_kv(file)
        assert cache.append(sequence, rows(0), rows(10)).kv_lens.tolist() == [9] == sequence.lengths


def test_rows_that_cannot_be_cut_off_are_never_read_unawares(unanswered):
    client, block = unanswered
    with client.create_cache("gqa", 16, num_layers=2, **ONE_HEAD) as cache:
        sequence = cache.sequence()
        cache.append(sequence, rows(0, 4), rows(1, 4), layer=0)
        with block():
            cache.append(sequence, rows(0, 4), rows(2, 4), layer=1)
        assert mean_value(cache, sequence, 0) == 1 and sequence.fork().lengths == [4, 4]
        with pytest.raises(attnd.Conflict, match="layer 1 .* reply was lost"):
            mean_value(cache, sequence, 1)
        successor = cache.resume(sequence.id)
        for _ in range(2):
            cache.append(successor, rows(0, 2), rows(4, 2), layer=1)
        assert (mean_value(cache, sequence, 1), sequence.lengths) == (3, [4, 8])


def test_a_refused_rewind_keeps_the_length(client):
    with client.create_cache("gqa", 2, **ONE_HEAD) as cache:
        sequence = cache.sequence()
        cache.append(sequence, rows(0, 8), rows(1, 8))
        with pytest.raises(attnd.OutOfPages) as refusal:
            cache.append(sequence, rows(0, 8), rows(1, 8), start_pos=2)
        assert sequence.length == 8 and not refusal.value.may_have_taken_effect


@pytest.mark.parametrize("three", [3, np.int64(3), np.array(3), 3.0, [3], np.array([3])], ids=repr)
def test_one_number_serves_for_one_sequence(client, three):
    with client.create_cache("gqa", 8, **ONE_HEAD) as cache:
        sequence = cache.sequence()
        cache.append(sequence, rows(0, 5), rows(1, 5))
        reply = cache.append(sequence, rows(0, 3), rows(1, 3), start_pos=three, counts=three)
        assert reply.kv_lens.tolist() == sequence.lengths == [6]
        reply = client.kv_append(cache=cache.name, seq_ids=sequence.id, start_pos=3, k=rows(0), v=rows(0))
        assert reply.kv_lens.tolist() == [4]
        for bad, words in (([1, 2], "2 entries for 1 sequences"), (1.5, "whole numbers")):
            with pytest.raises(attnd.InvalidArgument, match=f"start_pos .*{words}"):
                cache.append(sequence, rows(0), rows(0), start_pos=bad)


def test_a_cancelled_task_stops_and_its_sequence_is_true(client):
    async def decode(cache, sequence):
        for _ in range(100):
            await cache.paged_attention(sequence, rows(0), rows(0), rows(1))

    async def main():
        async with (
            attnd.AsyncClient(client.address) as remote,
            await remote.create_cache("gqa", 512, **ONE_HEAD) as cache,
        ):
            for iterations in range(10, 22):
                sequence = cache.sequence()
                task = asyncio.create_task(decode(cache, sequence))
                for _ in range(iterations):
                    await asyncio.sleep(0)
                    time.sleep(0.001)  # so that the reply is there when the cancellation is
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled()
                fork = await sequence.fork()
                assert not fork.length or fork.length == (await cache.resume(fork.id)).length

    asyncio.run(main())


def test_the_asyncio_client_times_out(relay):
    async def main():
        async with attnd.AsyncClient(relay.address, timeout=0.5) as remote:
            relay.script += ["stall"]
            with pytest.raises(attnd.ConnectionLost, match="timed out"):
                await remote.caches()
            assert await remote.is_live()

    asyncio.run(main())


def program(script):
    """A program, in a session of its own, that launches a daemon `d`."""
    head = "import attnd, os, signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    head += "d = attnd.launch('--device', 'cpu', '--memory-limit', '64M')\n"
    environment = os.environ | {"ATTND_BIN": str(BINARY), "PYTHONPATH": str(ROOT / "clients/python/src")}
    command = [sys.executable, "-u", "-c", head + script]
    return subprocess.Popen(
        command, env=environment, start_new_session=True, stdout=subprocess.PIPE, text=True
    )


def test_a_launched_daemon_outlives_ctrl_c():
    script = "try: os.killpg(0, signal.SIGINT); time.sleep(9)\n"
    with program(script + "except KeyboardInterrupt: time.sleep(0.3); print(d.is_ready())") as process:
        assert process.stdout.read() == "True\n"


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_launched_daemon_ends_with_its_program(number):
    with program("print(d.process.pid, d.address); time.sleep(60)") as process:
        pid, address = process.stdout.readline().split()
        assert is_running(pid)
        process.send_signal(number)
    eventually(lambda: not is_running(pid) and not Path(address.removeprefix("unix:")).parent.exists())
