"""transformers' `generate`, with PyTorch's own attention and through `attach`.

The host bounds these steps, and its speed drifts by a third within seconds. So the two generate together,
on one core, and take turns token by token.
"""

import copy
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import attnd
import attnd.transformers
import torch
import transformers

from .shapes import LLAMA_8B, Json, for_device

CASES = (1, 4096), (32, 512)
NEW_TOKENS, REPEATS = 40, 4  # so that each run renews its lease


class Run(NamedTuple):
    first_ms: float
    steps_ms: list[float]
    logits: torch.Tensor
    """Of the first token."""


class Clock:
    """A streamer. `generate` gives it the prompt and then each token, once that is on the host. Each time,
    it stops until the clock of the other `generate` has had its turn."""

    def __init__(self) -> None:
        self.other, self.turn = self, threading.Semaphore(0)
        self.spans_ms: list[float] = []

    def start(self) -> None:
        self.turn.acquire()
        self._since = time.perf_counter()

    def put(self, tokens: torch.Tensor) -> None:
        self.spans_ms.append(1e3 * (time.perf_counter() - self._since))
        self.other.turn.release()
        self.start()

    def end(self) -> None:
        pass


def generate(model: Any, prompt: torch.Tensor, new_tokens: int, clock: Clock) -> Run:
    options = dict(
        max_new_tokens=new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    try:
        clock.start()
        result = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **options)
    finally:
        clock.other.turn.release(2 + new_tokens)  # every turn that the other could still wait for
    setup, first, *steps = clock.spans_ms
    return Run(setup + first, steps, result.logits[0])


def generate_in_turns(models: tuple[Any, Any], prompt: torch.Tensor) -> list[tuple[Run, ...]]:
    """The first pair of runs only warms up. Each model keeps its thread, where cuDNN caches its plans."""
    pin = dict[str, Any](initializer=os.sched_setaffinity, initargs=(0, {max(os.sched_getaffinity(0))}))
    pairs = []
    with ThreadPoolExecutor(1, **pin) as first, ThreadPoolExecutor(1, **pin) as second:
        for repeat in range(1 + REPEATS):
            clocks = Clock(), Clock()
            clocks[1].other, clocks[0].other = clocks
            clocks[repeat % 2].turn.release()
            runs = [
                thread.submit(generate, model, prompt, NEW_TOKENS, clock)
                for thread, model, clock in zip((first, second), models, clocks, strict=True)
            ]
            pairs.append(tuple(run.result() for run in runs))
    return pairs[1:]


def summary(runs: tuple[Run, ...], want: torch.Tensor) -> Json:
    error = float((runs[0].logits - want).norm() / want.norm())
    if not error < 0.15:  # BF16 rounding, through every layer of a random model
        raise RuntimeError(f"the logits are {error:.1%} off")
    return {
        "first_ms": round(statistics.median(run.first_ms for run in runs), 1),
        "step_ms": round(statistics.median(step for run in runs for step in run.steps_ms), 2),
        "error": round(error, 4),
    }


def measure_case(model: Any, client: attnd.Client, batch: int, length: int) -> Json:
    """The slow path over HTTP runs once, alone, for one sequence."""
    prompt = torch.randint(model.config.vocab_size, (batch, length), device=model.device)
    attached = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    room = batch * (length + 64)
    with attnd.transformers.attach(attached, client, max_tokens=room, path="mapped"):
        pairs = generate_in_turns((model, attached), prompt)
    theirs, ours = zip(*pairs, strict=True)
    steps = [pair for x, y in pairs for pair in zip(x.steps_ms, y.steps_ms, strict=True)]
    lower, _, upper = statistics.quantiles(b / a for a, b in steps)
    result: Json = {
        "batch": batch,
        "prompt": length,
        "pytorch": summary(theirs, theirs[0].logits),
        "mapped": summary(ours, theirs[0].logits),
        "step_ratio": round(sum(b for _, b in steps) / sum(a for a, _ in steps), 3),
        "step_ratio_quartiles": [round(lower, 3), round(upper, 3)],
    }
    if batch == 1:
        clock = Clock()
        clock.turn.release()
        with attnd.transformers.attach(attached, client, max_tokens=room, path="http"):
            result["http"] = summary((generate(attached, prompt, 3, clock),), theirs[0].logits)
    print(result, flush=True)
    return result


def measure(client: attnd.Client, device: str) -> Json:
    config = transformers.AutoConfig.for_model(**for_device(LLAMA_8B, device))
    build: Any = transformers.AutoModelForCausalLM.from_config
    with torch.device(device):
        model = build(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    cases = [(1, 32), (2, 16)] if device == "cpu" else CASES
    return {
        "transformers": transformers.__version__,
        "cases": [measure_case(model, client, *case) for case in cases],
    }
