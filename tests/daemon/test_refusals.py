"""A bad inference request gets an error that names its cause, and changes nothing."""

import json

import numpy as np
import pytest
from harness import refused
from samples import OPS, SMALL_CACHE, as_typed, normal, small_request

ABSENT = object()


@pytest.fixture(scope="module", autouse=True)
def caches(daemon):
    daemon.call("PUT", "/v2/caches/small", SMALL_CACHE)
    daemon.call(
        "PUT", "/v2/caches/latent", {"kind": "mla", "datatype": "BF16", "num_pages": 4, "page_size": 4}
    )
    yield
    assert [cache["num_sequences"] for cache in daemon.call("GET", "/v2/caches")["caches"]] == [0, 0]


def changed(original, changes):
    return {name: value for name, value in (original | changes).items() if value is not ABSENT}


def from_a_cache():
    inputs, parameters = small_request("kv_append")
    return inputs | {"q": normal(3, 4, 32)}, parameters | {"causal": True}


def f32(*shape):
    return normal(*shape, datatype="FP32")


def fp8(*shape):
    return normal(*shape, datatype="FP8_E4M3")


FP8_GEMM = {"x": fp8(5, 32), "w": fp8(3, 16, 32)}
READ_ONLY = dict.fromkeys(["k", "v", "start_pos", "steps"], ABSENT)

