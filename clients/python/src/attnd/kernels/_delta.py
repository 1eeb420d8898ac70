"""The gated delta rule, which <attnd/delta.h> defines.

States are FP32 [value heads, head_dim_k, head_dim_v]: the key side comes first.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Self, TypedDict, Unpack

from . import _abi
from ._abi import DELTA_CONV_SIZE, DELTA_PAGE_SIZE
from ._arguments import Arguments, Integers, check_range, dtype_code, host_indptr, shape_of, template
from ._batch import (
    LENGTH_FIELDS,
    NO_LENGTHS,
    Bounds,
    DevicePages,
    HostPages,
    Lengths,
    PagedBatch,
    bounds_struct,
    device_lengths,
    refuse_lengths,
)
from ._compile import torch_op
from ._plan import Plan

_INPUTS = {name: name for name in ("mixed_qkv", "a", "b", "conv_weight", "a_log", "dt_bias")} | {"out": "o"}
_POOLS = "state", "conv_state", "log_qkv", "log_k", "log_u", "log_g"
_CONV_ROWS = DELTA_CONV_SIZE - 1


class _RequiredHeads(TypedDict):
    dtype: torch.dtype
    num_k_heads: int
    num_v_heads: int
    head_dim_k: int


class DeltaHeads(_RequiredHeads, total=False):
    head_dim_v: int
    """Default: head_dim_k."""
    decay_per_channel: bool
    """As in KDA: `a` and `dt_bias` have a last side of head_dim_k."""
    decay_lower_bound: float
    """If negative, the log decay is this times sigmoid(exp(a_log) * (a + dt_bias))."""


class DeltaResult(NamedTuple):
    o: Tensor
    final_state: Tensor
    final_conv_state: Tensor


def _strided(a: Arguments, name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> _abi.Struct:
    stride = a.strides(name, tensor, dtype, shape)[0]
    if not tensor[:1].is_contiguous():
        raise ValueError(f"{name} has strides {list(tensor.stride())}; only the first may leave gaps")
    return _abi.Strided(data=tensor.data_ptr(), stride=stride)


def _new_out(mixed_qkv: Tensor, state: Tensor, **_: Any) -> Tensor:
    return mixed_qkv.new_empty(mixed_qkv.shape[0], state.shape[1], state.shape[3])


class _DeltaPlan(Plan):
    _op = "gated_delta"

    def _plan_heads(self, batch: _abi.Struct, bounds: _abi.Struct, rows: int, heads: DeltaHeads) -> None:
        fields: dict[str, Any] = {"head_dim_v": heads.get("head_dim_k"), **heads}
        if faults := sorted(
            (fields.keys() - DeltaHeads.__annotations__) | (DeltaHeads.__required_keys__ - heads.keys())
        ):
            raise TypeError(f"plan {'does not take' if faults[0] in heads else 'needs'} {faults[0]}")
        dtype = fields.pop("dtype")
        self._plan(
            _abi.GatedDeltaProblem(dtype=dtype_code("dtype", dtype), batch=batch, bounds=bounds, **fields)
        )
        self._dtype, self._rows = dtype, rows
        self._keys = heads["num_k_heads"], heads["head_dim_k"]
        self._values = heads["num_v_heads"], fields["head_dim_v"] or heads["head_dim_k"]
        self._decays = (heads["head_dim_k"],) if heads.get("decay_per_channel") else ()
        self._channels = 2 * self._keys[0] * self._keys[1] + self._values[0] * self._values[1]
        self._like_out = template(self.device, dtype, rows, *self._values)

    def _describe_inputs(self, args: Arguments, *tensors: Tensor) -> dict[str, Any]:
        mixed_qkv, a, b, conv_weight, a_log, dt_bias, out = tensors
        dtype, rows, heads = self._dtype, self._rows, self._values[0]
        return {
            "mixed_qkv": _strided(args, "mixed_qkv", mixed_qkv, dtype, rows, self._channels),
            "a": _strided(args, "a", a, dtype, rows, heads, *self._decays),
            "b": _strided(args, "b", b, dtype, rows, heads),
            "conv_weight": args.packed("conv_weight", conv_weight, dtype, self._channels, DELTA_CONV_SIZE),
            "a_log": args.packed("a_log", a_log, torch.float32, heads),
            "dt_bias": args.packed("dt_bias", dt_bias, torch.float32, heads, *self._decays),
            "o": args.rows("out", out, dtype, rows, *self._values),
        }

    def _describe_states(self, args: Arguments, state: Tensor, conv_state: Tensor) -> dict[str, Any]:
        heads, dim_v = self._values
        return {
            "state": _strided(args, "state", state, torch.float32, None, heads, self._keys[1], dim_v),
            "conv_state": _strided(
                args, "conv_state", conv_state, self._dtype, len(state), _CONV_ROWS, self._channels
            ),
        }


def _check_slots(given: Mapping[str, Any], count: int) -> None:
    read, written = (
        np.arange(count) if given[name] is None else given[name].numpy() for name in ("slots", "final_slots")
    )
    used = np.sort(np.concatenate([np.unique(read[read != written]), written]))
    for slot in used[1:][(used[1:] == used[:-1]) & (used[1:] >= 0)][:1]:
        raise ValueError(f"one sequence writes slot {slot}, and another uses it; give each its own")


class GatedDeltaPlan(_DeltaPlan):
    """Each sequence's state lies in a slot, which a run updates in place."""

    _tensors = (
        _abi.GatedDeltaTensors,
        {
            **_INPUTS,
            "state": "initial.state",
            "conv_state": "initial.conv_state",
            "slots": "initial.indices",
            "final_state": "final.state",
            "final_conv_state": "final.conv_state",
            "final_slots": "final.indices",
            "qo_indptr": "lengths.qo_indptr",
        },
    )

    def plan(self, qo_indptr: Integers | Bounds, **heads: Unpack[DeltaHeads]) -> Self:
        """With Bounds, whose max_kv_len is not read, each run takes Lengths(qo_indptr)."""
        if isinstance(qo_indptr, Bounds):
            batch = _abi.PagedBatch(batch_size=qo_indptr.batch_size)
            self._plan_heads(batch, bounds_struct(qo_indptr), qo_indptr.max_rows, heads)
        else:
            rows = host_indptr("qo_indptr", qo_indptr)
            batch = _abi.PagedBatch(batch_size=len(rows) - 1, qo_indptr=rows.ctypes.data)
            self._plan_heads(batch, _abi.Bounds(), int(rows[-1]), heads)
        self._bounds, self._count = qo_indptr if isinstance(qo_indptr, Bounds) else None, batch.batch_size
        return self

    def _describe_lengths(self, args: Arguments, qo_indptr: Tensor | None) -> _abi.Struct:
        if self._bounds is None:
            return refuse_lengths(qo_indptr)
        lengths, end = device_lengths(args, self._bounds, qo_indptr, None, None, 0), self._rows + 1
        args.check_on_host(
            {"qo_indptr": qo_indptr},
            lambda given: check_range("qo_indptr", host_indptr("qo_indptr", given["qo_indptr"]), 0, end),
        )
        return lengths

    def _describe(self, args: Arguments, *tensors: Any) -> _abi.Struct:
        *inputs, state, conv_state, slots, _, _, final_slots, qo_indptr = tensors
        states = self._describe_states(args, state, conv_state)
        if slots is None and len(state) < self._count:
            raise ValueError(f"state has {len(state)} slots for {self._count} sequences; give `slots`")
        places = {"slots": slots, "final_slots": final_slots}
        initial, final = (
            _abi.DeltaSlots(
                **states,
                num_slots=len(state),
                indices=args.indices(name, indices, [self._count], range(-1, len(state))),
            )
            for name, indices in places.items()
        )
        args.check_on_host(
            {name: None if indices is None else torch.as_tensor(indices) for name, indices in places.items()},
            functools.partial(_check_slots, count=self._count),
        )
        return _abi.GatedDeltaTensors(
            **self._describe_inputs(args, *inputs),
            initial=initial,
            final=final,
            lengths=self._describe_lengths(args, qo_indptr),
        )

    @torch_op("gated_delta_run", _new_out, mutates=["out", "state", "conv_state"])
    def run(
        self,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        conv_weight: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        conv_state: Tensor,
        *,
        slots: Integers | None = None,
        final_slots: Integers | None = None,
        out: Tensor | None = None,
        lengths: Lengths | None = None,
    ) -> Tensor:
        """state is [slots, value heads, head_dim_k, head_dim_v], and conv_state [slots, 3, channels].

        slots: Where each sequence starts from, or -1 for zeros. Default: 0, 1, 2...
        final_slots: Where its new state goes, or -1 for nowhere. Default: `slots`.
        """
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        initial, final = (
            (state, conv_state, slots),
            (state, conv_state, slots if final_slots is None else final_slots),
        )
        inputs = mixed_qkv, a, b, conv_weight, a_log, dt_bias, out
        self._launch((*inputs, *initial, *final, lengths.qo_indptr if lengths else None))
        return out


