"""What is timed on engines that have attnd's KV connector."""

import random
import statistics
from typing import Any

import torch

from .workloads import Engine

LONG_PROMPTS, LONG_TOKENS = 3, 32768


def settings(address: str, role: str) -> dict[str, Any]:
    extra = {"address": address, "host_gib": 18 if torch.cuda.is_available() else 1}
    transfer = {"kv_connector": "AttndConnector", "kv_role": role, "kv_connector_extra_config": extra}
    return {"kv_transfer_config": transfer}


def first_token_ms(engine: Engine) -> float:
    """Every engine is given the same prompts."""
    rng = random.Random(2)
    prompts = [rng.choices(range(1000), k=engine.scaled(LONG_TOKENS)) for _ in range(LONG_PROMPTS)]
    return statistics.median(engine.seconds([prompt], 1) for prompt in prompts) * 1e3


def loaded_ms(engine: Engine) -> float:
    """The same, for an engine that must find all but each prompt's last block in the daemon."""
    before = engine.cached_tokens
    result = first_token_ms(engine)
    if (found := engine.cached_tokens - before) < LONG_PROMPTS * (engine.scaled(LONG_TOKENS) - 64):
        raise RuntimeError(f"only {found:,} tokens of the stored prompts were found")
    return result
