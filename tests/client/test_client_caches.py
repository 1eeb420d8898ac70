"""Cache and sequence objects, the management routes, and the asyncio client."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import attnd
import formulas
import numpy as np
import pytest
import safetensors.numpy
from harness import BINARY, ROOT
from test_client_ops import assert_close, random, wide

GQA = {"dtype": np.float16, "num_kv_heads": 2, "head_dim": 32, "page_size": 4}


def step(cache, sequence, rows, count, **options):
    """Appends random rows to the sequence and to `rows`, its plain copy, and checks the attention."""
    q, k, v = random(count, 4, 32), random(count, 2, 32), random(count, 2, 32)
    reply = cache.paged_attention(sequence, q, k, v, causal=True, **options)
    rows += zip(k, v, strict=True)
    assert_close(reply.o, formulas.attend(*wide(q, *zip(*rows, strict=True)), causal=True)[0])


def test_a_sequence_knows_its_position_and_frees_itself(client):
    with client.create_cache("gqa", 16, num_layers=2, **GQA) as cache:
        with cache.sequence() as sequence:
            first, second = [], []
            step(cache, sequence, first, 6)
            step(cache, sequence, second, 3, layer=1)
            step(cache, sequence, first, 1)
            del first[5:]
            step(cache, sequence, first, 3, start_pos=[5])
            assert sequence.lengths == cache.resume(sequence.id).lengths == [8, 3]
            assert cache.seq_ids() == [sequence.id]
        assert cache.info()["free_pages"] == 16
    assert cache.name not in [info["name"] for info in client.caches()]


def test_a_batch_of_sequences(client):
    with client.create_cache("mla", 8, dtype="FP16") as cache:
        sequences = [cache.sequence() for _ in range(3)]
        ckv, kpe, q_nope, q_pe = random(8, 512), random(8, 64), random(3, 2, 512), random(3, 2, 64)
        assert cache.append(sequences, ckv[:5], kpe[:5], counts=[2, 0, 3]).kv_lens.tolist() == [2, 0, 3]
        reply = cache.mla(sequences, q_nope, q_pe, ckv[5:], kpe[5:], sm_scale=0.05)
        order = [0, 1, 5, 6, 2, 3, 4, 7]
        inputs = wide(q_nope, q_pe, ckv[order], kpe[order])
        assert_close(reply.o, formulas.mla_batch(*inputs, [0, 1, 2, 3], [0, 3, 4, 8], sm_scale=0.05)[0])
        assert_close(cache.mla(sequences, q_nope, q_pe, sm_scale=0.05).o, wide(reply.o)[0])
        assert [sequence.length for sequence in sequences] == [3, 1, 4]


def test_fork_truncate_export_and_import(client, tmp_path):
    with client.create_cache("gqa", 32, **GQA) as cache:
        parent, rows = cache.sequence(), []
        assert parent.fork().length == 0
        step(cache, parent, rows, 10)
        step(cache, parent.fork(7), rows[:7], 2)
        parent.truncate(9)
        (tmp_path / "kv").write_bytes(parent.export_kv())
        copy = cache.sequence()
        copy.import_kv(tmp_path / "kv")
        step(cache, copy, rows[:9], 1)


def test_a_refusal_names_its_sequences_and_changes_nothing(client):
    with client.create_cache("gqa", 2, **GQA) as cache:
        sequence, rows = cache.sequence(), []
        step(cache, sequence, rows, 3)
        with pytest.raises(attnd.OutOfPages) as refusal:
            step(cache, sequence, rows, 9)
        assert refusal.value.seq_ids == [sequence.id] and refusal.value.status == 507
        successor = cache.resume(sequence.id)
        for _ in range(3):
            step(cache, successor, rows, 1)
        with pytest.raises(attnd.StaleStep):
            step(cache, sequence, rows, 1)
        with pytest.raises(attnd.SequenceNotFound):
            cache.resume(5)


def test_every_error_code_has_an_exception():
    codes = set(re.findall(r'X\(\w+, "(\w+)"\)', (ROOT / "core/include/attnd/base.h").read_text()))
    assert len(codes) > 10 and codes - set(attnd.AttndError._by_code) == {"ok"}


def test_tensor_and_status_routes(client):
    weights = {"a": random(2, 3), "b": np.arange(4)}
    assert len(client.load_safetensors(safetensors.numpy.save(weights))) == 2
    assert np.array_equal(client.get_tensor("b"), weights["b"]) and client.tensor_info("a")["shape"] == [2, 3]
    assert 0.9 < client.get_tensor(client.random_tensor("r", [50, 40], np.float32, seed=3)).std() < 1.1
    client.delete_tensor("a")
    with pytest.raises(attnd.NotFound):
        client.delete_tensor("a")
    assert [tensor["name"] for tensor in client.tensors()] == ["b", "r"]
    assert client.is_live() and client.is_ready("mla") and not client.is_ready("nothing")
    assert all(hasattr(client, op) for op in client.ops()) and len(client.ops()) == 12
    assert (
        client.metadata()["name"] == "attnd"
        and client.metadata("moe")["name"] == client.config("moe")["name"]
    )
    assert client.stats("mla")[0]["name"] == "mla" and "attnd_" in client.metrics()
    assert "/v2/caches" in client.openapi()["paths"] and isinstance(client.trace(1), bytes)


def test_threads_share_a_client(client):
    def generate(_):
        with cache.sequence() as sequence:
            rows = []
            for _ in range(10):
                step(cache, sequence, rows, 1)

    with client.create_cache("gqa", 64, **GQA) as cache, ThreadPoolExecutor(8) as threads:
        list(threads.map(generate, range(16)))
        assert cache.info()["num_sequences"] == 0


def test_asyncio(client):
    async def generate(cache):
        q, k, v = random(9, 4, 32), random(9, 2, 32), random(9, 2, 32)
        async with cache.sequence() as prompt:
            await cache.append(prompt, k[:8], v[:8])
            async with await prompt.fork() as fork:
                reply = await cache.paged_attention(fork, q[8:], k[8:], v[8:])
        assert_close(reply.o, formulas.attend(*wide(q[8:], k, v))[0])

    async def main():
        async with (
            attnd.AsyncClient(client.address) as remote,
            await remote.create_cache("gqa", 64, **GQA) as cache,
        ):
            await asyncio.gather(*(generate(cache) for _ in range(12)))
            assert (await cache.info())["free_pages"] == 64
            large = random(3, 1 << 20)
            assert np.array_equal(await remote.get_tensor(await remote.put_tensor("large", large)), large)
            async with await remote.shared_tensor([4], np.int32):
                assert len(await remote.regions()) == 1
            with pytest.raises(attnd.NotFound):
                await remote.open_cache("nothing")

    asyncio.run(main())


def test_a_launched_daemon_ends_with_its_block_and_explains_a_bad_start():
    with attnd.launch("--device", "cpu", binary=BINARY) as daemon:
        assert daemon.is_ready()
    assert daemon.process.returncode == 0 and not daemon.is_live()
    with pytest.raises(attnd.AttndError, match="--no-such-flag"):
        attnd.launch("--no-such-flag", binary=BINARY)


def test_api_keys_and_early_refusals(tmp_path):
    (tmp_path / "key").write_text("a-long-enough-secret\r\n")
    flags = ["--device", "cpu", "--max-body", "1M", "--api-key-file", tmp_path / "key"]
    with attnd.launch(*flags, binary=BINARY, api_key=(tmp_path / "key").read_text()) as daemon:
        with pytest.raises(attnd.Unauthenticated):
            attnd.Client(daemon.address).caches()
        huge = np.zeros((1 << 17, 1, 64), np.float16)
        with pytest.raises(attnd.TooLarge):
            daemon.prefill(huge, huge, huge)
        assert daemon.caches() == []