# The op, what is changed in its inputs and its parameters, and words that the message must have.
MISTAKES = [
    ("mla", {}, {"sm_scale": ABSENT}, "sm_scale"),
    ("mla", {}, {"sm_scale": 0}, "sm_scale"),
    ("mla", {}, {"sm_scale": 1e39}, "sm_scale"),
    ("mla", {}, {"sm_scale": 1e-50}, "sm_scale"),
    ("mla", {}, {"sm_scale": "0,125"}, "sm_scale 0,125"),
    ("mla", {}, {"sm_scale": float("nan")}, "sm_scale"),
    ("mla", {}, {"causal": "yes"}, "causal yes"),
    ("mla", {}, {"window_left": 3}, "window_left"),
    ("mla", {}, {"layer": 0}, "layer cache"),
    ("mla", {}, {"timeout": -1}, "timeout"),
    ("mla", {}, {"cache": "latent"}, "cache"),
    ("mla", {"q_nope": normal(2, 129, 512), "q_pe": normal(2, 129, 64)}, {}, "q_nope 129"),
    ("mla", {"q_nope": normal(2, 2, 576)}, {}, "q_nope 576 512"),
    ("mla", {"q_pe": normal(2, 2, 64, datatype="FP16")}, {}, "q_pe FP16 BF16"),
    ("mla", {"ckv_cache": normal(3, 0, 512), "kpe_cache": normal(3, 0, 64)}, {}, "ckv_cache page"),
    ("mla", {"kpe_cache": ABSENT}, {}, "kpe_cache"),
    ("mla", {"ckv": normal(2, 512), "kpe": normal(2, 64)}, {}, "ckv cache"),
    ("mla", {"seq_ids": [1, 2]}, {}, "seq_ids cache"),
    ("mla", {"qo_indptr": [1, 1, 2]}, {}, "qo_indptr[0]"),
    ("mla", {"qo_indptr": [0, 3, 2]}, {}, "qo_indptr"),
    ("mla", {"qo_indptr": [0, 2**32 + 1, 2]}, {}, "qo_indptr[1] 4294967297"),
    ("mla", {"qo_indptr": [0, 2]}, {}, "qo_indptr"),
    ("mla", {"qo_indptr": []}, {}, "qo_indptr"),
    ("mla", {"kv_indptr": [0, 2, 4]}, {}, "kv_indptr"),
    ("mla", {"kv_indices": [0, 1, 3]}, {}, "kv_indices[2] 3"),
    ("mla", {"kv_indices": [0, -1, 2]}, {}, "kv_indices[1] -1"),
    ("mla", {"kv_indices": [0, 2**32, 2]}, {}, "kv_indices[1]"),
    ("mla", {"kv_lens": [5, 1]}, {}, "kv_lens[0] 5"),
    ("mla", {"kv_lens": [1, -1]}, {}, "kv_lens[1] -1"),
    ("mla", {"kv_lens": f32(2)}, {}, "kv_lens FP32 INT32"),
    ("paged_attention", {"q": normal(3, 4, 32), "qo_indptr": ABSENT}, {}, "qo_indptr"),
    ("paged_attention", {"q": normal(2, 3, 32), "sinks": ABSENT}, {}, "q 3 heads"),
    ("paged_attention", {"sinks": f32(2)}, {}, "sinks"),
    ("paged_attention", {"k_cache": fp8(3, 2, 2, 32)}, {}, "v_cache"),
    ("paged_attention", {"q": normal(2, 4, 32, datatype="FP16")}, {}, "k_cache FP16"),
    ("paged_attention", {}, {"k_scale": 2}, "k_scale FP8_E4M3"),
    ("paged_attention", {}, {"window_left": -2}, "window_left -2"),
    ("paged_attention", {}, {"window_left": 1.5}, "window_left 1.5"),
    ("paged_attention", {}, {"logits_soft_cap": -1}, "logits_soft_cap"),
    ("cached", {}, {"causal": ABSENT}, "causal"),
    ("cached", {}, {"layer": 1}, "layer 1"),
    ("cached", {}, {"cache": "latent"}, "latent mla"),
    ("cached", {}, {"cache": "no/such"}, "cache no/such"),
    ("cached", {}, {"v_scale": 2}, "v_scale"),
    ("cached", {"v": ABSENT}, {}, "v"),
    ("cached", {"start_pos": ABSENT}, {}, "start_pos"),
    ("cached", {"seq_ids": ABSENT}, {}, "seq_ids"),
    ("cached", {"k": ABSENT, "v": ABSENT}, {}, "start_pos"),
    ("cached", {"seq_ids": [1, 1]}, {}, "seq_ids"),
    ("cached", {"seq_ids": [1, 2**53]}, {}, "seq_ids[1]"),
    ("cached", {"start_pos": [0, -1]}, {}, "start_pos[1]"),
    ("cached", {"steps": [0, -1]}, {}, "steps[1]"),
    ("cached", {"kv_lens": [1, 2]}, {}, "kv_lens cache"),
    ("cached", {"k": normal(3, 1, 32), "v": normal(3, 1, 32)}, {}, "k small"),
    ("cached", READ_ONLY | {"q": normal(3, 4, 64)}, {}, "q 64"),
    ("cached", READ_ONLY | {"q": normal(3, 4, 32, datatype="FP16")}, {}, "q FP16 BF16"),
    ("kv_append", {}, {"cache": ABSENT}, "cache"),
    ("kv_append", {}, {"cache": "latent"}, "ckv"),
    ("kv_append", {"k": ABSENT, "v": ABSENT}, {}, "k"),
    ("kv_append", {"ckv": normal(3, 512), "kpe": normal(3, 64)}, {}, "ckv"),
    ("kv_append", {"qo_indptr": ABSENT}, {}, "qo_indptr"),
    ("prefill", {"q": normal(3, 4, 44), "k": normal(5, 2, 44), "v": normal(5, 2, 48)}, {}, "44 512"),
    ("prefill", {"v": normal(5, 2, 520)}, {}, "v 520"),
    ("prefill", {"k": normal(5, 0, 32), "v": normal(5, 0, 32)}, {}, "k"),
    ("prefill", {"kv_indptr": ABSENT}, {}, "kv_indptr"),
    ("prefill", {"qo_indptr": ABSENT}, {}, "qo_indptr"),
    ("prefill", {"kv_indptr": [0, 2, 6]}, {}, "kv_indptr 6 5"),
    ("merge_states", {"o_parts": normal(2, 3, 4, 30)}, {}, "o_parts 30"),
    ("merge_states", {"lse_parts": f32(3, 3, 4)}, {}, "lse_parts"),
    ("grouped_gemm", {"x": normal(5, 20), "w": normal(3, 16, 20)}, {}, "20 8"),
    ("grouped_gemm", {"w": normal(3, 12, 32)}, {}, "w 12 8"),
    ("grouped_gemm", {"w": normal(3, 32, 16)}, {}, "w"),
    ("grouped_gemm", {"weight_indices": [0, 3]}, {}, "weight_indices[1] 3"),
    ("grouped_gemm", {"weight_indices": ABSENT}, {}, "weight_indices"),
    ("grouped_gemm", {"seg_indptr": [0, 2, 4]}, {}, "seg_indptr"),
    ("grouped_gemm", {"x_scale": f32(1)}, {}, "x_scale FP8_E4M3"),
    ("grouped_gemm", FP8_GEMM | {"x_scale": f32(2)}, {}, "x_scale [2] [5]"),
    ("grouped_gemm", FP8_GEMM | {"w_scale": f32(3, 2, 1)}, {}, "w_scale"),
    ("grouped_gemm", FP8_GEMM | {"w": fp8(3, 32, 16)}, {"w_layout": "kn"}, "w_layout"),
    ("grouped_gemm", {}, {"w_layout": "NK"}, "w_layout nk kn"),
    ("grouped_gemm", {}, {"out_datatype": "INT32"}, "out_datatype"),
    ("grouped_gemm", {}, {"datatype.x": "FP8_E4M3"}, "datatype.x"),
    ("grouped_gemm", {}, {"datatype.x_scale": "BF16"}, "datatype.x_scale"),
    ("grouped_gemm", {}, {"bind.w": "w"}, "w bind"),
    ("grouped_gemm", {}, {"bind.z": "z"}, "bind.z"),
    ("grouped_gemm", {}, {"bind.y": "../y"}, "../y"),
    ("moe", {"topk_ids": [[0, 1], [2, -2], [1, 1]]}, {}, "topk_ids -2"),
    ("moe", {"topk_ids": [[0, 1], [2, 3], [1, 1]]}, {}, "topk_ids 3"),
    ("moe", {"w_gate_up": normal(3, 16, 32)}, {}, "w_gate_up"),
    ("moe", {"w_down": normal(3, 16, 32)}, {}, "w_down"),
    ("qkv_split", {}, {"head_v": 6}, "mixed_qkv 23 26"),
    ("qkv_split", {}, {"head_v": ABSENT}, "head_v"),
    ("qkv_split", {}, {"head_v": 2**40}, "head_v"),
    ("qkv_split", {}, {"transposed": True}, "mixed_qkv"),
    ("fmha_fwd", {}, {"p_dropout": 0.1}, "seed"),
    ("fmha_fwd", {}, {"p_dropout": 1, "seed": 1}, "p_dropout"),
    ("fmha_fwd", {}, {"p_dropout": 0.1, "seed": -1}, "seed -1"),
    ("fmha_fwd", {"qkv": normal(5, 3, 2, 96)}, {}, "qkv 96"),
    ("fmha_fwd", {"cu_seqlens": [0, 2, 6]}, {}, "cu_seqlens"),
    ("fmha_bwd", {"do": normal(5, 2, 64)}, {}, "do"),
]


