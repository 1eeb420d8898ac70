"""The connector's halves against a real daemon, with tensors standing for an engine's cache."""

import os
import random
import signal
import threading
import time
from types import SimpleNamespace

import attnd
import pytest
import torch
from attnd.vllm._connector import identity, store
from attnd.vllm._connector.plan import Plan, Transfer
from attnd.vllm._connector.scheduler import Scheduler
from attnd.vllm._connector.settings import Settings
from attnd.vllm._connector.store import Blocks, Shard, Store
from attnd.vllm._connector.worker import Worker, _Copier
from harness import ARGS, BINARY, eventually

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BLOCK_SIZE, NUM_BLOCKS = 16, 64
SETTINGS = Settings(host_gib=1 / 16, timeout_s=5)


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(store, "SEGMENT_TOKENS", 4 * BLOCK_SIZE)


@pytest.fixture
def daemon():
    with attnd.launch(*ARGS, binary=BINARY) as running:
        yield running


def engine(seed):
    """Layers of three shapes, types and orders in memory, whose bits include NaNs."""
    torch.manual_seed(seed)

    def bits(*shape):
        return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)

    layers = [
        bits(NUM_BLOCKS, BLOCK_SIZE, 3, 256).view(torch.float16).transpose(1, 2),
        bits(NUM_BLOCKS, 2, 1, BLOCK_SIZE, 1152).view(torch.bfloat16)[:, 1],
        bits(5, NUM_BLOCKS, BLOCK_SIZE, 264).transpose(0, 1),
    ]
    return SimpleNamespace(layers=layers, blocks=Blocks(layers))


def contents(engine, blocks):
    return torch.cat([layer.view(torch.uint8)[blocks].flatten(1) for layer in engine.layers], 1)


def shard_of(daemon, salt="model"):
    return Shard(daemon.address, BLOCK_SIZE, engine(0).blocks.block_bytes, salt)


def keys_of(name, count):
    return [f"{name}{index}" for index in range(count)]


def always(_):
    return True


def test_any_part_of_a_prompt_comes_back_exactly_through_a_smaller_pool(daemon):
    rng, source = random.Random(0), engine(1)
    link, keys, blocks = (
        Store(shard_of(daemon), SETTINGS),
        keys_of("a", 39),
        rng.sample(range(NUM_BLOCKS), 39),
    )
    for count in (2, 7, 7, 39):
        link.save(keys[:count], "", blocks[:count], source.blocks, always)
        assert link.lookup(keys, "", 0) == count
    (cache,) = daemon.caches()
    assert cache["num_pages"] == 16 and cache["num_sequences"] == 0

    for seed in range(2, 12):
        first, end = sorted(rng.sample(range(40), 2))
        target, ids = engine(seed), rng.sample(range(NUM_BLOCKS), end)
        assert link.lookup(keys[:end], "", first) == end
        assert link.load(keys[:end], "", first, ids, target.blocks)
        assert torch.equal(contents(target, ids[first:]), contents(source, blocks[first:end]))
        others = sorted(set(range(NUM_BLOCKS)) - set(ids[first:]))
        assert torch.equal(contents(target, others), contents(engine(seed), others))


def test_other_models_and_salts_find_nothing(daemon):
    keys, source = keys_of("a", 3), engine(1)
    link, other = (
        Store(shard_of(daemon), SETTINGS),
        Store(shard_of(daemon, "other"), Settings(host_gib=1 / 8)),
    )
    link.save(keys, "", [1, 2, 3], source.blocks, always)
    assert (link.lookup(keys, "", 0), link.lookup(keys, "x", 0), other.lookup(keys, "", 0)) == (3, 0, 0)
    assert not other.load(keys, "", 0, [1, 2, 3], source.blocks)
    other.save(keys, "", [4, 5, 6], source.blocks, always)
    assert other.lookup(keys, "", 0) == 3 and len(daemon.caches()) == 1


def test_a_block_that_is_handed_out_during_its_save_is_not_published(daemon):
    source, keys = engine(1), keys_of("a", 10)
    worker, copy = Worker(shard_of(daemon), SETTINGS, source.blocks), source.blocks.copy
    is_copying, may_go_on = threading.Event(), threading.Event()

    def slow_copy(*arguments):
        is_copying.set()
        may_go_on.wait(30)
        copy(*arguments)

    source.blocks.copy = slow_copy
    plan = Plan(saves=[Transfer("r", keys, list(range(10)))], overwritten=list(range(10)))
    worker.begin_step(plan)
    worker.start_saves(plan)
    assert is_copying.wait(30)
    worker.begin_step(Plan(overwritten=[6, 20]))
    may_go_on.set()
    worker.close()
    assert Store(shard_of(daemon), SETTINGS).lookup(keys, "", 0) == 4


@pytest.mark.skipif(DEVICE == "cuda", reason="it stands in for a second GPU")
def test_a_copying_thread_stays_on_its_workers_gpu(monkeypatch):
    gpu, seen = torch.device("cuda", 1), []
    stream = SimpleNamespace(device=gpu, record_event=lambda: "launched", wait_event=seen.append)
    for name in "Stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, lambda _: stream)
    for name in "set_device", "set_stream":
        monkeypatch.setattr(torch.cuda, name, seen.append)
    copier = _Copier("test", None, gpu)
    for _ in range(2):
        copier.submit(seen.append, "copy").result()
    assert seen == [gpu, stream, *2 * ["launched", "copy"]]


