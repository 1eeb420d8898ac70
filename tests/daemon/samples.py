"""Random tensors in the wire's types, valid requests for every op, and how close results must be."""

from typing import NamedTuple

import numpy as np
from harness import DATATYPES

rng = np.random.default_rng(2026)

MLA_SCALE = 0.07

# Every finite FP8 E4M3 magnitude, by its code.
FP8_VALUES = np.array([np.ldexp(m + 8 * (e > 0), max(e, 1) - 10) for e in range(16) for m in range(8)])[:127]


class Typed(NamedTuple):
    """A tensor as `Daemon.infer` takes it."""

    datatype: str
    bits: np.ndarray

    @property
    def values(self):
        if self.datatype == "BF16":
            with np.errstate(invalid="ignore"):  # signalling NaNs
                return (self.bits.astype(np.uint32) << 16).view(np.float32).astype(float)
        if self.datatype == "FP8_E4M3":
            return np.concatenate([FP8_VALUES, [np.nan], -FP8_VALUES, [np.nan]])[self.bits]
        return self.bits.astype(float)

    def at(self, index):
        return Typed(self.datatype, np.ascontiguousarray(self.bits[index]))


def typed(values, datatype="BF16"):
    """The nearest values of the type; ties go to the even code."""
    values = np.asarray(values)
    if datatype == "BF16":
        wide = values.astype(np.float32).view(np.uint32)
        return Typed(datatype, ((wide >> 16) + ((wide & 0xFFFF) + (wide >> 16 & 1) > 0x8000)).astype("<u2"))
    if datatype == "FP8_E4M3":
        code = np.rint(np.interp(np.abs(values), FP8_VALUES, np.arange(127)))
        return Typed(datatype, code.astype("u1") | np.signbit(values).astype("u1") << 7)
    return Typed(datatype, values.astype(DATATYPES[datatype]))


def as_typed(value):
    """Any input of `Daemon.infer` but a dict."""
    if isinstance(value, tuple):
        return Typed(*value)
    array = np.array(value, "<i8") if isinstance(value, list) else value
    return Typed(f"INT{array.itemsize * 8}", array)


def normal(*shape, datatype="BF16", scale=1.0):
    return typed(rng.normal(0, scale, shape), datatype)


def offsets(lengths):
    return [0, *np.cumsum(lengths).tolist()]


def outputs_of(reply):
    types = {output["name"]: output["datatype"] for output in reply.json()["outputs"]}
    return {name: Typed(types[name], bits) for name, bits in reply.tensors().items()}


def assert_close(got, want, roundings=2):
    """No element is further off than `roundings` last places of its row's largest, or a typical one.

    Kernels round weights or activations to 16 bits once on the way, and the result once more."""
    assert got.bits.shape == want.shape and want.size > 0
    last_place = {"BF16": 2.0**-7, "FP16": 2.0**-10, "FP32": 2.0**-12}[got.datatype]
    size = np.maximum(np.abs(want).max(axis=-1, keepdims=True), np.abs(want).mean())
    np.testing.assert_array_less(np.abs(got.values - want) / (size * last_place + 1e-30), roundings)


def assert_attention(reply, want):
    got = outputs_of(reply)
    assert_close(got["o"], want[0])
    np.testing.assert_allclose(got["lse"].bits, want[1], atol=5e-3)


