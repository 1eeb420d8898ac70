"""Buffers and workspaces are used again, and no reply may show what they held before."""

import numpy as np
import pytest
from harness import Daemon
from samples import OPS, SMALL_CACHE, normal, small_request, typed

# Requests that leave parts of an output with nothing to compute.
SPARSE = {
    "mla": {"kv_lens": [0, 1]},
    "paged_attention": {"kv_lens": [3, 0]},
    "kv_append": {"qo_indptr": [0, 0, 3]},
    "prefill": {"kv_indptr": [0, 5, 5]},
    "merge_states": {"lse_parts": typed(np.full((2, 3, 4), -np.inf), "FP32")},
    "grouped_gemm": {"seg_indptr": [0, 0, 5]},
    "moe": {"topk_ids": [[-1, -1], [2, -1], [-1, -1]]},
    "fmha_fwd": {"qkv": normal(40, 3, 2, 32), "cu_seqlens": [0, 1, 1, 40]},
    "fmha_bwd": {"cu_seqlens": [0, 0, 1, 5]},
    "gated_delta": {"qo_indptr": [0, 0, 3]},
}


def soil(daemon, byte):
    """Sends requests whose inputs and outputs, of every size that is pooled, hold only this byte."""
    sizes = {f"{what}_{part}{end}": 1 for part in "qkv" for what, end in (("num", "_heads"), ("head", ""))}
    for rows in (1 << bits for bits in range(16, 5, -1)):
        daemon.infer("qkv_split", {"mixed_qkv": np.full((rows, 12), byte, "u1").view("<f4")}, sizes)


@pytest.mark.parametrize("op", OPS)
def test_a_reply_does_not_depend_on_earlier_requests(op):
    inputs, parameters = small_request(op)
    replies = []
    with Daemon("--workers", 1) as daemon:
        daemon.call("PUT", "/v2/caches/small", SMALL_CACHE)
        outputs = [output["name"] for output in daemon.call("GET", f"/v2/models/{op}")["outputs"]]
        outputs = [name for name in outputs if name != "trace"]
        for byte in (0x11, 0xFF):
            soil(daemon, byte)
            reply = daemon.infer(op, inputs | SPARSE.get(op, {}), parameters, outputs)
            replies.append({name: array.tobytes() for name, array in reply.tensors().items()})
    assert list(replies[0]) == outputs and replies[0] == replies[1]
