"""The small instruction model that the examples share."""

import os
from typing import Any

import torch
import transformers

NAME = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


def load() -> tuple[Any, Any]:
    """The model and its tokenizer."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(NAME)


def chat_tokens(tokenizer: Any, *turns: tuple[str, str], add_generation_prompt: bool = True) -> torch.Tensor:
    messages = [{"role": role, "content": content} for role, content in turns]
    encoded = tokenizer.apply_chat_template(
        messages, add_generation_prompt=add_generation_prompt, return_tensors="pt", return_dict=True
    )
    return torch.as_tensor(encoded["input_ids"])


def extend(model: Any, tokens: torch.Tensor, past: Any, count: int) -> torch.Tensor:
    """`tokens` and up to `count` more. Only those that `past` lacks are computed."""
    mask = torch.ones_like(tokens)
    options = {"max_new_tokens": count, "do_sample": False}
    return torch.as_tensor(model.generate(tokens, attention_mask=mask, past_key_values=past, **options))
