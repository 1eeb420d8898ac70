"""Unusual models and calls: attach gives the model's own answer, or an error that names the cause."""

import attnd
import attnd.transformers
import pytest
import torch
from images import with_image
from sweep import logits_of, relative_error, tiny_model


def assert_close(got, want, tolerance=5e-3):
    assert relative_error(got, want) < tolerance


def tokens(count, batch=1):
    return torch.randint(10, 190, (batch, count))


class Lora(torch.nn.Module):
    """As PEFT's layer, it shows the weight of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.a, self.b = torch.randn(base.in_features, 2), torch.randn(2, base.out_features)

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


CHANGES = {
    "adapter": lambda layer: setattr(layer, "kv_b_proj", Lora(layer.kv_b_proj)),
    "hook": lambda layer: layer.kv_b_proj.register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hook": lambda layer: layer.kv_b_proj.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "forward": lambda layer: setattr(layer.kv_b_proj, "forward", lambda x: -x @ layer.kv_b_proj.weight.T),
    "bias": lambda layer: setattr(layer.kv_b_proj, "bias", torch.nn.Parameter(torch.ones(128))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_kv_b_proj_is_refused_before_or_after_attaching(client, change):
    model = tiny_model("deepseek_v3")
    with attnd.transformers.attach(model, client):
        CHANGES[change](model.model.layers[2].self_attn)
        with pytest.raises(NotImplementedError, match="kv_b_proj"):
            model(tokens(5))
    with pytest.raises(NotImplementedError, match="kv_b_proj"):
        attnd.transformers.attach(model, client)
    assert model.config._attn_implementation == "eager" and client.caches() == []


def test_a_hook_that_only_watches_kv_b_proj_is_called_and_new_weights_count(client):
    model, x, seen = tiny_model("deepseek_v3"), tokens(5), []
    with attnd.transformers.attach(model, client):
        projection = model.model.layers[0].self_attn.kv_b_proj
        projection.register_forward_hook(lambda *_: seen.append(1))
        projection.weight.mul_(2)
        got = model(x).logits
        assert seen == [1]
    assert_close(got, model(x).logits)


def test_fp8_that_would_saturate_names_a_scale_that_works(client):
    model, x = tiny_model("llama"), tokens(9)
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight.mul_(2000)
    attention.o_proj.weight.div_(2000)
    want = model(x).logits
    with attnd.transformers.attach(model, client, kv_dtype="FP8_E4M3") as remote, remote.past() as past:
        with pytest.raises(OverflowError, match="layer 1 .* v_scale of about") as refusal:
            model(x, past_key_values=past)
        assert past.get_seq_length() == 0
    scales = [1, float(str(refusal.value).split()[-1]), 1, 1]
    with attnd.transformers.attach(model, client, kv_dtype="FP8_E4M3", v_scale=scales):
        assert_close(model(x).logits, want, 0.15)  # FP8 keeps four bits
    with (
        attnd.transformers.attach(model, client, kv_dtype="FP8_E4M3", v_scale=1000),
        pytest.warns(RuntimeWarning, match="too small for FP8 at v_scale"),
    ):
        model(x)


def test_activations_beyond_fp16_are_refused(client):
    model = tiny_model("llama")
    model.model.layers[1].self_attn.v_proj.weight.mul_(1e6)
    with attnd.transformers.attach(model, client), pytest.raises(OverflowError, match="bfloat16"):
        model(tokens(4))


@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl"])
def test_a_vision_tower_keeps_its_own_attention(client, model_type):
    model, inputs = with_image(model_type)
    model.set_attn_implementation({"vision_config": "sdpa"})
    with attnd.transformers.attach(model, client):
        got = logits_of(model, **inputs)
        assert model.config.vision_config._attn_implementation == "sdpa"
    assert_close(got, logits_of(model, **inputs))
    assert model.config.vision_config._attn_implementation == "sdpa"
    assert model.config.text_config._attn_implementation == "eager"


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3", "gpt2"])
def test_an_outputs_past_continues_it_and_goes_with_it(client, model_type):
    model, x = tiny_model(model_type), tokens(12, batch=2)
    want = model(x).logits
    with attnd.transformers.attach(model, client) as remote:
        out = model(x[:, :8])
        out = model(x[:, 8:], past_key_values=out.past_key_values)
        assert_close(out.logits, want[:, 8:])
        assert remote.cache.info()["num_sequences"] == 2
        del out
        assert model(x, use_cache=False).past_key_values is None
        assert remote.cache.info()["num_sequences"] == 0


def test_outputs_that_are_only_kept_do_not_fill_the_cache(client):
    model, x = tiny_model("llama"), tokens(30)
    with attnd.transformers.attach(model, client, max_tokens=32):
        outputs = [model(x) for _ in range(3)]
        assert torch.equal(outputs[0].logits, outputs[2].logits)
        model(x[:, :1], past_key_values=outputs[2].past_key_values)
        with pytest.raises(attnd.OutOfPages, match="was freed"):
            model(x[:, :1], past_key_values=outputs[0].past_key_values)


def test_guidance(client):
    model, x = tiny_model("llama"), tokens(6)
    options = {
        "guidance_scale": 2.0,
        "negative_prompt_ids": tokens(3),
        "max_new_tokens": 5,
        "eos_token_id": None,
    }
    options |= {"output_scores": True, "return_dict_in_generate": True}
    want = model.generate(x, **options)
    with attnd.transformers.attach(model, client):
        got = model.generate(x, **options)
    assert_close(torch.cat(got.scores), torch.cat(want.scores))


def test_phi3_goes_from_short_to_long_rope(client):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=10)
    widths = []
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: widths.append(y.shape[1]))
    want = logits_of(model)
    with attnd.transformers.attach(model, client):
        if 11 in widths:
            assert_close(logits_of(model), want)
        else:  # this transformers drops its cache there, but does not compute it again
            with pytest.raises(NotImplementedError, match="LongRoPE"):
                logits_of(model)


def test_a_model_that_computes_with_its_mask_is_told_so(client):
    with pytest.raises(NotImplementedError, match="compute with their attention mask"):
        attnd.transformers.attach(tiny_model("doge"), client)


def test_a_model_changed_after_attaching_is_refused(client):
    model = tiny_model("llama")
    with attnd.transformers.attach(model, client):
        with pytest.raises(ValueError, match="attached already"):
            attnd.transformers.attach(model, client)
        del model.model.layers[-1]
        with pytest.raises(NotImplementedError, match="skips layers"):
            model(tokens(3))
        del model.model.layers[0]
        with pytest.raises(NotImplementedError, match="did not attend here"):
            model(tokens(3))


def test_a_gradient_through_the_values_alone_is_refused(client):
    model = tiny_model("llama").requires_grad_(False)
    model.model.layers[-1].self_attn.v_proj.requires_grad_()
    with (
        attnd.transformers.attach(model, client),
        torch.enable_grad(),
        pytest.raises(NotImplementedError, match="gradients"),
    ):
        model(tokens(3))


def test_inference_mode_and_positional_arguments(client):
    model, x = tiny_model("gpt2"), tokens(6)
    want = model.transformer(x, None).last_hidden_state
    with torch.inference_mode(), attnd.transformers.attach(model, client):
        assert_close(model.transformer(x, None).last_hidden_state, want)
        past = model(x[:, :4]).past_key_values
        assert_close(model.transformer(x[:, 4:], past).last_hidden_state, want[:, 4:])
