"""Which way `attach` takes to the daemon, and what guards a named cache."""

import copy
import logging

import attnd
import attnd.transformers
import pytest
import torch
from harness import ARGS, BINARY
from sweep import relative_error, tiny_model

TOKENS = torch.arange(10, 40)[None]


def requests_for_attention(client):
    return sum(stats["inference_count"] for stats in client.stats())


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "deepseek_v3"])
def test_attach_maps_the_cache_and_says_so(daemon, device, caplog, model_type):
    model, x = tiny_model(model_type).to(device), TOKENS.to(device)
    want, before = model(x).logits, requests_for_attention(daemon)
    with caplog.at_level(logging.INFO, "attnd"), attnd.transformers.attach(model, daemon) as remote:
        assert (remote.path, remote.reason) == ("mapped", None) and "path='mapped'" in caplog.text
        past = model(x[:, :29]).past_key_values
        assert relative_error(model(x[:, 29:], past_key_values=past).logits, want[:, 29:]) < 5e-3
    assert requests_for_attention(daemon) == before


@pytest.mark.parametrize("path", ["mapped", "http"])
def test_pytorchs_default_device_does_not_matter(daemon, device, path):
    model, x = tiny_model("llama").to(device), TOKENS.to(device)
    want = model(x).logits[:, 29:]
    other = "meta" if device == "cpu" else device
    with torch.device(other), attnd.transformers.attach(model, daemon, path=path) as remote:
        first = model(x[:, :29]).past_key_values
        past = remote.past(first.seq_ids)
        past.batch_repeat_interleave(2)
        got = model(x[:, 29:].repeat(2, 1), past_key_values=past).logits
    assert relative_error(got[1:], want) < 5e-3


def test_attach_says_why_it_cannot_map(monkeypatch):
    monkeypatch.setenv("ATTND_ALLOW_SHM", "false")
    model = tiny_model("llama")
    with attnd.launch("--device", "cpu", binary=BINARY) as strict:
        with attnd.transformers.attach(model, strict) as remote:
            assert remote.path == "http" and "--allow-shm" in remote.reason and remote.reason in repr(remote)
        with pytest.raises(ValueError, match="cannot map .*--allow-shm"):
            attnd.transformers.attach(model, strict, path="mapped")
        assert strict.caches() == [] and model.config._attn_implementation == "eager"


@pytest.mark.parametrize("paths", [("mapped", "http"), ("http", "mapped")], ids=" to ".join)
def test_a_successor_claims_a_context_whichever_paths_they_take(daemon, device, paths):
    model, x = tiny_model("llama").to(device), TOKENS.to(device)
    twin, want = copy.deepcopy(model), model(x).logits
    with (
        attnd.transformers.attach(model, daemon, name="claimed", path=paths[0]) as first,
        attnd.transformers.attach(twin, daemon, name="claimed", path=paths[1]) as second,
        first.cache,
    ):
        with first.past() as old:
            model(x[:, :10], past_key_values=old)
            past = second.past(old.seq_ids, claim=True)
            twin(x[:, 10:20], past_key_values=past)
            with pytest.raises(attnd.Fenced):
                model(x[:, :5], past_key_values=old)
        assert relative_error(twin(x[:, 20:], past_key_values=past).logits, want[:, 20:]) < 5e-3


def test_a_named_cache_keeps_its_layout_and_refuses_other_weights(daemon, device):
    model = tiny_model("llama").bfloat16().to(device)
    layout = {"max_tokens": 64, "page_size": 8, "kv_dtype": "FP8_E4M3", "k_scale": 0.5}
    with attnd.transformers.attach(model, daemon, name="kept", **layout) as remote:
        fields = remote.cache.info()
    with remote.cache:
        with attnd.transformers.attach(model.float().cpu(), daemon, name="kept") as again:
            assert again.cache.info() == fields
        with pytest.raises(attnd.Conflict):
            attnd.transformers.attach(model, daemon, name="kept", max_tokens=128)
        model.model.layers[0].mlp.down_proj.weight[3, 5] += 1
        with pytest.raises(attnd.Conflict, match="metadata"):
            attnd.transformers.attach(model, daemon, name="kept")


def test_a_mapped_model_goes_on_after_its_daemon_restarts(device, tmp_path):
    model, x = tiny_model("llama").to(device), TOKENS.to(device)
    flags = [
        *ARGS,
        "--memory-limit",
        "1G",
        "--allow-shm",
        "--state-dir",
        tmp_path,
        "--listen",
        f"unix:{tmp_path}/s",
    ]
    with torch.no_grad():
        want = model(x).logits
        with attnd.launch(*flags, binary=BINARY):
            remote = attnd.transformers.attach(model, attnd.Client(f"unix:{tmp_path}/s"), path="mapped")
            model(x[:, :20], past_key_values=(past := remote.past()))
        with attnd.launch(*flags, binary=BINARY) as restarted, remote:
            assert relative_error(model(x[:, 20:], past_key_values=past).logits, want[:, 20:]) < 5e-3
            assert requests_for_attention(restarted) == 0


@pytest.mark.parametrize("max_tokens", [112, 4096])
def test_generate_leases_ahead_as_far_as_the_cache_allows(daemon, device, max_tokens):
    model, x = tiny_model("llama").to(device), TOKENS.to(device)
    options = {
        "max_new_tokens": 83,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with attnd.transformers.attach(model, daemon, max_tokens=max_tokens, path="mapped") as remote:
        got = model.generate(x, **options)
        assert remote.cache.resume(*got.past_key_values.seq_ids).length == 112
    assert relative_error(torch.cat(got.logits), model(got.sequences).logits[0, 29:-1]) < 5e-3
