"""Attention for training: packed QKV of uneven lengths, dropout, and a deterministic backward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from . import _abi
from ._arguments import Integers, dtype_code, host_indptr, scale, shape_of
from ._attention import State
from ._plan import Plan


class _Forward(Plan):
    _op = "fmha_fwd"


class _Backward(Plan):
    _op = "fmha_bwd"


class FmhaPlan:
    """Both passes over qkv [tokens, 3, heads, dim]. It takes the same options as the other plans.

    The dropout mask depends only on the seed, the sequence's index, the head, the row and the column.
    """

    def __init__(
        self,
        device: torch.device | str,
        *,
        kernels: str | None = None,
        batch_invariant: bool = False,
        replayable: bool = False,
        reserve_bytes: int | None = None,
    ) -> None:
        self._forward, self._backward = (
            kind(
                device,
                kernels=kernels,
                batch_invariant=batch_invariant,
                replayable=replayable,
                reserve_bytes=reserve_bytes,
            )
            for kind in (_Forward, _Backward)
        )
        self._generation = 0

    @property
    def kernel(self) -> str:
        """The name of the forward pass's kernel."""
        return self._forward.kernel

    @property
    def backward_kernel(self) -> str:
        """The name of the backward pass's kernel."""
        return self._backward.kernel

    def plan(
        self,
        cu_seqlens: Integers,
        *,
        dtype: torch.dtype,
        num_heads: int,
        head_dim: int,
        sm_scale: float | None = None,
        causal: bool = False,
        p_dropout: float = 0.0,
        seed: int | None = None,
    ) -> Self:
        """With dropout and no seed, draws one from PyTorch's default generator; `self.seed` tells which."""
        bounds = host_indptr("cu_seqlens", cu_seqlens)
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu")) if p_dropout else 0
        problem = _abi.FmhaProblem(
            dtype=dtype_code("dtype", dtype),
            num_heads=num_heads,
            head_dim=head_dim,
            sm_scale=scale("sm_scale", sm_scale),
            causal=causal,
            p_dropout=p_dropout,
            seed=seed,
            batch_size=len(bounds) - 1,
            cu_seqlens=bounds.ctypes.data,
        )
        signature = (len(bounds), bounds[-1], dtype, num_heads, head_dim, sm_scale, causal, p_dropout, seed)
        self._generation += 1
        self._forward._plan(problem, signature)
        self.seed, self._dtype, self._shape = seed, dtype, (int(bounds[-1]), num_heads, head_dim)
        longest = int(np.diff(bounds).max(initial=0))
        self._probs_shape = (len(bounds) - 1, num_heads, longest, longest)
        self._backward._plan(problem, signature)
        return self

    def run(self, qkv: Tensor) -> Tensor:
        """The forward pass, as a function that autograd can differentiate."""
        o: Tensor = _Differentiable.apply(qkv, self)
        return o

    def forward(self, qkv: Tensor, *, probs: Tensor | None = None) -> State:
        """The forward pass alone.

        probs, [sequences, heads, longest, longest], receives the softmax before dropout, with the sign
        bit set where dropped.
        """
        a, dtype, (tokens, heads, dim) = self._forward._arguments(), self._dtype, self._shape
        o, lse = a.new(None, dtype, tokens, heads, dim), a.new(None, torch.float32, tokens, heads)
        self._forward._run(
            _abi.FmhaFwdTensors(
                qkv=a.packed("qkv", qkv, dtype, tokens, 3, heads, dim),
                o=o.data_ptr(),
                lse=lse.data_ptr(),
                probs=a.packed("probs", probs, dtype, *self._probs_shape),
            )
        )
        return State(o, lse)

    def backward(self, qkv: Tensor, state: State, d_o: Tensor) -> Tensor:
        """The gradient of qkv, given what `forward` returned and the gradient of its o."""
        a, dtype, (tokens, heads, dim) = self._backward._arguments(), self._dtype, self._shape
        d_qkv = a.new(None, dtype, tokens, 3, heads, dim)
        self._backward._run(
            _abi.FmhaBwdTensors(
                qkv=a.packed("qkv", qkv, dtype, tokens, 3, heads, dim),
                o=a.packed("o", state.o, dtype, tokens, heads, dim),
                lse=a.packed("lse", state.lse, torch.float32, tokens, heads),
                d_o=a.packed("d_o", d_o, dtype, tokens, heads, dim),
                d_qkv=d_qkv.data_ptr(),
            )
        )
        return d_qkv


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, plan: FmhaPlan) -> Tensor:
        qkv = qkv.contiguous()
        state = plan.forward(qkv)
        ctx.save_for_backward(qkv, *state)
        ctx.plan, ctx.generation = plan, plan._generation
        return state.o

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_o: Tensor) -> tuple[Tensor, None]:
        if ctx.generation != ctx.plan._generation:
            raise RuntimeError(
                "the FmhaPlan was planned again before its backward pass; use a plan for each batch"
            )
        qkv, o, lse = ctx.saved_tensors
        return ctx.plan.backward(qkv, State(o, lse), d_o.contiguous()), None


def fmha(
    qkv: Tensor,
    cu_seqlens: Integers,
    *,
    sm_scale: float | None = None,
    causal: bool = False,
    p_dropout: float = 0.0,
    seed: int | None = None,
) -> Tensor:
    """Plans and runs an FmhaPlan. Autograd can differentiate the result."""
    _, _, heads, dim = shape_of("qkv", qkv, [None, 3, None, None])
    plan = FmhaPlan(qkv.device).plan(
        cu_seqlens,
        dtype=qkv.dtype,
        num_heads=heads,
        head_dim=dim,
        sm_scale=sm_scale,
        causal=causal,
        p_dropout=p_dropout,
        seed=seed,
    )
    return plan.run(qkv)
