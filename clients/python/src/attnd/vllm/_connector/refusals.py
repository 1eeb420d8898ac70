"""The engines that the connector would harm, which it therefore stops at their start."""

from typing import Any

from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager


def _can_skip_prefixes(config: Any) -> bool:
    """For other models vLLM turns its own prefix caching off, but would still take a connector's hits."""
    model, layers = config.model_config, config.compilation_config.static_forward_context
    sees_later_tokens = any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers.values())
    return model.is_prefix_caching_supported and not model.rswa_window and not sees_later_tokens


def check_engine(config: Any, cache: Any) -> None:
    parallel, groups = config.parallel_config, cache.kv_cache_groups
    unsupported = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "a KV cache of several types, or with recurrent states": len(groups) != 1
        or cache.needs_kv_cache_zeroing,
        "a model with no layer of full attention": any(
            group.manager_cls is not FullAttentionManager for group in groups
        ),
        "a model for which vLLM has no prefix caching": not _can_skip_prefixes(config),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"attnd's connector does not support {feature}; leave out --kv-transfer-config")
    memory = config.cache_config
    if memory.enable_extensible_kv_cache and memory.gpu_memory_utilization is None:
        raise ValueError(
            "vLLM has filled the GPU, so attnd's cache would take memory that its steps need; "
            "leave room with --gpu-memory-utilization, such as 0.95, or give 1 if the daemon is elsewhere"
        )
