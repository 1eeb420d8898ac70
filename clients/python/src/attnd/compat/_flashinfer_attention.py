"""The stand-ins for FlashInfer's attention wrappers. Their lse is in base 2.

attnd brings its own workspace and chooses its own kernel, so those arguments have no effect. Outside CUDA
graphs a wrapper plans on the host. With `use_cuda_graph` it keeps the lengths in its buffers on the device.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import kernels
from ..kernels import Lengths
from ..kernels._batch import bounds_for
from ..kernels._plan import cached_plan
from ._refuse import refuse

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
]

DataType = torch.dtype | str

# Arguments that only steer FlashInfer's own kernels, or repeat what attnd sees for itself.
_HINTS = {"backend", "non_blocking", "enable_pdl", "max_token_per_sequence", "max_sequence_kv"}


def _dtype(given: DataType) -> torch.dtype:
    return given if isinstance(given, torch.dtype) else getattr(torch, given)


def _refuse_others(others: dict[str, Any]) -> None:
    refuse(**{name: value for name, value in others.items() if name not in _HINTS})


def _paged_lengths(qo_indptr: Tensor, kv_indptr: Tensor, last_page_len: Tensor, page_size: int) -> Lengths:
    kv_lens = (kv_indptr.diff() - 1) * page_size + last_page_len.to(kv_indptr.device)
    return Lengths(qo_indptr, kv_lens.clamp(min=0), kv_indptr)


class _Wrapper:
    _kind: ClassVar[Any]

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        qo_indptr: Tensor | None,
        kv_indptr: Tensor | None,
        kv_indices: Tensor | None = None,
        kv_lens: Tensor | None = None,
    ) -> None:
        if kv_layout not in ("NHD", "HND"):
            raise ValueError(f'kv_layout is {kv_layout!r}; use "NHD" or "HND"')
        self.device, self.is_cuda_graph_enabled = workspace.device, use_cuda_graph
        self._heads_first = kv_layout == "HND"
        self._buffers = {
            "qo_indptr": qo_indptr,
            "kv_starts": kv_indptr,
            "kv_indices": kv_indices,
            "kv_lens": kv_lens,
        }
        self._plans = [self._kind(self.device, batch_invariant=invariant) for invariant in (False, True)]
        self._options: dict[str, Any] = {}

    def end_forward(self) -> None:
        """As in FlashInfer, there is nothing to do."""

    def _keep(self, name: str, values: Tensor) -> Tensor:
        """Copies into the buffer that graphs read, which is the caller's if one was given."""
        buffer = self._buffers[name]
        if buffer is None:
            if name == "kv_indices":
                raise ValueError("use_cuda_graph needs a buffer for the page indices")
            buffer = self._buffers[name] = torch.empty(len(values), dtype=torch.int32, device=self.device)
        if len(values) > len(buffer) or (len(values) < len(buffer) and name != "kv_indices"):
            raise ValueError(f"{name} has {len(values)} entries, but its buffer has {len(buffer)}")
        buffer[: len(values)].copy_(values)
        return buffer

    def _plan(self, lengths: Lengths, indices: Any, others: dict[str, Any], **options: Any) -> None:
        invariant = bool(others.pop("fixed_split_size", None)) | others.pop("disable_split_kv", False)
        if _dtype(others.pop("o_data_type", None) or options["dtype"]) != options["dtype"]:
            refuse(o_data_type=True)
        _refuse_others(others)
        self._options, self._planned, self._host_plan = options, options, self._plans[invariant]
        if self.is_cuda_graph_enabled:
            refuse(**{"fixed_split_size or disable_split_kv, with use_cuda_graph,": invariant})
            kept = {name: self._keep(name, x) for name, x in lengths._asdict().items() if x is not None}
            self._lengths = Lengths(**kept)
            self._indices = None if indices is None else self._keep("kv_indices", indices)
            return
        qo_indptr, kv_lens, kv_starts = lengths
        self._indices = None if indices is None else indices.to(self.device, torch.int32)
        if kv_lens is None or kv_starts is None:
            self._batch: tuple[Any, ...] = tuple(x.to("cpu", copy=True) for x in lengths if x is not None)
        else:
            self._batch = (kernels.PagedBatch(kv_starts, kv_lens, qo_indptr),)
        self._host_plan.plan(*self._batch, **options)

    def _run(
        self,
        tensors: tuple[Any, ...],
        changes: dict[str, Any],
        lse: Tensor | None,
        return_lse: bool,
        base_e: bool = False,
        **options: Any,
    ) -> Any:
        """`changes` are options of the plan that this run overrides."""
        if not self._options:
            raise ValueError("call `plan` first")
        q, wanted, plan = tensors[0], self._options | changes, self._host_plan
        if self.is_cuda_graph_enabled:
            capacity = len(tensors[1]) if self._indices is None else len(self._indices) * wanted["page_size"]
            plan = cached_plan(self._kind, self.device, bounds_for(self._lengths, q, capacity), **wanted)
            options["lengths"] = self._lengths
        elif wanted != self._planned:
            self._planned = {}
            plan.plan(*self._batch, **wanted)
            self._planned = wanted
        if return_lse and lse is None:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        with torch.no_grad():
            o = plan.run(*tensors, *[] if self._indices is None else [self._indices], lse=lse, **options)
        if lse is not None and not base_e:
            lse *= 1 / math.log(2)
        return (o, lse) if return_lse else o


