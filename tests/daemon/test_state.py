"""--state-dir: a start finds a whole, current state, or says that it has none."""

import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from files import pack, unpack
from filled import GQA, MLA, Cache
from harness import Daemon, Refused, eventually, failed_start, refused
from samples import normal, rng, typed

NO_STATE = "no saved state"
RELEASED = Path(__file__).parent / "data" / "version-1.state"


def everything(daemon):
    """All that a client can see of the caches."""
    seen = {}
    for cache in daemon.call("GET", "/v2/caches")["caches"]:
        path = f"/v2/caches/{cache['name']}/sequences"
        seen[cache["name"]] = cache | {
            seq: (daemon.call("GET", f"{path}/{seq}"), daemon.send("GET", f"{path}/{seq}/kv").body)
            for seq in daemon.call("GET", path)["seq_ids"]
        }
    return seen


def crash(daemon):
    daemon.process.kill()
    daemon.process.wait()


@pytest.fixture
def saved(tmp_path):
    """A cache whose sequence 1 has six tokens, in a state that was just saved in tmp_path."""
    with Daemon("--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, GQA)
        cache.append(1, cache.rows(6))
    return cache


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_caches_come_back_as_they_were_and_tensors_do_not(tmp_path):
    folder = tmp_path / "new"
    with Daemon("--state-dir", folder) as daemon:
        assert NO_STATE in daemon.log()
        Cache(daemon, MLA, ttl_s=3600.5, metadata="modèle 7")
        fp8 = Cache(daemon, GQA, datatype="FP8_E4M3", num_layers=2, k_scale=[0.1, 0.3], v_scale=2)
        large = Cache(daemon, MLA, num_pages=12000, page_size=1)
        for seq in (5, 2**53 - 1, 0, 9):
            fp8.append(seq, fp8.rows(seq % 10 + 3, 2), steps=[seq])
            large.append(seq, large.rows(2500))
        daemon.call("DELETE", f"{fp8.path}/sequences/5")
        daemon.call("POST", f"{fp8.path}/sequences/9/truncate", {"length": 0})
        daemon.call("POST", f"{fp8.path}/sequences/0/claim")
        daemon.put_tensor("weight", np.ones(4, "<f4"))
        before = everything(daemon)
    assert [file.stat().st_mode & 0o077 for file in (folder, *folder.iterdir())] == [0, 0]
    with Daemon("--state-dir", folder) as daemon:
        assert everything(daemon) == before and daemon.call("GET", "/v2/tensors") == {"tensors": []}


def test_a_full_cache_of_forks_fits_again_and_still_copies_on_write(tmp_path):
    with Daemon("--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, GQA, num_pages=10)
        cache.append(50, cache.rows(38))
        for fork in range(30):
            daemon.call("POST", f"{cache.path}/sequences/50/fork", {"to": fork, "length": fork + 1})
        before = everything(daemon)
    with Daemon("--state-dir", tmp_path) as cache.daemon:
        assert everything(cache.daemon) == before and cache.free_pages() == 0
        cache.daemon.call("DELETE", f"{cache.path}/sequences/50")
        cache.append(5, cache.rows(1), start=6)
        assert cache.free_pages() == 1 and cache.export(29) == before[cache.name][29][1]


WRITES = {
    "append": lambda cache: cache.append(1, cache.rows(1), start=6),
    "rewind": lambda cache: cache.append(1, cache.rows(1), start=5),
    "import": lambda cache: cache.load(1, pack(cache.rows(2))),
    "fork": lambda cache: cache.daemon.call("POST", f"{cache.path}/sequences/1/fork", {"to": 2}),
    "truncate": lambda cache: cache.daemon.call("POST", f"{cache.path}/sequences/1/truncate", {"length": 1}),
    "claim": lambda cache: cache.daemon.call("POST", f"{cache.path}/sequences/1/claim"),
    "metadata": lambda cache: cache.daemon.call("PUT", cache.path, cache.config | {"metadata": "new"}),
    "delete-sequence": lambda cache: cache.daemon.call("DELETE", f"{cache.path}/sequences/1"),
    "delete-cache": lambda cache: cache.daemon.call("DELETE", cache.path),
    "create-cache": lambda cache: Cache(cache.daemon, MLA),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_crash_after_any_write_brings_nothing_stale_back(tmp_path, saved, write):
    with Daemon("--state-dir", tmp_path) as saved.daemon:
        WRITES[write](saved)
        crash(saved.daemon)
    with Daemon("--state-dir", tmp_path) as daemon:
        assert NO_STATE in daemon.log() and everything(daemon) == {}


REFUSED = {
    "gap": lambda cache: cache.append(1, cache.rows(1), start=7),
    "full": lambda cache: cache.append(1, cache.rows(300), start=6),
    "import": lambda cache: cache.load(1, b"not a file"),
    "fork": lambda cache: cache.daemon.call("POST", f"{cache.path}/sequences/1/fork", {"to": 1}),
    "truncate": lambda cache: cache.daemon.call("POST", f"{cache.path}/sequences/1/truncate", {"length": 9}),
    "delete-sequence": lambda cache: cache.daemon.call("DELETE", f"{cache.path}/sequences/2"),
    "delete-cache": lambda cache: cache.daemon.call("DELETE", "/v2/caches/unknown"),
    "create-cache": lambda cache: cache.daemon.call("PUT", cache.path, MLA | {"num_pages": 3}),
}


def test_the_state_outlives_a_crash_after_refused_writes(tmp_path, saved):
    with Daemon("--state-dir", tmp_path) as saved.daemon:
        before = everything(saved.daemon)
        for name, write in REFUSED.items():
            with pytest.raises(Refused):
                write(saved)
            assert (tmp_path / "caches.state").exists(), name
        crash(saved.daemon)
    with Daemon("--state-dir", tmp_path) as daemon:
        assert everything(daemon) == before


def test_a_state_that_cannot_be_removed_refuses_changes_until_it_can(tmp_path, saved):
    state = tmp_path / "caches.state"
    with Daemon("--state-dir", tmp_path) as saved.daemon:
        before = everything(saved.daemon)
        state.unlink()
        state.mkdir()
        for write in WRITES.values():
            with refused(500, "saved state", code="io_error"):
                write(saved)
        assert everything(saved.daemon) == before
        state.rmdir()
        WRITES["append"](saved)


def test_the_file_is_as_large_as_documented(tmp_path):
    with Daemon("--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, MLA, num_pages=500, page_size=2, num_layers=3)
        cache.append(0, cache.rows(400, 400, 400))
        for fork in range(1, 100):
            daemon.call("POST", f"{cache.path}/sequences/0/fork", {"to": fork})
    documented = 200 * 2 * 3 * 1152 + 100 * (76 + 3 * 24 + 200 * 4)
    assert 0.99 * documented < (tmp_path / "caches.state").stat().st_size < documented + 1000


def test_an_expiry_is_a_write(tmp_path):
    with Daemon("--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, GQA, ttl_s=1)
        cache.append(1, cache.rows(6))
    with Daemon("--state-dir", tmp_path) as cache.daemon:
        eventually(lambda: cache.free_pages() == 64)
    with Daemon("--state-dir", tmp_path) as cache.daemon:
        assert cache.free_pages() == 64


def test_the_state_outlives_a_crash_after_reads(tmp_path, saved):
    with Daemon("--state-dir", tmp_path) as saved.daemon:
        before = everything(saved.daemon)
        query = {"q": normal(1, 3, 80, datatype="FP16"), "seq_ids": [1]}
        saved.daemon.infer("paged_attention", query, {"cache": saved.name})
        saved.daemon.call("PUT", saved.path, saved.config)
        crash(saved.daemon)
    with Daemon("--state-dir", tmp_path) as daemon:
        assert everything(daemon) == before


def test_a_kill_at_any_moment_of_a_save_leaves_all_or_nothing(tmp_path):
    config, save_s, outcomes = MLA | {"num_pages": 200, "page_size": 256}, None, []
    rows = {
        "layers.0.ckv": typed(np.ones((20000, 512)), "FP16"),
        "layers.0.kpe": normal(20000, 64, datatype="FP16"),
    }
    for attempt in range(13):
        rows["layers.0.ckv"].bits[:, 0] = attempt
        file = pack(rows)
        with Daemon("--state-dir", tmp_path) as daemon:
            daemon.call("PUT", "/v2/caches/kv", config)
            daemon.send("PUT", "/v2/caches/kv/sequences/1/kv", file)
            daemon.process.terminate()
            while daemon.process.poll() is None and not (tmp_path / "caches.partial").exists():
                time.sleep(0.0002)
            began = time.monotonic()
            if save_s is None:
                assert daemon.process.wait() == 0
                save_s = time.monotonic() - began
            else:
                time.sleep(rng.uniform(0, save_s) * (attempt % 3))
                crash(daemon)
        with Daemon("--state-dir", tmp_path) as daemon:
            outcomes.append(NO_STATE not in daemon.log())
            if outcomes[-1]:
                assert pack(unpack(daemon.send("GET", "/v2/caches/kv/sequences/1/kv").body)[0]) == file
            else:
                assert everything(daemon) == {} and list(tmp_path.iterdir()) == []
            crash(daemon)
    assert set(outcomes) == {True, False}


def test_a_second_signal_does_not_cut_the_save_short(tmp_path):
    with Daemon("--state-dir", tmp_path) as daemon:
        cache = Cache(daemon, MLA, num_pages=100, page_size=256)
        cache.append(1, cache.rows(5000))
        daemon.process.terminate()
        while "saved" not in daemon.log().replace(NO_STATE, "") and daemon.process.poll() is None:
            daemon.process.send_signal(signal.SIGINT)
            time.sleep(0.001)
        daemon.process.wait()
    with Daemon("--state-dir", tmp_path) as cache.daemon:
        assert cache.free_pages() == 80


@pytest.mark.parametrize("room_bytes", [4096, 20000])
def test_a_full_disk_fails_the_stop_and_leaves_no_state(tmp_path, saved, room_bytes):
    with Daemon("--state-dir", tmp_path, prefix=["prlimit", f"--fsize={room_bytes}"]) as saved.daemon:
        saved.append(1, saved.rows(18), start=6)
        assert saved.daemon.stop() == 1 and f"cannot write {tmp_path}/" in saved.daemon.log()
    assert list(tmp_path.iterdir()) == []
    with Daemon("--state-dir", tmp_path) as daemon:
        assert NO_STATE in daemon.log()


def test_a_damaged_state_stops_the_start_and_is_left_alone(tmp_path, saved):
    path = tmp_path / "caches.state"
    whole = path.read_bytes()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]

    places = [0, 8, 20, 50, 80, 125, 165, 185, len(whole) // 2, len(whole) - 1]
    for damaged in [b"", whole[:100], whole[:-1], whole + b"\0", *map(flipped, places)]:
        path.write_bytes(damaged)
        log = failed_start("--state-dir", tmp_path)
        assert str(path) in log and "it is damaged" in log and path.read_bytes() == damaged


def test_a_newer_state_stops_the_start_and_is_left_alone(tmp_path):
    path, preamble = tmp_path / "caches.state", b"attnd-kv" + (3).to_bytes(8, "little")
    newer = preamble + crc32c(preamble).to_bytes(4, "little") + b"whatever comes next"
    path.write_bytes(newer)
    log = failed_start("--state-dir", tmp_path)
    assert str(path) in log and "version 3" in log and path.read_bytes() == newer


def test_a_state_beyond_the_memory_limit_is_kept_for_a_later_start(tmp_path):
    with Daemon("--state-dir", tmp_path, "--memory-limit", "4G") as daemon:
        cache = Cache(daemon, MLA, num_pages=5000, page_size=256)
    assert "--memory-limit" in failed_start("--state-dir", tmp_path, "--memory-limit", "1G")
    with Daemon("--state-dir", tmp_path, "--memory-limit", "4G") as cache.daemon:
        assert cache.free_pages() == 5000


def test_a_folder_serves_one_daemon_at_a_time(tmp_path):
    with Daemon("--state-dir", tmp_path):
        assert "another attnd" in failed_start("--state-dir", tmp_path)


def test_an_unusable_folder_shows_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        assert str(path) in failed_start("--state-dir", path)


def released_rows(tokens, *shape):
    return (np.arange(tokens * np.prod(shape)) % 13 - 6).reshape(tokens, *shape)


def test_a_state_of_the_first_release_still_opens(tmp_path):
    shutil.copy(RELEASED, tmp_path / "caches.state")
    with Daemon("--state-dir", tmp_path) as daemon:
        seen = everything(daemon)
    latent, fp8 = seen["latent"], seen["fp8"]
    assert (latent["datatype"], latent["ttl_s"], latent["free_pages"]) == ("BF16", 86400, 2)
    assert (fp8["k_scale"], fp8["v_scale"], fp8["free_pages"]) == ([0.5, 0.25], 2, 5)
    assert fp8[7][0] == {"id": 7, "lengths": [5, 3], "steps": [11, 12], "num_pages": 3, "epoch": 0}
    assert fp8[2**53 - 1][0]["lengths"] == [4, 3]
    rows = unpack(latent[0][1])[0]
    assert np.array_equal(rows["layers.0.ckv"].values, released_rows(2, 512))
    assert np.array_equal(rows["layers.0.kpe"].values, released_rows(2, 64))
    for seq, length in ((7, 5), (2**53 - 1, 4)):
        rows = unpack(fp8[seq][1])[0]
        assert np.array_equal(rows["layers.0.k"].values * 0.5, released_rows(length, 1, 32))
        assert np.array_equal(rows["layers.1.v"].values * 2, -released_rows(3, 1, 32))
