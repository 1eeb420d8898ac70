"""Sparse MLA: attention over index lists, and the indexer that chooses them."""

from concurrent.futures import ThreadPoolExecutor

import formulas
import numpy as np
import pytest
from harness import refused
from samples import MLA_SCALE, assert_attention, in_pages, normal, rng, typed

BOTH = ["o", "lse"]
FP8 = "FP8_E4M3"


@pytest.fixture
def cpu(daemon):
    if daemon.has_gpu():
        pytest.skip("sparse MLA has no GPU kernel")
    return daemon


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
def test_mla_over_index_lists(cpu, carrier):
    name = f"lists-{carrier.strip('<')}"
    create(cpu, name, kind="mla", page_size=16)
    q_nope, q_pe, ckv, kpe = normal(2, 8, 512), normal(2, 8, 64), normal(300, 512), normal(300, 64)
    extra = {"extra_ckv_cache": normal(3, 5, 512), "extra_kpe_cache": normal(3, 5, 64)}
    options = {"cache": name, "sm_scale": MLA_SCALE}
    cpu.infer("kv_append", {"ckv": ckv, "kpe": kpe} | at(0, 1), {"cache": name})
    positions, slots = rng.integers(0, 300, (2, 100)), np.array([[14, -1, 0], [-1, -1, 7]])
    positions[0, ::3] = -1

    def infer(new_rows=None):
        lists = {"topk_indices": positions.astype("<i4"), "extra_indices": slots.astype("<i4")}
        bound = {}
        for key in [] if carrier == "request" else list(lists):
            bound[f"bind.{key}"] = cpu.put_tensor(f"{name}-{key}", lists.pop(key).astype(carrier))["name"]
        inputs = {"q_nope": q_nope, "q_pe": q_pe, "seq_ids": [1]} | extra | lists | (new_rows or {})
        return cpu.infer("mla", inputs, options | {"causal": False} | bound, BOTH)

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


def test_a_second_list_needs_its_pool_and_a_first_list(cpu):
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
            cpu.infer("mla", inputs | more, {"sm_scale": MLA_SCALE})


@pytest.mark.parametrize("datatype", ["BF16", FP8])
def test_a_causal_prompt_over_lists_with_sinks_and_no_rotary_part(cpu, datatype):
    q, ckv, sinks = (
        normal(30, 3, 256),
        typed(normal(30, 256).values, datatype),
        rng.normal(0, 2, 3).astype("<f4"),
    )
    positions = rng.integers(-1, 18, (30, 9))
    positions[:12] %= 12
    inputs = {"q_nope": q, "sinks": sinks, "topk_indices": positions, "qo_indptr": [0, 12, 30]}
    reply = cpu.infer(
        "mla", inputs | in_pages([12, 18], 5, ckv_cache=ckv), {"sm_scale": MLA_SCALE, "causal": True}, BOTH
    )
    starts = [0] * 12 + [12] * 18
    seen = [
        ckv.values[s + p[(p >= 0) & (p <= i - s)]]
        for i, (s, p) in enumerate(zip(starts, positions, strict=True))
    ]
    want = listed(q.values, q.values[..., :0], [(keys, keys[:, :0]) for keys in seen], sinks=sinks)
    assert_attention(reply, want)


def test_a_bad_list_neither_cuts_its_sequence_nor_fails_its_neighbours(cpu):
    create(cpu, "crowd", kind="mla", page_size=16, rope_dim=0)
    q, ckv, options = normal(1, 8, 512), normal(21, 512), {"cache": "crowd", "sm_scale": MLA_SCALE}

    def decode(seq_id):
        cpu.infer("kv_append", {"ckv": ckv} | at(0, seq_id), {"cache": "crowd"})
        new = {"q_nope": q, "ckv": ckv.at(slice(1))} | at(10, seq_id)
        if seq_id % 2:
            with refused(400, "topk_indices[0, 1] is 11; use 0 to 10"):
                cpu.infer("mla", new | {"topk_indices": [[3, 11]]}, options)
            reply = cpu.infer(
                "mla", {"q_nope": q, "seq_ids": [seq_id], "topk_indices": [[20, 10]]}, options, BOTH
            )
        else:
            reply = cpu.infer("mla", new | {"topk_indices": [[seq_id % 10, 10]]}, options, BOTH)
        keys = ckv.values[[20, 10] if seq_id % 2 else [seq_id % 10, 0]]
        assert_attention(reply, listed(q.values, q.values[..., :0], [(keys, keys[:, :0])]))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(decode, range(24)))


def test_a_gpu_refuses_lists_and_writes_nothing(daemon):
    daemon.needs_gpu()
    create(daemon, "gpu", kind="mla", page_size=16, rope_dim=0)
    inputs = {"q_nope": normal(1, 8, 512), "ckv": normal(1, 512), "topk_indices": [[0]]} | at(0, 1)
    with refused(400, "no GPU kernel for topk_indices"):
        daemon.infer("mla", inputs, {"cache": "gpu", "sm_scale": MLA_SCALE})
    assert daemon.call("GET", "/v2/caches/gpu")["num_sequences"] == 0
