"""A daemon's cache as PyTorch tensors, for a frontend on the daemon's own device.

    with cache.map() as mapped, mapped.step(sequences, counts) as step:
        for layer in range(cache.num_layers):
            o = step.paged_attention(layer, q, k, v, causal=True)

The daemon says where a step's tokens go, and `attnd.kernels` computes on the current stream.
"""

from ._cache import MappedCache
from ._fingerprint import fingerprint
from ._step import Step

__all__ = ["MappedCache", "Step", "fingerprint"]
