"""Small random models of each architecture, through a daemon and with their own eager attention."""

import copy
import gc

import attnd
import attnd.transformers
import pytest
import torch
import transformers

COMMON = dict(vocab_size=200, hidden_size=128, intermediate_size=96, num_hidden_layers=2)
COMMON |= dict(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.15)
COMMON |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=None)
LATENT = dict(num_key_value_heads=4, q_lora_rank=48, qk_nope_head_dim=32, v_head_dim=24)
LATENT |= dict(first_k_dense_replace=2, initializer_range=0.1)
MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 48},
    "gemma2": {
        "head_dim": 64,
        "sliding_window": 7,
        "attn_logit_softcapping": 1.5,
        "query_pre_attn_scalar": 40,
    },
    "gpt_oss": {"head_dim": 64, "sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "deepseek_v2": LATENT | {"kv_lora_rank": 96, "qk_rope_head_dim": 16},
}


def build(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    for parameter_name, parameter in model.named_parameters():
        if "sinks" in parameter_name:
            parameter.data.normal_(2, 2)
    return model


def left_padded(*lengths):
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(2, 200, mask.shape) * mask, "attention_mask": mask.long()}


def assert_close(got, want):
    """FP16 attention inside an FP32 model: a few roundings of 2^-11 in each layer."""
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() < 5e-3


@pytest.mark.parametrize("name", MODELS)
def test_generation_matches_eager_attention(client, name):
    model, inputs = build(name), left_padded(19, 4, 11)
    options = {
        "max_new_tokens": 10,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with attnd.transformers.attach(model, client) as remote:
        got = model.generate(**inputs, **options)
        assert remote.cache.kind == ("mla" if "deepseek" in name else "gqa")
        assert [remote.cache.resume(i).length for i in got.past_key_values.seq_ids] == [28, 13, 20]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    want = model(got.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_close(torch.stack(got.logits, 1), want[:, 18:-1])


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "top_k": 5, "num_return_sequences": 2}],
    ids=["beams", "samples"],
)
def test_beams_and_samples_choose_the_same_tokens_and_leave_no_page(client, name, options):
    model, inputs = build(name), left_padded(21, 6)
    torch.manual_seed(1)
    want = model.generate(**inputs, max_new_tokens=8, **options)
    with attnd.transformers.attach(model, client, max_tokens=1024) as remote:
        torch.manual_seed(1)
        assert torch.equal(model.generate(**inputs, max_new_tokens=8, **options), want)
        assert remote.cache.info()["free_pages"] == 64


def test_rejected_drafts_are_cropped(client):
    model, prompt = build("llama"), torch.tensor([[5, 6, 7, 8] * 5])
    want = model.generate(prompt, max_new_tokens=12)
    with attnd.transformers.attach(model, client):
        assert torch.equal(model.generate(prompt, max_new_tokens=12, prompt_lookup_num_tokens=3), want)


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_a_past_can_be_continued_forked_and_resumed(client, name):
    model, tokens = build(name), torch.randint(2, 200, (1, 30))
    want = model(tokens).logits
    with attnd.transformers.attach(model, client) as remote:
        assert_close(model(tokens).logits, want)
        with remote.past() as past:
            model(tokens[:, :12], past_key_values=past)
            with copy.deepcopy(past) as fork:
                model(tokens[:, 20:], past_key_values=fork)
            assert_close(
                model(tokens[:, 12:], past_key_values=remote.past(past.seq_ids)).logits, want[:, 12:]
            )
        result = model.generate(tokens, max_new_tokens=2, return_dict_in_generate=True)
        assert remote.cache.info()["num_sequences"] == 1
        del result
        gc.collect()
        assert remote.cache.info()["num_sequences"] == 0
    assert torch.equal(model(tokens).logits, want)


def test_a_full_cache_leaves_the_past_usable(client):
    model, tokens = build("llama"), torch.randint(2, 200, (1, 40))
    want = model(tokens).logits
    with attnd.transformers.attach(model, client, max_tokens=32) as remote, remote.past() as past:
        model(tokens[:, :10], past_key_values=past)
        with pytest.raises(attnd.OutOfPages):
            model(tokens[:, 10:], past_key_values=past)
        assert_close(model(tokens[:, 10:30], past_key_values=past).logits, want[:, 10:30])


def test_what_cannot_be_honoured_raises(client):
    model, tokens = build("gemma2"), torch.randint(2, 200, (1, 12))
    own_cache = model(tokens).past_key_values
    refusals = {
        "output_attentions": lambda: model(tokens, output_attentions=True),
        "prepared attention mask": lambda: model(tokens, attention_mask=torch.zeros(1, 1, 12, 12)),
        "does not hold|custom attention mask": lambda: model(tokens[:, :1], past_key_values=own_cache),
        "cache_implementation": lambda: model.generate(
            tokens, max_new_tokens=1, cache_implementation="static"
        ),
        "gradients": torch.enable_grad()(lambda: model(tokens)),
    }
    with attnd.transformers.attach(model, client) as remote:
        for cause, call in refusals.items():
            with pytest.raises(NotImplementedError, match=cause):
                call()
        model.train().model.layers[0].self_attn.attention_dropout = 0.1
        with pytest.raises(NotImplementedError, match="dropout"):
            model(tokens)
        assert remote.cache.info()["num_sequences"] == 0
