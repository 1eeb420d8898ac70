"""Tiny random models with layers of the gated delta rule, attached and with their own eager layers."""

import copy
import functools

import attnd
import attnd.transformers
import pytest
import sweep
import torch
import transformers

MODELS = ["qwen3_next", "qwen3_5_text", "kimi_linear"]
PATHS = ["mapped", "http"]
DEVICE = "cpu"
HAS_DRAFTS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
needs_drafts = pytest.mark.skipif(not HAS_DRAFTS, reason="older transformers refuse drafts for hybrid models")


@pytest.fixture(scope="module", autouse=True)
def on_the_daemons_device(device):
    global DEVICE
    DEVICE = device


@pytest.fixture(params=PATHS)
def attach(request, daemon):
    return functools.partial(attnd.transformers.attach, client=daemon, path=request.param, max_tokens=1024)


def build(name, **changes):
    """With weak decays, so that a wrong state still shows many tokens later."""
    model = sweep.tiny_model(name, **changes)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("A_log"):
            parameter.data.normal_(-3, 1)
        elif parameter_name.endswith(("dt_bias", "conv1d.weight")):
            parameter.data.normal_(0, 0.5)
    return model.to(DEVICE)


built = functools.cache(build)


def random_tokens(*shape):
    return torch.randint(3, 200, shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def assert_close(got, want):
    """FP16 inside an FP32 model: a few roundings of 2^-11 in each layer."""
    assert sweep.relative_error(got, want) < 5e-3


def assert_empty(remote):
    assert [cache.info()["free_pages"] for cache in remote.caches] == [c.num_pages for c in remote.caches]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("lengths", [[37], [37, 1, 18]], ids=["alone", "left-padded"])
def test_generation_matches_the_eager_model(attach, name, lengths):
    sizes = {"linear_head_dim" if "kimi" in name else "linear_key_head_dim": 128}  # as in the real models
    model, mask = (
        built(name, **sizes),
        (torch.arange(37) >= 37 - torch.tensor(lengths)[:, None]).long().to(DEVICE),
    )
    options = dict(max_new_tokens=20, eos_token_id=None, output_logits=True, return_dict_in_generate=True)
    with attach(model) as remote:
        got = model.generate(random_tokens(*mask.shape) * mask, attention_mask=mask, **options)
        assert [cache.kind for cache in remote.caches] == ["mla" if "kimi" in name else "gqa", "delta"]
        held = [remote.caches[1].resume(seq_id).lengths for seq_id in got.past_key_values.seq_ids]
        assert held == [[length + 19] * 2 for length in lengths]
    mask = torch.nn.functional.pad(mask, (0, 20), value=1)
    want = model(got.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_close(torch.stack(got.logits, 1), want[:, 36:-1])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("paths", [PATHS, PATHS[::-1]], ids=["to-http", "to-mapped"])
def test_another_frontend_resumes_a_context_that_died_within_a_step(daemon, name, paths):
    first, second, tokens = copy.deepcopy(built(name)), built(name), random_tokens(1, 90)
    want = second(tokens).logits
    attach = functools.partial(attnd.transformers.attach, client=daemon, name=f"{name}.{paths[0]}")
    with attach(first, path=paths[0], max_tokens=256, max_sequences=1) as old:
        past = old.past()
        assert_close(first(tokens[:, :25], past_key_values=past).logits, want[:, :25])
        hook = first.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            first(tokens.flip(1)[:, :60], past_key_values=past)
        hook.remove()
        with attach(second, path=paths[1]) as new, new.past(past.seq_ids, claim=True) as resumed:
            assert [cache.num_pages for cache in new.caches] == [16, 5]
            assert_close(second(tokens[:, 25:89], past_key_values=resumed).logits, want[:, 25:89])
            with pytest.raises(attnd.Fenced):
                first(tokens[:, :1], past_key_values=past)
            assert_close(second(tokens[:, 89:], past_key_values=resumed).logits, want[:, 89:])


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, pytest.param({"prompt_lookup_num_tokens": 16}, marks=needs_drafts)],
    ids=["beams", "drafts"],
)
def test_beams_and_drafts_choose_the_same_tokens_and_leave_no_page(attach, options):
    model = built("qwen3_5_text")
    prompt = torch.cat([torch.arange(3, 200), torch.tensor([5])])[None].to(
        DEVICE
    )  # so that every token has drafts
    want = model.generate(prompt, max_new_tokens=6, num_beams=options.get("num_beams", 1))
    with attach(model) as remote:
        assert torch.equal(model.generate(prompt, max_new_tokens=6, **options), want)
        assert_empty(remote)


