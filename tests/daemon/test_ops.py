"""Every op gives what its formula gives, alone and among concurrent requests."""

import formulas
import numpy as np
import pytest
from harness import in_a_crowd
from samples import (
    MLA_SCALE,
    Typed,
    assert_attention,
    assert_close,
    in_pages,
    normal,
    offsets,
    outputs_of,
    rng,
    small_request,
    typed,
)

BOTH = ["o", "lse"]
HALF = pytest.mark.parametrize("datatype", ["FP16", "BF16"])
MASKS = pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"causal": True, "window_left": 20}, {"logits_soft_cap": 1.5, "sm_scale": 0.3}],
    ids=str,
)


def values(*tensors):
    return [tensor.values for tensor in tensors]


@HALF
@pytest.mark.parametrize(("heads", "page_size", "causal"), [(128, 1, False), (5, 16, True), (16, 256, True)])
def test_mla_over_the_callers_pages(daemon, heads, page_size, causal, datatype):
    queries, keys = [1, 3, 0, 2, 1], [200, 70, 5, 1, 0]
    q_nope, q_pe = (normal(sum(queries), heads, dim, datatype=datatype) for dim in (512, 64))
    ckv, kpe = (normal(sum(keys), dim, datatype=datatype) for dim in (512, 64))
    inputs = {"q_nope": q_nope, "q_pe": q_pe, "qo_indptr": offsets(queries)}
    options = {"sm_scale": MLA_SCALE, "causal": causal}
    reply = daemon.infer(
        "mla", inputs | in_pages(keys, page_size, ckv_cache=ckv, kpe_cache=kpe), options, BOTH
    )
    want = formulas.mla_batch(*values(q_nope, q_pe, ckv, kpe), offsets(queries), offsets(keys), **options)
    assert_attention(reply, want)


@MASKS
@pytest.mark.parametrize("op", ["prefill", "paged_attention"])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_grouped_query_attention(daemon, op, options, with_sinks):
    queries, keys = [70, 1, 0, 4, 1], [150, 300, 3, 2, 0]
    q, k, v = normal(sum(queries), 6, 64), normal(sum(keys), 2, 64), normal(sum(keys), 2, 64)
    inputs = {"q": q, "qo_indptr": offsets(queries)}
    if op == "prefill":
        inputs |= {"k": k, "v": v, "kv_indptr": offsets(keys)}
    else:
        inputs |= in_pages(keys, 8, k_cache=k, v_cache=v)
    sinks = rng.normal(0, 2, 6).astype("<f4") if with_sinks else None
    reply = daemon.infer(op, inputs | ({"sinks": sinks} if with_sinks else {}), options, BOTH)
    want = formulas.attend_batch(*values(q, k, v), offsets(queries), offsets(keys), sinks=sinks, **options)
    assert_attention(reply, want)


def test_prefill_defaults_its_indptrs(daemon):
    q, k, v = normal(9, 2, 192), normal(9, 2, 192), normal(9, 2, 128)
    reply = daemon.infer("prefill", {"q": q.at(slice(4)), "k": k, "v": v}, {"causal": True}, BOTH)
    assert_attention(reply, formulas.attend(q.values[:4], k.values, v.values, causal=True))
    reply = daemon.infer("prefill", {"q": q, "k": k, "v": v, "qo_indptr": [0, 2, 9]}, {}, BOTH)
    assert_attention(reply, formulas.attend_batch(*values(q, k, v), [0, 2, 9], [0, 2, 9]))


def test_a_window_wider_than_any_context_hides_nothing(daemon):
    q, k, v = (normal(9, 2, 32) for _ in range(3))
    reply = daemon.infer("prefill", {"q": q, "k": k, "v": v}, {"window_left": 2**31 - 1}, BOTH)
    assert_attention(reply, formulas.attend(*values(q, k, v)))


def test_fp8_pools_take_their_scales_from_parameters(daemon):
    q, keys = normal(2, 4, 128), [40, 7]
    k, v = (normal(47, 2, 128, datatype="FP8_E4M3", scale=3) for _ in range(2))
    inputs = {"q": q} | in_pages(keys, 16, k_cache=k, v_cache=v)
    reply = daemon.infer("paged_attention", inputs, {"k_scale": 0.3, "v_scale": 2}, BOTH)
    want = formulas.attend_batch(q.values, k.values * 0.3, v.values * 2, [0, 1, 2], offsets(keys))
    assert_attention(reply, want)


