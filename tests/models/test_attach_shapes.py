"""Models with unusual heads and masks, at their real head sizes, on the daemon's device."""

import attnd.transformers
import pytest
import torch
from images import with_image
from sweep import assert_within_rounding, logits_of, relative_error, tiny_model


def shapes_of(remote):
    fields = [cache.info() for cache in remote.caches]
    return {
        (f["num_layers"], f["num_kv_heads"], f["head_dim"], f.get("head_dim_v", f["head_dim"]))
        for f in fields
    }


@pytest.mark.parametrize(
    "model_type, changes, shapes",
    [
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}, {(1, 2, 256, 256), (1, 2, 512, 512)}),
        ("mimo_v2_flash", {"head_dim": 192, "v_head_dim": 128}, {(2, 2, 192, 128), (2, 4, 192, 128)}),
        ("llama4_text", {"head_dim": 128}, {(4, 2, 128, 128)}),
        ("llama", {"head_dim": 36}, {(4, 2, 40, 40)}),
    ],
)
def test_each_shape_of_layer_has_a_cache_of_its_size(client, device, model_type, changes, shapes):
    model = tiny_model(model_type, **changes).to(device)
    with attnd.transformers.attach(model, client, max_tokens=256) as remote:
        got = logits_of(model)
        assert shapes_of(remote) == shapes
    assert_within_rounding(model, got)


def test_a_context_in_several_caches_is_resumed_by_one_id(client, device):
    model, x = (
        tiny_model("mimo_v2_flash", head_dim=64, v_head_dim=64).to(device),
        torch.arange(10, 40, device=device)[None],
    )
    want = model(x).logits
    with attnd.transformers.attach(model, client, name="mimo") as remote, remote.cache, remote.caches[1]:
        model(x[:, :20], past_key_values=(past := remote.past()))
        resumed = remote.past(past.fork().seq_ids, claim=True)
        assert relative_error(model(x[:, 20:], past_key_values=resumed).logits, want[:, 20:]) < 5e-3
        assert [cache.name for cache in remote.caches] == ["mimo", "mimo.1"]


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
def test_an_images_tokens_see_each_other(client, device, model_type):
    model, inputs = with_image(model_type)
    model, inputs = model.to(device), {name: value.to(device) for name, value in inputs.items()}
    with attnd.transformers.attach(model, client, max_tokens=256):
        got = logits_of(model, **inputs)
    causal = {name: 0 * value if "token_type" in name else value for name, value in inputs.items()}
    assert relative_error(got, logits_of(model, **causal)) > 0.05
    assert_within_rounding(model, got, **inputs)


def test_packed_sequences_and_padding_between_tokens(client, device):
    model, x = tiny_model("gemma2").to(device), torch.arange(10, 22, device=device)[None]
    real = torch.tensor([[1, 1, 0, 1, 1, 1, 1, 0, 0, 1, 1, 1]], device=device)
    for inputs in {"position_ids": (x - 10) % 6, "use_cache": False}, {"attention_mask": real}:
        want = model(x, **inputs).logits
        with attnd.transformers.attach(model, client):
            assert relative_error(model(x, **inputs).logits[real > 0], want[real > 0]) < 5e-3


def test_a_cache_with_wider_heads_keeps_them(daemon, device):
    """Release 0.1.0 padded heads of 48 to 64."""
    model = tiny_model("llama", head_dim=48).to(device)
    with daemon.create_cache("gqa", 32, name="old", dtype="FP16", num_layers=4, num_kv_heads=2, head_dim=64):
        with attnd.transformers.attach(model, daemon, name="old"):
            got = logits_of(model)
        assert_within_rounding(model, got)
