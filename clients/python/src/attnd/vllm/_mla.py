"""The backend for MLA models. Decoding reads the latent cache; vLLM expands K and V for prefill."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from .. import kernels
from ._step import BLOCK_SIZES, KV_CACHE_DTYPES, Options, Planner, Step, cache_dtype, refuse


class Prefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """vLLM wants the lse as [heads, tokens]."""
        lengths = kernels.Lengths(qo_indptr, kv_starts=kv_indptr)
        o, lse = kernels.prefill(q, k, v, lengths=lengths, sm_scale=self.scale, causal=causal)
        return o, lse.T

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        refuse(out=out, output_scale=output_scale)
        indptr = self._prefill_metadata.query_start_loc
        o, lse = self._attend(q, k, v, indptr, indptr, causal=True)
        return (o, lse.contiguous()) if return_softmax_lse else o

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        refuse(out=out)
        o, lse = self._attend(q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, causal=False)
        return o, lse.contiguous()


@dataclass
class DecodeMetadata:
    block_table: Tensor
    seq_lens: Tensor
    step: Step
    dcp_tot_seq_lens: None = None


class Builder(common.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = common.QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._impls = [layers[name].impl for name in layer_names]
        self._planner = Planner(kernels.MlaPlan, vllm_config, device, kv_cache_spec.block_size)
        if vllm_config.attention_config.mla_prefill_backend is None:
            if self.q_data_type != vllm_config.model_config.dtype:
                raise ValueError("attnd does not support use_prefill_query_quantization")
            sizes = (
                "num_heads",
                "scale",
                "kv_lora_rank",
                "qk_nope_head_dim",
                "qk_rope_head_dim",
                "v_head_dim",
            )
            self._prefill_backend = Prefill(*(getattr(self._impls[0], name) for name in sizes), vllm_config)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        **_: object,
    ) -> DecodeMetadata:
        step = self._planner.step(
            query_start_loc_device, seq_lens_device, block_table_tensor, num_decode_tokens, max_seq_len
        )
        return DecodeMetadata(block_table_tensor, seq_lens_device, step)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)
        metadata.decode.step.prepare_capture(impl.options for impl in self._impls)
        return metadata


class Impl(common.MLACommonImpl):
    supports_pcp = supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        refuse(alibi_slopes=alibi_slopes, sliding_window=sliding_window, logits_soft_cap=logits_soft_cap)
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, None, None, kv_cache_dtype, None, *rest, **keywords
        )
        self.supports_quant_query_input = False
        self._kv_dtype = cache_dtype(kv_cache_dtype, torch.get_default_dtype())
        self.options: Options = (
            ("num_heads", num_heads),
            ("latent_dim", self.kv_lora_rank),
            ("rope_dim", self.qk_rope_head_dim),
            ("kv_dtype", self._kv_dtype),
            ("sm_scale", float(scale)),
            ("causal", True),
        )

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        latent = self.kv_lora_rank
        return rows[..., :latent], rows[..., latent:] if self.qk_rope_head_dim else None

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q_nope, q_pe = self._parts(q) if isinstance(q, Tensor) else q
        tensors = q_nope, q_pe if self.qk_rope_head_dim else None, *self._parts(kv_c_and_k_pe_cache)
        k_scale = layer._k_scale_float if self._kv_dtype.itemsize == 1 else None
        return attn_metadata.decode.step.run(self, self.options, *tensors, k_scale=k_scale), None


class MlaBackend(common.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = KV_CACHE_DTYPES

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
