"""The inference protocol: JSON and binary tensors, parameters, resident tensors and metadata."""

import json

import numpy as np
import pytest
from harness import Daemon, encode_inference, refused
from samples import FP8_VALUES, OPS, SMALL_CACHE, Typed, as_typed, normal, outputs_of, small_request, typed
from traces import read_trace

ONE_OF_EACH = {"num_q_heads": 1, "num_k_heads": 1, "num_v_heads": 1, "head_q": 1, "head_k": 1, "head_v": 1}


@pytest.fixture(scope="module", autouse=True)
def small_cache(daemon):
    daemon.call("PUT", "/v2/caches/small", SMALL_CACHE)


def as_json(value, flat=False):
    datatype, bits = value = as_typed(value)
    data = bits if datatype.startswith("INT") else value.values
    return {"datatype": datatype, "shape": bits.shape, "data": (data.ravel() if flat else data).tolist()}


def post_json(daemon, op, inputs, **fields):
    body = {"inputs": [{"name": name} | value for name, value in inputs.items()]} | fields
    return daemon.send("POST", f"/v2/models/{op}/infer", body)


def echo(daemon, data, datatype):
    """Three values as the daemon reads them from JSON text and writes them back."""
    tensor = f'{{"name": "mixed_qkv", "datatype": "{datatype}", "shape": [1, 3], "data": {data}}}'
    body = f'{{"inputs": [{tensor}], "parameters": {json.dumps(ONE_OF_EACH)}}}'.encode()
    reply = daemon.send("POST", "/v2/models/qkv_split/infer", body)
    outputs = json.loads(reply.body, parse_constant=pytest.fail)["outputs"]
    return [output["data"][0] for output in outputs]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_json_gives_the_bits_that_binary_gives(daemon, op, flat):
    inputs, parameters = small_request(op)
    binary = outputs_of(daemon.infer(op, inputs, parameters))
    reply = post_json(
        daemon, op, {name: as_json(value, flat) for name, value in inputs.items()}, parameters=parameters
    )
    assert "Inference-Header-Content-Length" not in reply.headers and reply.json()["model_name"] == op
    outputs = {output["name"]: output for output in reply.json()["outputs"]}
    assert outputs.keys() == binary.keys()
    for name, (datatype, bits) in binary.items():
        assert (outputs[name]["datatype"], outputs[name]["shape"]) == (datatype, list(bits.shape))
        assert np.array_equal(typed(outputs[name]["data"], datatype).bits, bits.ravel())


@pytest.mark.parametrize("op", OPS)
def test_resident_inputs_and_outputs_give_the_same_bits(daemon, op):
    inputs, parameters = small_request(op)
    direct = daemon.infer(op, inputs, parameters).tensors()
    for name, value in inputs.items():
        daemon.put_tensor(f"in.{name}", as_typed(value).bits, as_typed(value).datatype)
    parameters |= {f"bind.{name}": f"in.{name}" for name in inputs}
    reply = daemon.infer(op, {}, parameters | {f"bind.{name}": f"out.{name}" for name in direct})
    assert reply.json()["outputs"] == []
    for name, bits in direct.items():
        assert daemon.call("GET", f"/v2/tensors/out.{name}")["shape"] == list(bits.shape)
        assert daemon.send("GET", f"/v2/tensors/out.{name}/data").body == bits.tobytes()


def test_an_output_may_replace_the_tensor_that_it_is_computed_from(daemon):
    x, w = typed(np.ones((4, 16))), typed(2 * np.eye(16)[None])
    daemon.put_tensor("x", x.bits, "BF16")
    for _ in range(3):
        daemon.infer("grouped_gemm", {"w": w, "seg_indptr": [0, 4]}, {"bind.x": "x", "bind.y": "x"})
    assert daemon.send("GET", "/v2/tensors/x/data").body == typed(np.full((4, 16), 8)).bits.tobytes()


def test_binding_an_optional_output_computes_it(daemon):
    inputs, parameters = small_request("prefill")
    lse = daemon.infer("prefill", inputs, parameters, ["lse"]).tensors()
    assert list(daemon.infer("prefill", inputs, parameters | {"bind.lse": "lse"}).tensors()) == ["o"]
    assert list(lse) == ["lse"] and daemon.send("GET", "/v2/tensors/lse/data").body == lse["lse"].tobytes()


