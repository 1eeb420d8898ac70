"""Inference requests and replies, in the binary tensor protocol."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from ._arrays import Array, Resident, from_wire, is_torch, to_wire
from ._calls import Call, Response, Steps, segment, to_json
from ._shared import SharedTensor

Input: TypeAlias = Any
"""An array, a list of whole numbers, a `Resident` or a `SharedTensor`."""


class Options(TypedDict, total=False):
    """What every op takes."""

    outputs: Sequence[str]
    """Those to compute, such as ("o", "lse"). Default: the op's usual ones."""
    into: Mapping[str, Resident | SharedTensor]
    """Where to leave an output instead of sending it back."""
    batch_invariant: bool
    timeout_us: int
    """Refuse the request if it has not started by then."""


_ONE_FOR_EACH_SEQUENCE = frozenset({"seq_ids", "start_pos", "steps", "epochs", "kv_lens"})
_USUAL_OUTPUTS = {
    "kv_append": ("kv_lens",),
    "merge_states": ("o", "lse"),
    "grouped_gemm": ("y",),
    "moe": ("y",),
    "mla_index": ("topk_indices",),
    "qkv_split": ("q", "k", "v"),
    "fmha_fwd": ("o", "lse"),
    "fmha_bwd": ("dqkv",),
}


class Reply(Mapping[str, Array]):
    """An op's outputs, as attributes (`reply.o`) or items, and how the daemon ran it.

    They are PyTorch tensors if an input was one, on that input's device, and else numpy arrays.
    """

    def __init__(self, outputs: dict[str, Array], parameters: dict[str, Any]) -> None:
        self._outputs = outputs
        self.kernel: str = parameters["kernel"]
        self.queue_us: float = parameters["queue_us"]
        self.compute_us: float = parameters["compute_us"]
        self.batch_requests: int = parameters["batch_requests"]

    def __getitem__(self, name: str) -> Array:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __getattr__(self, name: str) -> Array:
        outputs = self.__dict__.get("_outputs", {})
        if name not in outputs:
            raise AttributeError(f"the reply has {list(outputs)}, not {name!r}; ask for it with outputs=")
        return outputs[name]

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(array.shape)}" for name, array in self.items())
        return f"Reply({shapes}, kernel={self.kernel!r})"


def _place_of(shared: SharedTensor) -> dict[str, Any]:
    shared.finish_writing()
    return {
        "shared_memory_region": shared.region,
        "shared_memory_offset": shared.offset,
        "shared_memory_byte_size": shared.nbytes,
    }


def _describe_outputs(op: str, options: Options, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    into, names = options.get("into", {}), options.get("outputs", _USUAL_OUTPUTS.get(op, ("o",)))
    described: list[dict[str, Any]] = []
    for name in dict.fromkeys([*([names] if isinstance(names, str) else names), *into]):
        place = into.get(name)
        if isinstance(place, Resident):
            parameters[f"bind.{name}"] = place.name
        elif isinstance(place, SharedTensor):
            described.append({"name": name, "parameters": _place_of(place)})
        elif place is None:
            described.append({"name": name})
        else:
            raise TypeError(f"into[{name!r}] must be a Resident or a SharedTensor")
    return described


def _is_repeatable(inputs: Mapping[str, Input], options: Options) -> bool:
    """A write with no step could arrive again after a later one; an output may replace an input."""
    if inputs.get("start_pos") is not None and inputs.get("steps") is None:
        return False
    places = options.get("into", {}).values()
    return not places or not any(
        v in places for v in inputs.values() if isinstance(v, Resident | SharedTensor)
    )


def infer(
    op: str, inputs: Mapping[str, Input], parameters: Mapping[str, Any], options: Options
) -> Steps[Reply]:
    """Inputs and parameters that are None are left out."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{op} got an unexpected keyword argument {min(unknown)!r}")
    sent = {name: value for name, value in parameters.items() if value is not None}
    sent["binary_data_output"] = True
    if "batch_invariant" in options:
        sent["batch_invariant"] = options["batch_invariant"]
    if "timeout_us" in options:
        sent["timeout"] = options["timeout_us"]

    described: list[dict[str, Any]] = []
    tail: list[memoryview] = []
    torch_device = None
    for name, value in inputs.items():
        if value is None:
            continue
        if isinstance(value, Resident):
            sent[f"bind.{name}"] = value.name
            continue
        shape: Sequence[int]
        if isinstance(value, SharedTensor):
            datatype, shape, place = value.datatype, value.shape, _place_of(value)
        else:
            try:
                datatype, shape, data = to_wire(value)
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None
            if not shape and name in _ONE_FOR_EACH_SEQUENCE:
                shape = (1,)
            place = {"binary_data_size": len(data)}
            tail.append(data)
            if torch_device is None and is_torch(value):
                torch_device = value.device
        described.append({"name": name, "datatype": datatype, "shape": shape, "parameters": place})

    request = {"inputs": described, "parameters": sent}
    if "outputs" in options or "into" in options:
        request["outputs"] = _describe_outputs(op, options, sent)
    head = to_json(request).encode()
    head += b" " * (-len(head) % 16)  # the daemon copies aligned tensors fastest
    response = yield Call(
        "POST",
        f"/v2/models/{op if op.isidentifier() else segment(op)}/infer",
        [head, *tail],
        f"Inference-Header-Content-Length: {len(head)}\r\n",
        _is_repeatable(inputs, options),
    )
    return _decode(response, options, torch_device)


def _decode(response: Response, options: Options, torch_device: Any) -> Reply:
    head, at = json.loads(response.body.decode()), 0
    outputs = {}
    for output in head.get("outputs", ()):
        name, size = output["name"], output.get("parameters", {}).get("binary_data_size")
        if size is not None:
            data = memoryview(response.tensors)[at : at + size]
            outputs[name] = from_wire(output["datatype"], output["shape"], data, torch_device)
            at += size
        elif isinstance(shared := options.get("into", {}).get(name), SharedTensor):
            outputs[name] = shared.array
    return Reply(outputs, head["parameters"])