@pytest.mark.parametrize(
    ("op", "inputs", "parameters", "words"), MISTAKES, ids=lambda v: v if isinstance(v, str) else ""
)
def test_mistakes_are_named(daemon, op, inputs, parameters, words):
    valid = from_a_cache() if op == "cached" else small_request(op)
    with refused(400, *words.split(), code="invalid_argument"):
        daemon.infer("paged_attention" if op == "cached" else op, *map(changed, valid, (inputs, parameters)))


@pytest.mark.parametrize("op", OPS)
def test_every_input_has_its_type_and_rank_checked(daemon, op):
    inputs, parameters = small_request(op)
    for name, value in inputs.items():
        datatype, bits = as_typed(value)
        with refused(400, name, "UINT8"):
            daemon.infer(op, inputs | {name: np.zeros(bits.shape, "u1")}, parameters)
        with refused(400, name, "shape"):
            daemon.infer(op, inputs | {name: (datatype, bits[None])}, parameters)


@pytest.mark.parametrize("op", OPS)
def test_unknown_names_are_refused_with_the_known_ones(daemon, op):
    inputs, parameters = small_request(op)
    with refused(400, "extra", next(iter(inputs))):
        daemon.infer(op, inputs | {"extra": [1]}, parameters)
    with refused(400, "extra", "timeout"):
        daemon.infer(op, inputs, parameters | {"extra": 1})
    with refused(400, "extra"):
        daemon.infer(op, inputs, parameters, ["extra"])


def test_what_does_not_exist_is_a_404(daemon):
    inputs, parameters = from_a_cache()
    with refused(404, "nowhere"):
        daemon.infer("paged_attention", inputs, parameters | {"cache": "nowhere"})
    with refused(404, "nowhere"):
        daemon.infer("paged_attention", inputs, parameters | {"bind.sinks": "nowhere"})
    with refused(404, "softmax", "mla"):
        daemon.infer("softmax", inputs, parameters)


