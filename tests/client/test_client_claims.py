"""Claims and metadata, as the client uses them."""

import asyncio

import attnd
import pytest
from test_client_interruptions import ONE_HEAD, mean_value, rows


def test_a_claim_shuts_out_every_change_of_the_old_writer(client):
    with client.create_cache("gqa", 8, **ONE_HEAD) as cache:
        with cache.sequence() as old:
            cache.append(old, rows(0, 4), rows(1, 4))
            file = old.export_kv()
            successor = cache.resume(old.id, claim=True)
            cache.append(successor, rows(0, 4), rows(3, 4))
            old.refresh()
            for change in (
                lambda: cache.append(old, rows(0), rows(9), start_pos=2),
                lambda: old.truncate(1),
                lambda: old.import_kv(file),
                old.delete,
            ):
                with pytest.raises(attnd.Fenced):
                    change()
        assert (successor.epoch, mean_value(cache, successor)) == (1, 2)
        fork = successor.fork()
        cache.append([fork, successor], rows(0, 2), rows(2, 2))
        old.claim()
        assert (fork.epoch, old.epoch, old.length) == (0, 2, 9)


def test_resuming_without_a_claim_hands_a_sequence_back_and_forth(client):
    with client.create_cache("gqa", 8, **ONE_HEAD) as cache:
        first = cache.sequence()
        cache.append(first, rows(0), rows(1))
        first.claim()
        cache.append(cache.resume(first.id), rows(0), rows(1))
        first.refresh()
        assert cache.append(first, rows(0), rows(1)).kv_lens.tolist() == [3]


def test_the_asyncio_client_claims(client):
    async def main():
        async with (
            attnd.AsyncClient(client.address) as remote,
            await remote.create_cache("gqa", 8, **ONE_HEAD) as cache,
        ):
            async with cache.sequence() as old:
                await cache.append(old, rows(0), rows(1))
                assert (await cache.resume(old.id, claim=True)).epoch == 1
            assert await cache.seq_ids() == [old.id]

    asyncio.run(main())


def test_metadata_keeps_another_model_out(client):
    with client.create_cache("gqa", 8, name="owned", metadata='model "α"', **ONE_HEAD):
        assert client.create_cache("gqa", 8, name="owned", **ONE_HEAD).metadata == 'model "α"'
        with pytest.raises(attnd.Conflict, match="metadata"):
            client.create_cache("gqa", 8, name="owned", metadata="another", **ONE_HEAD)