class _HostCheckpoints(HostPages):
    """A window of two tokens reaches the page of the one before the first new token."""

    def check(self, kv_indices: NDArray[np.integer], num_pages: int) -> None:
        check_range("kv_indices", kv_indices[: self._needed], -1, num_pages, self._used)
        _, lens, rows, _ = self._batch._arrays
        start_pos = lens - np.diff(rows)
        for b in np.flatnonzero(start_pos < 0)[:1]:
            raise ValueError(f"kv_lens[{b}] is {lens[b]}; it must count that sequence's new tokens too")
        places = (self._starts + (start_pos - 1) // DELTA_PAGE_SIZE)[(start_pos > 0) & (start_pos < lens)]
        for place in places[kv_indices[places] < 0][:1]:
            raise ValueError(f"kv_indices[{place}] is -1, and a sequence goes on from that page")


class _DeviceCheckpoints(DevicePages):
    _on_host = _HostCheckpoints


class PagedGatedDeltaPlan(_DeltaPlan):
    """States lie in pages of 16 tokens, as in a cache of kind delta, so a sequence can be cut back."""

    _tensors = (
        _abi.GatedDeltaTensors,
        {
            **_INPUTS,
            **{name: f"pages.{name}" for name in _POOLS},
            "kv_indices": "kv_indices",
            **LENGTH_FIELDS,
        },
    )

    def plan(self, batch: PagedBatch | Bounds, **heads: Unpack[DeltaHeads]) -> Self:
        pages = (
            _DeviceCheckpoints(batch, DELTA_PAGE_SIZE, window=2)
            if isinstance(batch, Bounds)
            else _HostCheckpoints(batch, DELTA_PAGE_SIZE, window=2)
        )
        self._plan_heads(pages.struct, pages.bounds, pages.num_rows, heads)
        self._pages = pages
        return self

    def _describe(self, args: Arguments, *tensors: Any) -> _abi.Struct:
        *inputs, state, conv_state, log_qkv, log_k, log_u, log_g, kv_indices = tensors[: -len(NO_LENGTHS)]
        states = self._describe_states(args, state, conv_state)
        rows, decays = (len(state), DELTA_PAGE_SIZE), (self._values[0], *(self._decays or (1,)))
        table = self._pages.describe(args, kv_indices, len(state), *tensors[-len(NO_LENGTHS) :])
        pages = _abi.DeltaPages(
            **states,
            log_qkv=_strided(args, "log_qkv", log_qkv, self._dtype, *rows, self._channels),
            log_k=_strided(args, "log_k", log_k, torch.float32, *rows, *self._keys),
            log_u=_strided(args, "log_u", log_u, torch.float32, *rows, *self._values),
            log_g=_strided(args, "log_g", log_g, torch.float32, *rows, *decays),
            num_pages=table.pop("num_pages"),
        )
        return _abi.GatedDeltaTensors(**self._describe_inputs(args, *inputs), pages=pages, **table)

    @torch_op("paged_gated_delta_run", _new_out, mutates=["out", *_POOLS])
    def run(
        self,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        conv_weight: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        conv_state: Tensor,
        log_qkv: Tensor,
        log_k: Tensor,
        log_u: Tensor,
        log_g: Tensor,
        kv_indices: Integers,
        *,
        out: Tensor | None = None,
        lengths: Lengths | None = None,
    ) -> Tensor:
        """The six pools are one layer's. A run reads the page of the token before a sequence's first new
        one, and writes those that its new tokens fall in, but for any that are listed as -1."""
        self._require_planned()
        if out is None:
            out = torch.empty_like(self._like_out)
        pools = state, conv_state, log_qkv, log_k, log_u, log_g
        inputs = mixed_qkv, a, b, conv_weight, a_log, dt_bias, out
        self._launch((*inputs, *pools, kv_indices, *(lengths or NO_LENGTHS)))
        return out


def _new_result(
    mixed_qkv: Tensor, b: Tensor, qo_indptr: Any, num_k_heads: int, head_dim_k: int, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, channels), heads = mixed_qkv.shape, b.shape[1]
    count = 1 if qo_indptr is None else len(qo_indptr) - 1
    dim_v = (channels - 2 * num_k_heads * head_dim_k) // heads
    return (
        mixed_qkv.new_empty(tokens, heads, dim_v),
        mixed_qkv.new_zeros(count, heads, head_dim_k, dim_v, dtype=torch.float32),
        mixed_qkv.new_zeros(count, _CONV_ROWS, channels),
    )


@torch_op("gated_delta", _new_result)
def gated_delta(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    qo_indptr: Integers | None = None,
    *,
    num_k_heads: int,
    head_dim_k: int,
    state: Tensor | None = None,
    conv_state: Tensor | None = None,
    decay_lower_bound: float = 0.0,
) -> DeltaResult:
    """Plans and runs a GatedDeltaPlan, on one sequence by default. The initial states, one for each
    sequence, are zero if left out, and are not changed."""
    (tokens, channels), heads = shape_of("mixed_qkv", mixed_qkv, [None] * 2), shape_of("b", b, [None] * 2)[1]
    values = channels - 2 * num_k_heads * head_dim_k
    if values <= 0 or not heads or values % heads:
        raise ValueError(
            f"mixed_qkv has {channels} channels; use {channels - values} for q and k, "
            f"and then the same number for each of b's {heads} value heads"
        )
    plan = GatedDeltaPlan(mixed_qkv.device).plan(
        [0, tokens] if qo_indptr is None else qo_indptr,
        dtype=mixed_qkv.dtype,
        num_k_heads=num_k_heads,
        num_v_heads=heads,
        head_dim_k=head_dim_k,
        head_dim_v=values // heads,
        decay_per_channel=isinstance(a, Tensor) and a.dim() == 3,
        decay_lower_bound=decay_lower_bound,
    )
    o, *finals = result = DeltaResult(*_new_result(mixed_qkv, b, qo_indptr, num_k_heads, head_dim_k))
    for name, initial, final in zip(_POOLS, (state, conv_state), finals, strict=False):
        if initial is not None:
            Arguments(plan.device).check(name, initial, final.dtype, final.shape)
            final.copy_(initial)
    plan.run(mixed_qkv, a, b, conv_weight, a_log, dt_bias, *result[1:], out=o)
    return result