def test_outputs_come_in_the_order_and_form_asked_for(daemon):
    outputs = ["v", {"name": "k", "parameters": {"binary_data": False}}, "q"]
    reply = daemon.infer("qkv_split", {"mixed_qkv": np.array([[1, 2, 3]], "<f4")}, ONE_OF_EACH, outputs)
    assert [(output["name"], output.get("data")) for output in reply.json()["outputs"]] == [
        ("v", None),
        ("k", [2]),
        ("q", None),
    ]
    assert reply.body.endswith(np.array([3, 1], "<f4").tobytes())


def test_every_16_bit_number_survives_json(daemon):
    for datatype, storage in (("FP16", "<f2"), ("BF16", "<u2")):
        numbers = Typed(datatype, np.arange(65536, dtype="<u2").view(storage).repeat(3).reshape(-1, 3))
        numbers = numbers.at(~np.isnan(numbers.values[:, 0]))
        reply = post_json(daemon, "qkv_split", {"mixed_qkv": as_json(numbers)}, parameters=ONE_OF_EACH)
        returned = json.loads(reply.body, parse_int=float)["outputs"][0]["data"]
        assert typed(returned, datatype).bits.tobytes() == numbers.bits[:, 0].tobytes()


def test_infinities_and_nan_in_json(daemon):
    assert echo(daemon, "[1e999, -1e999, null]", "FP32") == [np.inf, -np.inf, None]
    assert echo(daemon, "[Infinity, -Infinity, NaN]", "BF16") == [np.inf, -np.inf, None]


def test_numbers_may_be_spelt_in_any_valid_way(daemon):
    assert echo(daemon, "[[5E-1, 0.000025e+5,\r\n\t12000000000000000000000000e-24]]", "FP16") == [
        0.5,
        2.5,
        12,
    ]


def test_values_and_sides_may_be_in_quotes(daemon):
    assert echo(daemon, '["0.5", "-Infinity", "NaN"]', "FP32") == [0.5, -np.inf, None]
    inputs, parameters = small_request("kv_append")
    inputs["seq_ids"] = {"datatype": "INT64", "shape": ["2"], "data": [str(2**53 - 1), "12"]}
    daemon.infer("kv_append", inputs, parameters)
    assert daemon.call("GET", f"/v2/caches/small/sequences/{2**53 - 1}")["lengths"] == [1]


def test_unsigned_integers_carry_types_that_a_client_lacks(daemon):
    x = Typed("FP8_E4M3", np.arange(32, 48, dtype="u1")[None])
    inputs = {"x": x.bits, "w": typed(np.eye(16)[None], "FP8_E4M3"), "seg_indptr": [0, 1]}
    y = outputs_of(daemon.infer("grouped_gemm", inputs, {"datatype.x": "FP8_E4M3"}))["y"]
    assert y.values[0].tolist() == FP8_VALUES[32:48].tolist()
    tensor = {"datatype": "UINT16", "shape": [1, 3], "data": [0x3F80, 0x4000, 0xC040]}
    reply = post_json(
        daemon, "qkv_split", {"mixed_qkv": tensor}, parameters=ONE_OF_EACH | {"datatype.mixed_qkv": "BF16"}
    )
    assert [output["data"] for output in reply.json()["outputs"]] == [[1], [2], [-3]]


def test_parameters_may_be_strings_or_whole_floats(daemon):
    inputs, _ = small_request("prefill")
    replies = [
        daemon.infer(
            "prefill", inputs, {"causal": causal, "sm_scale": scale, "window_left": window}
        ).tensors()["o"]
        for causal, scale, window in ((True, 0.5, 1), ("true", "0.5", "1"), ("True", "5e-1", 1.0))
    ]
    assert replies[0].tobytes() == replies[1].tobytes() == replies[2].tobytes()


def test_the_protocols_own_parameters_are_accepted(daemon):
    inputs, parameters = small_request("moe")
    own = {
        "sequence_id": "abc",
        "sequence_start": True,
        "sequence_end": False,
        "priority": 1,
        "timeout": 10**9,
    }
    assert list(daemon.infer("moe", inputs, parameters | own).tensors()) == ["y"]


