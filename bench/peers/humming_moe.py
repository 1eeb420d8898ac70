"""A quantised mixture-of-experts layer on Humming. Import it only where `humming-kernels` is installed.

The choices are sorted beforehand. What is timed is both GEMMs, what prepares their inputs, and the weighted
sum, which Humming leaves to its caller.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch import Tensor
from triton import language as tl

from .case import Work

_SUM_COLUMNS = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _sum_choices(  # type: ignore[no-untyped-def]
    y, outputs, rows, weights, width: tl.constexpr, top_k: tl.constexpr, block: tl.constexpr
):
    token, columns = tl.program_id(1), tl.program_id(0) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        values = tl.load(outputs + tl.load(rows + slot) * width + columns, columns < width)
        total += tl.load(weights + slot) * values
    tl.store(y + token * width + columns, total, columns < width)


def _load(name: str, tensors: dict[str, Tensor], fp8_activations: bool) -> Any:
    """One of the two matrices, repacked."""
    w, scales, bias = tensors[f"w_{name}"], tensors[f"w_{name}_scale"], tensors.get(f"b_{name}")
    experts, n, k = w.shape
    inputs = None
    weights: dict[str, Any]
    if w.dtype == torch.uint8:
        k, weights, stored = 2 * k, {"quant_method": "mxfp4"}, {"weight": w, "weight_scale": scales}
    elif fp8_activations:
        inputs = {"dtype": "float8e4m3", "group_size": 128}
        weights, stored = (
            inputs | {"group_size_n": 128},
            {"weight": w.view(torch.int32), "weight_scale": scales},
        )
    else:
        weights = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        stored = {"weight": w, "weight_scale_inv": scales}
    with w.device:
        layer = HummingLayer(n, k, weights, inputs, 256, 128, experts, bias is not None, torch.bfloat16)
    layer.load_from_tensors(stored if bias is None else stored | {"bias": bias})
    layer.transform()
    return layer


def _activation(options: dict[str, Any]) -> dict[str, str]:
    gate, up = "a", "b"
    if limit := options.get("activation_limit"):
        gate, up = f"fminf(a, {limit:f}f)", f"fmaxf(fminf(b, {limit:f}f), -{limit:f}f)"
    alpha, offset = options.get("activation_alpha", 1), options.get("activation_offset", 0)
    return {
        "activation_type": "binary_interleaved" if options.get("gate_interleaved") else "binary_split",
        "activation_impl": f"__fdividef({gate}, 1 + __expf(-{alpha:f}f * {gate})) * ({up} + {offset:f}f)",
    }


def _gemm(layer: Any, ids: Tensor, gemm_type: str, top_k: int) -> Callable[..., Tensor]:
    """With the tuning that Humming chooses for this many rows."""
    tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type=gemm_type)
    _, bounds, sorted_ids, expert_ids, padded = generate_moe_tensors(
        ids, layer.num_experts, gemm_type, tuning["block_shape"][0]
    )
    return partial(
        layer,
        expert_layout=bounds,
        sorted_ids=sorted_ids,
        expert_ids=expert_ids,
        num_tokens_padded=padded,
        top_k=top_k,
        compute_config={"gemm_type": gemm_type},
        tuning_config=tuning,
    )


def moe(
    gemm_type: str,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    tensors: dict[str, Tensor],
    options: dict[str, Any],
) -> Work:
    """`gemm_type` is indexed or grouped_contiguous. The rest is what attnd.kernels.moe takes."""
    (tokens, top_k), width = ids.shape, x.shape[1]
    gate_up, down = (_load(name, tensors, options["quantize_activations"]) for name in ("gate_up", "down"))
    first, second = _gemm(gate_up, ids, gemm_type, top_k), _gemm(down, ids, gemm_type, 1)
    rows, scatter = torch.arange(ids.numel(), device=x.device), {}
    if gemm_type != "indexed":
        rows = ids.flatten().argsort().argsort()
        scatter = {"layout": "scatter", "scatter_idx": rows.view_as(ids)}

    def run() -> Tensor:
        inputs, scales, _ = may_process_input(gate_up.humming_config, x, **scatter)
        both = first(inputs, input_scale=scales)
        hidden, scales, _ = may_process_input(down.humming_config, both, **_activation(options))
        outputs, y = second(hidden, input_scale=scales), torch.empty_like(x)
        grid = triton.cdiv(width, _SUM_COLUMNS), tokens
        _sum_choices[grid](y, outputs, rows, weights, width, top_k, _SUM_COLUMNS)
        return y

    return run
