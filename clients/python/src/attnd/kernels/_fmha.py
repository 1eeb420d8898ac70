"""Attention for training: packed QKV of uneven lengths, dropout, and a deterministic backward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from . import _abi
from ._arguments import Integers, as_tensor, dtype_code, host_indptr, scale, shape_of
from ._attention import State, new_state
from ._compile import torch_op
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
        self._generation, self._kernels = 0, kernels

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
        self._bounds, self._scores = torch.from_numpy(bounds), (sm_scale, causal, p_dropout)
        self._seed_bits = _seed_bits(seed)
        longest = int(np.diff(bounds).max(initial=0))
        self._probs_shape = (len(bounds) - 1, num_heads, longest, longest)
        self._backward._plan(problem, signature)
        return self

    def run(self, qkv: Tensor) -> Tensor:
        """The forward pass, as a function that autograd can differentiate."""
        if torch.compiler.is_compiling():
            return _traced(qkv, self._bounds, self._seed_bits, *self._scores, self._kernels)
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


def _seed_bits(seed: int) -> Tensor:
    return torch.tensor([seed >> 32, seed & 0xFFFFFFFF], device="cpu")


def _plan_for(
    qkv: Tensor,
    cu_seqlens: Integers,
    seed: int | None,
    sm_scale: float | None,
    causal: bool,
    p_dropout: float,
    kernels: str | None = None,
) -> FmhaPlan:
    _, _, heads, dim = shape_of("qkv", qkv, [None, 3, None, None])
    return FmhaPlan(qkv.device, kernels=kernels).plan(
        cu_seqlens,
        dtype=qkv.dtype,
        num_heads=heads,
        head_dim=dim,
        sm_scale=sm_scale,
        causal=causal,
        p_dropout=p_dropout,
        seed=seed,
    )


# Under torch.compile each pass plans for itself, and the seed is a tensor, so that a graph can draw one.


def _seed_of(bits: Tensor) -> int:
    return int(bits[0]) << 32 | int(bits[1])


@torch_op("fmha_fwd", lambda qkv, **_: tuple(new_state(qkv[:, 0], qkv.shape[3])))
def _fmha_fwd(
    qkv: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor,
    sm_scale: float | None,
    causal: bool,
    p_dropout: float,
    kernels: str | None,
) -> State:
    return _plan_for(qkv, cu_seqlens, _seed_of(seed), sm_scale, causal, p_dropout, kernels).forward(
        qkv.detach()
    )


@torch_op("fmha_bwd", lambda qkv, **_: qkv.new_empty(qkv.shape))
def _fmha_bwd(
    d_o: Tensor,
    o: Tensor,
    lse: Tensor,
    qkv: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor,
    sm_scale: float | None,
    causal: bool,
    p_dropout: float,
    kernels: str | None,
) -> Tensor:
    plan = _plan_for(qkv, cu_seqlens, _seed_of(seed), sm_scale, causal, p_dropout, kernels)
    return plan.backward(qkv.detach(), State(o.detach(), lse.detach()), d_o.detach().contiguous())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:3])
    ctx.scalars = inputs[3:]


def _gradients(ctx: Any, d_o: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.attnd.fmha_bwd(d_o, *ctx.saved_tensors, *ctx.scalars), *[None] * 6


torch.library.register_autograd("attnd::fmha_fwd", _gradients, setup_context=_save)


def _traced(qkv: Tensor, *rest: Any) -> Tensor:
    return _fmha_fwd(qkv.contiguous(), *rest).o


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
    if torch.compiler.is_compiling():
        bits = (
            torch.randint(2**32, (2,), device="cpu") if seed is None and p_dropout else _seed_bits(seed or 0)
        )
        return _traced(qkv, as_tensor(cu_seqlens), bits, sm_scale, causal, p_dropout, None)
    return _plan_for(qkv, cu_seqlens, seed, sm_scale, causal, p_dropout).run(qkv)
