"""Finds what `moe` needs for one layer of experts: in a module, in a checkpoint's names or in a daemon."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

# moe's inputs, by what follows "experts." in a checkpoint or among a daemon's resident tensors.
_LAYOUTS = [
    {"w_{}": "{}_proj_blocks", "w_{}_scale": "{}_proj_scales", "b_{}": "{}_proj_bias"},  # gpt-oss
    {"w_{}": "w_{}", "w_{}_scale": "w_{}.weight_scale_inv", "b_{}": "w_{}.bias"},  # --stack-experts
    {"w_{}": "w_{}", "w_{}_scale": "w_{}.scale"},
    {"w_{}": "{}_proj", "w_{}_scale": "{}_proj_scale_inv", "b_{}": "{}_proj_bias"},  # transformers
]
_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks?|h)\.(\d+)\.")


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module goes through transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def _refuse(module: torch.nn.Module, why: str) -> NotImplementedError:
    return NotImplementedError(f"attnd cannot run {type(module).__name__}: {why}")


def activation_of(module: Any) -> dict[str, Any]:
    """moe's parameters for the module's activation, found by trying them on its own `_apply_gate`."""
    if not module.has_gate:
        raise _refuse(module, "its experts have no gate")
    if getattr(module, "has_post_expert_norm", False):
        raise _refuse(module, "it normalises each expert's output")

    def setting(*names: str) -> float:
        return next((float(value) for name in names if (value := getattr(module, name, None))), 0.0)

    alpha, limit = setting("alpha", "swiglu_alpha") or 1.0, setting("limit", "swiglu_limit")
    interleaved = not getattr(module, "is_concatenated", True)
    values = torch.tensor([-300, -20, -3, -1, -0.25, 0.5, 2, 6, 20, 300], device="cpu")
    gate, up = torch.cartesian_prod(values, values).T
    want = module._apply_gate(torch.stack([gate, up], dim=1)).flatten()
    for bound in {limit, 0.0}:
        g, u = (gate.clamp(max=bound), up.clamp(-bound, bound)) if bound else (gate, up)
        for offset in (0.0, 1.0):
            if torch.allclose(g * torch.sigmoid(alpha * g) * (u + offset), want, rtol=1e-4, atol=1e-6):
                found = dict(activation_alpha=alpha, activation_limit=bound, activation_offset=offset)
                return {**found, "gate_interleaved": interleaved}
    raise _refuse(module, "its activation is not gate * sigmoid(alpha * gate) * (up + offset), with a limit")


def own_weights(module: Any) -> dict[str, Tensor]:
    """The module's tensors as moe's inputs. Weights stored [E, K, N] are given new strides, in place."""
    if getattr(module, "activation_scheme", "dynamic") != "dynamic":
        raise _refuse(module, "its activations have static scales")
    inputs = {}
    for matrix in ("gate_up", "down"):
        weights = getattr(module, f"{matrix}_proj")
        if module.is_transposed and not weights.mT.is_contiguous():
            weights.data = weights.data.mT.contiguous().mT
        inputs[f"w_{matrix}"] = weights.mT if module.is_transposed else weights
        scales = getattr(module, f"{matrix}_proj_scale_inv", None)
        if scales is not None:
            is_fp8 = weights.dtype == torch.float8_e4m3fn
            inputs[f"w_{matrix}_scale"] = scales.float() if is_fp8 and scales.itemsize == 1 else scales
        if module.has_bias:
            inputs[f"b_{matrix}"] = getattr(module, f"{matrix}_proj_bias")
    return inputs


def _names_under(prefix: str, names: Collection[str]) -> dict[str, str]:
    """The layout that explains the most names."""
    found = [
        {
            role.format(matrix): name
            for role, field in layout.items()
            for matrix in ("gate_up", "down")
            if (name := prefix + field.format(matrix)) in names
        }
        for layout in _LAYOUTS
    ]
    return max((each for each in found if {"w_gate_up", "w_down"} <= each.keys()), key=len, default={})


class NameIndex:
    """Tensors' names, searched by module. Checkpoints may name a layer's block otherwise than the model."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._prefixes: dict[str, set[str]] = {}
        for name in names:
            head, experts, _ = name.partition(".experts.")
            if experts and (layer := _LAYER.search(name)):
                self._prefixes.setdefault(layer[1], set()).add(head + experts)

    def find(self, module_name: str) -> dict[str, str]:
        """The name of each of moe's inputs for that module; empty if there are none."""
        if exact := _names_under(f"{module_name}.", self._names):
            return exact
        layer = _LAYER.search(module_name)
        prefixes = sorted(self._prefixes.get(layer[1], ())) if layer else []
        found = [names for prefix in prefixes if (names := _names_under(prefix, self._names))]
        if len(found) > 1:
            raise ValueError(
                f"{module_name} could be {found[0]['w_down']} or {found[1]['w_down']}; load only one"
            )
        return found[0] if found else {}
