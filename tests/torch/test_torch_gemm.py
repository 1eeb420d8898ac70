import pytest
import torch
from attnd import kernels
from torch_cases import assert_close, indptr, randn

from bench.peers import formulas

SEGMENTS, WEIGHTS = indptr([3, 0, 300, 17]), [2, 0, 1, 2]
M, N, K = SEGMENTS[-1], 400, 272


def products(x, w):
    return torch.cat([x[a:b] @ w[g].T for a, b, g in zip(SEGMENTS, SEGMENTS[1:], WEIGHTS, strict=False)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_grouped_gemm_follows_segments_and_weight_indices(device, dtype, layout):
    x, w = randn(device, M, K, dtype=dtype), randn(device, 3, N, K, dtype=dtype)
    laid_out = w if layout == "nk" else w.mT.contiguous()
    got = kernels.grouped_gemm(x, laid_out, SEGMENTS, WEIGHTS, w_layout=layout)
    assert_close(got, products(x.float(), w.float()), roundings=1)


@pytest.mark.parametrize("x_shape, w_shape", [((1,), (3,)), ((M,), (3, N)), ((M, 3), (3, 4, 3))])
def test_fp8_scales_are_told_apart_by_their_shapes(device, x_shape, w_shape):
    x, w = randn(device, M, K, dtype=torch.float8_e4m3fn), randn(device, 3, N, K, dtype=torch.float8_e4m3fn)
    x_scale, w_scale = (torch.rand(shape, device=device) + 0.5 for shape in (x_shape, w_shape))
    if len(x_shape) == 2:
        x_factors = x_scale.repeat_interleave(128, 1)[:, :K]
        w_factors = w_scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :N, :K]
    else:
        x_factors, w_factors = x_scale[:, None], w_scale.view(3, -1, 1)
    got = kernels.grouped_gemm(
        x, w, torch.tensor(SEGMENTS, device=device), WEIGHTS, x_scale=x_scale, w_scale=w_scale
    )
    assert got.dtype == torch.bfloat16
    assert_close(got, products(x.float() * x_factors, w.float() * w_factors), roundings=1)


@pytest.mark.parametrize("tokens", [1, 150])
def test_moe_skips_absent_experts_and_adds_repeats(device, tokens):
    x, ids = randn(device, tokens, 96), torch.randint(-1, 5, (tokens, 3), device=device)
    weights = torch.rand(tokens, 3, device=device)
    w_gate_up, w_down = randn(device, 5, 2 * 80, 96) / 8, randn(device, 5, 96, 80) / 8
    assert_close(
        kernels.moe(x, ids, weights, w_gate_up, w_down), formulas.moe(x, ids, weights, w_gate_up, w_down)
    )
