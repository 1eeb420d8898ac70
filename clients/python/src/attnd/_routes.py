"""One method for each route that is neither an op nor a cache's. docs/api.md defines the fields."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Sequence
from typing import Any

from ._arrays import Array, Resident, datatype_of, from_wire, to_wire
from ._calls import Call, Steps, call_delete, call_json, method, segment
from .errors import AttndError

Fields = dict[str, Any]


def _tensor_path(tensor: str | Resident) -> str:
    return f"/v2/tensors/{segment(tensor.name if isinstance(tensor, Resident) else tensor)}"


def _typed(name: str, datatype: str, shape: Sequence[int]) -> str:
    return f"{_tensor_path(name)}?datatype={datatype}&shape={','.join(str(int(side)) for side in shape)}"


def _answers(path: str) -> Steps[bool]:
    try:
        yield Call("GET", path, retries=False)
    except AttndError:
        return False
    return True


def send_file(verb: str, path: str, file: bytes | str | os.PathLike[str], is_repeatable: bool) -> Steps[Any]:
    with io.BytesIO(file) if isinstance(file, bytes | bytearray) else open(file, "rb") as source:
        response = yield Call(verb, path, source=source, is_repeatable=is_repeatable)
    return json.loads(response.body)


class Routes:
    @method
    def is_live(self) -> Steps[bool]:
        return _answers("/v2/health/live")

    @method
    def is_ready(self, op: str | None = None) -> Steps[bool]:
        """Whether the daemon takes requests, for `op` if one is named."""
        return _answers("/v2/health/ready" if op is None else f"/v2/models/{segment(op)}/ready")

    @method
    def metadata(self, op: str | None = None) -> Steps[Fields]:
        """The daemon's version and extensions, or an op's inputs and outputs."""
        return call_json("GET", "/v2" if op is None else f"/v2/models/{segment(op)}")

    @method
    def config(self, op: str) -> Steps[Fields]:
        return call_json("GET", f"/v2/models/{segment(op)}/config")

    @method
    def stats(self, op: str | None = None) -> Steps[list[Fields]]:
        path = "/v2/models/stats" if op is None else f"/v2/models/{segment(op)}/stats"
        return list((yield from call_json("GET", path))["model_stats"])

    @method
    def ops(self) -> Steps[list[str]]:
        return [model["name"] for model in (yield from call_json("POST", "/v2/repository/index"))]

    @method
    def metrics(self) -> Steps[str]:
        """In Prometheus's text format."""
        return (yield Call("GET", "/metrics")).body.decode()

    @method
    def openapi(self) -> Steps[Fields]:
        return call_json("GET", "/openapi.json")

    @method
    def trace(self, seconds: float) -> Steps[bytes]:
        """Records the daemon's timeline for that long, as a Perfetto trace."""
        return bytes((yield Call("GET", f"/v2/trace?seconds={segment(seconds)}")).body)

    @method
    def caches(self) -> Steps[list[Fields]]:
        return list((yield from call_json("GET", "/v2/caches"))["caches"])

    @method
    def regions(self) -> Steps[list[Fields]]:
        """The registered shared memory, system and CUDA."""
        system = yield from call_json("GET", "/v2/systemsharedmemory/status")
        return [*system, *(yield from call_json("GET", "/v2/cudasharedmemory/status"))]

    @method
    def tensors(self) -> Steps[list[Fields]]:
        return list((yield from call_json("GET", "/v2/tensors"))["tensors"])

    @method
    def put_tensor(self, name: str, array: Array) -> Steps[Resident]:
        """Makes an array resident, replacing any tensor of that name."""
        datatype, shape, data = to_wire(array)
        yield Call("PUT", _typed(name, datatype, shape), [data])
        return Resident(name)

    @method
    def random_tensor(self, name: str, shape: Sequence[int], dtype: Any, seed: int = 0) -> Steps[Resident]:
        """Makes a resident tensor of random numbers, for load tests."""
        yield Call("PUT", f"{_typed(name, datatype_of(dtype), shape)}&fill=normal&seed={segment(seed)}")
        return Resident(name)

    @method
    def load_safetensors(self, file: bytes | str | os.PathLike[str]) -> Steps[list[Fields]]:
        """Makes every tensor of a safetensors file resident. A path is streamed."""
        return list((yield from send_file("POST", "/v2/tensors", file, True))["tensors"])

    @method
    def stack_tensors(
        self, name: str, parts: Sequence[str], count: int, first: int = 0, delete_parts: bool = False
    ) -> Steps[Resident]:
        """Stacks a checkpoint's experts on the device. Each of `parts` has {} where the number goes."""
        fields = {"parts": list(parts), "count": count, "first": first, "delete_parts": delete_parts}
        yield from call_json("POST", f"{_tensor_path(name)}/stack", fields, is_repeatable=not delete_parts)
        return Resident(name)

    @method
    def tensor_info(self, tensor: str | Resident) -> Steps[Fields]:
        return call_json("GET", _tensor_path(tensor))

    @method
    def get_tensor(self, tensor: str | Resident) -> Steps[Array]:
        info = yield from call_json("GET", _tensor_path(tensor))
        response = yield Call("GET", f"{_tensor_path(tensor)}/data")
        return from_wire(info["datatype"], info["shape"], response.body)

    @method
    def delete_tensor(self, tensor: str | Resident, missing_ok: bool = False) -> Steps[None]:
        return call_delete(_tensor_path(tensor), missing_ok)
