"""A real checkpoint, straight from the Hugging Face cache."""

import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors import safe_open

sys.path.append(str(Path(__file__).parents[1] / "daemon"))
from harness import Daemon


@pytest.fixture(scope="module")
def snapshot():
    return Path(
        snapshot_download("distilbert/distilgpt2", allow_patterns=["model.safetensors", "config.json"])
    )


def assert_holds_the_model(daemon, snapshot):
    listed = {tensor["name"]: tensor for tensor in daemon.call("GET", "/v2/tensors")["tensors"]}
    with safe_open(snapshot / "model.safetensors", "numpy") as model:
        assert sorted(listed) == sorted(model.keys()) and "transformer.wte.weight" in listed
        for name, tensor in listed.items():
            array = model.get_tensor(name)
            assert (tensor["datatype"], tensor["shape"]) == ("FP32", list(array.shape))
            assert daemon.send("GET", f"/v2/tensors/{name}/data").body == array.tobytes()


def test_weights_loads_the_snapshot(snapshot):
    with Daemon("--weights", snapshot) as daemon:
        assert_holds_the_model(daemon, snapshot)


def test_the_file_can_be_posted(snapshot):
    with Daemon() as daemon:
        daemon.send("POST", "/v2/tensors", (snapshot / "model.safetensors").read_bytes())
        assert_holds_the_model(daemon, snapshot)