class _GroupedWrapper(_Wrapper):
    def _plan_heads(
        self,
        lengths: Lengths,
        indices: Tensor | None,
        others: dict[str, Any],
        heads: tuple[int, int, int, int | None],
        scores: tuple[bool, float | None, int, float | None],
        **options: Any,
    ) -> None:
        options |= zip(("num_q_heads", "num_kv_heads", "head_dim", "head_dim_v"), heads, strict=True)
        causal, sm_scale, window_left, cap = scores
        sm_scale = heads[2] ** -0.5 if sm_scale is None else sm_scale
        self._plan(
            lengths,
            indices,
            others,
            causal=causal,
            sm_scale=sm_scale,
            window_left=window_left,
            logits_soft_cap=cap or 0.0,
            **options,
        )

    def _run_heads(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Any:
        _refuse_others(others)
        if self._heads_first:
            k, v = k.transpose(-3, -2), v.transpose(-3, -2)
        changes: dict[str, Any] = {} if window_left is None else {"window_left": window_left}
        options: dict[str, Any] = {"out": out, "sinks": sinks}
        if k.dtype == torch.float8_e4m3fn:
            options, k_scale, v_scale = options | {"k_scale": k_scale, "v_scale": v_scale}, None, None
        if factors := [factor for factor in (q_scale, k_scale) if factor is not None]:
            changes["sm_scale"] = self._options.get("sm_scale", 1) * math.prod(factors)
        result = self._run((q, k, v), changes, lse, return_lse, **options)
        if v_scale is not None and v_scale != 1:
            (result[0] if return_lse else result).mul_(v_scale)
        return result


class BatchPrefillWithRaggedKVCacheWrapper(_GroupedWrapper):
    _kind = kernels.PrefillPlan

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        **others: Any,
    ) -> None:
        _refuse_others(others)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, qo_indptr_buf, kv_indptr_buf)

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        **others: Any,
    ) -> None:
        refuse(
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            pos_encoding_mode=pos_encoding_mode,
        )
        refuse(kv_data_type=_dtype(kv_data_type or q_data_type) != _dtype(q_data_type))
        heads, scores = (
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            (causal, sm_scale, window_left, logits_soft_cap),
        )
        self._plan_heads(
            Lengths(qo_indptr, kv_starts=kv_indptr), None, others, heads, scores, dtype=_dtype(q_data_type)
        )

    def run(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return self._run_heads(q, k, v, **options)

    begin_forward = plan


class _PagedWrapper(_GroupedWrapper):
    _kind = kernels.PagedAttentionPlan

    def run(self, q: Tensor, paged_kv_cache: Tensor | tuple[Tensor, Tensor], **options: Any) -> Any:
        k, v = paged_kv_cache.unbind(1) if isinstance(paged_kv_cache, Tensor) else paged_kv_cache
        if k.dim() == 3:  # pages of one token
            k, v = (x.unsqueeze(2 if self._heads_first else 1) for x in (k, v))
        return self._run_heads(q, k, v, **options)


class BatchPrefillWithPagedKVCacheWrapper(_PagedWrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        **others: Any,
    ) -> None:
        _refuse_others(others)
        buffers = qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        **others: Any,
    ) -> None:
        refuse(
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            pos_encoding_mode=pos_encoding_mode,
        )
        lengths = _paged_lengths(qo_indptr, paged_kv_indptr, paged_kv_last_page_len, page_size)
        heads, scores = (
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            (causal, sm_scale, window_left, logits_soft_cap),
        )
        types = {"dtype": _dtype(q_data_type), "kv_dtype": _dtype(kv_data_type or q_data_type)}
        self._plan_heads(lengths, paged_kv_indices, others, heads, scores, page_size=page_size, **types)

    begin_forward = plan


