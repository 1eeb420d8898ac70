"""Models that attend to the tokens which an indexer chooses."""

import sys
from types import SimpleNamespace

import attnd
import attnd.transformers
import pytest
import torch
import transformers
from attnd import kernels
from attnd.transformers._attention import ForwardPass
from sweep import relative_error, tiny_model

TOPK = 4
# With this many heads, no two keys have the score 0, between which transformers would choose at will.
INDEX = {"index_topk": TOPK, "index_n_heads": 32, "index_head_dim": 40}
SHARING = {"indexer_types": ["full", "shared", "full", "shared"]}
MODELS = {"deepseek_v32": {}, "glm_moe_dsa": SHARING, "hy_v4": SHARING, "axk2": {}}
BOTH = pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
GREEDY = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(params=["mapped", "http"])
def path(request):
    return request.param


@pytest.fixture
def build(device):
    def model(model_type, **changes):
        return tiny_model(model_type, **INDEX | MODELS[model_type] | changes).to(device)

    return model


@pytest.fixture
def tokens(device):
    return torch.randint(10, 190, (3, 16), generator=torch.Generator().manual_seed(1)).to(device)


def assert_generated(model, got, mask):
    """Against eager attention on the same tokens."""
    prompt, count = mask.shape[1], len(got.logits)
    mask = torch.nn.functional.pad(mask, (0, count), value=1)
    want = model(got.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert relative_error(torch.stack(got.logits, 1), want[:, prompt - 1 : -1]) < 5e-3


@pytest.mark.parametrize("model_type", MODELS)
def test_a_prompt_matches_eager_attention_and_is_not_dense(daemon, build, tokens, path, model_type):
    model, x = build(model_type), tokens[:1]
    with attnd.transformers.attach(model, daemon, path=path) as remote:
        got, uncached = model(x).logits, model(x, use_cache=False).logits
        indexers = 2 if MODELS[model_type] else 4
        assert [(cache.kind, cache.num_layers) for cache in remote.caches] == [
            ("mla", 4),
            ("index", indexers),
        ]
    assert torch.equal(got, uncached)
    assert relative_error(got, model(x).logits) < 5e-3
    assert relative_error(got, build(model_type, index_topk=16)(x).logits) > 0.1


@BOTH
def test_a_left_padded_batch_decodes_as_eager_attention_does(daemon, build, device, path, model_type):
    """With these seeds the last key of each list leads the next by 0.6% of the top score, so none tie."""
    generator = torch.Generator().manual_seed({"deepseek_v32": 3, "glm_moe_dsa": 1}[model_type])
    tokens = torch.randint(10, 190, (3, 16), generator=generator).to(device)
    model, mask = build(model_type), (torch.arange(9) >= torch.tensor([[0], [7], [3]])).to(tokens)
    with attnd.transformers.attach(model, daemon, path=path, page_size=4) as remote:
        got = model.generate(tokens[:, :9] * mask, attention_mask=mask, max_new_tokens=4, **GREEDY)
        past = got[next(name for name in ("cache", "past_key_values") if name in got)]
        for cache in remote.caches:
            assert [cache.resume(seq_id).length for seq_id in past.seq_ids] == [12, 5, 9]
    assert_generated(model, got, mask)


@BOTH
def test_another_attachment_resumes_a_context_and_cuts_it_back(daemon, build, tokens, path, model_type):
    model, x, name = build(model_type), tokens[:1], f"{model_type}-{path}"
    want = model(x).logits
    with attnd.transformers.attach(model, daemon, name=name, path=path) as remote:
        model(x[:, :11], cache=(past := remote.past()))
    model = build(model_type)
    with (
        attnd.transformers.attach(model, daemon, name=name, path=path) as remote,
        remote.cache,
        remote.caches[1],
    ):
        resumed = remote.past(past.seq_ids, claim=True)
        model(tokens[1:2, :3], cache=resumed)
        resumed.crop(-4)
        assert relative_error(model(x[:, 10:], cache=resumed).logits, want[:, 10:]) < 5e-3


@BOTH
def test_at_real_sizes_the_lists_are_the_best_within_rounding(daemon, build, monkeypatch, model_type):
    """Among this many keys some nearly tie, and FP16 may swap them. So the lists are judged by the
    model's own scores, and its eager attention is then given them."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 128}
    model = build(model_type, index_n_heads=64, index_topk=32, **sizes)
    x, lists = torch.randint(10, 190, (1, 200)).to(model.device), []
    choose = ForwardPass._choose

    def record(forward_pass, indexer, indexing):
        chosen = choose(forward_pass, indexer, indexing)
        lists.extend([chosen.long()] if indexer else [])
        return chosen

    def judge(scores, mask, topk, **_):
        chosen, scores = lists.pop(0), scores[0]
        best = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf).topk(topk).values
        listed = scores.gather(1, chosen.clamp(min=0)).masked_fill(chosen < 0, -torch.inf)
        torch.testing.assert_close(listed, best, rtol=0, atol=5e-3 * float(scores.abs().max()))
        return chosen[None]

    monkeypatch.setattr(ForwardPass, "_choose", record)
    with attnd.transformers.attach(model, daemon):
        got = model(x).logits
    monkeypatch.setattr(sys.modules[type(model).__module__], "select_indexer_tokens", judge)
    assert relative_error(got, model(x).logits) < 5e-3 and not lists


def test_a_prefix_is_found_in_both_caches(daemon, build, tokens, path, caplog):
    model, x = build("deepseek_v32"), tokens[:1, :11]
    caplog.set_level("INFO", "attnd")
    with attnd.transformers.attach(model, daemon, path=path, page_size=4, prefix_cache=True):
        model.generate(x, max_new_tokens=1, **GREEDY)
        got = model.generate(x, max_new_tokens=3, **GREEDY)
    assert "8 of 11 columns come from the prefix cache" in caplog.text
    assert_generated(model, got, torch.ones_like(x))


def test_index_keys_stay_in_16_bits_beside_fp8_latents(daemon, build, tokens, path):
    model, x = build("glm_moe_dsa", indexer_types=["full"] + ["shared"] * 3), tokens[:1]
    with attnd.transformers.attach(
        model, daemon, path=path, kv_dtype="FP8_E4M3", k_scale=[0.05] * 4
    ) as remote:
        got = model(x).logits
        assert [cache.datatype for cache in remote.caches] == ["FP8_E4M3", "FP16"]
    # E4M3 rounds by up to 2^-4. The one indexer comes before any attention, so it chooses the same.
    assert relative_error(got, model(x).logits) < 2 * 2**-4


def test_a_mapped_step_takes_lists_and_names_a_cache_of_another_kind(daemon, device):
    q, ckv, k = (torch.randn(2, *sides).half().to(device) for sides in [(8, 512), (512,), (1, 128)])
    with daemon.create_cache("mla", 1, dtype=q.dtype, rope_dim=0) as cache, cache.map() as mapped:
        with mapped.step([cache.sequence()], 2) as step:
            with pytest.raises(ValueError, match="use lists of 1 to 65536"):
                step.mla(0, q, None, ckv, sm_scale=1, topk_indices=q.new_zeros(2, 0).int())
            o = step.mla(0, q, None, ckv, sm_scale=1, topk_indices=[[0, 1], [0, -1]])
        assert (o == ckv[0]).all()
    with (
        daemon.create_cache("index", 1, dtype=k.dtype) as cache,
        cache.map() as mapped,
        mapped.step([cache.sequence()], 2) as step,
    ):
        step.append(0, k)
        with pytest.raises(ValueError, match="is of kind index; use one of kind gqa"):
            step.paged_attention(0, k)
        with pytest.raises(ValueError, match="is of kind index; use one of kind mla"):
            step.mla(0, q, None, sm_scale=1)


def test_an_indexer_that_scores_another_way_is_refused(daemon, build, monkeypatch):
    model = build("deepseek_v32")
    monkeypatch.setattr(sys.modules[type(model).__module__], "F", SimpleNamespace(relu=torch.abs))
    with pytest.raises(NotImplementedError, match="an indexer whose score is not"):
        attnd.transformers.attach(model, daemon)


def test_the_indexers_of_an_earlier_transformers_are_refused(daemon, build, monkeypatch):
    model = build("deepseek_v32")
    monkeypatch.delattr(transformers.masking_utils, "create_compression_mask")
    with pytest.raises(NotImplementedError, match=r"before transformers 5\.26"):
        attnd.transformers.attach(model, daemon)


@torch.no_grad()
def test_mla_matches_the_attention_of_deepseek_v4_on_its_entries(device, monkeypatch):
    """The lists are the window's tokens, and the compressed entries that the model's mask shows."""
    window, tokens = 6, 40
    kinds = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    config = {"head_dim": 512, "sliding_window": window, "index_topk": 3, "index_n_heads": 4, "o_groups": 2}
    config |= {"o_lora_rank": 16, "num_key_value_heads": 1, "num_hidden_layers": 3, "layer_types": kinds}
    model = tiny_model("deepseek_v4", compress_rates=dict(zip(kinds[1:], (4, 16), strict=True)), **config)
    source, listed = transformers.models.deepseek_v4.modeling_deepseek_v4, []
    eager = source.eager_attention_forward

    def compare(module, q, kv, _, mask, scaling, **options):
        module.sinks.normal_(2, 2)
        q, kv = q.half(), kv.half()
        want = eager(module, q.float(), kv.float(), kv.float(), mask, scaling)
        recent = torch.arange(tokens)[:, None] - torch.arange(window)
        shown = torch.nn.functional.pad(mask[0, 0, :, tokens:] == 0, (0, 1))
        entries = torch.where(shown, torch.arange(shown.shape[1]), -1).sort(descending=True).values[:, :3]
        q, kv = q.to(device), kv.to(device)
        compressed = kv[0, 0, tokens:, None]
        got = kernels.mla(
            q[0].transpose(0, 1),
            None,
            compressed,
            None,
            list(range(len(compressed))),
            kernels.PagedBatch([0], [len(compressed)], [0, tokens]),
            sm_scale=scaling,
            sinks=module.sinks.detach().to(device),
            topk_indices=entries,
            extra_indices=recent.clamp(min=-1),
            extra_ckv_cache=kv[0, 0, :tokens].view(-1, 8, 512),
        )
        assert relative_error(got.o.float().cpu(), want[0][0]) < 2**-10
        listed.append(int(shown.sum(1).max()))
        return want

    monkeypatch.setattr(source, "eager_attention_forward", compare)
    model(torch.arange(10, 10 + tokens)[None])
    assert listed == [0, 3, 2]
