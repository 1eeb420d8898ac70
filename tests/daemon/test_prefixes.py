"""Prefixes by content, their tiers, and windows.

Every element of a token's row holds that token, so any wrong row shows."""

import base64
import itertools
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from files import pack, unpack
from frontend import Frontend, local_daemon
from harness import Daemon, FaultyDaemon, Refused, eventually, failed_start, refused

numbers = itertools.count()
GQA = {"kind": "gqa", "datatype": "FP16", "num_kv_heads": 1, "head_dim": 32, "page_size": 4, "num_layers": 2}
PAGE_BYTES = 2 * 4 * 128
DATA = Path(__file__).parent / "data"


class Cache:
    def __init__(self, daemon, name=None, **fields):
        self.daemon, self.name = daemon, name or f"c{next(numbers)}"
        self.path = f"/v2/caches/{self.name}"
        daemon.call("PUT", self.path, GQA | {"num_pages": 16, "prefix_cache": True} | fields)

    def on(self, seq, method="GET", action="", body=b""):
        return self.daemon.call(method, f"{self.path}/sequences/{seq}{action}", body)

    def write(self, seq, start, tokens, layers=(0, 1)):
        rows = np.array(tokens, "<f2")[:, None, None].repeat(32, 2)
        for layer in layers:
            inputs = {"k": rows, "v": rows, "seq_ids": [seq], "start_pos": [start]}
            self.daemon.infer("kv_append", inputs, {"cache": self.name, "layer": layer})

    def mean(self, seq, **parameters):
        inputs = {"q": np.zeros((1, 1, 32), "<f2"), "seq_ids": [seq]}
        return (
            self.daemon.infer("paged_attention", inputs, {"cache": self.name} | parameters)
            .tensors()["o"]
            .flat[0]
        )

    def export(self, seq):
        return self.daemon.send("GET", f"{self.path}/sequences/{seq}/kv").body

    def tokens(self, seq):
        parts = np.array([part.values for part in unpack(self.export(seq))[0].values()])
        assert (parts == parts[:1, :, :, :1]).all()
        return parts[0, :, 0, 0].tolist()

    def publish(self, seq, tokens=None, **fields):
        return self.on(seq, "POST", "/publish", {"tokens": tokens} | fields)["length"]

    def match(self, tokens=None, **fields):
        return self.daemon.call("POST", f"{self.path}/match", {"tokens": tokens} | fields)["length"]

    def store(self, tokens, seq=1, **fields):
        self.write(seq, 0, tokens)
        assert self.publish(seq, tokens, **fields) == len(tokens) // 4 * 4
        self.on(seq, "DELETE")

    def resume(self, tokens, seq=2):
        """Matches, checks the rows and returns their number."""
        if length := self.match(tokens, to=seq):
            assert self.tokens(seq) == tokens[:length]
            self.on(seq, "DELETE")
        return length

    def pages(self):
        found = self.daemon.call("GET", self.path)
        return found["free_pages"], found["cached_pages"]

    def metric(self, name, tier):
        return self.daemon.metrics()[f'attnd_prefix_{name}{{cache="{self.name}",tier="{tier}"}}']

    def settle(self):
        eventually(
            lambda: (
                self.daemon.metrics()["attnd_running_jobs"] + self.daemon.metrics()["attnd_waiting_jobs"] == 0
            )
        )


def prompt(number, length=16):
    return [(37 * number + at) % 2000 for at in range(length)]


# ---- By content ----


def test_a_prefix_outlives_its_sequence_and_equal_pages_are_kept_once(daemon):
    cache = Cache(daemon)
    cache.store(prompt(1, 18))
    assert cache.pages() == (16, 4) and cache.resume(prompt(1, 9) + prompt(2)) == 8
    assert cache.match(prompt(1), salt="tenant") == cache.match(prompt(1)[4:]) == cache.match([], to=9) == 0
    for length in 4, 8, 12, 16:  # each kind of padding
        lines = base64.encodebytes(np.array(prompt(1)[:length], "<i4").tobytes()).decode()
        for text in lines, lines.replace("\n", "\r\n"), lines.replace("\n", ""), lines.rstrip("=\n"):
            assert cache.match(text) == length
    cache.write(3, 0, prompt(1, 21))
    assert cache.publish(3, prompt(1, 99)) == 20 and cache.pages() == (10, 0)
    assert cache.tokens(3) == prompt(1, 21) and daemon.call("GET", f"{cache.path}/sequences")["seq_ids"] == [
        3
    ]


