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


def quantised_experts(device, is_mxfp4):
    inputs = {}
    for name, n, k in (("gate_up", 2 * 96, 160), ("down", 160, 96)):
        if is_mxfp4:
            inputs[f"w_{name}"] = torch.randint(256, (4, n, k // 32, 16), dtype=torch.uint8, device=device)
            scales = torch.randint(120, 124, (4, n, k // 32), dtype=torch.uint8, device=device)
        else:
            inputs[f"w_{name}"] = randn(device, 4, n, k).to(torch.float8_e4m3fn)
            scales = (torch.rand(4, -(-n // 128), -(-k // 128), device=device).bfloat16() + 0.5) / 8
        inputs |= {f"w_{name}_scale": scales, f"b_{name}": torch.randn(4, n, device=device)}
    return inputs


@pytest.mark.parametrize("is_mxfp4", [False, True])
def test_moe_takes_a_shard_of_quantised_experts(device, is_mxfp4):
    tokens = (
        randn(device, 50, 160),
        torch.randint(-1, 9, (50, 3), device=device),
        torch.rand(50, 3, device=device),
    )
    inputs = quantised_experts(device, is_mxfp4) | {"weight_format": "mxfp4" if is_mxfp4 else "auto"}
    inputs |= dict(gate_interleaved=True, activation_alpha=1.702, activation_limit=1.5, activation_offset=1.0)
    y = kernels.moe(*tokens, **inputs, expert_offset=2)
    assert_close(y, formulas.moe(*tokens, **inputs, expert_offset=2))
    compiled = torch.compile(
        lambda: kernels.moe(*tokens, **inputs, expert_offset=2), backend="aot_eager", fullgraph=True
    )
    assert torch.equal(compiled(), y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_format": "auto"}, "weight_format"),
        ({"w_down_scale": None}, "w_down_scale is missing"),
        (
            {"w_down_scale": torch.zeros(4, 160, 4, dtype=torch.uint8)},
            r"w_down_scale has shape .* use \[4, 160, 3\]",
        ),
        ({"quantize_activations": True}, "quantize_activations"),
        ({"activation_alpha": 0}, "activation_alpha"),
        ({"activation": "gelu"}, "no option 'activation'"),
    ],
)
def test_moe_refuses_what_does_not_fit(change, message):
    tokens = randn("cpu", 1, 160), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.moe(*tokens, **quantised_experts("cpu", True) | {"weight_format": "mxfp4"} | change)


@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_gemm_sides_are_multiples_of_8(device, layout):
    x, w = randn(device, M, 40), randn(device, 3, 24, 40)
    stored = w if layout == "nk" else w.mT.contiguous()
    assert_close(
        kernels.grouped_gemm(x, stored, SEGMENTS, WEIGHTS, w_layout=layout), products(x, w), roundings=1
    )
