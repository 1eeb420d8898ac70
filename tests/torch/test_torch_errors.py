"""Bad arguments are refused by name before anything runs."""

import re

import pytest
import torch
from attnd import kernels
from attnd.kernels import _abi

Q, POOL, X, W = (
    torch.zeros(shape, dtype=torch.float16) for shape in [(2, 4, 64), (3, 8, 2, 64), (4, 16), (2, 16, 16)]
)
BATCH = kernels.PagedBatch([0, 2], [9, 8])


def paged(q=Q, k=POOL, indices=(0, 1, 2), batch=BATCH, **options):
    return kernels.paged_attention(q, k, POOL, indices, batch, **options)


REFUSALS = {
    "kv_indices[1] is 3; use at least 0 and less than 3": lambda: paged(indices=[0, 3, 1]),
    "kv_indices[2] is -1": lambda: paged(indices=torch.tensor([0, 1, -1])),
    "kv_indices has 2 entries; the batch reads 3": lambda: paged(indices=[0, 1]),
    "kv_indices is torch.float64": lambda: paged(indices=[0.0, 1.0, 2.0]),
    "kv_lens[0] is 9, but its 1 pages hold 8": lambda: paged(batch=kernels.PagedBatch([0, 1, 3], [9, 8])),
    "kv_lens[0] is 4294967297": lambda: kernels.PagedBatch([0], [2**32 + 1]),
    "kv_starts has shape [4]; use [2]": lambda: kernels.PagedBatch([0, 1, 2, 3], [1, 1]),
    "q has shape [1, 4, 64]; use [2, 4, 64]": lambda: paged(q=Q[:1]),
    "q is broadcast": lambda: paged(q=Q[:1].expand(2, 4, 64)),
    "q has strides [512, 128, 2]; the last must be 1": lambda: paged(q=Q.repeat(1, 1, 2)[..., ::2]),
    "q requires a gradient": lambda: paged(q=Q.clone().requires_grad_()),
    "k_cache is on meta": lambda: paged(k=POOL.to("meta")),
    "v_cache has shape [3, 8, 2, 64]; use [4, 8, 2, 64]": lambda: paged(k=torch.cat([POOL, POOL[:1]])),
    "dtype is torch.float64": lambda: paged(q=Q.double()),
    "sinks is torch.float16; use torch.float32": lambda: paged(sinks=Q.new_zeros(4)),
    "sm_scale is 0": lambda: paged(sm_scale=0),
    "window_left is -2": lambda: paged(window_left=-2),
    "head_dim is 44": lambda: kernels.prefill(*[Q[..., :44]] * 3),
    "qo_indptr[2] is 1, after 2": lambda: kernels.prefill(Q, Q, Q, [0, 2, 1]),
    "call `plan` first": lambda: kernels.PrefillPlan("cpu").run(Q, Q, Q),
    "seg_indptr ends at 5": lambda: kernels.grouped_gemm(X, W, [0, 1, 5]),
    "weight_indices[0] is 2": lambda: kernels.grouped_gemm(X, W, [0, 4], [2]),
    "w has strides [256, 1, 16]": lambda: kernels.grouped_gemm(X, W.mT, [0, 4]),
    "x_scale has shape [3]": lambda: kernels.grouped_gemm(X, W, [0, 4], x_scale=torch.ones(3)),
    "topk_ids[0, 0] is 2": lambda: kernels.moe(
        X, torch.full((4, 1), 2), torch.ones(4, 1), W.repeat(1, 2, 1), W
    ),
    "slots[1] is 24": lambda: kernels.kv_append(Q[:, :2], Q[:, :2], POOL, POOL, [0, 24]),
    "seed is -1": lambda: kernels.fmha(Q[:, :3, None], [0, 2], p_dropout=0.1, seed=-1),
    "device is meta": lambda: kernels.MlaPlan("meta"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message]()


def test_entries_that_no_sequence_reads_may_hold_anything():
    assert paged(indices=[0, 1, -1, 2, 99], batch=kernels.PagedBatch([0, 3], [9, 8])).o.eq(0).all()


def test_a_failed_plan_does_not_run_the_one_before():
    plan = kernels.PrefillPlan("cpu").plan([0, 2], dtype=Q.dtype, num_q_heads=4, num_kv_heads=4, head_dim=64)
    with pytest.raises(ValueError, match="num_q_heads is 4"):
        plan.plan([0, 2], dtype=Q.dtype, num_q_heads=4, num_kv_heads=3, head_dim=64)
    with pytest.raises(ValueError, match="call `plan` first"):
        plan.run(Q, Q, Q)


def test_a_missing_library_says_how_to_name_one(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTND_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(OSError, match="absent.so.*set ATTND_LIBRARY"):
        _abi.library.__wrapped__()


@pytest.mark.parametrize("folder", ["bin", "lib", "lib64", "lib/x86_64-linux-gnu"])
def test_the_library_is_found_beside_the_program(monkeypatch, tmp_path, folder):
    program, library = tmp_path / "bin" / "attnd", tmp_path / folder / _abi.SONAME
    for path in program, library:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o755)
    monkeypatch.delenv("ATTND_LIBRARY")
    monkeypatch.setenv("PATH", str(program.parent))
    assert kernels.library_path() == str(library.resolve())
