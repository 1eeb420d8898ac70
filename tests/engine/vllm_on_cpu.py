"""A platform plugin that lets vLLM's CUDA wheel run on a CPU with the attention backend that was asked for.

vLLM's own CPU platform ignores that choice, and needs compiled code that the wheel lacks.
"""

import os
from pathlib import Path


def platform():
    return "vllm_on_cpu.Platform"


def __getattr__(name):
    """The classes are made on first use, since vLLM cannot be imported while it looks for a platform."""
    if name not in ("Platform", "Worker"):
        raise AttributeError(name)
    return globals().setdefault(name, _platform() if name == "Platform" else _worker())


def _platform():
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            chosen = selected_backend.get_class()
            if reasons := chosen.validate_configuration(
                device_capability=None, **attn_selector_config._asdict()
            ):
                raise ValueError(reasons)
            return ".".join(chosen.full_cls_name())

        @classmethod
        def check_and_update_config(cls, vllm_config):
            vllm_config.parallel_config.worker_cls = "vllm_on_cpu.Worker"
            scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
            asked = (
                scheduler.enable_chunked_prefill,
                scheduler.max_num_batched_tokens,
                cache.enable_prefix_caching,
            )
            super().check_and_update_config(vllm_config)  # turns those off for its own MLA
            (
                scheduler.enable_chunked_prefill,
                scheduler.max_num_batched_tokens,
                cache.enable_prefix_caching,
            ) = asked

        @classmethod
        def register_triton_kernel_overrides(cls):
            """Triton's interpreter runs the GPU's kernels instead."""

    return Platform


def _worker():
    import torch
    from attnd import kernels
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    from vllm import _custom_ops
    from vllm.model_executor.layers import utils
    from vllm.v1.worker.cpu_worker import CPUWorker

    linear, run = torch.nn.functional.linear, kernels.PagedAttentionPlan.run

    load = InterpreterBuilder.create_masked_load

    def linear_in_fp32(x, weight, bias=None):
        """Many CPUs have no 16-bit arithmetic."""
        return linear(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)

    def load_with_any_mask(builder, pointers, mask, *rest):
        """The interpreter makes some masks integers, and then refuses them."""
        return load(builder, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    def counted_run(*arguments, **keywords):
        with Path(os.environ["CALLS_FILE"]).open("a") as calls:
            calls.write(".")
        return run(*arguments, **keywords)

    def cache_latents(ckv, kpe, cache, slots, **_):
        kernels.kv_append(
            ckv[: len(slots)], kpe[: len(slots)], *cache.split([ckv.shape[1], kpe.shape[1]], -1), slots
        )

    torch.nn.functional.linear = linear_in_fp32
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    utils.check_cpu_sgl_kernel = lambda *_: False  # with AMX it would choose compiled code
    InterpreterBuilder.create_masked_load = load_with_any_mask
    _custom_ops.concat_and_cache_mla = cache_latents
    if "CALLS_FILE" in os.environ:
        kernels.PagedAttentionPlan.run = counted_run
    return CPUWorker
