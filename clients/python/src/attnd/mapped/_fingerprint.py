"""A model's identity, for a cache's `metadata`."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch

_NUM_SUMS = 1021  # a prime, so that no usual row length lines up with it


def _checksums(weight: torch.Tensor) -> torch.Tensor:
    """Adds up every 1,021st word of 64 bits, from each of the first 1,021 on. Such sums wrap round, and
    so are the same on every device. The bytes that are left over follow them."""
    weight = weight.to(torch.bfloat16) if weight.is_floating_point() else weight
    data = weight.contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) - len(data) % (8 * _NUM_SUMS)
    sums = data[:whole].view(torch.int64).view(-1, _NUM_SUMS).sum(0)
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def fingerprint(weights: Iterable[torch.Tensor], settings: Any = None) -> str:
    """A digest of every weight, and of settings that JSON can hold. It reads each weight once, where it
    lies, and rounds it to BF16, so a BF16 checkpoint has the same digest when it is loaded in FP32."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for sums in [_checksums(weight.detach()) for weight in weights if not weight.is_meta and weight.numel()]:
        digest.update(sums.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
