"""With free_windows, window layers hold a bounded number of pages and give the model's own answer."""

import attnd
import attnd.transformers
import pytest
import torch
from images import with_image
from sweep import FULL, SLIDING, relative_error, tiny_model
from test_attach_prefixes import TEXT, Twins

SMALL = {"free_windows": True, "page_size": 4, "keep_tokens": 12}
MODELS = {
    "gemma3_text": {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]},
    "mistral": {"num_hidden_layers": 2},
    "llama4_text": {},
}


def twins_of(model_type):
    return Twins(tiny_model(model_type, **MODELS[model_type]))


def pages_in_use(cache):
    return cache.num_pages - cache.info()["free_pages"]


@pytest.mark.parametrize("model_type", MODELS)
def test_a_context_far_longer_than_the_windows_cache_is_prefilled_and_decoded(client, model_type):
    twins = twins_of(model_type)
    with attnd.transformers.attach(twins.model, client, max_window_tokens=256, **SMALL) as remote:
        windows = remote.caches[0]
        assert [(c.keep_tokens, c.num_pages) for c in remote.caches] == [(12, 64), (0, 4096)][
            : len(remote.caches)
        ]
        assert windows.num_layers == 2
        widths = twins.generate(TEXT[:250], TEXT[300:390], max_new_tokens=8)
        assert sum(widths) == 257 and max(widths) < 128 and pages_in_use(windows) == 0


def test_decoding_holds_only_the_window(client):
    twins, x = twins_of("gemma3_text"), TEXT[None, :50]
    with attnd.transformers.attach(twins.model, client, **SMALL) as remote, remote.past() as past:
        logits, pages = [], []
        for token in x.split(1, 1):
            logits.append(twins.model(token, past_key_values=past).logits)
            pages.append([pages_in_use(cache) for cache in remote.caches])
    assert torch.tensor(pages).amax(0).tolist() == [4, 13]
    assert relative_error(torch.cat(logits, 1), twins.eager(x).logits) < 5e-3


@pytest.mark.parametrize("model_type", ["gemma3_text", "mistral"])
def test_a_past_is_forked_resumed_exported_and_rewound(client, model_type):
    twins, x = twins_of(model_type), TEXT[None, :60]
    want = twins.eager(x).logits

    def assert_goes_on(past, start):
        assert relative_error(twins.model(x[:, start:], past_key_values=past).logits, want[:, start:]) < 5e-3

    with attnd.transformers.attach(twins.model, client, **SMALL) as remote:
        past = remote.past()
        for part in x[:, :40], x[:, 40:42]:
            twins.model(part, past_key_values=past)
        assert past.sequences[0].refresh()["first_pos"] == 28
        assert_goes_on(past.fork(), 42)
        assert_goes_on(remote.past(past.fork().seq_ids, claim=True), 42)
        for cache, sequence in zip(remote.caches, past.rows[0], strict=True):
            cache.sequence(7).import_kv(sequence.export_kv())
        assert_goes_on(remote.past([7]), 42)
        rewound = past.fork()
        with pytest.raises(attnd.Conflict, match="crop to 32 or more"):
            rewound.crop(31)
        assert rewound.get_seq_length() == 42 and all(s.length == 42 for s in rewound.rows[0])
        rewound.crop(32)
        assert_goes_on(rewound, 32)
        past.crop(-42)
        assert_goes_on(past, 0)


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 14}], ids=["beams", "drafts"]
)
def test_beams_and_drafts(client, options):
    twins = twins_of("gemma3_text")
    with attnd.transformers.attach(twins.model, client, **SMALL):
        twins.generate(TEXT[:20].repeat(2), max_new_tokens=8, **options)


@pytest.mark.parametrize("model_type", ["gemma3_text", "mistral"])
def test_prefixes_are_found_wherever_their_windows_are(client, model_type):
    twins = twins_of(model_type)
    with attnd.transformers.attach(twins.model, client, prefix_cache=True, **SMALL):
        assert twins.prefill(TEXT[:50], max_new_tokens=40) == 50
        chat = twins.tokens[0]
        assert [twins.prefill(chat[:length]) for length in (90, 68, 24)] == [2, 1, 1]
        assert twins.prefill(chat[:81], torch.cat([chat[:42], TEXT[:21]])) == 63 - 40


def test_a_prefix_whose_window_was_evicted_is_computed_again(client):
    twins = twins_of("gemma3_text")
    with attnd.transformers.attach(twins.model, client, prefix_cache=True, max_window_tokens=192, **SMALL):
        assert sum(twins.generate(TEXT[:300], max_new_tokens=1)) == 300
        assert twins.generate(TEXT[:303], max_new_tokens=1) == [3]
        assert sum(twins.generate(TEXT[:303], TEXT[300:].repeat(3)[:280], max_new_tokens=1)) == 303


def test_an_image_after_freed_rows(client):
    model, inputs = with_image("gemma3")
    twins, text = Twins(model), TEXT[None, :40]
    x, types = torch.cat([text, inputs["input_ids"]], 1), torch.cat([0 * text, inputs["token_type_ids"]], 1)
    with attnd.transformers.attach(model, client, **SMALL):
        options = {"pixel_values": inputs["pixel_values"], "token_type_ids": types, "prefill_chunk_size": 20}
        assert twins.generate(x[0], **options) == [20, 20, 10, 1, 1]


def test_the_defaults_and_what_is_refused(daemon):
    model = tiny_model("mistral", sliding_window=1024, max_position_embeddings=4096)
    with attnd.transformers.attach(model, daemon, free_windows=True, max_tokens=131072) as remote:
        assert (remote.cache.keep_tokens, remote.cache.num_pages * 16) == (1088, 4352)
    with attnd.transformers.attach(tiny_model("llama"), daemon, free_windows=True) as remote:
        assert remote.cache.keep_tokens == 0
    with pytest.raises(ValueError, match="at least the window and a page, 1040"):
        attnd.transformers.attach(model, daemon, free_windows=True, keep_tokens=1024)
    with pytest.raises(ValueError, match="need free_windows"):
        attnd.transformers.attach(model, daemon, keep_tokens=2048)
    assert daemon.caches() == [] and not {"forward", "generate"} & vars(model).keys()
