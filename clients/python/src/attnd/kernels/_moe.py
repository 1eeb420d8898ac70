"""The mixture-of-experts layer, on weights as checkpoints store them. Tensors are contiguous."""

from typing import TypedDict

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from . import _abi
from ._arguments import Arguments, dtype_code, scale, shape_of
from ._compile import torch_op
from ._plan import Plan

_FP8_BLOCK, _MXFP4_GROUP = 128, 32


class MoeOptions(TypedDict, total=False):
    """h = g * sigmoid(alpha * g) * (u + offset), where g is at most the limit and u within it."""

    weight_format: str  # "mxfp4" for weights of bytes; otherwise their type tells
    gate_interleaved: bool  # even rows of w_gate_up are gate, and odd rows up
    activation_alpha: float
    activation_limit: float
    activation_offset: float
    quantize_activations: bool  # with FP8 weights: rounds x and h to FP8 too
    expert_offset: int  # the id of the first of these experts; other experts' ids are skipped


def _format(w_down: Tensor, weight_format: str) -> int:
    if weight_format not in ("auto", "mxfp4"):
        raise ValueError(f'weight_format is {weight_format!r}; use "auto" or "mxfp4"')
    if (weight_format == "mxfp4") != (w_down.dtype in (torch.uint8, torch.int8)):
        raise ValueError(
            f'w_down is {w_down.dtype}; weight_format "mxfp4" goes with torch.uint8 weights, and only those'
        )
    if weight_format == "mxfp4":
        return _abi.WEIGHTS_MXFP4
    return _abi.WEIGHTS_FP8_BLOCK if w_down.dtype == torch.float8_e4m3fn else _abi.WEIGHTS_PLAIN


