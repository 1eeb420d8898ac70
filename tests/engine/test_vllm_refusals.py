"""What attnd.vllm cannot honour stops the start, by name."""

from types import SimpleNamespace

import attnd.vllm
import pytest
import torch
from attnd.vllm import _gqa
from attnd.vllm._connector import refusals
from vllm.config import CacheConfig, ParallelConfig

USUAL = {
    "head_size": 128,
    "dtype": torch.bfloat16,
    "kv_cache_dtype": "auto",
    "block_size": 16,
    "attn_type": "decoder",
    "device_capability": None,
} | dict.fromkeys(["use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"head_size": 100}, "head_size"),
        ({"dtype": torch.float32}, "dtype"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"attn_type": "encoder_only"}, "encoder_only"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_dcp": True}, "DCP"),
    ],
)
def test_vllm_is_told_what_is_unsupported(change, name):
    assert attnd.vllm.Backend.validate_configuration(**USUAL) == []
    (reason,) = attnd.vllm.Backend.validate_configuration(**USUAL | change)
    assert name in reason


@pytest.mark.parametrize(
    "option", [{"alibi_slopes": [0.5]}, {"dual_chunk_attention_config": {}}, {"kv_cache_dtype": "float16"}]
)
def test_a_layer_refuses_what_it_would_ignore(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        _gqa.Impl(1, 128, 1.0, **option)


def test_another_release_of_vllm_is_named(monkeypatch):
    monkeypatch.setattr(attnd.vllm, "version", lambda _: "0.36.1")
    with pytest.raises(RuntimeError, match=r"supports vLLM 0\.35, and this is vLLM 0\.36\.1"):
        _ = attnd.vllm.Backend


def check_connector(layer=None, memory=(), **model):
    config = SimpleNamespace(
        parallel_config=ParallelConfig(),
        cache_config=CacheConfig(**dict(memory)),
        model_config=SimpleNamespace(**{"is_prefix_caching_supported": True, "rswa_window": None} | model),
        compilation_config=SimpleNamespace(static_forward_context={"attention": layer}),
    )
    groups = [SimpleNamespace(manager_cls=refusals.FullAttentionManager)]
    refusals.check_engine(config, SimpleNamespace(kv_cache_groups=groups, needs_kv_cache_zeroing=False))


@pytest.mark.parametrize(
    "change",
    [
        {"is_prefix_caching_supported": False},
        {"rswa_window": 128},
        {"layer": object.__new__(refusals.PrefillPrefixLMAttention)},
    ],
    ids=["mean pooling", "R-SWA", "prefix LM"],
)
def test_the_connector_refuses_a_model_that_cannot_skip_a_prefix(change):
    check_connector()
    with pytest.raises(ValueError, match="vLLM has no prefix caching"):
        check_connector(**change)


def test_the_connector_refuses_an_engine_that_fills_the_gpu():
    check_connector(memory={"enable_extensible_kv_cache": True, "gpu_memory_utilization": 0.95})
    with pytest.raises(ValueError, match="leave room with --gpu-memory-utilization"):
        check_connector(memory={"enable_extensible_kv_cache": True})
