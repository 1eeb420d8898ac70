import pytest
import torch
from attnd import kernels
from torch_cases import assert_close, indptr, randn

from bench.peers import formulas


@pytest.mark.parametrize(
    "lengths, dim, dtype, causal, p_dropout",
    [
        ([128, 128], 64, torch.float16, False, 0.1),
        ([256, 256], 64, torch.float16, False, 0.1),
        ([384], 64, torch.float16, False, 0.1),
        ([512], 64, torch.float16, False, 0.1),
        ([1, 0, 700, 131], 128, torch.bfloat16, True, 0.3),
        ([97, 258], 32, torch.bfloat16, False, 0.0),
    ],
)
def test_gradients_match_autograd_under_our_mask(device, lengths, dim, dtype, causal, p_dropout):
    bounds, heads = indptr(lengths), 3
    qkv = randn(device, bounds[-1], 3, heads, dim, dtype=dtype)
    d_o = randn(device, heads, bounds[-1], dim, dtype=dtype).transpose(0, 1)
    options = {"causal": causal, "p_dropout": p_dropout, "seed": 2**63 + 5}
    probs = qkv.new_empty(len(lengths), heads, max(lengths), max(lengths))
    plan = kernels.FmhaPlan(device).plan(bounds, dtype=dtype, num_heads=heads, head_dim=dim, **options)
    plan.forward(qkv, probs=probs)

    exact = qkv.float().requires_grad_()
    factors = [~probs[b, :, :length, :length].signbit() / (1 - p_dropout) for b, length in enumerate(lengths)]
    want = torch.cat(
        [
            formulas.attention(*part.unbind(1), causal=causal, dropout=factor)[0]
            for part, factor in zip(exact.split(lengths), factors, strict=True)
        ]
    )
    want.backward(d_o.float())
    got = kernels.fmha(qkv.requires_grad_(), bounds, **options)
    got.backward(d_o)
    assert_close(got, want)
    assert_close(qkv.grad.flatten(1), exact.grad.flatten(1), roundings=6)


def test_dropout_follows_pytorchs_seed(device):
    qkv, results = randn(device, 50, 3, 2, 64), []
    for seed in 3, 3, 4:
        torch.manual_seed(seed)
        results.append(kernels.fmha(qkv, [0, 50], p_dropout=0.5))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_planning_again_before_the_backward_pass_is_refused(device):
    qkv, plan = randn(device, 50, 3, 2, 64).requires_grad_(), kernels.FmhaPlan(device)
    o = plan.plan([0, 50], dtype=qkv.dtype, num_heads=2, head_dim=64).run(qkv)
    plan.plan([0, 20, 50], dtype=qkv.dtype, num_heads=2, head_dim=64)
    with pytest.raises(RuntimeError, match="planned again"):
        o.sum().backward()
