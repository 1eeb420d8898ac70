"""The blocking and the asyncio client."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from ._arrays import datatype_of
from ._caches import AsyncCache, Cache
from ._calls import Awaiting, Blocking, Steps, call_json, method, segment
from ._http import Endpoint
from ._ops import Ops
from ._routes import Fields, Routes
from ._shared import SharedTensor, share_cuda, share_system
from ._transport import AsyncTransport, BlockingTransport

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")


class CacheOptions(TypedDict, total=False):
    name: str
    """Default: a random one. Asking again for a cache of the same name and fields opens it."""
    dtype: Any
    """Default: BF16."""
    page_size: int
    """Default: 16."""
    num_layers: int
    ttl_s: float
    metadata: str
    """Such as the model's identity. Asking again with another is a `Conflict`, unless either is empty."""
    num_kv_heads: int
    head_dim: int
    head_dim_v: int
    """Default: head_dim, or head_dim_k."""
    latent_dim: int
    rope_dim: int
    num_k_heads: int
    num_v_heads: int
    head_dim_k: int
    decay_dim: int
    """Default: 1, a decay for each head. With head_dim_k there is one for each channel."""
    k_scale: float | Sequence[float]
    v_scale: float | Sequence[float]
    prefix_cache: bool
    """Published pages stay after their last sequence has gone, until their room is needed."""
    host_bytes: int
    """They are also kept in this much host memory."""
    disk_bytes: int
    """And in this much disk, under the daemon's --spill-dir."""
    keep_tokens: int
    """Frees the pages that lie this far behind a sequence's last write. Default: 0, which keeps all."""


def _put_cache(kind: str, num_pages: int, options: CacheOptions) -> Steps[Fields]:
    fields: Fields = {"kind": kind, "num_pages": num_pages, "page_size": 16, **options}
    fields["datatype"] = datatype_of(fields.pop("dtype", "BF16"))
    name = fields.pop("name", None) or f"py-{secrets.token_hex(8)}"
    return call_json("PUT", f"/v2/caches/{segment(name)}", fields)


class _Client(Ops, Routes):
    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        session: str | None = None,
        timeout: float | None = 300,
        retries: int = 4,
    ) -> None:
        """Connects when first used.

        address: HOST:PORT, http://HOST:PORT or unix:PATH. Default: $ATTND_ADDRESS, or 127.0.0.1:8000.
        api_key: Default: $ATTND_API_KEY.
        session: Sent as Attnd-Session, by which a proxy keeps a client with one daemon.
        timeout: Seconds that the daemon may stay silent.
        retries: How often to send a call again after a 503, or after a lost connection if that is safe.
        """
        self.address = address or os.environ.get("ATTND_ADDRESS") or "127.0.0.1:8000"
        api_key = api_key or os.environ.get("ATTND_API_KEY")
        self._open(Endpoint.parse(self.address, api_key, session, timeout, retries))

    def _open(self, endpoint: Endpoint) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    def _own(self: Any, sharing: Steps[SharedTensor]) -> Steps[SharedTensor]:
        shared = yield from sharing
        shared._run = self._run
        return shared

    @method
    def shared_tensor(self, shape: Sequence[int], dtype: Any) -> Steps[SharedTensor]:
        """A zeroed tensor in system shared memory. The daemon needs --allow-shm.

        A daemon of another user must be reached through a Unix socket with a --socket-group.
        """
        return self._own(share_system(shape, dtype, self.address))

    @method
    def share_cuda(self, tensor: Any, device_id: int | None = None) -> Steps[SharedTensor]:
        """Lets a daemon with --allow-shm use a PyTorch tensor on its GPU where it is.

        `device_id` is the GPU's number in the daemon's process, if it differs from that in this one.
        """
        return self._own(share_cuda(tensor, device_id))


class Client(_Client, Blocking):
    """A daemon's client. Threads may share one; a `Sequence` is for one thread at a time."""

    def _open(self, endpoint: Endpoint) -> None:
        self._transport = BlockingTransport(endpoint)

    def _run(self, steps: Steps[T]) -> T:
        return self._transport.run(steps)

    def create_cache(
        self, kind: Literal["mla", "gqa", "delta", "index"], num_pages: int, **options: Unpack[CacheOptions]
    ) -> Cache:
        return Cache(self, self._run(_put_cache(kind, num_pages, options)))

    def open_cache(self, name: str) -> Cache:
        return Cache(self, self._run(call_json("GET", f"/v2/caches/{segment(name)}")))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Client, Awaiting):
    """A `Client` whose methods are awaited. Concurrent calls use a connection each."""

    def _open(self, endpoint: Endpoint) -> None:
        self._transport = AsyncTransport(endpoint)

    async def _run(self, steps: Steps[T]) -> T:
        return await self._transport.run(steps)

    async def create_cache(
        self, kind: Literal["mla", "gqa", "delta", "index"], num_pages: int, **options: Unpack[CacheOptions]
    ) -> AsyncCache:
        return AsyncCache(self, await self._run(_put_cache(kind, num_pages, options)))

    async def open_cache(self, name: str) -> AsyncCache:
        return AsyncCache(self, await self._run(call_json("GET", f"/v2/caches/{segment(name)}")))

    async def close(self) -> None:
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
