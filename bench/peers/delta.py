"""Trials of the gated delta rule. The peer is fla-core, where it is installed."""

import importlib
import importlib.util
import os
from functools import partial
from typing import Any

import torch
from attnd import kernels
from torch import Tensor

from . import formulas
from .case import Target, Trial, Work, wrongness

DIM, PAGE = 128, 16
LOWER_BOUND = -5.0  # of KDA's gate: FLA is faster with one
# The decays below forget all but the last tokens, so those can be checked without the others.
WARM_UP, CHECKED = 64, 32


def _fla(module: str) -> Any:
    os.environ.setdefault("FLA_CONV_GLUON", "1")
    return importlib.import_module(f"fla.{module}")


def _by_head(o: Tensor) -> Tensor:
    """One token's output may be small through cancellation, so a head's are compared together."""
    return o.transpose(0, 1).flatten(1)


class _Layer:
    """Random inputs for sequences of one length."""

    def __init__(
        self, on: Target, batch: int, length: int, heads: tuple[int, int], per_channel: bool
    ) -> None:
        self.on, self.batch, self.length, self.per_channel = on, batch, length, per_channel
        self.widths = [heads[0] * DIM, heads[0] * DIM, heads[1] * DIM]
        tokens, channels, decays = batch * length, sum(self.widths), (heads[1], *[DIM] * per_channel)
        self.rows = on.randn(tokens, channels), on.randn(tokens, *decays), on.randn(tokens, heads[1])
        a_log, dt_bias = torch.rand(heads[1], device=on.device), torch.rand(decays, device=on.device)
        self.weights = on.randn(channels, 4) / 2, a_log, dt_bias
        self.state = on.randn(batch, heads[1], DIM, DIM, dtype=torch.float32)
        self.conv_state = on.randn(batch, 3, channels)
        self.indptr = list(range(0, tokens + 1, length))
        self.options: dict[str, Any] = {
            "dtype": torch.bfloat16,
            "num_k_heads": heads[0],
            "num_v_heads": heads[1],
            "head_dim_k": DIM,
            "decay_per_channel": per_channel,
            "decay_lower_bound": LOWER_BOUND * per_channel,
        }

    def trial(self, kernel: str, ours: Work, state_passes: int) -> Trial:
        """Checks the last sequence, whose states are read before any run replaces them."""
        count = min(self.length, WARM_UP + CHECKED)
        x, a, b = (rows[-count:] for rows in self.rows)
        bound = self.options["decay_lower_bound"]
        want = formulas.gated_delta(x, a, b, *self.weights, self.state[-1], self.conv_state[-1], bound)
        want = want[-CHECKED:]
        tokens = self.batch * self.length
        return Trial(
            kernel,
            ours,
            wrongness=lambda o: wrongness(_by_head(o[-len(want) :]), _by_head(want), 4),
            flop=7 * tokens * self.state[0].numel(),
            bytes=sum(rows.nbytes for rows in self.rows)
            + 2 * tokens * self.widths[2]
            + state_passes * (self.state.nbytes + self.conv_state.nbytes),
        )

    def fla(self, v_first: bool) -> Work:
        """Only a prefill of Gated DeltaNet includes the convolution."""
        x, a, b = (torch.unflatten(rows, 0, (self.batch, -1)) for rows in self.rows)
        conv_weight, a_log, dt_bias = self.weights
        convolve = partial(_fla("modules.causal_conv1d").causal_conv1d, activation="silu")
        parts = list(zip(torch.split(x, self.widths, 2), torch.split(conv_weight, self.widths), strict=True))
        name = "fused_recurrent" if self.length == 1 else "chunk"
        rule = (
            partial(_fla("ops.kda").chunk_kda, safe_gate=True, lower_bound=LOWER_BOUND)
            if self.per_channel
            else getattr(_fla("ops.gated_delta_rule"), f"{name}_gated_delta_rule")
        )

        def recur(qkv: list[Tensor]) -> Any:
            return rule(
                *(torch.unflatten(part, 2, (-1, DIM)) for part in qkv),
                g=a,
                beta=b,
                A_log=a_log,
                dt_bias=dt_bias.flatten(),
                initial_state=self.state,
                output_final_state=True,
                state_v_first=v_first,
                use_qk_l2norm_in_kernel=True,
                use_gate_in_kernel=True,
                use_beta_sigmoid_in_kernel=True,
            )

        if self.per_channel or self.length == 1:
            return partial(recur, [part.contiguous() for part, _ in parts])
        return lambda: recur([convolve(*part)[0] for part in parts])

    def with_peers(self, trial: Trial) -> Trial:
        if self.on.device != "cpu" and importlib.util.find_spec("fla"):
            trial.peers["FLA/key first"] = partial(self.fla, False)
            if self.length == 1:
                trial.peers["FLA/value first"] = partial(self.fla, True)
        return trial


def in_slots(on: Target, batch: int, length: int, heads: tuple[int, int], per_channel: bool = False) -> Trial:
    layer = _Layer(on, batch, length, heads, per_channel)
    plan = kernels.GatedDeltaPlan(on.device, kernels=on.kernels).plan(layer.indptr, **layer.options)
    ours = partial(plan.run, *layer.rows, *layer.weights, layer.state, layer.conv_state)
    return layer.with_peers(layer.trial(plan.kernel, ours, 2))


def in_pages(on: Target, batch: int, heads: tuple[int, int]) -> Trial:
    """One token for each sequence, after logs of 1 to 16 that leave the state as it is."""
    layer = _Layer(on, batch, 1, heads, False)
    logged = [(b + PAGE // 2) % PAGE + 1 for b in range(batch)]
    inputs = layer.conv_state.new_zeros(2 * batch, 3 + PAGE, sum(layer.widths))
    for b, count in enumerate(logged):
        inputs[b, count : count + 3] = layer.conv_state[b]
    logs = [(heads[0], DIM), (heads[1], DIM), (heads[1], 1)]
    pools_and_table: tuple[Tensor, ...] = (
        layer.state.repeat(2, 1, 1, 1),
        inputs[:, :3],
        inputs[:, 3:],
        *(layer.state.new_zeros(2 * batch, PAGE, *shape) for shape in logs),
        torch.arange(2 * batch, dtype=torch.int32, device=on.device).view(2, -1).T.flatten(),
    )
    pages = kernels.PagedBatch(list(range(0, 2 * batch, 2)), [count + 1 for count in logged], layer.indptr)
    plan = kernels.PagedGatedDeltaPlan(on.device, kernels=on.kernels).plan(pages, **layer.options)
    ours = partial(plan.run, *layer.rows, *layer.weights, *pools_and_table)
    return layer.with_peers(layer.trial(plan.kernel, ours, 1))