def test_only_pages_written_in_every_layer_are_published_and_they_never_change(daemon):
    cache = Cache(daemon)
    cache.write(1, 0, prompt(1), layers=[0])
    cache.write(1, 0, prompt(1, 10), layers=[1])
    assert cache.publish(1, prompt(1)) == 8
    cache.write(1, 2, [0] * 9)
    assert cache.resume(prompt(1)) == 8


def test_without_prefix_cache_pages_go_with_their_last_sequence(daemon):
    cache = Cache(daemon, prefix_cache=False)
    cache.write(1, 0, prompt(1))
    assert cache.publish(1, prompt(1)) == cache.resume(prompt(1)) == 16
    cache.on(1, "DELETE")
    assert cache.match(prompt(1)) == 0 and cache.pages() == (16, 0)


def test_keys_stand_for_pages_and_a_list_can_go_on_from_start(daemon):
    cache = Cache(daemon)
    cache.write(1, 0, prompt(1))
    assert cache.publish(1, keys=["a", "é"], salt="s") == 8
    with refused(409, "start"):
        cache.publish(1, keys=["d"], start=12)
    assert cache.publish(1, keys=["c", "d"], start=8) == 16
    assert (
        cache.match(keys=["a", "é", "c", "x"], salt="s", to=2) == 12
        and cache.match(keys=["é"], salt="s") == 0
    )
    cache.write(2, 6, [7] * 6)
    with refused(409, "from 4"):
        cache.publish(2, keys=["c"], start=8)
    assert cache.publish(2, keys=["b", "c"], start=4) == cache.match(keys=["a", "b", "c"], salt="s") == 12
    assert cache.publish(1, prompt(1)) == 0, "a page has one key"


def test_a_long_list_is_hashed_like_short_ones(daemon):
    cache, tokens = Cache(daemon, num_pages=6000), prompt(1, 24000)
    cache.write(1, 0, tokens)
    assert cache.publish(1, tokens[:100]) == 100 and cache.publish(1, tokens[100:], start=100) == 24000
    assert cache.resume(tokens) == 24000 and cache.match(tokens[:300]) == 300


def test_ends_go_before_beginnings_and_reused_pages_last_longer(daemon):
    cache = Cache(daemon, num_pages=12)
    cache.store(prompt(0))
    cache.write(5, 0, prompt(1))
    cache.publish(5, prompt(1))
    cache.write(5, 5, [0])  # lets go of the second page before the later ones
    cache.on(5, "DELETE")
    assert cache.match(prompt(0)) == 16
    cache.write(6, 0, [0] * 24)
    assert cache.match(prompt(1)) == 8 and cache.pages() == (6, 6)
    cache.on(6, "DELETE")
    for number in range(2, 5):
        cache.store(prompt(number))
    assert (cache.match(prompt(0)), cache.match(prompt(2))) == (16, 0)
    with refused(507, pages_needed=13, free_pages=12):
        cache.write(7, 0, [0] * 49)


def test_a_list_may_have_a_million_entries_and_a_salt_any_text(daemon):
    cache, tokens = Cache(daemon), prompt(1)
    salt = "," * 70_000 + r"\u0000"
    cache.write(1, 0, tokens)
    cache.publish(1, tokens, salt=salt)
    assert cache.match(tokens + [0] * (2**20 - len(tokens)), salt=salt) == len(tokens)
    with refused(400, "values"):
        cache.match([0] * (2**20 + 9))


