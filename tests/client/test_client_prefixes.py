"""Publishing, matching and windows, as the client uses them."""

import asyncio
import re

import attnd
import numpy as np
import pytest
from harness import ROOT
from test_client_interruptions import ONE_HEAD, mean_value, rows

PROMPT = list(range(100, 110))


@pytest.fixture
def cache(client):
    """Has eight rows of 3 published under PROMPT."""
    with client.create_cache("gqa", 8, prefix_cache=True, host_bytes=1 << 20, **ONE_HEAD) as made:
        with made.sequence() as sequence:
            made.append(sequence, rows(0, 10), rows(3, 10))
            assert sequence.publish(PROMPT) == 8
        yield made


def test_a_match_starts_a_sequence_that_can_be_written_and_published_further(cache):
    assert (cache.prefix_cache, cache.host_bytes, cache.disk_bytes, cache.keep_tokens) == (
        True,
        1 << 20,
        0,
        0,
    )
    assert cache.info()["cached_pages"] == 2
    assert [cache.match(tokens) for tokens in (np.array(PROMPT, ">u2"), PROMPT[:7], [], [1] * 8)] == [
        8,
        4,
        0,
        0,
    ]
    hit, miss = cache.sequence(), cache.sequence()
    assert (cache.match(PROMPT, to=hit), cache.match(PROMPT, salt="other", to=miss)) == (8, 0)
    cache.append([hit, miss], rows(0, 8), rows(6, 8), counts=4)
    assert (hit.length, mean_value(cache, hit), miss.length, mean_value(cache, miss)) == (12, 4, 4, 6)
    hit.claim()
    assert (
        hit.publish([-1, 2, 3, 2**31 - 1], start=8) == cache.match([*PROMPT[:8], -1, 2, 3, 2**31 - 1]) == 12
    )
    assert miss.publish(keys=["a"], salt="s") == cache.match(keys=("a", "b"), salt="s") == 4
    with pytest.raises(attnd.AlreadyExists):
        cache.match(PROMPT, to=miss)
    assert miss.length == 4


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({}, "either tokens"),
        ({"tokens": PROMPT, "keys": ["a"]}, "either tokens"),
        ({"keys": "ab"}, "a string for each page"),
        ({"tokens": [PROMPT]}, "one dimension"),
        ({"tokens": [1.5]}, "whole numbers"),
        ({"tokens": [2**32 + 100]}, "INT32"),
    ],
)
def test_a_bad_prompt_is_refused(cache, arguments, cause):
    for call in cache.match, cache.sequence().publish:
        with pytest.raises(attnd.InvalidArgument, match=cause):
            call(**arguments)


def test_a_full_cache_says_how_many_pages_are_missing(cache):
    with pytest.raises(attnd.OutOfPages) as refusal:
        cache.append(cache.sequence(), rows(0, 40), rows(0, 40))
    assert (refusal.value.pages_needed, refusal.value.free_pages) == (10, 8)


def test_a_match_whose_reply_is_lost_can_be_repeated(cache, relay):
    with attnd.Client(relay.address, timeout=0.3) as remote:
        same = remote.open_cache(cache.name)
        retried, repeated = same.sequence(), same.sequence()
        relay.script += ["lose"]
        assert same.match(PROMPT, to=retried) == retried.length == 8
        relay.script += ["stall"]
        with pytest.raises(attnd.ConnectionLost):
            same.match(PROMPT, to=repeated)
        assert repeated.length == 0 and same.match(PROMPT, to=repeated) == 8


def test_the_rows_of_an_unanswered_write_are_not_published(client, relay):
    with (
        attnd.Client(relay.address, timeout=0.3) as remote,
        remote.create_cache("gqa", 8, num_layers=2, **ONE_HEAD) as cache,
    ):
        sequence = cache.sequence()
        cache.append(sequence, rows(0, 8), rows(1, 8), layer=0)
        cache.append(sequence, rows(0, 4), rows(1, 4), layer=1)
        relay.script += ["stall"]
        with pytest.raises(attnd.ConnectionLost):
            cache.append(sequence, rows(0, 4), rows(9, 4), layer=1)
        assert sequence.publish(PROMPT) == 4


def test_the_asyncio_client_publishes_and_matches_a_window(client):
    async def main():
        async with (
            attnd.AsyncClient(client.address) as remote,
            await remote.create_cache("gqa", 8, keep_tokens=4, **ONE_HEAD) as cache,
        ):
            first, second = cache.sequence(), cache.sequence()
            await cache.append(first, rows(0, 10), rows(1, 10))
            assert await first.publish(PROMPT) == await cache.match(PROMPT, to=second) == 8
            assert (await second.refresh())["first_pos"] == 4

    asyncio.run(main())


def test_the_documented_example_runs():
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "prefixes.md").read_text(), re.DOTALL)[0], {})