def in_pages(kv_lens, page_size, **rows):
    """The inputs for the caller's pages: shuffled, one spare to each sequence, NaN wherever unused."""
    counts = [length // page_size + 1 for length in kv_lens]
    table, starts = rng.permutation(sum(counts)), offsets(counts)
    places = [
        (table[start + at // page_size], at % page_size)
        for start, length in zip(starts, kv_lens, strict=False)
        for at in range(length)
    ]
    inputs = {"kv_indptr": starts, "kv_indices": table.astype("<i4"), "kv_lens": list(kv_lens)}
    for name, (datatype, bits) in rows.items():
        pool = np.empty((len(table), page_size, *bits.shape[1:]), bits.dtype)
        pool.view("u1").fill(0xFF)
        for place, row in zip(places, bits, strict=True):
            pool[place] = row
        inputs[name] = Typed(datatype, pool)
    return inputs


def small_request(op):
    """Valid inputs and parameters. `kv_append` wants the cache SMALL_CACHE under the name "small"."""
    qkv = {"qkv": normal(5, 3, 2, 32), "cu_seqlens": [0, 2, 5]}
    return {
        "mla": lambda: (
            {"q_nope": normal(2, 2, 512), "q_pe": normal(2, 2, 64), "qo_indptr": [0, 1, 2]}
            | in_pages([3, 1], 2, ckv_cache=normal(4, 512), kpe_cache=normal(4, 64)),
            {"sm_scale": MLA_SCALE},
        ),
        "paged_attention": lambda: (
            {"q": normal(2, 4, 32), "qo_indptr": [0, 1, 2], "sinks": normal(4, datatype="FP32")}
            | in_pages([3, 1], 2, k_cache=normal(4, 2, 32), v_cache=normal(4, 2, 32)),
            {},
        ),
        "kv_append": lambda: (
            {"k": normal(3, 2, 32), "v": normal(3, 2, 32), "qo_indptr": [0, 1, 3]}
            | {"seq_ids": [1, 2], "start_pos": [0, 0], "steps": [1, 1]},
            {"cache": "small"},
        ),
        "prefill": lambda: (
            {"q": normal(3, 4, 32), "k": normal(5, 2, 32), "v": normal(5, 2, 32)}
            | {"qo_indptr": [0, 1, 3], "kv_indptr": [0, 2, 5], "sinks": normal(4, datatype="FP32")},
            {"causal": True},
        ),
        "merge_states": lambda: (
            {"o_parts": normal(2, 3, 4, 32), "lse_parts": normal(2, 3, 4, datatype="FP32")},
            {},
        ),
        "grouped_gemm": lambda: (
            {"x": normal(5, 32), "w": normal(3, 16, 32), "seg_indptr": [0, 2, 5], "weight_indices": [2, 0]},
            {},
        ),
        "moe": lambda: (
            {"x": normal(3, 32), "topk_ids": [[0, 1], [2, -1], [1, 1]]}
            | {"topk_weights": normal(3, 2, datatype="FP32")}
            | {"w_gate_up": normal(3, 32, 32, scale=0.2), "w_down": normal(3, 32, 16)},
            {},
        ),
        "qkv_split": lambda: (
            {"mixed_qkv": normal(3, 23)},
            {"num_q_heads": 2, "num_k_heads": 1, "num_v_heads": 3, "head_q": 3, "head_k": 2, "head_v": 5},
        ),
        "fmha_fwd": lambda: (qkv, {}),
        "fmha_bwd": lambda: (
            qkv | {"o": normal(5, 2, 32), "lse": normal(5, 2, datatype="FP32"), "do": normal(5, 2, 32)},
            {},
        ),
        "gated_delta": lambda: (
            {"mixed_qkv": normal(3, 96), "a": normal(3, 2), "b": normal(3, 2), "conv_weight": normal(96, 4)}
            | {"a_log": normal(2, datatype="FP32"), "dt_bias": normal(2, datatype="FP32")}
            | {"state": normal(2, 2, 16, 32, datatype="FP32"), "conv_state": normal(2, 3, 96)}
            | {"qo_indptr": [0, 1, 3]},
            {"num_k_heads": 1, "head_dim_k": 16},
        ),
        "mla_index": lambda: (
            {"q": normal(2, 2, 32), "weights": normal(2, 2, datatype="FP32"), "qo_indptr": [0, 1, 2]}
            | in_pages([3, 2], 2, k_cache=normal(5, 1, 32)),
            {"topk": 2},
        ),
    }[op]()


OPS = [
    *["mla", "paged_attention", "kv_append", "prefill", "merge_states"],
    *["grouped_gemm", "moe", "qkv_split", "fmha_fwd", "fmha_bwd", "gated_delta", "mla_index"],
]

SMALL_CACHE = {
    "kind": "gqa",
    "datatype": "BF16",
    "num_pages": 64,
    "page_size": 4,
    "num_kv_heads": 2,
    "head_dim": 32,
}