@pytest.mark.parametrize("datatype", ["FP16", "FP8_E4M3"])
def test_each_layer_of_a_cache_has_its_own_rows_and_scales(daemon, datatype):
    scales = {"k_scale": [0.5, 0.125], "v_scale": [2, 0.25]} if datatype == "FP8_E4M3" else {}
    shape = {"num_pages": 8, "page_size": 8, "num_layers": 2, "num_kv_heads": 2, "head_dim": 64}
    daemon.call("PUT", f"/v2/caches/{datatype}", {"kind": "gqa", "datatype": datatype} | shape | scales)
    layers = [[normal(21, heads, 64, datatype="FP16") for heads in (4, 2, 2)] for _ in range(2)]
    for layer, (_, k, v) in enumerate(layers):
        rows = {"k": k.at(slice(18)), "v": v.at(slice(18)), "seq_ids": [5], "start_pos": [0]}
        reply = daemon.infer("kv_append", rows, {"cache": datatype, "layer": layer})
        assert reply.tensors()["kv_lens"].tolist() == [18]
    for layer, (q, k, v) in enumerate(layers):
        last = {name: rows.at(slice(18, 21)) for name, rows in zip("qkv", (q, k, v), strict=True)}
        parameters = {"cache": datatype, "layer": layer, "causal": True}
        k_scale, v_scale = (scales.get(name, [1, 1])[layer] for name in ("k_scale", "v_scale"))
        stored = (
            typed(k.values / k_scale, datatype).values * k_scale,
            typed(v.values / v_scale, datatype).values * v_scale,
        )
        want = formulas.attend(last["q"].values, *stored, causal=True)
        written = daemon.infer(
            "paged_attention", last | {"seq_ids": [5], "start_pos": [18]}, parameters, BOTH
        )
        assert_attention(written, want)
        assert_attention(
            daemon.infer("paged_attention", {"q": last["q"], "seq_ids": [5]}, parameters, BOTH), want
        )


@HALF
def test_merge_states_ignores_empty_parts(daemon, datatype):
    o_parts, lse_parts = normal(3, 4, 5, 80, datatype=datatype), normal(3, 4, 5, datatype="FP32", scale=4)
    lse_parts.bits[1, :2], lse_parts.bits[2, 0], lse_parts.bits[:, 3] = -np.inf, np.inf, -np.inf
    o_parts.bits.view("u1")[1, :2] = 0xFF
    reply = daemon.infer("merge_states", {"o_parts": o_parts, "lse_parts": lse_parts})
    assert_attention(reply, formulas.merge(*values(o_parts, lse_parts)))


@pytest.mark.parametrize(
    ("datatype", "parameters", "result"),
    [
        ("FP16", {}, "FP16"),
        ("BF16", {"w_layout": "kn", "out_datatype": "FP32"}, "FP32"),
        ("FP8_E4M3", {}, "BF16"),
        ("FP8_E4M3", {"fast_accum": True, "out_datatype": "FP16"}, "FP16"),
    ],
    ids=str,
)
def test_grouped_gemm(daemon, datatype, parameters, result):
    segments, chosen = offsets([3, 0, 70, 1]), [2, 1, 0, 2]
    x, w = normal(74, 144, datatype=datatype), normal(3, 48, 144, datatype=datatype)
    sent = Typed(datatype, w.bits.transpose(0, 2, 1)) if "w_layout" in parameters else w
    inputs = {"x": x, "w": sent, "seg_indptr": segments, "weight_indices": chosen}
    y = outputs_of(daemon.infer("grouped_gemm", inputs, parameters))["y"]
    assert y.datatype == result
    assert_close(y, formulas.grouped_gemm(x.values, w.values, segments, chosen))


@pytest.mark.parametrize("x_scale", [None, (1,), (9,), (9, 3)], ids=str)
@pytest.mark.parametrize("w_scale", [None, (2,), (2, 144), (2, 2, 3)], ids=str)
def test_fp8_scales_combine_freely(daemon, x_scale, w_scale):
    x, w = normal(9, 272, datatype="FP8_E4M3"), normal(2, 144, 272, datatype="FP8_E4M3")
    inputs, scaled = {"x": x, "w": w, "seg_indptr": [0, 4, 9]}, {"x": x.values, "w": w.values}
    for name, shape in (("x", x_scale), ("w", w_scale)):
        if shape:
            scale = inputs[f"{name}_scale"] = rng.uniform(0.5, 2, shape).astype("<f4")
            index = np.indices(scaled[name].shape)
            if scale.ndim == len(index):
                index[1:] //= 128
            scaled[name] *= scale[tuple(index[: scale.ndim])] if scale.size > 1 else scale
    y = outputs_of(daemon.infer("grouped_gemm", inputs))["y"]
    assert_close(y, formulas.grouped_gemm(scaled["x"], scaled["w"], [0, 4, 9]))


