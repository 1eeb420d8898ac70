"""What a layer may ask of its attention function, and the error for everything else."""

from __future__ import annotations

from typing import Any

import torch

GENERATE_OPTIONS = "tokenizer", "assistant_tokenizer", "assistant_model"
"""Arguments of `generate` that it hands on to the model, which ignores them."""
# What models pass along that has no bearing on attention, or that the mask has said already.
_HARMLESS = frozenset({
    "cache_position", "logits_to_keep", "num_items_in_batch", "output_hidden_states", "output_router_logits",
    "position_ids", "return_dict", "sliding_window", "use_cache", *GENERATE_OPTIONS,
})  # fmt: skip
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_global_forward_hooks", "_global_forward_pre_hooks"


def refuse(what: str) -> NotImplementedError:
    return NotImplementedError(f"attnd cannot honour {what}")


def check_options(module: Any, tensors: tuple[torch.Tensor, ...], options: dict[str, Any]) -> None:
    is_causal = options.pop("is_causal", None)
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise refuse("attention that is not causal")
    for name, value in options.items():
        if name not in _HARMLESS and (isinstance(value, torch.Tensor) or value):
            raise refuse(f"the attention option {name}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise refuse("gradients; run the model under torch.no_grad()")


def check_absorbable(projection: Any, latents: torch.Tensor) -> None:
    """Latent attention uses kv_b_proj's weight and never calls it, so the two must be the same thing."""
    weight = getattr(projection, "weight", None)
    hooked = (projection, torch.nn.modules.module)
    if (
        type(projection) is torch.nn.Linear
        and type(weight) is torch.nn.Parameter
        and projection.bias is None
        and "forward" not in vars(projection)
        and not any(getattr(owner, name, None) for owner in hooked for name in _HOOKS)
    ):
        return
    if not (
        isinstance(weight, torch.Tensor)
        and (weight.dtype, weight.device, weight.shape[1:])
        == (latents.dtype, latents.device, latents.shape[-1:])
        and torch.equal(projection(latents), torch.nn.functional.linear(latents, weight))
    ):
        raise refuse(
            "a kv_b_proj that is quantised, or that an adapter or a hook changes; merge it into the weight"
        )
