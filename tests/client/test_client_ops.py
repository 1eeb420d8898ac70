"""Each op's method, and the array types that travel."""

import subprocess
import sys

import attnd
import formulas
import ml_dtypes
import numpy as np
import pytest
from harness import BINARY, ROOT

rng = np.random.default_rng(5)


def random(*shape, dtype=np.float16):
    return rng.standard_normal(shape).astype(dtype)


def wide(*arrays):
    return [np.asarray(array).astype(np.float64) for array in arrays]


def assert_close(got, want, tolerance=3e-3):
    np.testing.assert_allclose(wide(got)[0], want, atol=tolerance * np.abs(want).max())


def test_prefill_passes_every_option(client):
    q, k, v, sinks = random(9, 4, 64), random(20, 2, 64), random(20, 2, 64), random(4, dtype=np.float32)
    options = {
        "causal": True,
        "window_left": 5,
        "logits_soft_cap": 3.0,
        "sm_scale": np.float32(0.2),
        "sinks": sinks,
    }
    reply = client.prefill(
        q, k, v, qo_indptr=[0, 2, 9], kv_indptr=[0, 8, 20], outputs=["o", "lse"], **options
    )
    o, lse = formulas.attend_batch(*wide(q, k, v), [0, 2, 9], [0, 8, 20], **options)
    assert_close(reply.o, o)
    assert_close(reply["lse"], lse)
    assert reply.compute_us > 0 and reply.batch_requests == 1 and reply.kernel


def test_attention_over_the_callers_pages(client):
    pages = {"kv_indptr": [0, 2], "kv_indices": np.array([2, 0], np.int32), "kv_lens": [7]}
    q, k, v = random(1, 4, 64), random(3, 4, 2, 64), random(3, 4, 2, 64)
    reply = client.paged_attention(q, k_cache=client.put_tensor("k", k), v_cache=v, **pages)
    rows = [pool[[2, 0]].reshape(8, 2, 64)[:7] for pool in (k, v)]
    assert_close(reply.o, formulas.attend(*wide(q, *rows))[0])

    q_nope, q_pe, ckv, kpe = random(1, 3, 512), random(1, 3, 64), random(3, 4, 512), random(3, 4, 64)
    reply = client.mla(q_nope, q_pe, sm_scale=0.05, ckv_cache=ckv, kpe_cache=kpe, **pages)
    rows = [pool[[2, 0]].reshape(8, -1)[:7] for pool in (ckv, kpe)]
    assert_close(reply.o, formulas.mla_batch(*wide(q_nope, q_pe, *rows), [0, 1], [0, 7], sm_scale=0.05)[0])


def test_merge_states(client):
    o_parts, lse_parts = random(3, 2, 4, 64), random(3, 2, 4, dtype=np.float32)
    assert_close(client.merge_states(o_parts, lse_parts).o, formulas.merge(*wide(o_parts, lse_parts))[0])


def test_grouped_gemm_in_fp8(client):
    x, w = random(5, 32, dtype=ml_dtypes.float8_e4m3fn), random(2, 16, 32, dtype=ml_dtypes.float8_e4m3fn)
    scales = {"x_scale": np.float32([2]), "w_scale": np.float32([1, 3])}
    y = client.grouped_gemm(x, w, [0, 5], weight_indices=[1], out_datatype=np.float32, **scales).y
    assert y.dtype == np.float32
    assert_close(y, 6 * wide(x)[0] @ wide(w)[0][1].T)


def test_moe_on_mxfp4_weights(client):
    def ones(n):  # each byte is two codes of 1
        return np.full((1, n, 16), 0x22, np.uint8)

    x = np.full((1, 32), 0.25, np.float16)
    scales = dict(
        w_gate_up_scale=np.full((1, 64, 1), 127, np.uint8), w_down_scale=np.full((1, 32, 1), 122, np.uint8)
    )
    activation = dict(activation_alpha=1.702, activation_limit=7, activation_offset=1, gate_interleaved=True)
    routing = [[5, 4]], np.ones((1, 2), np.float32)
    y = client.moe(
        x,
        *routing,
        ones(64),
        ones(32),
        weight_format="mxfp4",
        expert_offset=5,
        b_down=x,
        **scales,
        **activation,
    ).y
    assert_close(y, np.full((1, 32), 7 * 8 + 0.25), 1e-3)


def test_moe_on_stacked_weights(client):
    x, gate_up, down = random(3, 32), random(2, 32, 32) / 4, random(2, 32, 16) / 4
    for expert in range(2):
        client.put_tensor(f"down.{expert}", down[expert])
    w_down = client.stack_tensors("down", ["down.{}"], 2)
    y = client.moe(x, [[1], [0], [1]], np.ones((3, 1), np.float32), gate_up, w_down).y
    for token, expert in enumerate([1, 0, 1]):
        gate, up = np.split(wide(gate_up[expert])[0] @ x[token], 2)
        assert_close(y[token], down[expert] @ (gate / (1 + np.exp(-gate)) * up), 1e-2)


def test_qkv_split_takes_any_layout_and_byte_order(client):
    mixed = random(24, 5, dtype=">f4").T
    heads = {"num_q_heads": 2, "num_k_heads": 1, "num_v_heads": 1, "head_q": 4, "head_k": 8, "head_v": 8}
    reply = client.qkv_split(mixed, **heads)
    assert np.array_equal(np.hstack([reply[name].reshape(5, -1) for name in "qkv"]), mixed)


