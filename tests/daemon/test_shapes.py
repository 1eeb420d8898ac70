"""Every model's shapes: head and page sizes, row ranges, the variants of MLA, and shared prefixes."""

from concurrent.futures import ThreadPoolExecutor

import formulas
import numpy as np
import pytest
from harness import Daemon, refused
from samples import MLA_SCALE, assert_attention, in_pages, normal, offsets, rng, typed

BOTH = ["o", "lse"]
FP8 = "FP8_E4M3"
MLA_OPTIONS = {"sm_scale": MLA_SCALE, "causal": True}


def create(daemon, name, **config):
    return daemon.call("PUT", f"/v2/caches/{name}", {"datatype": "BF16", "num_pages": 64} | config)


def at(position, *ids):
    return {"seq_ids": list(ids), "start_pos": [position] * len(ids)}


def stored(rows, datatype, scale):
    return typed(rows.values / scale, FP8).values * scale if datatype == FP8 else rows.values


@pytest.mark.parametrize("datatype", ["BF16", FP8])
@pytest.mark.parametrize(("dim", "dim_v", "page_size"), [(72, 128, 3), (192, 128, 16), (512, 8, 544)])
def test_a_cache_of_any_head_and_page_size(daemon, dim, dim_v, page_size, datatype):
    name, sizes = f"heads-{dim}-{datatype}", {"head_dim": dim, "head_dim_v": dim_v, "page_size": page_size}
    created = create(daemon, name, kind="gqa", datatype=datatype, num_kv_heads=1, num_layers=2, **sizes)
    assert created.items() >= sizes.items()
    q, k, v = normal(40, 4, dim), normal(40, 1, dim), normal(40, 1, dim_v)
    where = {"cache": name, "layer": 1}
    daemon.infer("kv_append", {"k": k.at(slice(30)), "v": v.at(slice(30))} | at(0, 1), where)
    rest = {key: rows.at(slice(30, 40)) for key, rows in {"q": q, "k": k, "v": v}.items()}
    want = formulas.attend(q.values[30:], stored(k, datatype, 1), stored(v, datatype, 1), causal=True)
    options = where | {"causal": True}
    assert_attention(daemon.infer("paged_attention", rest | at(30, 1), options, BOTH), want)
    assert_attention(daemon.infer("paged_attention", {"q": rest["q"], "seq_ids": [1]}, options, BOTH), want)
    with refused(400, f"head_dim_v {dim_v}"):
        daemon.infer("kv_append", {"k": k, "v": k} | at(0, 2), where)


VARIANTS = pytest.mark.parametrize(
    ("latent", "rope", "datatype"), [(256, 64, "BF16"), (512, 0, "BF16"), (512, 64, FP8), (256, 0, FP8)]
)


def mla_case(latent, rope, datatype):
    """Queries with sinks, keys, their scale, and the result."""
    q_nope, q_pe, ckv, kpe = normal(21, 3, latent), normal(21, 3, rope), normal(21, latent), normal(21, rope)
    sinks, scale = rng.normal(0, 2, 3).astype("<f4"), {"k_scale": 0.25} if datatype == FP8 else {}
    seen = [stored(rows, datatype, 0.25) for rows in (ckv, kpe)]
    want = formulas.mla_batch(q_nope.values, q_pe.values, *seen, [0, 21], [0, 21], sinks=sinks, **MLA_OPTIONS)
    queries = {"q_nope": q_nope, "sinks": sinks} | ({"q_pe": q_pe} if rope else {})
    return queries, {"ckv": ckv} | ({"kpe": kpe} if rope else {}), scale, want


@VARIANTS
def test_mla_over_the_callers_pools(daemon, latent, rope, datatype):
    queries, keys, scale, want = mla_case(latent, rope, datatype)
    pools = {
        f"{name}_cache": typed(rows.values / scale.get("k_scale", 1), datatype) for name, rows in keys.items()
    }
    assert_attention(
        daemon.infer("mla", queries | in_pages([21], 5, **pools), MLA_OPTIONS | scale, BOTH), want
    )


@VARIANTS
def test_an_mla_cache_survives_export_and_a_restart(tmp_path, latent, rope, datatype):
    queries, keys, scale, want = mla_case(latent, rope, datatype)
    options, path = MLA_OPTIONS | {"cache": "c"}, "/v2/caches/c/sequences"
    with Daemon("--state-dir", tmp_path) as daemon:
        sizes = {"latent_dim": latent, "rope_dim": rope, "page_size": 5} | scale
        create(daemon, "c", kind="mla", datatype=datatype, **sizes)
        assert_attention(daemon.infer("mla", queries | keys | at(0, 1), options, BOTH), want)
        daemon.infer("kv_append", keys | at(0, 2), {"cache": "c"})
        daemon.send("PUT", f"{path}/3/kv", daemon.send("GET", f"{path}/2/kv").body)
    with Daemon("--state-dir", tmp_path) as daemon:
        assert daemon.call("GET", "/v2/caches/c").items() >= sizes.items()
        for seq_id in 1, 3:
            assert_attention(daemon.infer("mla", queries | {"seq_ids": [seq_id]}, options, BOTH), want)


