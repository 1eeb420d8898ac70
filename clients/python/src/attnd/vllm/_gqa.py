"""The backend for multi-head and grouped-query models."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention import backend

from .. import kernels
from ._step import BLOCK_SIZES, KV_CACHE_DTYPES, Options, Planner, Step, cache_dtype, refuse

# Looking for shared prefixes costs a few microseconds a layer, which fewer sequences rarely repay.
_LEAST_SHARING_SEQUENCES = 8


@dataclass
class Metadata:
    step: Step
    finds_prefixes: bool


class Builder(backend.AttentionMetadataBuilder):
    _cudagraph_support = backend.AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._planner = Planner(kernels.PagedAttentionPlan, vllm_config, device, kv_cache_spec.block_size)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        m = common_attn_metadata
        if m.causal is not True:
            raise ValueError("attnd's vLLM backend does not support non-causal attention")
        count = m.num_reqs
        step = self._planner.step(
            m.query_start_loc[: count + 1],
            m.seq_lens[:count],
            m.block_table_tensor[:count],
            m.num_actual_tokens,
            m.max_seq_len,
        )
        may_share = self.vllm_config.cache_config.enable_prefix_caching
        return Metadata(step, may_share and count >= _LEAST_SHARING_SEQUENCES)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        metadata = self.build(0, common_attn_metadata)
        layers = self.vllm_config.compilation_config.static_forward_context
        metadata.step.prepare_capture(
            layers[name].impl.options[metadata.finds_prefixes] for name in self.layer_names
        )
        return metadata


class Impl(backend.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        refuse(alibi_slopes=alibi_slopes, **others)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads or num_heads, kv_cache_dtype
        self.sinks, self._float_sinks = (
            sinks,
            None if sinks is None else torch.empty_like(sinks, dtype=torch.float32),
        )
        self._kv_dtype = cache_dtype(kv_cache_dtype, torch.get_default_dtype())
        common: Options = (
            ("num_q_heads", num_heads),
            ("num_kv_heads", self.num_kv_heads),
            ("head_dim", head_size),
            ("kv_dtype", self._kv_dtype),
            ("sm_scale", self.scale),
            ("causal", True),
            ("window_left", (sliding_window or 0) - 1),
            ("logits_soft_cap", logits_soft_cap or 0.0),
        )
        # By whether the step looks for shared prefixes.
        self.options = common, (*common, ("find_shared_prefix", not sliding_window))

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.sinks is not None and self._float_sinks is not None:
            self._float_sinks.copy_(self.sinks.detach())  # in place, since graphs may hold the address

    def _pools(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """vLLM's layer is [blocks, heads, block size, K and V]."""
        return kv_cache.view(self._kv_dtype).transpose(1, 2).chunk(2, -1)

    def _scales(self, layer: Any) -> dict[str, Any]:
        is_scaled = self._kv_dtype.itemsize == 1
        return {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float} if is_scaled else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():
            rows, (k_cache, v_cache) = slot_mapping.shape[0], self._pools(kv_cache)
            kernels.kv_append(key[:rows], value[:rows], k_cache, v_cache, slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("attnd does not support quantised attention outputs")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        step, options = attn_metadata.step, self.options[attn_metadata.finds_prefixes]
        rows, pools = step.bounds.max_rows, self._pools(kv_cache)
        step.run(
            self,
            options,
            query[:rows],
            *pools,
            sinks=self._float_sinks,
            out=output[:rows],
            **self._scales(layer),
        )
        return output


class GqaBackend(backend.AttentionBackend):
    """vLLM refuses, by name, each feature that is not claimed here."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = KV_CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return BLOCK_SIZES

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, 513, 8))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
