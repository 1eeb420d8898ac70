"""The official client, unmodified."""

import contextlib
import os

import formulas
import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from harness import Daemon
from samples import OPS, SMALL_CACHE, Typed, assert_close, normal, small_request, typed
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

Q, K, V = (normal(6, heads, 32, datatype="FP16") for heads in (4, 2, 2))
OUT, LSE = formulas.attend(Q.values, K.values, V.values, causal=True)
PREFILL = {"q": Q, "k": K, "v": V}


@pytest.fixture(scope="module")
def daemon():
    with Daemon("--allow-shm") as running:
        yield running


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}", concurrency=8) as connected:
        yield connected


def as_input(name, value, binary=True):
    array = np.asarray(value.bits if isinstance(value, Typed) else value)
    if isinstance(value, Typed) and value.datatype == "BF16":
        array = array.view(ml_dtypes.bfloat16)
    tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array, binary)


def as_inputs(tensors):
    return [as_input(*item) for item in tensors.items()]


def test_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("mla") and not client.is_model_ready("softmax")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [model["name"] for model in client.get_model_repository_index()] == OPS
    assert client.get_model_metadata("mla", "1")["inputs"][0]["shape"] == [-1, -1, -1]
    assert client.get_model_config("moe")["input"][0]["data_type"] == "TYPE_FP16"


@pytest.mark.parametrize("op", OPS)
def test_binary_inference_gives_what_the_wire_gives(daemon, client, op):
    daemon.call("PUT", "/v2/caches/small", SMALL_CACHE)
    inputs, parameters = small_request(op)
    result = client.infer(op, as_inputs(inputs), parameters=parameters, request_id=op, timeout=10**8)
    assert result.get_response()["id"] == op
    for name, bits in daemon.infer(op, inputs, parameters).tensors().items():
        assert result.as_numpy(name).shape == bits.shape and result.as_numpy(name).tobytes() == bits.tobytes()
    assert client.get_inference_statistics(op)["model_stats"][0]["inference_count"] >= 2


def test_json_inference(client):
    inputs = [as_input(name, value, binary=False) for name, value in PREFILL.items()]
    outputs = [triton.InferRequestedOutput(name, binary_data=False) for name in ("o", "lse")]
    result = client.infer("prefill", inputs, outputs=outputs, parameters={"causal": True})
    assert_close(Typed("FP16", result.as_numpy("o")), OUT)
    np.testing.assert_allclose(result.as_numpy("lse"), LSE, atol=5e-3)


def test_asynchronous_inference(client):
    scales = np.linspace(0.05, 0.4, 8).tolist()
    pending = [
        client.async_infer("prefill", as_inputs(PREFILL), parameters={"sm_scale": scale}) for scale in scales
    ]
    for scale, request in zip(scales, pending, strict=True):
        want = formulas.attend(Q.values, K.values, V.values, scale)[0]
        assert_close(Typed("FP16", request.get_result().as_numpy("o")), want)


def test_fp8_travels_as_uint8(client):
    x, w = typed(np.arange(16)[None], "FP8_E4M3"), typed(np.eye(16)[None], "FP8_E4M3")
    parameters = {"datatype.x": "FP8_E4M3", "datatype.w": "FP8_E4M3", "out_datatype": "FP32"}
    result = client.infer(
        "grouped_gemm", as_inputs({"x": x, "w": w, "seg_indptr": [0, 1]}), parameters=parameters
    )
    assert result.as_numpy("y").tolist() == [list(range(16))]


def test_errors_reach_the_caller(client):
    with pytest.raises(InferenceServerException, match="casual") as caught:
        client.infer("prefill", as_inputs(PREFILL), parameters={"casual": True})
    assert caught.value.status() == "400"
    with pytest.raises(InferenceServerException, match="Content-Encoding"):
        client.infer("prefill", as_inputs(PREFILL), request_compression_algorithm="gzip")


def attend_in_region(client, write, read):
    """All tensors but `lse` lie in the region "r", the indices among them, most at odd offsets."""
    tensors, inputs, offset = (
        {"qo_indptr": np.array([0, 6], "<i4")} | {n: t.bits for n, t in PREFILL.items()},
        [],
        0,
    )
    for name, array in tensors.items():
        tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_shared_memory("r", array.nbytes, offset))
        offset += array.nbytes
    write(list(tensors.values()))
    outputs = [triton.InferRequestedOutput("o"), triton.InferRequestedOutput("lse")]
    outputs[0].set_shared_memory("r", 4096, 4096)
    result = client.infer("prefill", inputs, outputs=outputs, parameters={"causal": True})
    assert result.get_output("o") == {"name": "o", "datatype": "FP16", "shape": list(OUT.shape)}
    assert_close(Typed("FP16", read(np.float16, [4096])[2048 : 2048 + OUT.size].reshape(OUT.shape)), OUT)
    np.testing.assert_allclose(result.as_numpy("lse"), LSE, atol=5e-3)


def test_system_shared_memory(client):
    key = f"/attnd-test-{os.getpid()}"
    with contextlib.ExitStack() as cleanup:
        region = shared_memory.create_shared_memory_region("r", key, 8192)
        cleanup.callback(shared_memory.destroy_shared_memory_region, region)
        client.register_system_shared_memory("r", key, 8192)
        cleanup.callback(client.unregister_system_shared_memory)
        assert client.get_system_shared_memory_status() == [
            {"name": "r", "key": key, "offset": 0, "byte_size": 8192}
        ]
        attend_in_region(
            client,
            lambda arrays: shared_memory.set_shared_memory_region(region, arrays),
            lambda *view: shared_memory.get_contents_as_numpy(region, *view).copy(),
        )


def test_cuda_shared_memory(daemon, client):
    daemon.needs_gpu()
    cuda = pytest.importorskip("tritonclient.utils.cuda_shared_memory", exc_type=(ImportError, RuntimeError))
    region = cuda.create_shared_memory_region("r", 8192, 0)
    client.register_cuda_shared_memory("r", cuda.get_raw_handle(region), 0, 8192)
    assert client.get_cuda_shared_memory_status() == [{"name": "r", "device_id": 0, "byte_size": 8192}]
    attend_in_region(
        client,
        lambda arrays: cuda.set_shared_memory_region(region, arrays),
        lambda *view: cuda.get_contents_as_numpy(region, *view),
    )
    client.unregister_cuda_shared_memory("r")
    cuda.destroy_shared_memory_region(region)