def test_bad_requests_name_their_cause(daemon):
    cache = Cache(daemon)
    cache.write(1, 0, prompt(1))
    cache.on(1, "POST", "/claim")
    for status, word, action in [
        (400, "either", lambda: cache.match()),
        (400, "either", lambda: cache.match([1], keys=["a"])),
        (400, "base64", lambda: cache.match("AAA")),
        (400, "base64", lambda: cache.match(7)),
        (400, "base64", lambda: cache.match("AAAAA")),
        (400, "base64", lambda: cache.match("AQAAAAIAAAA=" * 16)),
        (400, "base64", lambda: cache.match("AQAAAA==" * 4 + "AQAAAAIAAAADAAAA")),
        (400, "base64", lambda: cache.match("AAAAA-")),
        (400, "base64", lambda: cache.match("AAAAAAAAAAAAAAAAAAAAAAAAAAAA----")),
        (400, "base64", lambda: cache.match("AAAAé")),
        (400, "tokens", lambda: cache.match([1 << 31])),
        (400, "keys", lambda: cache.match(keys=[1])),
        (400, "multiple", lambda: cache.publish(1, [1], start=3)),
        (404, "sequence", lambda: cache.publish(9, [1])),
        (409, "claimed", lambda: cache.publish(1, prompt(1))),
        (409, "exists", lambda: cache.match(prompt(1), to=1)),
        (400, "prefix_cache", lambda: Cache(daemon, prefix_cache=False, host_bytes=1 << 20)),
        (400, "host_bytes", lambda: Cache(daemon, host_bytes=5)),
        (400, "--spill-dir", lambda: Cache(daemon, disk_bytes=1 << 20)),
        (507, "--host-limit", lambda: Cache(daemon, host_bytes=1 << 50)),
    ]:
        with refused(status, word):
            action()
    assert cache.match(prompt(1)) == 0


