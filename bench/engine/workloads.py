"""One vLLM engine with random weights, and what is timed on it."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

MODEL = Path(__file__).with_name("qwen3-8b")
# Without a GPU the model is tiny and lengths are divided, which shows only that the benchmark works.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "vocab_size": 1000,
    "max_position_embeddings": 1024,
}
TINY_DIVISOR = 64


def _refill(model: torch.nn.Module) -> int:
    """vLLM's dummy weights are nearly zero, which would flatten every softmax. Returns their bytes."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.fill_(1) if "norm" in name else weight.data.normal_(0, 0.02)
    return sum(weight.nbytes for weight in model.parameters())


class Engine:
    def __init__(self, backend: str, kv_bytes: int, **settings: Any) -> None:
        """`settings` go to vLLM."""
        from vllm import LLM

        on_gpu = torch.cuda.is_available()
        self._divisor, self._rng = 1 if on_gpu else TINY_DIVISOR, random.Random(0)
        self.cached_tokens = 0
        on_cpu = {
            "hf_overrides": TINY,
            "enforce_eager": True,
            "compilation_config": {"custom_ops": ["none"]},
            "max_num_batched_tokens": 256,
        }
        self._llm = LLM(
            str(MODEL),
            attention_backend=backend,
            load_format="dummy",
            skip_tokenizer_init=True,
            block_size=64,
            max_num_seqs=self.scaled(256),
            kv_cache_memory_bytes=self.scaled(kv_bytes),
            gpu_memory_utilization=0.1,  # with a given KV size, only a check at the start
            **({} if on_gpu else on_cpu),
            **settings,
        )
        (weight_bytes,) = self._llm.apply_model(_refill)
        torch.cuda.empty_cache()
        self.other_bytes = max(torch.cuda.memory_reserved() - weight_bytes - kv_bytes, 0)
        self.seconds([self.prompt(1000) for _ in range(self.scaled(64))], 4)  # compiles what is left

    def scaled(self, count: int) -> int:
        return max(count // self._divisor, 1)

    def prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(1000), k=self.scaled(length))

    def seconds(self, prompts: Sequence[list[int]], new_tokens: int) -> float:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        requests: Any = [{"prompt_token_ids": prompt} for prompt in prompts]
        began = time.perf_counter()
        results = self._llm.generate(requests, sampling, use_tqdm=False)
        elapsed = time.perf_counter() - began
        if any(len(result.outputs[0].token_ids) != new_tokens for result in results):
            raise RuntimeError("a request ended early")
        self.cached_tokens += sum(result.num_cached_tokens for result in results)
        return elapsed

    def tokens_per_s(self, prompts: Sequence[list[int]]) -> float:
        return len(prompts) * self.scaled(128) / self.seconds(prompts, self.scaled(128))


def step_ms(engine: Engine) -> float:
    steps = engine.scaled(192)
    long, short = (engine.seconds([engine.prompt(128)], count) for count in (steps + 8, 8))
    return (long - short) / steps * 1e3


def first_token_ms(engine: Engine) -> float:
    return statistics.median(engine.seconds([engine.prompt(32768)], 1) for _ in range(3)) * 1e3


def prefix_hit_ms(engine: Engine) -> float:
    start = engine.prompt(32768)
    engine.seconds([start], 1)
    return statistics.median(engine.seconds([start + engine.prompt(64)], 1) for _ in range(9)) * 1e3


def shared_prompt_tokens_per_s(engine: Engine) -> float:
    start = engine.prompt(8192)
    return engine.tokens_per_s([start + engine.prompt(128) for _ in range(engine.scaled(128))])


def mixed_tokens_per_s(engine: Engine) -> float:
    rng = random.Random(1)
    return engine.tokens_per_s(
        [engine.prompt(round(100 * 80 ** rng.random())) for _ in range(engine.scaled(256))]
    )


def other_memory_gib(engine: Engine) -> float:
    return engine.other_bytes / 2**30


WORKLOADS: dict[str, Callable[[Engine], float]] = {
    workload.__name__: workload
    for workload in (
        other_memory_gib,
        step_ms,
        first_token_ms,
        prefix_hit_ms,
        shared_prompt_tokens_per_s,
        mixed_tokens_per_s,
    )
}