class BatchDecodeWithPagedKVCacheWrapper(_PagedWrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        **others: Any,
    ) -> None:
        _refuse_others(others)
        buffers = None, paged_kv_indptr_buffer, paged_kv_indices_buffer
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers)

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        *,
        data_type: DataType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_len_per_req: int = 1,
        **others: Any,
    ) -> None:
        """`data_type` is the older name of kv_data_type."""
        refuse(pos_encoding_mode=pos_encoding_mode)
        lengths = _paged_lengths(
            torch.arange(len(indptr), device="cpu") * q_len_per_req, indptr, last_page_len, page_size
        )
        heads, scores = (
            (num_qo_heads, num_kv_heads, head_dim, None),
            (True, sm_scale, window_left, logits_soft_cap),
        )
        types = {"dtype": _dtype(q_data_type), "kv_dtype": _dtype(kv_data_type or data_type or q_data_type)}
        self._plan_heads(lengths, indices, others, heads, scores, page_size=page_size, **types)

    begin_forward = plan


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, indptr_buffer, indices_buffer)


class BatchMLAPagedAttentionWrapper(_Wrapper):
    _kind = kernels.MlaPlan

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            float_workspace_buffer, "NHD", use_cuda_graph, qo_indptr, kv_indptr, kv_indices, kv_len_arr
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: DataType,
        kv_data_type: DataType,
        use_profiler: bool = False,
    ) -> None:
        self._plan(
            Lengths(qo_indptr, kv_len_arr, kv_indptr),
            kv_indices,
            {},
            dtype=_dtype(q_data_type),
            kv_dtype=_dtype(kv_data_type),
            num_heads=num_heads,
            latent_dim=head_dim_ckv,
            rope_dim=head_dim_kpe,
            page_size=page_size,
            causal=causal,
            sm_scale=sm_scale,
        )

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        *,
        return_lse_base_on_e: bool = False,
        ckv_scale: float | None = None,
        kpe_scale: float | None = None,
        **others: Any,
    ) -> Any:
        _refuse_others(others)
        refuse(**{"a kpe_scale other than ckv_scale": q_pe.shape[2] > 0 and kpe_scale != ckv_scale})
        tensors = q_nope, q_pe, ckv_cache, kpe_cache
        return self._run(
            tensors,
            {},
            lse,
            return_lse,
            return_lse_base_on_e,
            out=out,
            k_scale=ckv_scale,
            profile=profiler_buffer,
        )
