"""MLA caches and requests whose right answers are plain to see, for tests that are not about kernels.

Every query is zero, so attention is the mean of the context, and a token's row holds one number."""

import numpy as np
from harness import encode_inference, frame

INFER = "/v2/models/mla/infer"


def create_cache(daemon, name, **fields):
    """Returns its path."""
    config = {"kind": "mla", "datatype": "FP16", "num_pages": 16, "page_size": 4} | fields
    daemon.call("PUT", f"/v2/caches/{name}", config)
    return f"/v2/caches/{name}"


def step(cache, seq_id, start_pos=None, tokens=(), heads=1, **parameters):
    """The body and headers that write `tokens`, if any, and attend."""
    rows = max(len(tokens), 1)
    inputs = {"q_nope": np.zeros((rows, heads, 512), "<f2"), "q_pe": np.zeros((rows, heads, 64), "<f2")}
    inputs["seq_ids"] = [seq_id]
    if tokens:
        inputs["ckv"] = np.repeat(np.array(tokens, "<f2")[:, None], 512, axis=1)
        inputs |= {"kpe": np.zeros((rows, 64), "<f2"), "start_pos": [start_pos]}
    return encode_inference(inputs, {"cache": cache, "sm_scale": 1, "causal": False} | parameters)


def framed_step(*arguments, **parameters):
    return frame("POST", INFER, *step(*arguments, **parameters))


def mean_in(reply):
    assert reply.status == 200, reply.body
    o = reply.tensors()["o"]
    assert (o == o.flat[0]).all()
    return float(o.flat[0])


def run_step(daemon, *arguments, **parameters):
    """The mean of the sequence's tokens."""
    return mean_in(daemon.send("POST", INFER, *step(*arguments, **parameters)))
