"""vLLM generates through attnd what transformers generates."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers
from harness import eventually

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["The capital of France is", "Water boils at a temperature of", "def fibonacci(n):\n    if n"]
TINY = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,  # large enough that scores differ
}


@pytest.fixture
def generate(environment, tmp_path):
    def run(model, rounds, tokens=6, sinks=False, **engine):
        if not isinstance(model, str):
            model.save_pretrained(tmp_path / "model")
            model = str(tmp_path / "model")
        engine = {
            "model": model,
            "dtype": "float16",
            "max_num_batched_tokens": 128,
            "block_size": 16,
        } | engine
        request, reply = tmp_path / "request.json", tmp_path / "reply.json"
        request.write_text(json.dumps({"engine": engine, "rounds": rounds, "tokens": tokens, "sinks": sinks}))
        script = Path(__file__).with_name("generate.py")
        subprocess.run([sys.executable, script, request, reply], env=environment, check=True, timeout=900)
        done = json.loads(reply.read_text())
        print({name: value for name, value in done.items() if name != "results"})
        assert done["calls"] > 0 and (done["captured_calls"] > 0) == torch.cuda.is_available()
        # Each side is within four roundings of the truth.
        assert done["worst_error"] < 4 * torch.finfo(getattr(torch, engine["dtype"])).eps
        return done

    return run


def tiny(kind, **settings):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **TINY | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def shared_prompts():
    """A long prompt, which is cut into chunks, and then nine that begin with it."""
    rng = random.Random(1)
    start = rng.choices(range(64), k=200)
    return [[start], [start + rng.choices(range(64), k=rng.randint(1, 30)) for _ in range(9)]]


def assert_as_likely(model, done, tolerance=0.03):
    """Each token has the probability that transformers gives it, and is its choice or as good."""
    for result in done["results"]:
        with torch.no_grad():
            logits = model(torch.tensor([result["prompt"] + result["tokens"]])).logits[0]
        logprobs = logits[len(result["prompt"]) - 1 : -1].log_softmax(-1)
        chosen = logprobs[range(len(logprobs)), result["tokens"]]
        assert (chosen - torch.tensor(result["logprobs"])).abs().max() < tolerance
        assert (logprobs.amax(1) - chosen).max() < tolerance


@pytest.fixture(scope="module")
def smollm():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompts = tokenizer(QUESTIONS).input_ids
    answers = [
        model.generate(torch.tensor([p]), max_new_tokens=8, do_sample=False)[0, len(p) :].tolist()
        for p in prompts
    ]
    return tokenizer, prompts, answers


def test_a_real_model_gives_transformers_tokens(generate, smollm):
    _, prompts, answers = smollm
    assert [result["tokens"] for result in generate(NAME, [prompts], tokens=8)["results"]] == answers


def test_windows_soft_caps_chunks_and_shared_prefixes(generate):
    model = tiny(
        "gemma2",
        num_key_value_heads=2,
        head_dim=64,
        sliding_window=40,
        attn_logit_softcapping=2.0,
        query_pre_attn_scalar=16,
    )
    done = generate(model, shared_prompts(), dtype="bfloat16")
    assert all(result["cached"] == 192 for result in done["results"][1:])
    assert_as_likely(model, done, tolerance=0.15)


def test_speculation(generate):
    model = tiny("llama", num_key_value_heads=2, head_dim=128)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    done = generate(model, shared_prompts(), tokens=12, speculative_config=ngram)
    assert done["longest_query"] == 4
    assert_as_likely(model, done)


def test_fp8_kv_and_sinks(generate):
    model = tiny("llama", num_key_value_heads=2, head_dim=128)
    done = generate(model, shared_prompts(), sinks=True, kv_cache_dtype="fp8", dtype="bfloat16")
    assert done["worst_error"] > 0


def test_mla(generate):
    sizes = {
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    model = tiny(
        "deepseek_v3", **sizes, num_key_value_heads=8, first_k_dense_replace=4, initializer_range=0.05
    )
    done = generate(model, shared_prompts())
    assert all(result["cached"] == 192 for result in done["results"][1:])
    assert_as_likely(model, done)


def test_vllm_serve(environment, on_gpu, smollm, tmp_path):
    tokenizer, _, answers = smollm
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"""
        --host 127.0.0.1 --port {port} --attention-backend CUSTOM --dtype float16 --enforce-eager
        --max-model-len 128 --max-num-seqs 4 --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.02
        --compilation-config {{"custom_ops":["none"]}}
    """
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", NAME, *flags.split()]
    calls = tmp_path / "calls"

    def is_listening():
        assert server.poll() is None
        with socket.socket() as link:
            return link.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        command, env=environment | {"CALLS_FILE": str(calls)}, start_new_session=True
    ) as server:
        try:
            eventually(is_listening, 900)
            calls.write_text("")
            body = json.dumps({"prompt": QUESTIONS[0], "max_tokens": 8, "temperature": 0}).encode()
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=600
            ) as reply:
                assert json.load(reply)["choices"][0]["text"] == tokenizer.decode(answers[0])
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert on_gpu or len(calls.read_text()) == 8 * 30  # tokens and layers
