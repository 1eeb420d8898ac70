"""The routes of caches and their sequences."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, Daemon, FaultyDaemon, eventually, frame, refused
from tokens import create_cache, framed_step, mean_in, run_step

MLA = {"kind": "mla", "datatype": "BF16", "num_pages": 8, "page_size": 16}
FP8 = MLA | {"kind": "gqa", "datatype": "FP8_E4M3", "num_kv_heads": 2, "head_dim": 64, "num_layers": 2}
LAST_ID = 2**53 - 1


@pytest.mark.parametrize("config", [MLA, MLA | {"ttl_s": 0.1}, FP8 | {"k_scale": 0.3, "v_scale": [0.1, 7]}])
def test_a_cache_is_described_as_it_was_created(daemon, config):
    created = daemon.call("PUT", "/v2/caches/described", config)
    assert created.items() >= (config | {"name": "described", "free_pages": 8, "num_sequences": 0}).items()
    assert created == daemon.call("GET", "/v2/caches/described")
    assert created in daemon.call("GET", "/v2/caches")["caches"]
    daemon.call("DELETE", "/v2/caches/described")
    for method in ("GET", "DELETE"):
        with refused(404, "described", code="not_found"):
            daemon.call(method, "/v2/caches/described")


def test_creating_a_cache_again_changes_nothing(daemon):
    create_cache(daemon, "again")
    run_step(daemon, "again", 1, 0, [5])
    create_cache(daemon, "again", num_pages=16.0, num_layers="1", ttl_s=None)
    for field, value in ("num_pages", 17), ("prefix_cache", True), ("ttl_s", 5), ("latent_dim", 256):
        with refused(409, "again", f"its {field} differs", code="conflict"):
            create_cache(daemon, "again", **{field: value})
    assert run_step(daemon, "again", 1) == 5


@pytest.mark.concurrent
def test_frontends_may_race_to_create_a_cache_that_fits_only_once():
    with Daemon("--memory-limit", "256MiB") as daemon, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: create_cache(daemon, "shared", num_pages=30000), range(8)))
        assert len(daemon.call("GET", "/v2/caches")["caches"]) == 1


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({}, "kind"),
        (MLA | {"kind": "mha"}, "mha"),
        (MLA | {"pages": 1}, "pages"),
        (MLA | {"head_dim": 64}, "head_dim"),
        (MLA | {"datatype": "FP32"}, "datatype"),
        (MLA | {"datatype": 16}, "datatype"),
        (MLA | {"num_pages": 0}, "num_pages"),
        (MLA | {"num_pages": 1.5}, "1.5"),
        (MLA | {"num_pages": 2**32 + 8}, "4294967304"),
        (MLA | {"page_size": 0}, "page_size"),
        (MLA | {"page_size": 4097}, "page_size"),
        (MLA | {"num_layers": 0}, "num_layers"),
        (MLA | {"ttl_s": -1}, "ttl_s"),
        (MLA | {"kind": "gqa"}, "num_kv_heads"),
        (FP8 | {"head_dim": 44}, "head_dim"),
        (FP8 | {"k_scale": 0}, "k_scale"),
        (FP8 | {"k_scale": 1e39}, "k_scale"),
        (FP8 | {"v_scale": [1, 2, 3]}, "v_scale"),
        (FP8 | {"v_scale": [1, None]}, "v_scale"),
        (FP8 | {"datatype": "BF16", "k_scale": 2}, "k_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_configuration_names_its_field(daemon, config, field):
    with refused(400, field, code="invalid_argument"):
        daemon.call("PUT", "/v2/caches/bad", config)
    assert daemon.request("GET", "/v2/caches/bad").status == 404


def test_sequences_are_listed_in_order_a_page_at_a_time(daemon):
    path, ids = create_cache(daemon, "listed"), [0, 7, 10**15, LAST_ID - 1, LAST_ID]
    for seq_id in reversed(ids):
        run_step(daemon, "listed", seq_id, 0, [1])
    assert daemon.call("GET", f"{path}/sequences") == {"seq_ids": ids, "has_more": False}
    assert daemon.call("GET", f"{path}/sequences?after=0&limit=2") == {"seq_ids": ids[1:3], "has_more": True}
    assert daemon.call("GET", f"{path}/sequences?after={LAST_ID}")["seq_ids"] == []
    for query, word in (
        ("limit=0", "limit"),
        ("after=x", "after"),
        ("page=2", "page"),
        ("limit=1&limit=2", "twice"),
    ):
        with refused(400, word):
            daemon.call("GET", f"{path}/sequences?{query}")
    for seq_id in (-1, LAST_ID + 1, "1.0", 10**30):
        with refused(400, str(seq_id)):
            daemon.call("GET", f"{path}/sequences/{seq_id}")


def test_a_sequence_is_forked_truncated_and_deleted(daemon):
    path = create_cache(daemon, "life", num_layers=2)
    run_step(daemon, "life", 1, 0, [1, 3, 5, 7, 9, 11], layer=0)
    run_step(daemon, "life", 1, 0, [2, 4], layer=1)
    assert daemon.call("GET", f"{path}/sequences/1") == {
        "id": 1,
        "epoch": 0,
        "lengths": [6, 2],
        "steps": [0, 0],
        "num_pages": 2,
    }
    assert daemon.call("POST", f"{path}/sequences/1/fork", {"to": LAST_ID, "length": 5})["lengths"] == [5, 2]
    assert daemon.call("GET", path)["free_pages"] == 14
    assert daemon.call("POST", f"{path}/sequences/1/truncate", {"length": 3})["lengths"] == [3, 2]
    assert [run_step(daemon, "life", seq_id) for seq_id in (1, LAST_ID)] == [3, 5]
    for seq_id in (1, LAST_ID):
        daemon.call("DELETE", f"{path}/sequences/{seq_id}")
    assert daemon.call("GET", path)["free_pages"] == 16


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "fields"),
    [
        ("GET", "9", b"", 404, {"code": "sequence_not_found", "seq_ids": [9]}),
        ("DELETE", "9", b"", 404, {"code": "sequence_not_found", "seq_ids": [9]}),
        ("POST", "9/fork", {"to": 3}, 404, {"code": "sequence_not_found", "seq_ids": [9]}),
        ("POST", "1/fork", {"to": 2}, 409, {"code": "already_exists", "seq_ids": [2]}),
        ("POST", "1/fork", {"to": 1}, 409, {"code": "already_exists", "seq_ids": [1]}),
        ("POST", "1/fork", {"to": 3, "length": 3}, 409, {"code": "context_gap", "seq_ids": [1]}),
        ("POST", "1/fork", {"to": LAST_ID + 2}, 400, {}),
        ("POST", "1/fork", {"to": 3, "lenght": 1}, 400, {}),
        ("POST", "1/truncate", {"length": 3}, 409, {"code": "context_gap", "seq_ids": [1]}),
        ("POST", "1/truncate", {"length": -1}, 400, {}),
        ("POST", "1/truncate", b"", 400, {}),
        ("DELETE", "1", {"force": True}, 400, {}),
    ],
)
def test_a_refused_change_changes_nothing(daemon, method, route, body, status, fields):
    path = create_cache(daemon, "kept")
    for seq_id in (1, 2):
        run_step(daemon, "kept", seq_id, 0, [seq_id, 3])
    daemon.request(method, f"{path}/sequences/{route}", body).assert_error(status, **fields)
    assert daemon.call("GET", f"{path}/sequences")["seq_ids"] == [1, 2]
    assert [run_step(daemon, "kept", seq_id) for seq_id in (1, 2)] == [2, 2.5]


def test_changes_wait_behind_a_running_request():
    with FaultyDaemon() as daemon:
        path = create_cache(daemon, "c")
        with daemon.hold(framed_step("c", 1, 0, [4])) as writer, daemon.connect() as forker:
            forker.send(frame("POST", f"{path}/sequences/1/fork", b'{"to": 2}'))
            eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 1)
            daemon.command("release")
            assert mean_in(writer.receive()) == 4 and forker.receive().json()["lengths"] == [1]


def test_a_deleted_cache_serves_the_requests_that_came_before():
    with FaultyDaemon() as daemon:
        baseline = daemon.metrics()["attnd_memory_used_bytes"]
        path = create_cache(daemon, "c")
        run_step(daemon, "c", 1, 0, [2])
        with daemon.hold(framed_step("c", 1, 1, [4])) as link:
            daemon.call("DELETE", path)
            create_cache(daemon, "c")
            daemon.command("release")
            assert mean_in(link.receive()) == 3
        assert daemon.call("GET", path)["num_sequences"] == 0
        daemon.call("DELETE", path)
        eventually(lambda: daemon.metrics()["attnd_memory_used_bytes"] == baseline)


def run_curl(daemon, script):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    script = script.replace("localhost:8000", f"127.0.0.1:{daemon.port}").replace(
        "curl ", "curl -fsS --noproxy '*' "
    )
    return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout


def test_the_example_in_the_readme():
    script = re.search(r"```sh\n(curl.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with Daemon() as daemon:
        output = run_curl(daemon, script)
    (o,) = json.loads(output[output.rindex('{"model_name"') :])["outputs"]
    assert o["shape"] == [1, 16, 512] and o["data"] == o["data"][:512] * 16 and any(o["data"])


def test_the_example_in_the_manual(daemon):
    script, shown = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)[:2]
    output = run_curl(daemon, script)
    assert json.loads(output[output.rindex("{") :]) == json.loads(shown)
