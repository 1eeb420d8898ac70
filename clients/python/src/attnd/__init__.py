"""The client of attnd, a daemon that serves attention and grouped GEMM from a GPU.

    with attnd.launch() as client, client.create_cache("mla", num_pages=64) as cache:
        sequence = cache.sequence()
        o = cache.mla(sequence, q_nope, q_pe, ckv, kpe, sm_scale=0.07, causal=True).o

`attnd.transformers` runs Hugging Face models on a daemon, `attnd.kernels` runs attnd's kernels inside
this process, and `attnd.mapped` runs them on a daemon's cache. They need PyTorch, so none is imported here.
"""

from ._arrays import Bits, Resident, bfloat16
from ._caches import AsyncCache, Cache
from ._client import AsyncClient, CacheOptions, Client
from ._codec import Options, Reply
from ._launch import Daemon, launch
from ._sequences import AsyncSequence, Sequence
from ._shared import SharedTensor
from .errors import (
    AlreadyExists,
    AttndError,
    Conflict,
    ConnectionLost,
    ContextGap,
    DeadlineExceeded,
    DeviceError,
    Fenced,
    Forbidden,
    InvalidArgument,
    Leased,
    MethodNotAllowed,
    NotFound,
    NotMapped,
    OutOfMemory,
    OutOfPages,
    Overloaded,
    RequestTimeout,
    SequenceNotFound,
    StaleStep,
    StorageError,
    TooLarge,
    Unauthenticated,
)

__all__ = [
    "AlreadyExists",
    "AsyncCache",
    "AsyncClient",
    "AsyncSequence",
    "AttndError",
    "Bits",
    "Cache",
    "CacheOptions",
    "Client",
    "Conflict",
    "ConnectionLost",
    "ContextGap",
    "Daemon",
    "DeadlineExceeded",
    "DeviceError",
    "Forbidden",
    "InvalidArgument",
    "MethodNotAllowed",
    "NotFound",
    "Options",
    "OutOfMemory",
    "OutOfPages",
    "Overloaded",
    "Reply",
    "RequestTimeout",
    "Resident",
    "Sequence",
    "SequenceNotFound",
    "SharedTensor",
    "Fenced",
    "Leased",
    "NotMapped",
    "StaleStep",
    "StorageError",
    "TooLarge",
    "Unauthenticated",
    "bfloat16",
    "launch",
]