def test_fmha_forward_and_backward(client):
    qkv, do = random(6, 3, 2, 32), random(6, 2, 32)
    options = {"p_dropout": 0.25, "seed": 2**63 + 1}
    forward = client.fmha_fwd(qkv, [0, 6], outputs=["o", "lse", "probs"], **options)
    kept = np.where(np.signbit(forward.probs[0]), 0, wide(forward.probs[0])[0]) / 0.75
    assert_close(forward.o, np.einsum("hts,shd->thd", kept, qkv[:, 2]))
    dqkv = client.fmha_bwd(qkv, [0, 6], forward.o, forward.lse, do, **options).dqkv
    assert_close(dqkv[:, 2], np.einsum("hts,thd->shd", kept, do))


def test_an_empty_batch(client):
    assert client.prefill(random(0, 2, 64), random(0, 2, 64), random(0, 2, 64)).o.shape == (0, 2, 64)


def test_outputs_can_stay_resident_or_go_to_shared_memory(client):
    q = random(5, 2, 64, dtype=ml_dtypes.bfloat16)
    want = client.prefill(q, q, q).o
    assert want.dtype == ml_dtypes.bfloat16
    assert list(client.prefill(q, q, q, into={"o": attnd.Resident("kept")})) == []
    assert np.array_equal(client.get_tensor("kept"), want)
    with client.shared_tensor(q.shape, q.dtype) as given, client.shared_tensor(q.shape, "BF16") as taken:
        given.array[:] = q
        reply = client.prefill(given, given, given, into={"o": taken}, outputs=["lse"])
        assert reply.o is taken.array and np.array_equal(reply.o, want) and reply.lse.shape == (5, 2)
        assert len(client.regions()) == 2
    assert client.regions() == []


def test_numpy_is_all_that_bf16_needs():
    program = f"""
import sys
sys.modules["ml_dtypes"] = sys.modules["typing_extensions"] = None
import attnd, numpy as np
with attnd.launch("--device", "cpu", binary={str(BINARY)!r}) as client:
    v = attnd.bfloat16(np.full((1, 1, 32), 1 + 3 * 2**-8))
    print(np.asarray(client.prefill(v, v, v).o)[0, 0, 0], "torch" in sys.modules)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=ROOT / "clients/python/src", text=True
    )
    assert printed.split() == ["1.015625", "False"]


def test_mistakes_are_named(client):
    q = random(1, 1, 64)
    with pytest.raises(TypeError, match="casual"):
        client.prefill(q, q, q, casual=True)
    with pytest.raises(TypeError, match="qo_indptr"):
        client.prefill(q, q, q, qo_indptr=[0, 1.5])
    with pytest.raises(attnd.InvalidArgument, match="FP64"):
        client.prefill(*wide(q, q, q))
    with pytest.raises(AttributeError, match="outputs="):
        _ = client.prefill(q, q, q).lse
    with pytest.raises(attnd.InvalidArgument, match="a/b c"):
        client.put_tensor("a/b c", q)
    with pytest.raises(ValueError, match="Attnd-Session"):
        attnd.Client(session="a\r\nX: y")


def test_row_ranges_other_value_sizes_and_latent_sinks(client):
    q, k, v = random(6, 2, 24), random(6, 2, 24), random(6, 2, 40)
    own = {"kv_first": range(6), "kv_last": range(6)}  # each row sees only its own key
    assert np.array_equal(client.prefill(q, k, v, **own).o, v)
    with client.create_cache("gqa", 4, dtype="FP16", num_kv_heads=2, head_dim=24, head_dim_v=40) as cache:
        assert np.array_equal(
            cache.paged_attention(sequence := cache.sequence(), q, k, v, causal=True, **own).o, v
        )
        assert np.array_equal(
            client.paged_attention(q, cache=cache.name, seq_ids=sequence.id, causal=True, **own).o, v
        )
    with client.create_cache("mla", 4, dtype="FP16", latent_dim=256, rope_dim=0) as cache:
        ckv, sinks = random(1, 256), np.zeros(2, np.float32)  # the sink weighs as much as the one key
        reply = cache.mla(
            cache.sequence(), np.zeros((1, 2, 256), np.float16), None, ckv, sm_scale=1, sinks=sinks
        )
        assert_close(reply.o[:, 1], wide(ckv)[0] / 2)


def test_sparse_mla():
    q, weights, k = random(9, 2, 128), random(9, 2, dtype=np.float32), random(9, 1, 128)
    q_nope, ckv, extra = random(9, 3, 512), random(9, 512), random(1, 2, 512)
    lists, _ = formulas.mla_index(*wide(q, weights, k), 4, causal=True)
    pages = {"k_cache": k[None], "kv_indptr": [0, 1], "kv_indices": [0], "kv_lens": [9]}
    with (
        attnd.launch("--device", "cpu", binary=BINARY) as client,
        client.create_cache("index", 2, dtype=np.float16) as keys,
        client.create_cache("mla", 2, dtype=np.float16, rope_dim=0) as latents,
    ):
        assert (client.mla_index(q, weights, topk=4, causal=True, **pages).topk_indices == lists).all()
        keys.append(own := keys.sequence(), k[:8])
        latents.append(sequence := latents.sequence(), ckv[:8])
        chosen = attnd.Resident("chosen")
        keys.mla_index(own, q[8:], weights[8:], k[8:], topk=4, into={"topk_indices": chosen})
        options = {"topk_indices": chosen, "extra_indices": [[1]], "extra_ckv_cache": extra}
        o = latents.mla(sequence, q_nope[8:], None, ckv[8:], sm_scale=0.05, **options).o
    seen = np.concatenate([ckv[lists[8]], extra[0, 1:]])[:, None]
    assert_close(o, formulas.attend(*wide(q_nope[8:], seen, seen), sm_scale=0.05)[0])
