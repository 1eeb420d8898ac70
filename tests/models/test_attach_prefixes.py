"""With prefix_cache, `generate` computes fewer tokens and gives the model's own answer."""

import copy
import inspect

import attnd
import attnd.transformers
import pytest
import tokenizers
import torch
import transformers
from harness import ARGS, BINARY
from images import with_image
from sweep import relative_error, tiny_model
from test_attach_limits import Lora

TEXT = torch.randint(10, 190, (400,), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 3, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


def batch(*prompts):
    padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    return {"input_ids": padded, "attention_mask": (padded > 0).long()}


class Twins:
    """A model to attach, and a copy that keeps its own attention."""

    def __init__(self, model):
        self.model, self.eager = model, copy.deepcopy(model)

    def generate(self, *prompts, salt=None, **options):
        """Checks the answer. Returns the columns of each pass, which a hook counts as a user's would."""
        options, widths = GREEDY | (batch(*prompts) if prompts else {}) | options, []
        torch.manual_seed(0)
        want = self.eager.generate(**options)
        norm = getattr(self.model.model, "language_model", self.model.model).norm
        with norm.register_forward_hook(lambda _, x, y: widths.append(y.shape[1])):
            torch.manual_seed(0)
            got = self.model.generate(**options, **({"salt": salt} if salt else {}))
        assert torch.equal(got.sequences, want.sequences)
        assert relative_error(torch.stack(got.logits), torch.stack(want.logits)) < 5e-3
        self.tokens = got.sequences
        return widths

    def prefill(self, *prompts, **options):
        return self.generate(*prompts, **options)[0]


def sharing(twins, client, **options):
    return attnd.transformers.attach(twins.model, client, prefix_cache=True, page_size=4, **options)


@pytest.fixture
def llama(client):
    """Has the first 40 tokens of TEXT published."""
    twins = Twins(tiny_model("llama"))
    with sharing(twins, client, max_tokens=512) as remote:
        assert twins.prefill(TEXT[:40]) == 40
        twins.remote = remote
        yield twins
        assert remote.cache.info()["free_pages"] == 128


@pytest.mark.parametrize("model_type", ["gemma2", "deepseek_v3"])
def test_another_frontend_goes_on_from_the_prompt_and_the_reply(client, model_type):
    first, second = Twins(tiny_model(model_type)), Twins(tiny_model(model_type))
    with sharing(first, client, name="shared", path="http") as remote:
        assert first.prefill(TEXT[:21], max_new_tokens=12) == 21
    with attnd.Client(client.address) as other, sharing(second, other, name="shared"), remote.cache:
        assert second.prefill(torch.cat([first.tokens[0], TEXT[:5]])) == 38 - 32
        assert second.prefill(torch.cat([TEXT[:10], TEXT[:5]])) == 15 - 8


def test_a_full_hit_computes_one_token(llama):
    assert [llama.prefill(TEXT[:length]) for length in (40, 39, 4)] == [1, 3, 1]


def test_the_row_that_lacks_most_decides_for_a_batch(llama):
    assert llama.prefill(TEXT[:43], torch.cat([TEXT[:18], TEXT[:5]]), TEXT[100:103]) == 23 - 16
    assert llama.prefill(TEXT[:40], TEXT[200:230]) == 30
    assert llama.prefill(TEXT[200:230]) == 2  # it was published without its padding


@pytest.mark.parametrize(
    "options, columns",
    [
        ({"num_beams": 3}, 3),
        ({"do_sample": True, "top_k": 5, "num_return_sequences": 2}, 3),
        ({"prompt_lookup_num_tokens": 3}, 6),
        ({"guidance_scale": 2.0}, 3),
    ],
    ids=["beams", "samples", "drafts", "guidance"],
)
def test_what_each_way_of_decoding_publishes_is_right(llama, options, columns):
    assert llama.prefill(torch.cat([TEXT[:40], TEXT[:3]]), max_new_tokens=10, **options) == columns
    assert llama.prefill(torch.cat([llama.tokens[-1], TEXT[:1]])) <= 6


def test_stop_strings_start_from_a_hit(llama):
    words = tokenizers.models.WordLevel(
        {f"<{index}>": index for index in range(200)} | {"abcdef": 200}, "abcdef"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    llama.generate(TEXT[:40])
    stop = tokenizer.decode(llama.tokens[0, 40])
    assert llama.generate(TEXT[:40], stop_strings=stop, tokenizer=tokenizer) == [1]


@pytest.mark.parametrize("name", ["host_bytes", "disk_bytes", "keep_tokens", "max_tokens", "page_size"])
def test_a_size_that_is_a_string_is_named(client, name):
    with pytest.raises(ValueError, match=f"{name} is the string '1GiB'; use a number"):
        attnd.transformers.attach(tiny_model("llama"), client, prefix_cache=True, **{name: "1GiB"})


def test_a_hit_spans_chunks(llama):
    assert llama.generate(TEXT[:60], prefill_chunk_size=8) == [8, 8, 4, 1, 1]


def test_a_past_of_the_callers_starts_from_a_hit_and_goes_on(llama):
    with llama.remote.past() as past:
        reply = llama.model.generate(TEXT[None, :44], past_key_values=past, **GREEDY).sequences
        longer = torch.cat([reply, TEXT[None, :4]], 1)
        got = llama.model.generate(longer, past_key_values=past, **GREEDY).logits[0]
    assert relative_error(got, llama.eager(longer).logits[:, -1]) < 5e-3


@pytest.mark.parametrize("case", ["embeddings", "positions", "hole", "hidden states"])
def test_other_inputs_neither_match_nor_publish(llama, case):
    for tokens in TEXT[None, :40], TEXT[None, 100:140]:
        inputs = {
            "embeddings": {"inputs_embeds": -llama.eager.model.embed_tokens(tokens)},
            "positions": {"position_ids": 3 * torch.arange(40)[None]},
            "hole": {"attention_mask": (torch.arange(40) != 5).long()[None]},
            "hidden states": {"output_hidden_states": True},
        }
        assert llama.prefill(input_ids=tokens, **inputs[case]) == 40
    assert llama.prefill(TEXT[100:140]) == 40


def test_a_model_in_training_shares_nothing_and_absent_weights_need_a_salt(llama):
    llama.model.train()
    assert llama.prefill(TEXT[:40]) == 40
    llama.model.eval().model.elsewhere = torch.nn.Parameter(torch.zeros(1, device="meta"))
    with pytest.raises(NotImplementedError, match="unless a salt names them"):
        llama.prefill(TEXT[:40])
    assert [llama.prefill(TEXT[:40], salt="experts of v2") for _ in range(2)] == [40, 1]


def test_an_image_is_not_taken_for_another_and_text_is_shared(client):
    model, inputs = with_image("gemma3")
    twins = Twins(model)
    with sharing(twins, client):
        for image in inputs["pixel_values"], -inputs["pixel_values"]:
            assert twins.prefill(**inputs | {"pixel_values": image}) == 10
        types = torch.zeros(1, 10, dtype=torch.long)
        assert [twins.prefill(TEXT[:10], token_type_ids=types) for _ in range(2)] == [10, 2]


def test_a_prompt_whose_tokens_see_later_ones_is_not_shared(client):
    twins = Twins(tiny_model("gemma3_text"))
    with sharing(twins, client) as remote, pytest.MonkeyPatch.context() as patch:
        module = inspect.getmodule(twins.model)
        causal = module.create_causal_mask
        patch.setattr(
            module,
            "create_causal_mask",
            lambda **k: causal(**k, or_mask_function=lambda b, h, q, kv: kv < 12),
        )
        assert [twins.prefill(TEXT[:length]) for length in (8, 12)] == [8, 12]
        assert remote.cache.info()["cached_pages"] == 0


def test_salts_keep_tenants_apart(client, llama):
    assert [llama.prefill(TEXT[:40], salt=salt) for salt in ("a", "b", "a")] == [40, 40, 1]
    other = Twins(tiny_model("llama"))
    for salt, columns in (None, 1), ("c", 40):
        with sharing(other, client, name=llama.remote.cache.name, salt=salt):
            assert other.prefill(TEXT[:40]) == columns
    with pytest.raises(ValueError, match="prefix_cache=True"):
        attnd.transformers.attach(other.model, client, salt="c")


def test_changed_weights_and_adapters_have_prefixes_of_their_own(llama):
    def change(action):
        for model in llama.model, llama.eager:
            torch.manual_seed(0)
            action(model.model.layers[0].self_attn)
        return llama.prefill(TEXT[:40])

    def adapt(layer):
        layer.v_proj = Lora(layer.v_proj)
        layer.v_proj.a /= 50

    assert change(lambda layer: layer.k_proj.weight.data.neg_()) == 40
    assert change(lambda layer: layer.k_proj.weight.data.neg_()) == 1
    assert change(lambda layer: setattr(layer, "scaling", 0.1)) == 40
    assert change(adapt) == 40
    assert change(lambda layer: layer.v_proj.b.neg_()) == 40


def test_a_hook_that_does_more_than_look_is_refused(llama):
    layer = llama.model.model.layers[1].self_attn
    for register in (
        lambda: layer.o_proj.register_forward_hook(lambda _, x, y: y + 1),
        lambda: layer.o_proj.register_forward_hook(lambda _, x, y: (y.add_(1), None)[1]),
        lambda: layer.register_forward_pre_hook(
            lambda _, x, named: named.update(adapter="b"), with_kwargs=True
        ),
    ):
        with register(), pytest.raises(NotImplementedError, match="hook that changes"):
            llama.model.generate(TEXT[None, :60], **GREEDY)
    assert llama.prefill(TEXT[:60]) == 20


def test_a_rotary_embedding_that_follows_the_length_shares_only_below_it(client):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    twins = Twins(tiny_model("llama", rope_parameters=rope, max_position_embeddings=24))
    with sharing(twins, client):
        assert [twins.prefill(TEXT[:length]) for length in (60, 16, 60, 18)] == [60, 16, 60, 2]


def test_prefixes_come_back_from_host_memory_and_after_a_restart_from_disk(tmp_path):
    twins = Twins(tiny_model("llama"))
    options = {"name": "tiers", "max_tokens": 64, "host_bytes": 1 << 20, "disk_bytes": 1 << 20}
    for columns in (40, 40, 1), (1, 1, 1):
        with (
            attnd.launch(*ARGS, "--spill-dir", tmp_path, binary=BINARY) as daemon,
            sharing(twins, daemon, **options),
        ):
            assert tuple(twins.prefill(TEXT[start : start + 40]) for start in (0, 100, 0)) == columns
