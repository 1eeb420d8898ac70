"""Requests as people and other clients write them."""

import numpy as np
import pytest
from harness import Daemon, refused
from tokens import create_cache, run_step

INPUTS = [{"name": name, "datatype": "bf16", "shape": [1, 1, 32], "data": [1] * 32} for name in "qkv"]


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as running:
        yield running


def test_the_body_may_repeat_the_model_of_the_path(daemon):
    def ask(**fields):
        return daemon.call("POST", "/v2/models/prefill/infer", {"inputs": INPUTS} | fields)

    (o,) = ask(model_name="prefill", model_version="1")["outputs"]
    assert o["data"] == [1] * 32 and o["datatype"] == "BF16"
    with refused(400, "model_name", "mla", "prefill"):
        ask(model_name="mla")
    with refused(400, "model_version", "2"):
        ask(model_version="2")


def test_types_and_choices_in_either_case(daemon):
    config = {"kind": "MLA", "datatype": "bf16", "num_pages": 1, "page_size": 4}
    cache = daemon.call("PUT", "/v2/caches/c", config)
    assert (cache["kind"], cache["datatype"]) == ("mla", "BF16")
    assert daemon.call("PUT", "/v2/tensors/w?datatype=fp16&shape=1,64,64&fill=Normal")["datatype"] == "FP16"
    inputs = {"x": np.ones((1, 64), "<f2"), "seg_indptr": [0, 1]}
    reply = daemon.infer("grouped_gemm", inputs, {"bind.w": "w", "out_datatype": "fp32"})
    assert reply.tensors()["y"].dtype == np.float32


def test_routes_that_gained_a_query_still_ignore_other_keys(daemon):
    path = f"{create_cache(daemon, 'queried')}/sequences/1"
    run_step(daemon, "queried", 1, 0, [1])
    file = daemon.send("GET", f"{path}/kv").body
    assert daemon.call("PUT", f"{path}/kv?x=1&%zz", file)["lengths"] == [1]
    with refused(400, "epoch"):
        daemon.call("DELETE", f"{path}?x=1&epoch=soon")
    assert daemon.call("DELETE", f"{path}?x=1") == {}
