import pytest
import torch
from attnd import kernels
from torch_cases import randn


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("transposed", [False, True])
def test_qkv_split_is_exact(device, dtype, transposed):
    mixed = randn(device, 200, 131, dtype=dtype).T if transposed else randn(device, 131, 200, dtype=dtype)
    got = kernels.qkv_split(
        mixed, num_q_heads=3, num_k_heads=1, num_v_heads=2, head_q=32, head_k=24, head_v=40
    )
    assert [part.shape for part in got] == [(1, 131, 3, 32), (1, 131, 1, 24), (1, 131, 2, 40)]
    assert torch.equal(torch.cat([part.view(131, -1) for part in got], 1), mixed)


@pytest.mark.parametrize(
    "heads, kv_dtype, scale", [((), torch.float16, 1), ((2,), torch.float8_e4m3fn, 0.25)]
)
def test_kv_append_writes_its_slots_and_no_others(device, heads, kv_dtype, scale):
    rows = [randn(device, 3, *heads, dim, dtype=torch.float16) for dim in (128, 64)]
    caches = [randn(device, 4, 8, *heads, dim, dtype=kv_dtype) for dim in (128, 64)]
    wanted = [cache.float().flatten(0, 1) for cache in caches]
    kernels.kv_append(*rows, *caches, [31, -1, 9], k_scale=scale, v_scale=scale)
    for new, cache, want in zip(rows, caches, wanted, strict=True):
        want[[31, 9]] = (new[[0, 2]].float() / scale).to(kv_dtype).float()
        assert torch.equal(cache.float().flatten(0, 1), want)