class MoePlan(Plan):
    """y = sum over a token's experts of weight * (activation(x @ gate.T, x @ up.T) @ down.T + b_down)"""

    _op = "moe"
    _tensors = (
        _abi.MoeTensors,
        {name: name for name in ("x", "topk_ids", "topk_weights", "w_gate_up", "w_down")}
        | {name: name for name in ("w_gate_up_scale", "w_down_scale", "b_gate_up", "b_down")}
        | {"out": "y"},
    )

    def plan(
        self,
        x: Tensor,
        topk_ids: Tensor,
        w_down: Tensor,
        *,
        scale_dtype: torch.dtype = torch.float32,
        bias_dtype: torch.dtype | None = None,
        **options: Unpack[MoeOptions],
    ) -> Self:
        """Plans for tensors of these shapes and types.

        `scale_dtype` is that of FP8 blocks' scales, and `bias_dtype` by default that of x.
        """
        for name in options.keys() - MoeOptions.__annotations__.keys():
            raise TypeError(f"there is no option {name!r}; use {', '.join(MoeOptions.__annotations__)}")
        tokens, hidden = shape_of("x", x, [None, None])
        _, top_k = shape_of("topk_ids", topk_ids, [tokens, None])
        weight_format = _format(w_down, options.get("weight_format", "auto"))
        is_mxfp4 = weight_format == _abi.WEIGHTS_MXFP4
        groups = [_MXFP4_GROUP // 2] if is_mxfp4 and w_down.dim() == 4 else []
        experts, _, depth, *_ = shape_of("w_down", w_down, [None, hidden, None, *groups])
        is_fp8 = weight_format == _abi.WEIGHTS_FP8_BLOCK
        self._bias_dtype = bias_dtype or x.dtype
        self._problem = _abi.MoeProblem(
            dtype=dtype_code("x", x.dtype),
            num_tokens=tokens,
            top_k=top_k,
            num_experts=experts,
            hidden_size=hidden,
            intermediate_size=depth * (_MXFP4_GROUP if groups else 2 if is_mxfp4 else 1),
            weight_format=weight_format,
            scale_dtype=dtype_code("scale_dtype", scale_dtype) if is_fp8 else 0,
            bias_dtype=dtype_code("bias_dtype", self._bias_dtype),
            activation_alpha=scale("activation_alpha", options.get("activation_alpha")),
            activation_limit=options.get("activation_limit", 0),
            activation_offset=options.get("activation_offset", 0),
            expert_offset=options.get("expert_offset", 0),
            gate_interleaved=options.get("gate_interleaved", False),
            quantize_activations=options.get("quantize_activations", False),
        )
        self._plan(self._problem)
        self._dtype, self._scale_dtype, self._shape = x.dtype, scale_dtype, (tokens, hidden)
        self._weight_dtype = w_down.dtype if is_mxfp4 or is_fp8 else x.dtype
        self._ids = range(-1, 2**31 if "expert_offset" in options else experts)
        return self

    def _weights(self, a: Arguments, name: str, w: Tensor, n: int, k: int) -> int:
        depth = [k]
        if self._problem.weight_format == _abi.WEIGHTS_MXFP4:
            depth = [k // _MXFP4_GROUP, _MXFP4_GROUP // 2] if w.dim() == 4 else [k // 2]
        return a.packed(name, w, self._weight_dtype, self._problem.num_experts, n, *depth)

    def _scales(self, a: Arguments, name: str, scales: Tensor | None, n: int, k: int) -> int:
        experts, weight_format = self._problem.num_experts, self._problem.weight_format
        if scales is None:
            if weight_format != _abi.WEIGHTS_PLAIN:
                raise ValueError(f"{name} is missing; quantised weights need their scales")
            return 0
        if weight_format == _abi.WEIGHTS_PLAIN:
            raise ValueError(f"{name} is given, but the weights are not quantised")
        if weight_format == _abi.WEIGHTS_MXFP4:
            dtype = scales.dtype if str(scales.dtype) == "torch.float8_e8m0fnu" else torch.uint8
            return a.packed(name, scales, dtype, experts, n, k // _MXFP4_GROUP)
        return a.packed(name, scales, self._scale_dtype, experts, -(-n // _FP8_BLOCK), -(-k // _FP8_BLOCK))

    def _describe(
        self,
        a: Arguments,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        w_gate_up_scale: Tensor | None,
        w_down_scale: Tensor | None,
        b_gate_up: Tensor | None,
        b_down: Tensor | None,
        out: Tensor,
    ) -> _abi.Struct:
        p = self._problem
        slots, hidden, inner = (p.num_tokens, p.top_k), p.hidden_size, p.intermediate_size
        return _abi.MoeTensors(
            x=a.packed("x", x, self._dtype, *self._shape),
            topk_ids=a.indices("topk_ids", topk_ids, slots, self._ids),
            topk_weights=a.packed("topk_weights", topk_weights, torch.float32, *slots),
            w_gate_up=self._weights(a, "w_gate_up", w_gate_up, 2 * inner, hidden),
            w_down=self._weights(a, "w_down", w_down, hidden, inner),
            y=a.packed("out", out, self._dtype, *self._shape),
            w_gate_up_scale=self._scales(a, "w_gate_up_scale", w_gate_up_scale, 2 * inner, hidden),
            w_down_scale=self._scales(a, "w_down_scale", w_down_scale, hidden, inner),
            b_gate_up=a.packed("b_gate_up", b_gate_up, self._bias_dtype, p.num_experts, 2 * inner),
            b_down=a.packed("b_down", b_down, self._bias_dtype, p.num_experts, hidden),
        )

    @torch_op("moe_run", lambda x, **_: x.new_empty(x.shape), mutates=["out"])
    def run(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        *,
        w_gate_up_scale: Tensor | None = None,
        w_down_scale: Tensor | None = None,
        b_gate_up: Tensor | None = None,
        b_down: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """w_gate_up is [E, 2I, K], gate first, and w_down [E, K, I]. An id of -1 is skipped.

        FP8 weights [E, N, K] have scales [E, N/128, K/128], rounded up. MXFP4 weights are [E, N, K/2] or
        [E, N, K/32, 16], with scales [E, N, K/32].
        """
        self._require_planned()
        if out is None:
            out = torch.empty(self._shape, dtype=self._dtype, device=self.device)
        weights = w_gate_up, w_down, w_gate_up_scale, w_down_scale, b_gate_up, b_down
        self._launch((x, topk_ids, topk_weights, *weights, out))
        return out


@torch_op("moe", lambda x, **_: x.new_empty(x.shape))
def moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    *,
    w_gate_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    b_gate_up: Tensor | None = None,
    b_down: Tensor | None = None,
    **options: Unpack[MoeOptions],
) -> Tensor:
    """Plans and runs a MoePlan."""
    bias = b_down if b_gate_up is None else b_gate_up
    plan = MoePlan(x.device).plan(
        x,
        topk_ids,
        w_down,
        scale_dtype=torch.float32 if w_down_scale is None else w_down_scale.dtype,
        bias_dtype=None if bias is None else bias.dtype,
        **options,
    )
    return plan.run(
        x,
        topk_ids,
        topk_weights,
        w_gate_up,
        w_down,
        w_gate_up_scale=w_gate_up_scale,
        w_down_scale=w_down_scale,
        b_gate_up=b_gate_up,
        b_down=b_down,
    )