@HALF
def test_moe(daemon, datatype):
    x, ids = normal(33, 64, datatype=datatype), rng.integers(-1, 5, (33, 3))
    weights = normal(33, 3, datatype="FP32")
    w_gate_up, w_down = normal(5, 96, 64, datatype=datatype, scale=0.12), normal(5, 64, 48, datatype=datatype)
    inputs = {"x": x, "topk_ids": ids, "topk_weights": weights, "w_gate_up": w_gate_up, "w_down": w_down}
    want = formulas.moe(x.values, ids, *values(weights, w_gate_up, w_down))
    assert_close(outputs_of(daemon.infer("moe", inputs))["y"], want)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("datatype", "storage"), [("BF16", "<u2"), ("FP32", "<u4")])
def test_qkv_split_keeps_every_bit(daemon, datatype, storage, transposed):
    bits = rng.integers(0, np.iinfo(storage).max, (37, 6 + 7 + 15), storage)
    sizes = {"num_q_heads": 2, "head_q": 3, "num_k_heads": 1, "head_k": 7, "num_v_heads": 3, "head_v": 5}
    mixed = Typed(datatype, bits.T if transposed else bits)
    parts = daemon.infer("qkv_split", {"mixed_qkv": mixed}, sizes | {"transposed": transposed}).tensors()
    assert [part.shape for part in parts.values()] == [(1, 37, 2, 3), (1, 37, 1, 7), (1, 37, 3, 5)]
    assert np.array_equal(np.hstack([part.view(storage).reshape(37, -1) for part in parts.values()]), bits)


@pytest.mark.parametrize("options", [{}, {"p_dropout": 0.25, "causal": True}], ids=str)
def test_fmha_forward_and_backward(daemon, options):
    cu_seqlens = offsets([70, 0, 33])
    qkv, d_o = normal(103, 3, 2, 64, datatype="FP16"), normal(103, 2, 64, datatype="FP16")
    inputs, parameters = {"qkv": qkv, "cu_seqlens": cu_seqlens}, options | {"seed": 2**64 - 1}
    reply = daemon.infer("fmha_fwd", inputs, parameters, [*BOTH, "probs"])
    forward = outputs_of(reply)
    dropped = np.signbit(forward.pop("probs").bits)
    assert dropped.shape == (3, 2, 70, 70) and dropped.any() == bool(options)
    *want, dqkv = formulas.fmha(qkv.values, cu_seqlens, d_o.values, dropped, **options)
    assert_attention(reply, want)
    backward = outputs_of(daemon.infer("fmha_bwd", inputs | forward | {"do": d_o}, parameters))
    assert_close(backward["dqkv"], dqkv, roundings=8)


def test_seeds_that_differ_in_their_last_bit_give_other_masks(daemon):
    inputs = {"qkv": normal(16, 3, 1, 32), "cu_seqlens": [0, 16]}
    masks = [
        daemon.infer("fmha_fwd", inputs, {"p_dropout": 0.5, "seed": seed}, ["probs"])
        .tensors()["probs"]
        .tobytes()
        for seed in (2**63, str(2**63), 2**63 + 1)
    ]
    assert masks[0] == masks[1] != masks[2]


def test_empty_batches_are_legal(daemon):
    def shapes(op, inputs, **parameters):
        return [tensor.shape for tensor in daemon.infer(op, inputs, parameters).tensors().values()]

    none, table = normal(0, 2, 32), {"kv_indptr": [0], "kv_indices": [], "kv_lens": []}
    pools = {"k_cache": normal(0, 4, 2, 32), "v_cache": normal(0, 4, 2, 32)}
    assert shapes("paged_attention", {"q": none} | pools | table) == [(0, 2, 32)]
    pools = {"ckv_cache": normal(0, 4, 512), "kpe_cache": normal(0, 4, 64)}
    queries = {"q_nope": normal(0, 2, 512), "q_pe": normal(0, 2, 64)}
    assert shapes("mla", queries | pools | table, sm_scale=1) == [(0, 2, 512)]
    assert shapes("prefill", {"q": none, "k": none, "v": none, "qo_indptr": [0]}) == [(0, 2, 32)]
    parts = {"o_parts": normal(2, 0, 2, 32), "lse_parts": normal(2, 0, 2, datatype="FP32")}
    assert shapes("merge_states", parts) == [(0, 2, 32), (0, 2)]
    assert shapes("grouped_gemm", {"x": normal(0, 16), "w": normal(1, 32, 16), "seg_indptr": [0, 0]}) == [
        (0, 32)
    ]
    routing = {"topk_ids": np.zeros((0, 2), "<i4"), "topk_weights": np.zeros((0, 2), "<f4")}
    experts = {"w_gate_up": normal(2, 32, 16), "w_down": normal(2, 16, 16)}
    assert shapes("moe", {"x": normal(0, 16)} | routing | experts) == [(0, 16)]
    assert shapes("fmha_fwd", {"qkv": normal(0, 3, 2, 32), "cu_seqlens": [0]}) == [(0, 2, 32), (0, 2)]


