"""What the client does when replies go missing, through a relay that misbehaves on cue."""

import asyncio
import contextlib

import attnd
import numpy as np
import pytest
from test_client_caches import GQA, step
from test_client_ops import random


def test_a_sequence_survives_lost_replies(relay):
    with attnd.Client(relay.address, session="s 1") as client, client.create_cache("gqa", 8, **GQA) as cache:
        sequence, rows = cache.sequence(), []
        relay.script += ["lose", "busy", "lose", "chunk"]
        step(cache, sequence, rows, 5)
        relay.script += ["lose"]
        fork = sequence.fork()
        step(cache, fork, rows, 1)
        assert cache.resume(sequence.id).length == 5 and len(cache.seq_ids()) == 2
        client.put_tensor("t", random(2))
        relay.script += ["lose"]
        client.delete_tensor("t")
    assert all(b"Attnd-Session: s 1\r\n" in head for head in relay.seen)


def test_what_is_unsafe_to_repeat_is_sent_once(relay):
    with attnd.Client(relay.address) as client, client.create_cache("gqa", 8, **GQA) as cache:
        x = client.put_tensor("x", np.ones((1, 16), np.float16))
        rows = random(1, 2, 32)
        for call in (
            lambda: client.kv_append(cache=cache.name, seq_ids=[1], start_pos=[0], k=rows, v=rows),
            lambda: client.grouped_gemm(x, np.ones((1, 16, 16), np.float16), [0, 1], into={"y": x}),
        ):
            relay.script += ["lose"]
            with pytest.raises(attnd.ConnectionLost):
                call()
        assert client.get_tensor(x)[0, 0] == 16


def test_patience_ends(relay):
    relay.script += ["busy"] * 3 + ["stall"]
    with attnd.Client(relay.address, retries=2, timeout=0.3) as client:
        with pytest.raises(attnd.Overloaded, match="503"):
            client.caches()
        with pytest.raises(attnd.ConnectionLost, match="timed out"):
            client.caches()
        assert len(relay.seen) == 4 and client.metadata()["name"] == "attnd"


def test_the_asyncio_client_retries_alike(relay):
    async def main():
        async with attnd.AsyncClient(relay.address, timeout=1) as client:
            relay.script += ["lose", "busy", "chunk", "stall"]
            assert "mla" in await client.ops()
            with contextlib.suppress(
                asyncio.TimeoutError
            ):  # a cancelled call must not leave its reply behind
                await asyncio.wait_for(client.caches(), 0.1)
            assert (await client.metadata())["name"] == "attnd"

    asyncio.run(main())


def test_no_daemon(tmp_path):
    with pytest.raises(attnd.ConnectionLost, match="cannot connect to attnd at unix:"):
        attnd.Client(f"unix:{tmp_path}/none", retries=1).caches()
