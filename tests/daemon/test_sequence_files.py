"""A sequence leaves a cache as a safetensors file, and enters any cache of the same kind."""

import formulas
import numpy as np
import pytest
import safetensors.numpy
from files import pack, send_chunked, unpack
from filled import GQA, MLA, Cache
from harness import Daemon, eventually, frame, refused
from samples import assert_attention, normal, typed


@pytest.mark.parametrize("config", [GQA, MLA], ids=["gqa", "mla"])
def test_the_safetensors_package_reads_an_export_and_writes_an_import(daemon, config):
    cache = Cache(daemon, config, num_layers=11)
    rows = cache.rows(9, 0, 4, *[1] * 8)
    cache.append(1, rows)
    exported = safetensors.numpy.load(cache.export(1))
    assert exported.keys() == rows.keys() and all(
        np.array_equal(exported[name], rows[name].bits) for name in rows
    )
    assert unpack(cache.export(1))[1] == {"attnd_kv_version": "1"}
    loaded = cache.load(2, safetensors.numpy.save(exported))
    assert loaded == {"id": 2, "lengths": [9, 0, 4, *[1] * 8], "steps": [0] * 11, "num_pages": 3, "epoch": 0}
    assert cache.export(2) == cache.export(1) and cache.free_pages() == 64 - 6


@pytest.mark.parametrize("config", [GQA, MLA], ids=["gqa", "mla"])
def test_a_long_sequence_crosses_daemons_and_page_sizes(daemon, config):
    source = Cache(daemon, config, num_pages=10000, page_size=1, num_layers=2)
    source.append(1, source.rows(9001, 5000))
    file = source.export(1)
    with Daemon() as other:
        target = Cache(other, config, num_pages=40, page_size=256, num_layers=2)
        assert send_chunked(other, "PUT", f"{target.path}/sequences/7/kv", file).status == 200
        assert target.export(7) == file


def test_decoding_goes_on_from_an_import(daemon):
    cache = Cache(daemon, GQA)
    (k, v), q = cache.rows(31).values(), normal(1, 6, 80, datatype="FP16")
    cache.load(1, pack({"layers.0.k": k.at(slice(30)), "layers.0.v": v.at(slice(30))}))
    inputs = {"q": q, "k": k.at([30]), "v": v.at([30]), "seq_ids": [1], "start_pos": [30]}
    reply = daemon.infer("paged_attention", inputs, {"cache": cache.name}, ["o", "lse"])
    assert_attention(reply, formulas.attend(q.values, k.values, v.values))


def test_an_import_replaces_a_sequence_and_leaves_its_fork(daemon):
    cache = Cache(daemon, GQA)
    old, new = cache.rows(20), cache.rows(3)
    cache.append(1, old, steps=[50])
    daemon.call("POST", f"{cache.path}/sequences/1/fork", {"to": 2})
    assert cache.load(1, pack(new))["steps"] == [0]
    assert [pack(unpack(cache.export(seq))[0]) for seq in (1, 2)] == [pack(new), pack(old)]
    assert cache.free_pages() == 64 - 5 - 1


def test_fp8_scales_travel_with_the_rows(daemon):
    fp8 = GQA | {"datatype": "FP8_E4M3", "num_layers": 2, "k_scale": [0.25, 0.1], "v_scale": 0.5}
    source = Cache(daemon, fp8)
    rows = source.rows(5, 5)
    source.append(1, rows)
    file = source.export(1)
    tensors, metadata = unpack(file)
    assert (metadata["k_scale"], metadata["v_scale"]) == ("0.25,0.1", "0.5,0.5")
    assert np.array_equal(tensors["layers.0.k"].bits, typed(rows["layers.0.k"].values * 4, "FP8_E4M3").bits)
    same = Cache(daemon, fp8, page_size=16)
    same.load(1, pack(tensors, k_scale="0.25, 1e-1", v_scale="0.5"))
    assert same.export(1) == file
    with refused(409, "k_scale", "layer 1", code="conflict"):
        Cache(daemon, fp8, k_scale=0.25).load(1, file)
    with refused(409, "k_scale"):
        same.load(1, pack(tensors))
    with refused(400, "k_scale"):
        same.load(1, pack(tensors, k_scale="0.25,0.1,3", v_scale="0.5"))


def test_a_file_that_does_not_fit_the_cache_changes_nothing(daemon):
    cache = Cache(daemon, GQA, num_layers=2)
    rows = cache.rows(6, 6)
    cache.append(1, rows)
    before = cache.export(1)
    for file, words in (
        (pack(cache.rows(6)), "layers.1.k"),
        (pack(cache.rows(6, 6, 6)), "layers.2.k"),
        (pack(rows | {"layers.01.k": rows["layers.1.k"]}), "layers.01.k"),
        (pack({"layers.0.ckv": normal(6, 512)}), "layers.0.ckv layers.0.k"),
        (pack(rows | {"layers.1.v": rows["layers.1.v"].at(slice(5))}), "layers.1.v [5, [6,"),
        (pack(rows | {"layers.1.v": normal(6, 3, 80)}), "layers.1.v BF16 FP16"),
        (pack(rows | {"layers.0.k": normal(6, 240, datatype="FP16")}), "layers.0.k 240"),
        (pack(rows, attnd_kv_version="3"), "attnd_kv_version newer"),
        (before[:-1], "layers.1.v short"),
        (before + b"x", "after"),
    ):
        with refused(400, *words.split()):
            cache.load(1, file)
        send_chunked(daemon, "PUT", f"{cache.path}/sequences/1/kv", file).assert_error(400, *words.split())
    with refused(507, code="out_of_pages"):
        cache.load(1, pack(cache.rows(255, 0)))
    with refused(404, code="sequence_not_found", seq_ids=[2]):
        cache.export(2)
    assert cache.export(1) == before and cache.free_pages() == 62


def test_an_abandoned_import_returns_its_pages(daemon):
    cache = Cache(daemon, GQA)
    with daemon.connect() as link:
        link.send(frame("PUT", f"{cache.path}/sequences/1/kv", pack(cache.rows(40)))[:-1])
        eventually(lambda: cache.free_pages() == 54)
    eventually(lambda: cache.free_pages() == 64)
    assert daemon.call("GET", cache.path)["num_sequences"] == 0


@pytest.mark.parametrize("is_read", [True, False])
def test_a_slow_export_holds_up_no_write_and_sees_none(daemon, is_read):
    cache = Cache(daemon, MLA, num_pages=200, page_size=256)
    rows = cache.rows(20000)
    cache.append(1, rows)
    with daemon.connect() as link:
        link.send(frame("GET", f"{cache.path}/sequences/1/kv"))
        link.stream.peek(1)
        cache.append(1, cache.rows(10), start=19000)
        daemon.call("DELETE", f"{cache.path}/sequences/1")
        cache.append(2, cache.rows(2000))
        if is_read:
            assert pack(unpack(link.receive().body)[0]) == pack(rows)
    eventually(lambda: cache.free_pages() == 200 - 8)
