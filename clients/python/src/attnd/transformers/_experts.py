"""Runs a model's experts on attnd: in this process, or in daemons that hold them."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._arrays import Resident
from .._client import Client
from ._expert_weights import NameIndex, activation_of, is_experts, own_weights

if TYPE_CHECKING:
    from typing_extensions import Self

IMPLEMENTATION = "attnd"
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, topk_ids and topk_weights


def _options(module: torch.nn.Module, is_mxfp4: bool, quantize_activations: bool) -> dict[str, Any]:
    formats = {"weight_format": "mxfp4" if is_mxfp4 else "auto", "quantize_activations": quantize_activations}
    return activation_of(module) | formats


class _InProcess:
    """Keeps the plans of the latest few batch sizes. `weights` is called for every run."""

    def __init__(
        self, module: torch.nn.Module, weights: Callable[[], Mapping[str, Tensor]], quantize: bool
    ) -> None:
        self._weights = weights
        self._options = _options(module, weights()["w_down"].dtype in (torch.uint8, torch.int8), quantize)
        self._plans: dict[object, Any] = {}

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        from ..kernels import MoePlan  # a frontend that only talks to daemons needs no library

        weights, key = self._weights(), (ids.shape, x.dtype, x.device)
        plan = self._plans.pop(key, None) or MoePlan(x.device).plan(
            x,
            ids,
            weights["w_down"],
            scale_dtype=weights.get("w_down_scale", shares).dtype,
            bias_dtype=weights.get("b_down", x).dtype,
            expert_offset=0,  # transformers marks a skipped slot with the number of experts
            **self._options,
        )
        self._plans = dict([*self._plans.items(), (key, plan)][-16:])
        y: Tensor = plan.run(x, ids, shares, **weights)
        return y


def _in_daemons(pool: ThreadPoolExecutor, calls: Sequence[Callable[..., Any]], *tokens: Tensor) -> Tensor:
    x, ids, shares = (tensor.cpu() for tensor in tokens)
    parts = list((pool.map if len(calls) > 1 else map)(lambda call: call(x, ids, shares).y, calls))
    return torch.stack(parts).to(tokens[0].device).sum(0, dtype=torch.float32).to(x.dtype)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if hidden_states.dtype not in (torch.float16, torch.bfloat16):
        raise NotImplementedError(
            f"the model is {hidden_states.dtype}; attnd's experts take float16 or bfloat16"
        )
    if hidden_states.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("attnd's experts give no gradients; use torch.no_grad()")
    if "_attnd_layer" not in vars(module):
        module._attnd_layer = _InProcess(module, functools.partial(own_weights, module), quantize=False)
    layer: Layer = module._attnd_layer
    return layer(hidden_states.contiguous(), top_k_index.contiguous(), top_k_weights.float().contiguous())


for _interface in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
    _interface.register(IMPLEMENTATION, _forward)


class AttachedExperts:
    """What `attach_experts` returns. Leaving its `with` block detaches."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def detach(self) -> None:
        """Gives the model its own experts back, and deletes what was uploaded."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


def _check_count(name: str, module: Any, count: int) -> None:
    if count != module.num_experts:
        raise ValueError(f"{name} has {module.num_experts} experts, but its source holds {count}")


def _from_checkpoint(
    name: str, module: Any, tensors: Mapping[str, Tensor], index: NameIndex, quantize: bool
) -> Layer:
    weights = {role: tensors[found] for role, found in index.find(name).items()}
    if not weights:
        raise ValueError(
            f"the tensors have no stacked experts for {name}, such as {name}.gate_up_proj_blocks"
        )
    _check_count(name, module, len(weights["w_down"]))
    if module.is_transposed and weights["w_down"].itemsize > 1:  # they lie as the module's do, [E, K, N]
        weights |= {role: weights[role].mT.contiguous() for role in ("w_gate_up", "w_down")}
    return _InProcess(module, lambda: weights, quantize)


class _Daemon:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.tensors = {tensor["name"]: tensor for tensor in client.tensors()}
        self.index = NameIndex(self.tensors)

    def find(self, name: str, module: Any) -> dict[str, str]:
        names = self.index.find(name)
        if names and module.is_transposed and self.tensors[names["w_down"]]["datatype"] in ("FP16", "BF16"):
            raise NotImplementedError(
                f"{names['w_down']} is stored [experts, K, N], which moe does not read; "
                "start the daemon without it, and it is uploaded from the model"
            )
        return names

    def upload(
        self, weights: Mapping[str, Tensor], experts: slice, undo: contextlib.ExitStack
    ) -> dict[str, str]:
        prefix = f"attached-{uuid.uuid4().hex}"
        for role, tensor in weights.items():
            resident = self.client.put_tensor(f"{prefix}.{role}", tensor[experts].detach().cpu())
            undo.callback(self.client.delete_tensor, resident.name)
            self.tensors[resident.name] = {"shape": tensor[experts].shape, "datatype": str(tensor.dtype)}
        return {role: f"{prefix}.{role}" for role in weights}


def _calls_to_daemons(
    name: str, module: Any, daemons: Sequence[_Daemon], quantize: bool, undo: contextlib.ExitStack
) -> list[Callable[..., Any]]:
    held = [daemon.find(name, module) for daemon in daemons]
    if not any(held):
        if len(daemons) > module.num_experts:
            raise ValueError(f"{name} has {module.num_experts} experts; use no more daemons than that")
        ends = [module.num_experts * i // len(daemons) for i in range(len(daemons) + 1)]
        held = [d.upload(own_weights(module), slice(*ends[i : i + 2]), undo) for i, d in enumerate(daemons)]
    calls: list[Callable[..., Any]] = []
    first = 0
    for number, (daemon, names) in enumerate(zip(daemons, held, strict=True)):
        if not names:
            raise ValueError(f"daemon {number} holds no experts of {name}, though another does")
        down = daemon.tensors[names["w_down"]]
        options = _options(module, down["datatype"].upper().endswith("INT8"), quantize)
        weights: dict[str, Any] = {role: Resident(found) for role, found in names.items()}
        calls.append(functools.partial(daemon.client.moe, **weights, **options, expert_offset=first))
        first += down["shape"][0]
    _check_count(name, module, first)
    return calls


def attach_experts(
    model: PreTrainedModel,
    source: Client | Sequence[Client] | Mapping[str, Tensor] | None = None,
    *,
    quantize_activations: bool = False,
) -> AttachedExperts:
    """Makes every layer of experts run on attnd's `moe`.

    With no `source`, that runs in this process on the model's own weights. With a checkpoint's tensors by
    name, it runs on those. With clients, it runs in their daemons, which hold consecutive ranges of the
    experts in the order given; a layer that none of them holds is uploaded from the model.
    """
    modules = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not modules:
        raise NotImplementedError(f"{type(model).__name__} has no experts that use transformers' interface")
    with contextlib.ExitStack() as undo:
        if source is None:
            layers: dict[str, Layer] = {
                name: _InProcess(module, functools.partial(own_weights, module), quantize_activations)
                for name, module in modules.items()
            }
        elif isinstance(source, Mapping):
            index = NameIndex(source)
            layers = {
                name: _from_checkpoint(name, module, source, index, quantize_activations)
                for name, module in modules.items()
            }
        else:
            daemons = [_Daemon(client) for client in (source if isinstance(source, Sequence) else [source])]
            if not daemons:
                raise ValueError("source is an empty list; give one or more clients")
            pool = undo.enter_context(ThreadPoolExecutor(len(daemons)))
            layers = {
                name: functools.partial(
                    _in_daemons, pool, _calls_to_daemons(name, module, daemons, quantize_activations, undo)
                )
                for name, module in modules.items()
            }
        for name, module in modules.items():
            config: Any = module.config
            undo.callback(setattr, config, "_experts_implementation_internal", config._experts_implementation)
            undo.callback(vars(module).pop, "_attnd_layer", None)
            config._experts_implementation_internal = IMPLEMENTATION
            vars(module)["_attnd_layer"] = layers[name]
        return AttachedExperts(undo.pop_all())
