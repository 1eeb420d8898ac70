"""Frontends that lease, claim, fork and leave at random, on one small cache and several loops."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from files import unpack
from frontend import Frontend, local_daemon
from harness import eventually, refused
from tokens import create_cache

pytestmark = pytest.mark.concurrent

NUM_FRONTENDS, NUM_STEPS, NUM_PAGES, LONGEST = 4, 40, 64, 12


def assert_holds(daemon, path, tokens):
    for rows in unpack(daemon.send("GET", f"{path}/kv").body)[0].values():
        assert rows.values.min(1).tolist() == rows.values.max(1).tolist() == tokens


def take_random_steps(daemon, cache, seq):
    """Every token is a number that only this sequence has, so a page that two hold at once shows."""
    rng, path = random.Random(seq), f"{cache}/sequences/{seq}"
    tokens, epoch = [100 * seq], 0
    with Frontend(daemon, cache) as frontend:
        frontend.append(seq, 0, tokens)
    for _ in range(NUM_STEPS):
        start = rng.randint(1, min(len(tokens), LONGEST))
        new = [100 * seq + rng.randrange(100) for _ in range(rng.randint(1, 6))]
        daemon.call("POST", f"{path}/fork", {"to": seq + NUM_FRONTENDS})
        forked, tokens = tokens, tokens[:start]
        with Frontend(daemon, cache) as frontend:
            lease = frontend.lease(seq, start, len(new), epochs=[epoch])
            ending = rng.choice(["commit", "abort", "leave", "stall"])
            if ending == "stall":
                epoch = daemon.call("POST", f"{path}/claim")["epoch"]
                with Frontend(daemon, cache) as successor:
                    successor.append(seq, start, new, epochs=[epoch])
                frontend.write(lease, [-1] * len(new))
                with refused(409, code="fenced"):
                    frontend.commit(lease)
            else:
                frontend.write(lease, new)
            if ending == "commit":
                frontend.commit(lease)
            elif ending == "abort":
                frontend.abort(lease)
        tokens = tokens + new if ending in ("commit", "stall") else tokens
        eventually(lambda: daemon.request("GET", f"{path}/kv").status == 200)
        assert_holds(daemon, path, tokens)
        assert_holds(daemon, f"{cache}/sequences/{seq + NUM_FRONTENDS}", forked)
        daemon.call("DELETE", f"{cache}/sequences/{seq + NUM_FRONTENDS}")
    daemon.call("DELETE", path)


def test_no_page_is_lost_or_handed_out_twice():
    with local_daemon("--loops", 3, "--poll-us", 0) as daemon, ThreadPoolExecutor(NUM_FRONTENDS) as pool:
        cache = create_cache(daemon, "c", num_pages=NUM_PAGES, num_layers=2)
        list(pool.map(lambda seq: take_random_steps(daemon, cache, seq), range(NUM_FRONTENDS)))
        eventually(lambda: daemon.call("GET", cache)["free_pages"] == NUM_PAGES)
        eventually(lambda: daemon.metrics()["attnd_sequence_memory_used_bytes"] == 0)