def test_resident_indices_are_checked_too(daemon):
    inputs, parameters = small_request("mla")
    del inputs["kv_indices"]
    daemon.put_tensor("pages", np.array([0, 1, 7], "<i4"))
    with refused(400, "kv_indices[2]", "7"):
        daemon.infer("mla", inputs, parameters | {"bind.kv_indices": "pages"})


VALID = json.dumps(
    {
        "inputs": [
            {"name": "mixed_qkv", "datatype": "FP16", "shape": [2, 3], "data": [[1, 2, 3], [4, 5, 6]]}
        ],
        "parameters": {
            "num_q_heads": 1,
            "num_k_heads": 1,
            "num_v_heads": 1,
            "head_q": 1,
            "head_k": 1,
            "head_v": 1,
        },
        "outputs": [{"name": "q"}],
    }
).encode()

# A piece of the valid text, its replacement, and words that the message must have.
MISSPELLINGS = [
    (VALID, b"", "empty"),
    (VALID, b"[]", "object"),
    (VALID, VALID[:-1], "early"),
    (VALID, VALID + b"{}", "follows"),
    (VALID, VALID.decode().encode("utf-16"), "UTF-16"),
    (b'"q"', b"'q'", "byte"),
    (b'"q"', b'"\xe9"', "UTF-8"),
    (b'"q"', b'"\\ud800"', "surrogate"),
    (b'"q"', b'"q\\u0000"', "output"),
    (b"5, 6]", b"5, 06]", "byte"),
    (b"5, 6]", b"5, 6,]", "byte"),
    (b"5, 6]", b"5, " + b"[" * 40 + b"]" * 41, "32"),
    (b"5, 6]", b"5]", "mixed_qkv"),
    (b"5, 6]", b"5, 6, 7]", "mixed_qkv"),
    (b"5, 6]", b'5, "six"]', "mixed_qkv six"),
    (b"5, 6]", b"5, 70000]", "mixed_qkv 70000 FP16"),
    (b"[[1, 2, 3], [4, 5, 6]]", b"[[1, 2], [3, 4], [5, 6]]", "mixed_qkv"),
    (b"[[1, 2, 3], [4, 5, 6]]", b"[1, 2, 3, 4, 5]", "mixed_qkv 5 6"),
    (b"[2, 3]", b"[2, -3]", "shape mixed_qkv"),
    (b"[2, 3]", b"[2000000000, 3]", "mixed_qkv"),
    (b"[2, 3]", b"[4611686018427387904, 3]", "mixed_qkv"),
    (b'"FP16"', b'"float16"', "datatype float16 FP16"),
    (b'"datatype": "FP16", ', b"", "datatype"),
    (b'"name": "mixed_qkv", ', b"", "name"),
    (b', "data": [[1, 2, 3], [4, 5, 6]]', b"", "mixed_qkv data"),
    (b'"data"', b'"parameters": {"binary_data_size": 12}, "data"', "mixed_qkv"),
    (b'"data"', b'"parameters": {"shared_memory_offset": 0}, "data"', "shared_memory_region"),
    (b'"data"', b'"values"', "values"),
    (b'"outputs"', b'"output"', "output outputs"),
    (b'"outputs"', b'"id": 7, "outputs"', "id"),
    (b'"outputs"', b'"inputs": [], "outputs"', "inputs twice"),
    (b'"outputs"', b'"outputs": null, "outputs"', "outputs twice"),
    (b"[2, 3]", b"[\r\n  2,\r\n  3.5\r\n]", "shape [2,3.5]"),
    (b'"head_q": 1', b'"head_q": 1, "head_q": 1', "head_q twice"),
    (b"6]]}", b'6]]}, {"name": "mixed_qkv"}', "mixed_qkv twice"),
    (b'{"name": "q"}', b'{"name": "q"}, {"name": "q"}', "q twice"),
    (b'{"name": "q"}', b'"q"', "outputs name"),
    (b'{"name": "q"}', b'{"name": "q", "parameters": {"classification": 1}}', "classification"),
    (b'"head_q": 1', b'"head_q": 1, "bind.k": "t", "bind.v": "t"', "bind.k bind.v"),
]


@pytest.mark.parametrize(
    ("piece", "replacement", "words"), MISSPELLINGS, ids=lambda v: v if isinstance(v, str) else ""
)
def test_malformed_json_is_explained(daemon, piece, replacement, words):
    assert piece in VALID
    with refused(400, *words.split()):
        daemon.send("POST", "/v2/models/qkv_split/infer", VALID.replace(piece, replacement))
