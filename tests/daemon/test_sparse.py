"""Sparse MLA: attention over index lists, and the indexer that chooses them."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import formulas
import numpy as np
import pytest
from harness import BINARY, Daemon, in_a_crowd, refused
from samples import MLA_SCALE, assert_attention, in_pages, normal, rng, typed

BOTH = ["o", "lse"]
SELECTION = ["topk_indices", "scores"]
FP8 = "FP8_E4M3"


def create(daemon, name, **config):
    return daemon.call("PUT", f"/v2/caches/{name}", {"datatype": "BF16", "num_pages": 64} | config)


def at(position, *ids):
    return {"seq_ids": list(ids), "start_pos": [position] * len(ids)}


def listed(q_nope, q_pe, keys, **options):
    """Attention of each token over its own (ckv, kpe)."""
    rows = [
        formulas.mla_batch(
            q_nope[[i]], q_pe[[i]], ckv, kpe, [0, 1], [0, len(ckv)], sm_scale=MLA_SCALE, **options
        )
        for i, (ckv, kpe) in enumerate(keys)
    ]
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


@pytest.mark.parametrize("carrier", ["request", "<i4", "<i8"])
def test_mla_over_index_lists(daemon, carrier):
    name = f"lists-{carrier.strip('<')}"
    create(daemon, name, kind="mla", page_size=16)
    q_nope, q_pe, ckv, kpe = normal(2, 8, 512), normal(2, 8, 64), normal(300, 512), normal(300, 64)
    extra = {"extra_ckv_cache": normal(3, 5, 512), "extra_kpe_cache": normal(3, 5, 64)}
    options = {"cache": name, "sm_scale": MLA_SCALE}
    daemon.infer("kv_append", {"ckv": ckv, "kpe": kpe} | at(0, 1), {"cache": name})
    positions, slots = rng.integers(0, 300, (2, 100)), np.array([[14, -1, 0], [-1, -1, 7]])
    positions[0, ::3] = -1

    def infer(new_rows=None):
        lists = {"topk_indices": positions.astype("<i4"), "extra_indices": slots.astype("<i4")}
        bound = {}
        for key in [] if carrier == "request" else list(lists):
            bound[f"bind.{key}"] = daemon.put_tensor(f"{name}-{key}", lists.pop(key).astype(carrier))["name"]
        inputs = {"q_nope": q_nope, "q_pe": q_pe, "seq_ids": [1]} | extra | lists | (new_rows or {})
        return daemon.infer("mla", inputs, options | {"causal": False} | bound, BOTH)

    keys = [
        [
            np.concatenate([own.values[p[p >= 0]], pool.values.reshape(15, -1)[s[s >= 0]]])
            for own, pool in zip((ckv, kpe), extra.values(), strict=True)
        ]
        for p, s in zip(positions, slots, strict=True)
    ]
    assert_attention(infer(), listed(q_nope.values, q_pe.values, keys))

    slots[1, 0] = 15
    with refused(400, "extra_indices[1, 0] is 15; use 0 to 14"):
        infer()
    slots[1, 0], positions[1, 70] = -1, 302
    with refused(400, "topk_indices[1, 70] is 302; use 0 to 301"):
        infer({"ckv": ckv.at(slice(2)), "kpe": kpe.at(slice(2)), "start_pos": [300]})
    positions[1, 70] = 300  # which the refused write has not added
    with refused(400, "topk_indices[1, 70] is 300; use 0 to 299"):
        infer()


def test_a_second_list_needs_its_pool_and_a_first_list(daemon):
    inputs = {"q_nope": normal(21, 3, 512)} | in_pages([21], 5, ckv_cache=normal(21, 512))
    lists, pool = np.zeros((21, 2), "<i4"), normal(1, 4, 512)
    for more, message in [
        ({"topk_indices": lists[:, :0]}, "lists of 1 to 65536"),
        ({"topk_indices": lists, "extra_indices": lists}, "needs the input extra_ckv_cache"),
        ({"topk_indices": lists, "extra_ckv_cache": pool}, "without extra_indices"),
        ({"extra_indices": lists, "extra_ckv_cache": pool}, "needs the input topk_indices"),
        ({"topk_indices": lists, "extra_indices": lists, "extra_ckv_cache": pool.at(slice(0))}, "use -1"),
        ({"topk_indices": lists, "extra_indices": lists, "extra_ckv_cache": typed(pool.values, FP8)}, "BF16"),
        ({"topk_indices": lists - 2}, "topk_indices[0, 0] is -2; use 0 to 20, or -1 for none"),
    ]:
        with refused(400, message):
            daemon.infer("mla", inputs | more, {"sm_scale": MLA_SCALE})


@pytest.mark.parametrize("datatype", ["BF16", FP8])
def test_a_causal_prompt_over_lists_with_sinks_and_no_rotary_part(daemon, datatype):
    q, ckv, sinks = (
        normal(30, 3, 256),
        typed(normal(30, 256).values, datatype),
        rng.normal(0, 2, 3).astype("<f4"),
    )
    positions = rng.integers(-1, 18, (30, 9))
    positions[:12] %= 12
    inputs = {"q_nope": q, "sinks": sinks, "topk_indices": positions, "qo_indptr": [0, 12, 30]}
    reply = daemon.infer(
        "mla", inputs | in_pages([12, 18], 5, ckv_cache=ckv), {"sm_scale": MLA_SCALE, "causal": True}, BOTH
    )
    starts = [0] * 12 + [12] * 18
    seen = [
        ckv.values[s + p[(p >= 0) & (p <= i - s)]]
        for i, (s, p) in enumerate(zip(starts, positions, strict=True))
    ]
    want = listed(q.values, q.values[..., :0], [(keys, keys[:, :0]) for keys in seen], sinks=sinks)
    assert_attention(reply, want)


def test_a_bad_list_neither_cuts_its_sequence_nor_fails_its_neighbours(daemon):
    create(daemon, "crowd", kind="mla", page_size=16, rope_dim=0)
    q, ckv, options = normal(1, 8, 512), normal(21, 512), {"cache": "crowd", "sm_scale": MLA_SCALE}

    def decode(seq_id):
        daemon.infer("kv_append", {"ckv": ckv} | at(0, seq_id), {"cache": "crowd"})
        new = {"q_nope": q, "ckv": ckv.at(slice(1))} | at(10, seq_id)
        if seq_id % 2:
            with refused(400, "topk_indices[0, 1] is 11; use 0 to 10"):
                daemon.infer("mla", new | {"topk_indices": [[3, 11]]}, options)
            reply = daemon.infer(
                "mla", {"q_nope": q, "seq_ids": [seq_id], "topk_indices": [[20, 10]]}, options, BOTH
            )
        else:
            reply = daemon.infer("mla", new | {"topk_indices": [[seq_id % 10, 10]]}, options, BOTH)
        keys = ckv.values[[20, 10] if seq_id % 2 else [seq_id % 10, 0]]
        assert_attention(reply, listed(q.values, q.values[..., :0], [(keys, keys[:, :0])]))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(decode, range(24)))


def test_a_bad_list_makes_no_sequence_and_leaves_a_fork_its_shared_page(daemon):
    create(daemon, "forked", kind="mla", page_size=4, rope_dim=0)
    q, ckv, options = normal(1, 2, 512), normal(3, 512), {"cache": "forked", "sm_scale": MLA_SCALE}
    daemon.infer("kv_append", {"ckv": ckv} | at(0, 1), {"cache": "forked"})
    daemon.call("POST", "/v2/caches/forked/sequences/1/fork", {"to": 2})
    before = daemon.call("GET", "/v2/caches/forked")
    for place in at(2, 2), at(0, 3):
        with refused(400, "topk_indices[0, 0] is 3"):
            daemon.infer("mla", {"q_nope": q, "ckv": normal(1, 512), "topk_indices": [[3]]} | place, options)
    assert daemon.call("GET", "/v2/caches/forked") == before
    reply = daemon.infer("mla", {"q_nope": q, "seq_ids": [2], "topk_indices": [[2]]}, options, BOTH)
    assert_attention(reply, listed(q.values, q.values[..., :0], [(ckv.values[2:], ckv.values[2:, :0])]))


def test_bench_refuses_rows_of_no_format():
    command = [BINARY, "bench", "mla", "--device=cpu", "--batch-size=1", "--seq-len=50", "--row-bytes=100"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "row_bytes is 100; use 656, 584 or 0" in done.stderr


def test_lists_never_reach_rows_that_a_window_has_freed(daemon):
    create(daemon, "window", kind="mla", page_size=4, rope_dim=0, keep_tokens=4)
    for start in 0, 20:
        daemon.infer("kv_append", {"ckv": normal(20, 512)} | at(start, 1), {"cache": "window"})
    inputs = {"q_nope": normal(1, 2, 512), "seq_ids": [1], "topk_indices": [[0]]}
    with refused(409, "keep_tokens"):
        daemon.infer("mla", inputs, {"cache": "window", "sm_scale": MLA_SCALE})


def test_resident_lists_share_a_launch_and_a_bad_one_fails_alone(daemon):
    create(daemon, "bound", kind="mla", page_size=16, rope_dim=0)
    q, ckv = normal(2, 8, 512), normal(40, 512)
    daemon.infer("kv_append", {"ckv": ckv} | at(0, 0), {"cache": "bound"})

    def decode(seq_id):
        daemon.call("POST", "/v2/caches/bound/sequences/0/fork", {"to": seq_id})
        positions = np.random.default_rng(seq_id).integers(-1, 40, (2, 700), dtype="<i4")
        bad = {1: 40, 2: -2}.get(seq_id % 4)
        if bad:
            positions[1, 600:] = bad
        options = {"cache": "bound", "sm_scale": MLA_SCALE, "causal": False}
        options["bind.topk_indices"] = daemon.put_tensor(f"bound-{seq_id}", positions)["name"]
        for _ in range(3):
            with refused(400, f"topk_indices[1, 600] is {bad}; use 0 to 39") if bad else nullcontext():
                reply = daemon.infer("mla", {"q_nope": q, "seq_ids": [seq_id]}, options, BOTH)
        if not bad:
            keys = [ckv.values[p[p >= 0]] for p in positions]
            assert_attention(reply, listed(q.values, q.values[..., :0], [(k, k[:, :0]) for k in keys]))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(decode, range(1, 25)))


def whole(*shape, datatype="BF16"):
    """Small whole numbers, whose scores are exact and often equal."""
    return typed(rng.integers(-2, 3, shape), datatype)


def assert_selection(reply, *wanted):
    got = reply.tensors()
    for name, parts in zip(SELECTION, zip(*wanted, strict=True), strict=True):
        np.testing.assert_array_equal(got[name], np.concatenate(parts))


@pytest.mark.parametrize("datatype", ["BF16", FP8])
def test_mla_index_over_the_callers_pool(daemon, datatype):
    q, weights, k = whole(9, 3, 16), whole(9, 3, datatype="FP32"), whole(406, 1, 16, datatype=datatype)
    kv_last, scale = np.array([399, 50, -1, 1000, 200, 0, 9, 9, 9]), 0.5 if datatype == FP8 else 1
    inputs = {"q": q, "weights": weights, "kv_last": kv_last, "qo_indptr": [0, 5, 5, 9]}
    options = {"topk": 40, "causal": True} | ({"k_scale": scale} if datatype == FP8 else {})
    reply = daemon.infer("mla_index", inputs | in_pages([400, 3, 3], 7, k_cache=k), options, SELECTION)
    wanted = [
        formulas.mla_index(
            q.values[rows], weights.values[rows], scale * k.values[keys], 40, True, kv_last[rows]
        )
        for rows, keys in [(slice(5), slice(400)), (slice(5, 9), slice(403, 406))]
    ]
    assert len(set(wanted[0][1][0])) < 40  # so there are ties
    assert_selection(reply, *wanted)


@pytest.mark.parametrize("datatype", ["BF16", FP8])
def test_an_index_cache_survives_forks_export_prefixes_and_a_restart(tmp_path, datatype):
    q, weights, k = whole(4, 2, 128), whole(4, 2, datatype="FP32"), whole(40, 1, 128)
    want = formulas.mla_index(q.values, weights.values, k.values, 12, causal=True)
    queries, options = {"q": q, "weights": weights}, {"cache": "c", "topk": 12, "causal": True}
    path, sizes = "/v2/caches/c/sequences", {"page_size": 4} | ({"k_scale": 0.5} if datatype == FP8 else {})
    with Daemon("--state-dir", tmp_path) as daemon:
        assert (
            create(daemon, "c", kind="index", datatype=datatype, prefix_cache=True, **sizes)["head_dim"]
            == 128
        )
        daemon.infer("kv_append", {"k": k.at(slice(36))} | at(0, 1), {"cache": "c"})
        new = {"k": k.at(slice(36, 40))} | at(36, 1)
        assert_selection(daemon.infer("mla_index", queries | new, options, SELECTION), want)
        daemon.send("PUT", f"{path}/2/kv", daemon.send("GET", f"{path}/1/kv").body)
        daemon.call("POST", f"{path}/1/fork", {"to": 3})
        daemon.call("POST", f"{path}/1/publish", {"tokens": list(range(40))})
        daemon.call("POST", "/v2/caches/c/match", {"tokens": list(range(40)), "to": 4})
        daemon.infer("kv_append", {"k": whole(3, 1, 128)} | at(2, 1), {"cache": "c"})
    with Daemon("--state-dir", tmp_path) as daemon:
        assert daemon.call("GET", "/v2/caches/c").items() >= sizes.items()
        for seq_id in 2, 3, 4:
            assert_selection(
                daemon.infer("mla_index", queries | {"seq_ids": [seq_id]}, options, SELECTION), want
            )


def test_a_list_stays_resident_and_feeds_mla(daemon):
    create(daemon, "keys", kind="index", head_dim=32, page_size=16)
    create(daemon, "latents", kind="mla", page_size=16)
    q, weights, k = whole(50, 4, 32), whole(50, 4, datatype="FP32"), whole(50, 1, 32)
    q_nope, q_pe, ckv, kpe = normal(50, 2, 512), normal(50, 2, 64), normal(50, 512), normal(50, 64)
    shared = {"causal": True, "bind.topk_indices": "chosen"}
    inputs = {"q": q, "weights": weights, "k": k} | at(0, 1)
    assert not daemon.infer("mla_index", inputs, shared | {"cache": "keys", "topk": 8}).json()["outputs"]
    inputs = {"q_nope": q_nope, "q_pe": q_pe, "ckv": ckv, "kpe": kpe} | at(0, 1)
    reply = daemon.infer("mla", inputs, shared | {"cache": "latents", "sm_scale": MLA_SCALE}, BOTH)
    lists, _ = formulas.mla_index(q.values, weights.values, k.values, 8, causal=True)
    keys = [(ckv.values[p[p >= 0]], kpe.values[p[p >= 0]]) for p in lists]
    assert_attention(reply, listed(q_nope.values, q_pe.values, keys))


def test_requests_that_share_a_launch_get_their_own_lists(daemon):
    create(daemon, "together", kind="index", head_dim=16, page_size=16)
    cases = [(whole(1, 2, 16), whole(1, 2, datatype="FP32"), whole(30 + i, 1, 16)) for i in range(12)]
    requests, lasts = [], [[i] if i % 2 else None for i in range(12)]
    for i, (q, weights, k) in enumerate(cases):
        daemon.infer("kv_append", {"k": k} | at(0, i), {"cache": "together"})
        inputs = {"q": q, "weights": weights, "seq_ids": [i]} | ({"kv_last": lasts[i]} if lasts[i] else {})
        requests.append((inputs, {"cache": "together", "topk": 6}, SELECTION))
    for reply, case, last in zip(in_a_crowd(daemon, "mla_index", requests), cases, lasts, strict=True):
        assert_selection(reply, formulas.mla_index(*(each.values for each in case), 6, kv_last=last))


def test_mla_index_names_what_is_wrong(daemon):
    create(daemon, "narrow", kind="index", head_dim=32, page_size=4)
    create(daemon, "other", kind="mla", page_size=4)
    good = {"q": normal(2, 2, 32), "weights": normal(2, 2, datatype="FP32"), "k": normal(2, 1, 32)} | at(0, 1)
    for inputs, parameters, message in [
        ({"q": normal(2, 2, 48), "k": normal(2, 1, 48)}, {}, "the cache narrow has head_dim 32"),
        ({"q": normal(2, 2, 24), "k": normal(2, 1, 24)}, {}, "a multiple of 16"),
        ({"q": normal(2, 129, 32), "weights": normal(2, 129, datatype="FP32")}, {}, "1 to 128 heads"),
        ({"k": normal(2, 2, 32)}, {}, "k has shape"),
        ({"k": None}, {}, "start_pos is for new rows; give k, or"),
        ({"start_pos": None}, {}, "k needs start_pos"),
        ({"k": None, "seq_ids": None, "start_pos": None}, {"cache": None}, "or else k_cache, kv_indptr"),
        ({}, {"topk": 65537}, "topk"),
        ({}, {"topk": None}, "topk"),
        ({}, {"causal": None}, "causal must be given"),
        ({}, {"cache": "other"}, "needs one of kind index"),
    ]:
        request = good | inputs, {"cache": "narrow", "topk": 4, "causal": True} | parameters
        with refused(400, message):
            daemon.infer("mla_index", *({k: v for k, v in part.items() if v is not None} for part in request))
    for rows, message in [
        ({"k": good["k"], "v": good["k"]}, "the cache narrow takes k"),
        ({"k": normal(2, 2, 32)}, "num_kv_heads 1"),
    ]:
        with refused(400, message):
            daemon.infer("kv_append", rows | at(0, 1), {"cache": "narrow"})
    assert daemon.call("GET", "/v2/caches/narrow")["num_sequences"] == 0
    for field, value in ("head_dim", 24), ("head_dim", 272), ("num_kv_heads", 1), ("v_scale", 2):
        with refused(400, field):
            create(daemon, "bad", kind="index", page_size=4, **{field: value})
