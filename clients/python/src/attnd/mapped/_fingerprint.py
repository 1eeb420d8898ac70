"""A model's identity, for a cache's `metadata`."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch


def _row_sums(weight: torch.Tensor) -> torch.Tensor:
    """Sums of bit patterns, which wrap round and so are the same on every device."""
    bits = (
        weight.to(torch.bfloat16).view(torch.int16) if weight.is_floating_point() else weight.to(torch.int16)
    )
    return bits.sum(-1, dtype=torch.int16).flatten()


def fingerprint(weights: Iterable[torch.Tensor], settings: Any = None) -> str:
    """A digest of every weight, and of settings that JSON can hold. It reads each weight once, where it
    lies, and rounds it to BF16, so a BF16 checkpoint has the same digest when it is loaded in FP32."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for sums in [_row_sums(weight.detach()) for weight in weights if not weight.is_meta]:
        digest.update(sums.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