def test_the_index_is_saved(tmp_path):
    with Daemon("--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, "c", host_bytes=1 << 20)
        cache.store(prompt(1))
        cache.write(3, 0, prompt(2))
        cache.publish(3, prompt(2, 8))
    with Daemon("--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, "c", host_bytes=1 << 20)
        assert cache.pages() == (12, 4) and cache.publish(3, prompt(2)[8:], start=8) == 16
        cache.on(3, "DELETE")
        cache.write(4, 0, [0] * 64)
        cache.on(4, "DELETE")
        assert cache.resume(prompt(1)) == cache.resume(prompt(2)) == 16


# ---- Tiers ----


def test_evicted_pages_come_back_from_the_host_within_its_limit(daemon):
    cache = Cache(daemon, num_pages=5, host_bytes=24 * PAGE_BYTES + 1)
    for number in range(8):
        cache.store(prompt(number))
    assert [cache.resume(prompt(number)) for number in range(8)] == [0, 0] + [16] * 6
    assert (
        cache.metric("used_bytes", "host") == 24 * PAGE_BYTES
        and cache.metric("hit_tokens_total", "host") > 80
    )
    cache.write(1, 0, [0] * 8)
    with refused(507, code="out_of_pages", pages_needed=4, free_pages=3):
        cache.match(prompt(3), to=2)
    assert cache.match(prompt(3)) == 16


ON_DISK = {"name": "c", "num_pages": 4, "disk_bytes": 1 << 20, "metadata": "a model"}


@pytest.fixture
def spilled(tmp_path):
    with Daemon("--spill-dir", tmp_path) as daemon:
        cache = Cache(daemon, **ON_DISK)
        for number in range(3):
            cache.store(prompt(number))
    return tmp_path


def test_the_disk_outlives_the_daemon_but_not_the_cache(spilled):
    with Daemon("--spill-dir", spilled) as daemon:
        assert "another attnd" in failed_start("--spill-dir", spilled)
        cache = Cache(daemon, **ON_DISK | {"num_pages": 5, "disk_bytes": 2 << 20})
        assert [cache.resume(prompt(number)) for number in range(3)] == [16] * 3
        assert cache.metric("read_bytes_total", "disk") == 12 * PAGE_BYTES
        daemon.call("DELETE", cache.path)
        assert not list(spilled.glob("c.*")) and Cache(daemon, **ON_DISK).match(prompt(0)) == 0


@pytest.mark.parametrize(
    "change", [{"metadata": "another"}, {"datatype": "BF16"}, {"num_layers": 1, "head_dim": 64}]
)
def test_another_model_finds_nothing_on_the_disk(spilled, change):
    with Daemon("--spill-dir", spilled) as daemon:
        assert Cache(daemon, **ON_DISK | change).match(prompt(0)) == 0 and "no pages" in daemon.log()


def test_a_damaged_page_is_a_miss_and_is_written_again(spilled):
    pages = bytearray((spilled / "c.pages").read_bytes())
    pages[pages.index(np.full(32, prompt(1)[9], "<f2").tobytes())] ^= 1
    (spilled / "c.pages").write_bytes(pages)
    with Daemon("--spill-dir", spilled) as daemon:
        cache = Cache(daemon, **ON_DISK)
        assert [cache.resume(prompt(number)) for number in (1, 0, 1, 2)] == [8, 16, 8, 16]
        assert daemon.log().count("checksum") == 1
        cache.store(prompt(1))
    with Daemon("--spill-dir", spilled) as daemon:
        assert Cache(daemon, **ON_DISK).resume(prompt(1)) == 16


def test_a_full_disk_costs_pages_and_one_log_line(tmp_path):
    with Daemon("--spill-dir", tmp_path, prefix=["prlimit", f"--fsize={6 * PAGE_BYTES}"]) as daemon:
        cache = Cache(daemon, **ON_DISK)
        for number in range(6):
            cache.store(prompt(number))
        assert [cache.resume(prompt(number)) for number in range(6)] == [16] * 6
        cache.settle()
        assert daemon.log().count("cannot copy to its disk") == 1


def test_after_a_kill_every_match_has_the_rows_that_were_published(tmp_path):
    """Four clients share prefixes, through tiers that are all too small."""
    config = {"name": "c", "num_pages": 28, "host_bytes": 8 * PAGE_BYTES, "disk_bytes": 100 * PAGE_BYTES}
    lengths, errors = [], []

    def work(cache, seq, rng):
        try:
            while True:
                tokens = prompt(rng.randrange(4), 8) + prompt(rng.randrange(12), rng.randrange(17))
                lengths.append(cache.resume(tokens, seq))
                cache.store(tokens, seq)
        except (AssertionError, Refused) as error:
            errors.append(error)
        except Exception:  # the daemon has died
            pass

    for attempt in range(4):
        with Daemon("--spill-dir", tmp_path) as daemon:
            cache, wanted = Cache(daemon, **config), len(lengths) + 100
            assert attempt == 0 or cache.metric("used_bytes", "disk") > 0
            threads = [
                threading.Thread(target=work, args=(cache, seq, random.Random(9 * attempt + seq)))
                for seq in range(4)
            ]
            for thread in threads:
                thread.start()
            eventually(lambda wanted=wanted: errors or len(lengths) > wanted, 60)
            daemon.process.kill()
            daemon.process.wait()
            for thread in threads:
                thread.join()
        assert not errors
    assert (
        sum(file.stat().st_size for file in tmp_path.iterdir()) <= config["disk_bytes"] and max(lengths) == 24
    )


def test_files_of_earlier_versions_still_open(tmp_path):
    shutil.copy(DATA / "version-2.state", tmp_path / "caches.state")
    for suffix in ("index", "pages"):
        shutil.copy(DATA / f"version-1.{suffix}", tmp_path / f"c.{suffix}")
    with Daemon("--spill-dir", tmp_path, "--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, **ON_DISK)
        assert cache.resume(prompt(0, 8)) == 8 and cache.metric("hit_tokens_total", "disk") == 8
        window = Cache(daemon, "window", keep_tokens=4)
        assert window.on(7) == {
            "id": 7,
            "lengths": [14, 14],
            "steps": [0, 0],
            "num_pages": 2,
            "first_pos": 8,
            "epoch": 1,
        }
        assert window.tokens(7) == prompt(3, 14)[8:] and window.match(prompt(3)) == 12


def test_each_allocation_for_prefixes_may_fail_in_turn(tmp_path):
    flags, failures = ("--device=cpu", "--workers=1", "--memory-limit=64M", f"--spill-dir={tmp_path}"), 0
    for nth in itertools.count(1):
        with FaultyDaemon(*flags, env={"FAIL_ALLOCATION": str(nth)}, wait=False) as daemon:
            if not daemon.wait_until_listening():
                continue
            try:
                cache = Cache(daemon, **ON_DISK)
                cache.store(prompt(nth))
                assert cache.resume(prompt(nth - 1)) in (0, 16)
            except (Refused, ConnectionError) as error:
                assert not isinstance(error, Refused) or error.reply.status == 507, nth
                failures += 1
        if daemon.is_unreached:
            break
    assert failures > 15


# ---- Windows ----


def slide(cache, seq, tokens, step=3):
    for at in range(0, len(tokens), step):
        cache.write(seq, at, tokens[at : at + step])


def test_a_window_frees_pages_and_refuses_what_needs_them(daemon):
    cache = Cache(daemon, num_pages=6, keep_tokens=6)
    slide(cache, 1, list(range(90)))
    assert (cache.on(1)["first_pos"], cache.on(1)["num_pages"], cache.pages()) == (80, 3, (3, 0))
    assert cache.mean(1, window_left=8) == 85
    cache.on(1, "POST", "/fork", {"to": 2, "length": 85})
    cache.write(2, 85, [0])
    assert cache.tokens(2) == [80, 81, 82, 83, 84, 0] and cache.tokens(1) == list(range(80, 90))
    for action in (
        lambda: cache.mean(1),
        lambda: cache.mean(1, window_left=10),
        lambda: cache.write(1, 79, [0]),
        lambda: cache.on(1, "POST", "/truncate", {"length": 79}),
        lambda: cache.on(1, "POST", "/fork", {"to": 3, "length": 79}),
    ):
        with refused(409, "80", code="conflict", seq_ids=[1]):
            action()
    assert cache.on(1, "POST", "/truncate", {"length": 0})["first_pos"] == 0
    cache.on(2, "DELETE")
    assert cache.pages() == (6, 0)


def test_a_window_waits_for_the_slowest_layer(daemon):
    cache = Cache(daemon, keep_tokens=1)
    cache.write(1, 0, range(20))
    cache.write(1, 20, [20], layers=[0])
    assert cache.on(1)["first_pos"] == 0
    cache.write(1, 20, [20], layers=[1])
    assert cache.on(1)["first_pos"] == 16


def test_a_window_is_exported_as_version_2_and_imports_at_any_page_size(daemon):
    cache, other = Cache(daemon, keep_tokens=6), Cache(daemon, keep_tokens=6, page_size=3)
    slide(cache, 1, list(range(90)))
    file = cache.export(1)
    rows, notes = unpack(file)
    assert notes == {"attnd_kv_version": "2", "first_pos": "80"}
    assert other.on(1, "PUT", "/kv", file)["lengths"] == [90, 90] and other.export(1) == file
    assert other.mean(1, window_left=8) == 85
    for first_pos in ("-1", "many", str(1 << 30)):
        with refused(400, "first_pos"):
            other.on(2, "PUT", "/kv", pack(rows, attnd_kv_version="2", first_pos=first_pos))


def test_a_match_in_a_window_needs_only_its_last_tokens(daemon):
    cache, tokens = Cache(daemon, num_pages=5, keep_tokens=6), list(range(90))
    slide(cache, 1, tokens)
    assert cache.publish(1, tokens) == 88
    cache.on(1, "DELETE")
    assert cache.match(tokens[:87]) == 0 and cache.match(tokens, to=2) == 88
    cache.write(2, 88, [88])
    assert cache.tokens(2) == tokens[80:89]


def test_leases_list_freed_pages_as_minus_one():
    with local_daemon() as daemon:
        cache = Cache(daemon, num_pages=4, keep_tokens=4)
        with Frontend(daemon, cache.path) as frontend:
            for at in range(0, 40, 2):
                lease = frontend.append(1, at, [at, at + 1])
            assert lease["kv_indices"][:8] == [-1] * 8 and min(lease["kv_indices"][8:]) >= 0
            assert cache.tokens(1) == list(range(32, 40))
            with refused(409, "32"):
                frontend.lease(1, 30, 1)
            frontend.append(1, 0, [5])
            assert cache.tokens(1) == [5] and cache.pages() == (3, 0)
