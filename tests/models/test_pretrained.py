"""A real model through a daemon, and the examples that use it."""

import json
import re

import attnd
import attnd.transformers
import pytest
import torch
import transformers
from harness import ARGS, BINARY, ROOT
from running import run_example

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def loaded():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, attn_implementation="eager"
    )
    with attnd.launch(*ARGS, binary=BINARY) as client, torch.no_grad():
        yield model, transformers.AutoTokenizer.from_pretrained(NAME), client


def attention_in_fp16(module, query, key, value, *args, **kwargs):
    """transformers' own eager attention, on operands rounded as they are for the daemon."""
    eager = transformers.models.llama.modeling_llama.eager_attention_forward
    out, weights = eager(module, *(states.half().float() for states in (query, key, value)), *args, **kwargs)
    return out.half().float(), weights


def test_logits_are_within_16_bit_rounding_at_every_step(loaded):
    model, tokenizer, client = loaded
    prompt = tokenizer("A paged key-value cache is useful because", return_tensors="pt")
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with attnd.transformers.attach(model, client):
        got = model.generate(**prompt, min_new_tokens=64, max_new_tokens=64, **options)
    exact = model(got.sequences).logits[0, -65:-1]

    transformers.AttentionInterface.register("rounded", attention_in_fp16)
    transformers.AttentionMaskInterface.register("rounded", transformers.masking_utils.eager_mask)
    model.set_attn_implementation("rounded")
    rounding = (model(got.sequences).logits[0, -65:-1] - exact).abs().max()
    model.set_attn_implementation("eager")

    errors = (torch.cat(got.logits) - exact).abs().amax(1)
    assert len(errors) == 64 and 0 < rounding < 0.1 and (errors < 3 * rounding).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_perplexity_is_within_half_a_percent(loaded, dtype):
    model, tokenizer, client = loaded
    tokens = tokenizer((ROOT / "LICENSE").read_text(), return_tensors="pt").input_ids[:, :512]
    want = model(tokens, labels=tokens).loss.exp()
    with attnd.transformers.attach(model, client, dtype=dtype) as remote, remote.past() as past:
        logits = torch.cat([model(part, past_key_values=past).logits[0] for part in tokens.split(100, 1)])
    got = torch.nn.functional.cross_entropy(logits[:-1], tokens[0, 1:]).exp()
    assert abs(got / want - 1) < 0.005


def test_the_manuals_example(monkeypatch):
    monkeypatch.setenv("ATTND_BIN", str(BINARY))
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1], names)
    assert names["tokens"].shape[1] > 10


def test_chat_remembers_through_the_daemon():
    printed = run_example("chat.py", "What is the capital of France?\nAnd of Italy?\n")
    first, second = map(int, re.findall(r"\[(\d+) tokens were in the daemon", printed))
    assert first == 0 and second > 30 and "Paris" in printed and "Rome" in printed


def test_two_frontends_share_a_forked_prompt():
    printed = run_example("shared_prompt.py")
    counts = re.findall(r"\[(\d+) of (\d+) tokens shared", printed)
    assert len(counts) == 2 and all(int(total) - 20 < int(shared) for shared, total in counts)
    assert "Paris" in printed and "Tokyo" in printed


def test_a_killed_frontend_resumes_with_no_second_prefill(loaded):
    model, tokenizer, _ = loaded
    printed = run_example("resume.py")
    assert "second frontend, computing 1 of" in printed
    question = [{"role": "user", "content": "Name the planets of the solar system in order."}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    want = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, -24:]
    assert json.loads(printed.partition("ended with: ")[2]) == tokenizer.decode(want)