def test_mla_inputs_must_fit_the_caches_parts(daemon):
    create(daemon, "rope", kind="mla", page_size=4)
    create(daemon, "bare", kind="mla", page_size=4, rope_dim=0)
    rows = {
        "q_nope": normal(1, 2, 512),
        "q_pe": normal(1, 2, 64),
        "ckv": normal(1, 512),
        "kpe": normal(1, 64),
    }
    for cache, op, names, message in [
        ("rope", "mla", "q_nope ckv kpe", "needs the input q_pe"),
        ("rope", "mla", "q_nope q_pe ckv", "ckv is given without kpe"),
        ("bare", "mla", "q_nope q_pe ckv", "has rope_dim 0"),
        ("bare", "mla", "q_nope ckv kpe", "has rope_dim 0"),
        ("bare", "kv_append", "ckv kpe", "has rope_dim 0"),
    ]:
        parameters = {"cache": cache} | (MLA_OPTIONS if op == "mla" else {})
        with refused(400, message):
            daemon.infer(op, {name: rows[name] for name in names.split()} | at(0, 1), parameters)
    for field, value in ("latent_dim", 128), ("rope_dim", 32), ("head_dim_v", 64), ("v_scale", 2):
        with refused(400, field):
            create(daemon, "bad", kind="mla", page_size=4, **{field: value})


@pytest.mark.concurrent
@pytest.mark.parametrize("op", ["prefill", "paged_attention"])
def test_concurrent_requests_keep_their_own_ranges(daemon, op):
    create(daemon, op, kind="gqa", num_kv_heads=1, head_dim=64, page_size=16)
    q, k, v, p = normal(30, 2, 64), normal(30, 1, 64), normal(30, 1, 64), np.arange(30)

    def check(i):
        ranges = {"kv_first": p // (i + 1) * (i + 1), "kv_last": p + i}
        ranges.pop([None, "kv_first", "kv_last"][i % 3], None)
        inputs, parameters = {"q": q, "k": k, "v": v} | ranges, {"causal": False}
        if op == "paged_attention":
            inputs, parameters = inputs | at(0, i), parameters | {"cache": op}
        spans = map(slice, ranges.get("kv_first", p * 0), ranges.get("kv_last", p + 30) + 1)
        rows = [
            formulas.attend(q.values[[row]], k.values[seen], v.values[seen]) for row, seen in enumerate(spans)
        ]
        assert_attention(
            daemon.infer(op, inputs, parameters, BOTH), [np.concatenate(x) for x in zip(*rows, strict=True)]
        )

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(check, range(24)))


def test_only_the_entries_that_are_read_must_be_pages(daemon):
    q, k, v = normal(2, 2, 64), normal(40, 1, 64), normal(40, 1, 64)
    inputs = {"q": q} | in_pages([40], 8, k_cache=k, v_cache=v)
    inputs["kv_indices"][[0, 1, 5]] = -1, 2**31 - 1, -7
    options = {"causal": True, "window_left": 22}
    assert_attention(
        daemon.infer("paged_attention", inputs, options, BOTH),
        formulas.attend(q.values, k.values, v.values, **options),
    )
    with refused(400, "kv_indices[1] is 2147483647"):
        daemon.infer("paged_attention", inputs, options | {"window_left": 23})


def test_forks_of_several_prompts_decode_together(daemon):
    create(daemon, "forks", kind="gqa", num_kv_heads=2, head_dim=128, page_size=16, num_pages=256)
    prompts, where = [(normal(n, 2, 128), normal(n, 2, 128)) for n in (1030, 600)], {"cache": "forks"}
    for parent, (k, v) in enumerate(prompts):
        daemon.infer("kv_append", {"k": k, "v": v} | at(0, parent), where)
    ids = list(range(2, 26))
    for seq_id in ids:
        daemon.call("POST", f"/v2/caches/forks/sequences/{seq_id % 2}/fork", {"to": seq_id})
    starts = [len(prompts[seq_id % 2][0].bits) - 20 * (seq_id == 5) for seq_id in ids]
    q, new = normal(24, 8, 128), (normal(24, 2, 128), normal(24, 2, 128))
    reply = daemon.infer(
        "paged_attention",
        {"q": q, "k": new[0], "v": new[1], "seq_ids": ids, "start_pos": starts},
        where,
        BOTH,
    )
    k, v = (
        np.concatenate(
            [
                rows
                for b, start in enumerate(starts)
                for rows in (prompts[b % 2][part].values[:start], new[part].values[[b]])
            ]
        )
        for part in (0, 1)
    )
    assert_attention(reply, formulas.attend_batch(q.values, k, v, range(25), offsets(np.add(starts, 1))))
