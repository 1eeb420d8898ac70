"""KServe's own client, unchanged."""

import asyncio

import numpy as np
import pytest
from harness import Daemon
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request_of(values, binary):
    """The mean of two rows, since they weigh the same."""
    inputs = []
    for name, array in values.items():
        inputs.append(InferInput(name, list(array.shape), "FP16" if array.itemsize == 2 else "FP32"))
        inputs[-1].set_data_from_numpy(array, binary_data=binary or array.itemsize == 2)
    return InferRequest("merge_states", inputs, parameters={"binary_data_output": binary})


@pytest.mark.parametrize("binary", [False, True])
def test_health_and_inference(binary):
    rows = np.random.default_rng(0).normal(size=(2, 1, 1, 32)).astype("<f2")
    request = request_of({"o_parts": rows, "lse_parts": np.zeros((2, 1, 1), "<f4")}, binary)

    async def converse(url):
        async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(url) and await client.is_server_ready(url)
            assert await client.is_model_ready(url, "merge_states")
            return await client.infer(url, request, model_name="merge_states")

    with Daemon() as daemon:
        reply = asyncio.run(converse(f"http://127.0.0.1:{daemon.port}"))
    np.testing.assert_allclose(reply.get_output_by_name("o").as_numpy(), rows.mean(0), atol=2e-3)