def test_null_stands_for_an_absent_field(daemon):
    tensor = {"datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3], "parameters": None}
    reply = post_json(
        daemon, "qkv_split", {"mixed_qkv": tensor}, parameters=ONE_OF_EACH, outputs=None, id=None
    )
    assert len(reply.json()["outputs"]) == 3 and "id" not in reply.json()


@pytest.mark.parametrize("name", ["", 'a"b\\\n', "é\u2028\U0001f600\0", "x" * 5000])
def test_the_id_comes_back_as_it_was(daemon, name):
    tensor = {"datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    assert (
        post_json(daemon, "qkv_split", {"mixed_qkv": tensor}, parameters=ONE_OF_EACH, id=name).json()["id"]
        == name
    )


@pytest.mark.parametrize("op", OPS)
def test_replies_say_what_ran(daemon, op):
    facts = daemon.infer(op, *small_request(op)).json()["parameters"]
    assert facts["kernel"].startswith(("sm90", "portable", "cpu")) and facts["batch_requests"] == 1
    assert facts["queue_us"] >= 0 and facts["compute_us"] > 0


@pytest.mark.parametrize("op", OPS)
def test_metadata_and_config_describe_what_is_accepted(daemon, op):
    metadata, config = (daemon.call("GET", f"/v2/models/{op}{path}") for path in ("", "/versions/1/config"))
    assert metadata["name"] == config["name"] == op and config["max_batch_size"] == 0
    inputs, parameters = small_request(op)
    tensors = {"inputs": {name: as_typed(value) for name, value in inputs.items()}}
    tensors["outputs"] = outputs_of(daemon.infer(op, inputs, parameters))
    for side, given in tensors.items():
        shapes = {tensor["name"]: tensor["shape"] for tensor in metadata[side]}
        assert shapes == {tensor["name"]: tensor["dims"] for tensor in config[side[:-1]]}
        for name, (_, bits) in given.items():
            assert all(side in (-1, real) for side, real in zip(shapes[name], bits.shape, strict=True))
    for tensor in config["input"]:
        if not tensor["optional"]:
            with refused(400, tensor["name"]):
                daemon.infer(
                    op, {name: inputs[name] for name in inputs if name != tensor["name"]}, parameters
                )


def test_mla_can_return_a_trace_of_its_launch(daemon):
    inputs, parameters = small_request("mla")
    reply = daemon.infer("mla", inputs, parameters, ["trace", "o"])
    assert np.array_equal(reply.tensors()["o"], daemon.infer("mla", inputs, parameters).tensors()["o"])
    tracks, kernel = read_trace(reply.tensors()["trace"].tobytes()), reply.json()["parameters"]["kernel"]
    assert all(path[0].startswith(kernel) for path in tracks) and tracks
    events = {event.name for slices in tracks.values() for event in slices}
    assert ("gemm-qk" in events) == kernel.startswith("sm90")
    with refused(400, "bind.trace"):
        daemon.infer("mla", inputs, parameters | {"bind.trace": "kept"})


def test_a_reply_beyond_the_limit_is_refused_before_any_work():
    with Daemon("--max-body", "1MiB") as daemon:
        inputs = {"qkv": normal(1024, 3, 1, 32), "cu_seqlens": [0, 1024]}
        with refused(413, "probs", "--max-body"):
            daemon.infer("fmha_fwd", inputs, {"bind.o": "o"}, ["probs"])
        assert daemon.call("GET", "/v2/tensors") == {"tensors": []}
        daemon.infer("fmha_fwd", inputs, {"bind.probs": "probs"})
        assert daemon.call("GET", "/v2/tensors/probs")["shape"] == [1, 1, 1024, 1024]


def test_a_body_must_hold_exactly_its_binary_tensors(daemon):
    body, headers = encode_inference(*small_request("merge_states"))
    with refused(400, "lse_parts"):
        daemon.send("POST", "/v2/models/merge_states/infer", body[:-1], headers)
    with refused(400, "binary_data_size"):
        daemon.send("POST", "/v2/models/merge_states/infer", body + b"\n", headers)
    for tensors in body, body.replace(b"\0", b"\1"):
        with refused(400, "Inference-Header-Content-Length"):
            daemon.send("POST", "/v2/models/merge_states/infer", tensors)