def test_a_daemon_that_comes_late_or_again_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PAUSE_S", 0)
    warnings = []
    monkeypatch.setattr(store.logger, "warning", lambda *parts: warnings.append(parts))
    address, source, keys = f"unix:{tmp_path}/s", engine(1), keys_of("a", 5)
    link = Store(shard_of(SimpleNamespace(address=address)), SETTINGS)
    flags = ["--listen", address, "--allow-shm", "--spill-dir", tmp_path / "spill"]
    for _ in range(2):
        warnings.clear()
        link.save(keys, "", [0, 1, 2, 3, 4], source.blocks, always)
        assert not link.load(keys, "", 0, [5, 6, 7, 8, 9], source.blocks) and link.lookup(keys, "", 0) == 0
        assert len(warnings) == 1
        with attnd.launch(*ARGS, *flags, binary=BINARY) as daemon:
            link.save(keys, "", [0, 1, 2, 3, 4], source.blocks, always)
            assert link.load(keys, "", 0, [5, 6, 7, 8, 9], source.blocks)
            daemon.process.kill()
            daemon.process.wait()


def request(name, num_blocks, **changes):
    fields = {
        "request_id": name,
        "block_hashes": [bytes([index]) for index in range(num_blocks)],
        "get_max_cache_hit_length": lambda: num_blocks * BLOCK_SIZE - 1,
        "num_preemptions": 0,
        "lora_request": None,
        "mm_features": [],
    }
    return SimpleNamespace(**fields | changes)


def answer(scheduler, request, num_computed=0):
    eventually(lambda: scheduler.count_loadable(request, num_computed) is not None)
    return scheduler.count_loadable(request, num_computed)


def test_the_scheduler_offers_what_every_worker_has(daemon):
    shards, source = [shard_of(daemon, rank) for rank in "01"], engine(1)
    for shard, count in zip(shards, (9, 7), strict=True):
        keys = [f"{index:02x}" for index in range(count)]
        Store(shard, SETTINGS).save(keys, "", list(range(count)), source.blocks, always)
    scheduler = Scheduler(SETTINGS, BLOCK_SIZE, loads=True, saves=True)
    scheduler.connect(shards)
    assert answer(scheduler, request("long", 12), 2 * BLOCK_SIZE) == 5 * BLOCK_SIZE
    assert answer(scheduler, request("whole", 3)) == 2 * BLOCK_SIZE  # the last token is always computed
    assert answer(scheduler, request("adapter", 12, lora_request="a")) == 0
    assert answer(scheduler, request("image", 12, mm_features=["a"])) == 0
    scheduler.forget_all()
    assert answer(scheduler, request("long", 12)) == 0
    scheduler.close()


def test_a_stopped_daemon_holds_up_no_step(daemon):
    scheduler = Scheduler(Settings(timeout_s=2), BLOCK_SIZE, loads=True, saves=True)
    scheduler.connect([shard_of(daemon)])
    requests = [request(str(index), 3) for index in range(200)]
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        assert {scheduler.count_loadable(each, 0) for each in requests} == {None}
        assert time.monotonic() - began < 0.9
        assert {answer(scheduler, each) for each in requests} == {0}
        assert time.monotonic() - began < 10
    finally:
        daemon.process.send_signal(signal.SIGCONT)
        scheduler.close()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"host_gb": 1}, "no setting 'host_gb'; it has .*host_gib"),
        ({"host_gib": "8GiB"}, "host_gib is '8GiB'; use a number"),
        ({"disk_gib": -1}, "disk_gib is -1"),
        ({"device_gib": float("nan")}, "device_gib is nan"),
        ({"timeout_s": 0}, "timeout_s is 0"),
        ({"identity": 3}, "identity is 3"),
        ({"address": "127.0.0.1:8000"}, "unix:PATH"),
        ({"address": ["unix:a"]}, "1 entries for 2 workers"),
    ],
)
def test_a_wrong_setting_is_named(given, message, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", " unix:a\r")
    assert Settings.read({}, 2).address == ["unix:a", "unix:a"]
    with pytest.raises(ValueError, match=message):
        Settings.read(given, 2)


def test_weights_that_are_replaced_under_the_same_name_size_and_date_are_another_model(tmp_path):
    def digest(name="", kv_dtype="auto", **factors):
        model = SimpleNamespace(model_weights="", model=str(tmp_path), compile_factors=factors.copy)
        config = SimpleNamespace(
            model_config=model,
            speculative_config=None,
            load_config=SimpleNamespace(load_format="auto", download_dir=None),
            cache_config=SimpleNamespace(cache_dtype=kv_dtype),
        )
        return identity.digest(config, name, None)

    with pytest.raises(ValueError, match="set identity"):
        digest()
    assert digest("a") == digest("a") != digest("b")
    assert digest("a", mm_enable_mm_embeds=True) == digest("a", mm_enable_mm_embeds=False)  # by kv_role
    assert digest("a", max_model_len=1) != digest("a", max_model_len=2)
    digests = set()
    for content in (b"one", b"two"):
        time.sleep(0.02)  # a tick of the file system's clock
        (tmp_path / "model.safetensors").write_bytes(content)
        os.utime(tmp_path / "model.safetensors", (0, 0))
        digests |= {digest(), digest(kv_dtype="fp8")}
        (tmp_path / "README.md").write_bytes(content)
        assert digest() in digests
    assert len(digests) == 4
