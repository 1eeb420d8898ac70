"""When a step plans, and when its layers reuse the table."""

from types import SimpleNamespace

import torch
from attnd import kernels
from attnd.vllm import _gqa

CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(dtype=torch.bfloat16),
    cache_config=SimpleNamespace(enable_prefix_caching=True),
    speculative_config=None,
    compilation_config=SimpleNamespace(static_forward_context={}),
)


def test_each_pass_fills_its_table_once_and_a_capture_plans_beforehand(monkeypatch):
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.bfloat16)
    impls = {name: _gqa.Impl(2, 64, 0.125, sliding_window=8 if name == "c" else None) for name in "abc"}
    CONFIG.compilation_config.static_forward_context = {
        name: SimpleNamespace(impl=impl) for name, impl in impls.items()
    }
    builder = _gqa.Builder(SimpleNamespace(block_size=16), list(impls), CONFIG, torch.device("cpu"))
    cache, q = torch.randn(9, 2, 16, 128).bfloat16(), torch.randn(8, 2, 64).bfloat16()
    common = SimpleNamespace(
        causal=True,
        num_reqs=8,
        num_actual_tokens=8,
        max_seq_len=5,
        query_start_loc=torch.arange(9, dtype=torch.int32),
        seq_lens=torch.full((8,), 5, dtype=torch.int32),
        block_table_tensor=torch.arange(8, dtype=torch.int32)[:, None],
    )
    events, kind = [], kernels.PagedAttentionPlan
    plan, run = kind.plan, kind.run
    monkeypatch.setattr(kind, "plan", lambda *a, **k: events.append("plan") or plan(*a, **k))
    monkeypatch.setattr(
        kind, "run", lambda *a, **k: events.append("reuse" if k["reuse_table"] else "fill") or run(*a, **k)
    )

    def one_pass(metadata):
        events.clear()
        for impl in impls.values():
            impl.forward(None, q, None, None, cache, metadata, torch.empty_like(q))
        return " ".join(events)

    captured = builder.build_for_cudagraph_capture(common)
    assert events == ["plan", "plan"]
    first, second = builder.build(0, common), builder.build(0, common)
    assert events == ["plan", "plan"]  # a step that a graph replays costs no planning
    assert one_pass(first) == one_pass(second) == one_pass(first) == "plan fill reuse plan fill"
    assert one_pass(first) == "fill reuse fill"
    common.seq_lens.fill_(16)  # beyond the length at the capture
    assert one_pass(captured) == one_pass(captured) == "fill reuse fill"