# ---- Requests that share launches ----


@pytest.mark.concurrent
def test_merged_decodes_keep_their_own_parameters_and_outputs(daemon):
    shape = {"num_pages": 512, "page_size": 16, "num_kv_heads": 2, "head_dim": 64}
    daemon.call("PUT", "/v2/caches/crowd", {"kind": "gqa", "datatype": "BF16"} | shape)
    requests, wanted = [], []
    for seq in range(48):
        q, k, v = (
            normal(1 + seq % 3, 4 if seq % 5 else 2, 64),
            normal(40 + seq, 2, 64),
            normal(40 + seq, 2, 64),
        )
        options = {"causal": True, "sm_scale": 0.1 if seq % 4 else 0.2}
        sinks = {"sinks": rng.normal(3, 1, len(q.bits[0])).astype("<f4")} if seq % 7 == 0 else {}
        old, new = slice(len(k.bits) - len(q.bits)), slice(-len(q.bits), None)
        rows = {"k": k.at(old), "v": v.at(old), "seq_ids": [seq], "start_pos": [0]}
        daemon.infer("kv_append", rows, {"cache": "crowd"})
        inputs = {"q": q, "k": k.at(new), "v": v.at(new), "seq_ids": [seq], "start_pos": [old.stop]}
        requests.append((inputs | sinks, {"cache": "crowd"} | options, BOTH[: 1 + seq % 2]))
        wanted.append(formulas.attend(*values(q, k, v), **options, **sinks))
    for reply, (_, _, outputs), want in zip(
        in_a_crowd(daemon, "paged_attention", requests), requests, wanted, strict=True
    ):
        assert list(reply.tensors()) == outputs
        assert_close(outputs_of(reply)["o"], want[0])
        if "lse" in outputs:
            assert_attention(reply, want)


@pytest.mark.concurrent
def test_merged_gemms_share_resident_weights(daemon):
    w = normal(3, 512, 512)
    daemon.put_tensor("w", w.bits, "BF16")
    requests, wanted = [], []
    for index in range(40):
        segments, chosen = offsets(rng.integers([0, 1, 0], 9)), [None, [2, 2, 0]][index % 2]
        inputs = {"x": normal(segments[-1], 512), "seg_indptr": segments}
        requests.append((inputs | ({"weight_indices": chosen} if chosen else {}), {"bind.w": "w"}))
        wanted.append(formulas.grouped_gemm(inputs["x"].values, w.values, segments, chosen))
    for reply, want in zip(in_a_crowd(daemon, "grouped_gemm", requests), wanted, strict=True):
        assert_close(outputs_of(reply)["y"], want)


def test_merged_moe_requests_share_resident_experts(daemon):
    w_gate_up, w_down = normal(4, 512, 256, scale=0.06), normal(4, 256, 256)
    daemon.put_tensor("gate_up", w_gate_up.bits, "BF16")
    daemon.put_tensor("down", w_down.bits, "BF16")
    requests, wanted = [], []
    for index in range(40):
        tokens, top_k = 1 + index % 3, 1 + (index % 4 > 0)
        x, ids, weights = (
            normal(tokens, 256),
            rng.integers(-1, 4, (tokens, top_k)),
            normal(tokens, top_k, datatype="FP32"),
        )
        bound = {"bind.w_gate_up": "gate_up", "bind.w_down": "down"}
        requests.append(({"x": x, "topk_ids": ids, "topk_weights": weights}, bound))
        wanted.append(formulas.moe(x.values, ids, *values(weights, w_gate_up, w_down)))
    for reply, want in zip(in_a_crowd(daemon, "moe", requests), wanted, strict=True):
        assert_close(outputs_of(reply)["y"], want)


@pytest.mark.parametrize("op", ["mla", "paged_attention", "prefill", "qkv_split", "fmha_fwd", "fmha_bwd"])
def test_merged_requests_get_what_they_get_alone(daemon, op):
    model, parameters = small_request(op)
    shared = {name: model[name] for name in model if name.endswith("_cache") or name == "sinks"}
    for name, (datatype, bits) in shared.items():
        daemon.put_tensor(name, bits, datatype)
        parameters[f"bind.{name}"] = name
    parameters["batch_invariant"], requests = True, []
    for _ in range(40):
        fresh = {name: value for name, value in small_request(op)[0].items() if name not in shared}
        requests.append((fresh | {name: model[name] for name in model if name == "kv_indices"}, parameters))
    for reply, request in zip(in_a_crowd(daemon, op, requests), requests, strict=True):
        for name, alone in daemon.infer(op, *request).tensors().items():
            assert reply.tensors()[name].tobytes() == alone.tobytes()