def test_a_past_is_forked_and_cropped_as_far_as_its_states_reach(attach):
    model, tokens = built("kimi_linear"), random_tokens(1, 60)
    want = model(tokens).logits
    with attach(model) as remote, remote.past() as past:
        model(tokens[:, :30], past_key_values=past)
        with past.fork() as fork:
            model(torch.cat([tokens[:, 30:34], tokens[:, :16]], 1), past_key_values=fork)
            with pytest.raises(attnd.Conflict, match="crop to 34 or more"):
                fork.crop(-17)
            assert fork.get_seq_length() == fork.sequences[0].refresh()["lengths"][0] == 50
            fork.crop(-16)
            assert_close(model(tokens[:, 34:], past_key_values=fork).logits, want[:, 34:])
        assert_close(model(tokens[:, 30:], past_key_values=past).logits, want[:, 30:])


def test_a_past_is_cropped_to_where_a_failed_step_began(attach):
    model, tokens = built("qwen3_next"), random_tokens(1, 60)
    want = model(tokens).logits
    with attach(model) as remote, remote.past() as past:
        model(tokens[:, :20], past_key_values=past)
        with (
            model.model.layers[-1].register_forward_pre_hook(lambda *_: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            model(tokens, past_key_values=past)
        with pytest.raises(
            attnd.Conflict, match="crop to 20 or more" if remote.path == "http" else "crop to 4 or"
        ):
            past.crop(3)
        past.crop(20)
        assert_close(model(tokens[:, 20:], past_key_values=past).logits, want[:, 20:])


@needs_drafts
def test_a_hybrid_assistant_drafts_no_more_than_it_can_take_back(daemon):
    model, assistant, prompt = built("qwen3_next"), copy.deepcopy(built("qwen3_5_text")), random_tokens(1, 9)
    two_rounds = [lambda tokens, _: torch.tensor([tokens.shape[1] > 10], device=DEVICE)]
    options = dict(max_new_tokens=30, eos_token_id=None, stopping_criteria=two_rounds)
    with attnd.transformers.attach(assistant, daemon, max_tokens=256):
        assistant.generation_config.update(num_assistant_tokens=16, assistant_confidence_threshold=0.0)
        got = model.generate(prompt, assistant_model=assistant, **options)
        assistant.generation_config.num_assistant_tokens = 17
        with pytest.raises(NotImplementedError, match=r"17 drafts.*assistant's generation_config"):
            model.generate(prompt, assistant_model=assistant, **options)
    assert torch.equal(got, model.generate(prompt, **options))


def test_a_full_cache_of_states_leaves_the_past_usable(attach):
    model, tokens = built("qwen3_next"), random_tokens(1, 50)
    want = model(tokens).logits
    with attach(model, max_sequences=1) as remote, remote.past() as past:
        model(tokens[:, :20], past_key_values=past)
        with remote.past() as other:
            model(tokens, past_key_values=other)
            with pytest.raises(attnd.OutOfPages, match="raise max_sequences"):
                model(tokens[:, 20:], past_key_values=past)
        unused = model(tokens)  # which makes room when it has to
        assert_close(model(tokens[:, 20:], past_key_values=past).logits, want[:, 20:])
        assert not unused.past_key_values.seq_ids


def test_generation_goes_on_where_there_is_no_room_to_lease_ahead(attach):
    model, mask = built("qwen3_5_text"), (torch.arange(37) >= torch.tensor([[0], [9]])).long().to(DEVICE)
    inputs = dict(
        input_ids=random_tokens(2, 37) * mask, attention_mask=mask, max_new_tokens=16, eos_token_id=None
    )
    want = model.generate(**inputs)
    with attach(model, max_sequences=1):
        assert torch.equal(model.generate(**inputs), want)


def test_a_bf16_model_with_fp8_kv_keeps_its_states_in_bf16(attach):
    model, tokens = copy.deepcopy(built("qwen3_next")).bfloat16(), random_tokens(2, 20)
    want = built("qwen3_next")(tokens).logits
    weight = model.model.layers[0].linear_attn.conv1d.weight
    weight.data = torch.nn.functional.pad(weight.flatten(), (1, 0))[1:].view_as(weight)  # unaligned
    own_error = sweep.relative_error(model(tokens).logits, want)
    with attach(model):
        assert sweep.relative_error(model(tokens).logits, want) < 1.5 * own_error
    with attach(model, kv_dtype="FP8_E4M3", ttl_s=60) as remote:
        assert [(c.datatype, c.info()["ttl_s"]) for c in remote.caches] == [("FP8_E4M3", 60), ("BF16", 60)]
        assert model(tokens).logits.isfinite().all()


def test_a_vision_tower_is_left_alone(daemon):
    vision = dict(
        depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64, patch_size=2
    )
    ids = dict(image_token_id=7, video_token_id=8, vision_start_token_id=5, vision_end_token_id=6)
    auto_class = transformers.AutoModelForImageTextToText
    model = sweep.tiny_model("qwen3_5", auto_class, vision_config=vision, **ids)
    tokens = torch.tensor([[20, 5, 7, 7, 7, 7, 6, 30, 31]])
    inputs = dict(input_ids=tokens, mm_token_type_ids=(tokens == 7).int(), pixel_values=torch.randn(16, 24))
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    with attnd.transformers.attach(model, daemon, max_tokens=256):
        got = sweep.logits_of(model, **inputs)
    assert_close(got, sweep.logits_of(model, **inputs))


def test_what_cannot_be_honoured_raises_and_leaves_the_past_usable(attach):
    model, tokens = built("kimi_linear"), random_tokens(1, 12)
    want, gate = model(tokens).logits, model.model.layers[0].self_attn.forget_gate

    def masked(*mask):
        return model(tokens[:, 4 : len(mask)], attention_mask=tokens.new_tensor([mask]), past_key_values=past)

    def hooked():
        with gate.register_forward_hook(lambda *_: None):
            model(tokens)

    refusals = [
        ("padding between tokens", lambda: masked(1, 1, 1, 1, 0, 1)),
        ("padding of cached tokens", lambda: masked(0, 1, 1, 1, 1, 1)),
        ("a pass of one column", lambda: masked(1, 1, 1, 1, 0)),
        ("prepared attention mask", lambda: model(tokens, attention_mask=want.new_zeros(1, 1, 12, 12))),
        ("cu_seq_lens_q", lambda: model(tokens, cu_seq_lens_q=torch.tensor([0, 5, 12]))),
        ("gradients", torch.enable_grad()(lambda: model(tokens))),
        ("forget_gate", hooked),
        ("outside", lambda: model.model.layers[0].self_attn(want.new_zeros(1, 1, 64))),
    ]
    if HAS_DRAFTS:
        refusals += [
            ("17 drafts", lambda: model.generate(tokens, max_new_tokens=2, prompt_lookup_num_tokens=17))
        ]
    with attach(model) as remote:
        with remote.past() as past:
            model(tokens[:, :4], past_key_values=past)
            for cause, call in refusals:
                with pytest.raises(NotImplementedError, match=cause):
                    call()
            with pytest.raises(ValueError, match="2 rows and the past has 1"):
                model(tokens.expand(2, -1), past_key_values=past)
            assert_close(model(tokens[:, 4:], past_key_values=past).logits, want[:, 4:])
        assert_empty(remote)
    assert torch.equal(model(tokens).logits, want)


def test_activations_beyond_fp16_are_an_error(attach):
    model = copy.deepcopy(built("qwen3_5_text"))
    model.model.layers[0].linear_attn.in_proj_qkv.weight *= 1e6
    with attach(model), pytest.raises(OverflowError, match="bfloat16"):
        model(random_tokens(1, 5))


def test_models_and_options_that_are_refused_leave_no_cache(daemon):
    model, before = built("qwen3_next"), daemon.caches()
    for cause, refused, options in [
        ("prefix_cache", model, {"prefix_cache": True}),
        ("convolution", build("qwen3_next", linear_conv_kernel_dim=3), {}),
        ("multiple of 16", build("qwen3_next", linear_key_head_dim=8), {}),
        ("attention cannot be replaced", build("qwen3_next", layer_types=["linear_attention"] * 4), {}),
    ]:
        with pytest.raises(NotImplementedError, match=cause):
            attnd.transformers.attach(refused, daemon, **options)
    with pytest.raises(attnd.OutOfMemory):
        attnd.transformers.attach(model, daemon, max_sequences=2**28)
    with pytest.raises(ValueError, match="max_sequences is 0"):
        attnd.transformers.attach(model, daemon, max_sequences=0)
    assert daemon.caches() == before and "forward" not in vars(model.model.layers[0].linear_attn)
