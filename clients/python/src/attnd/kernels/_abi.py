"""libattnd_kernels through ctypes. Each struct has the name and fields that it has in <attnd/attnd.h>."""

import ctypes
import functools
import os
import shutil
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint8, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from .._bundled import bundled

SONAME = "libattnd_kernels.so.0"

STATUS_INVALID_ARGUMENT, STATUS_OUT_OF_MEMORY = 1, 2
FP16, BF16, FP32, FP8_E4M3 = 1, 2, 3, 4
SCALE_NONE, SCALE_TENSOR, SCALE_ROW, SCALE_BLOCK = 0, 1, 2, 3
WEIGHTS_PLAIN, WEIGHTS_FP8_BLOCK, WEIGHTS_MXFP4 = 0, 1, 2
MLA_LATENT_DIM, MLA_ROPE_DIM = 512, 64
MLA_MAX_TOPK = 1 << 16
MAX_PAGE_SIZE = 4096
DELTA_CONV_SIZE, DELTA_PAGE_SIZE = 4, 16

_RANGES: dict[object, tuple[int, int]] = {
    c_int32: (-(2**31), 2**31 - 1),
    c_int64: (-(2**63), 2**63 - 1),
    c_uint64: (0, 2**64 - 1),
}


class Struct(ctypes.Structure):
    """Refuses an integer that does not fit its field, which ctypes would cut short."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        for name, kind, *_ in self._fields_:
            if kind in _RANGES and name in values and getattr(self, name) != values[name]:
                raise ValueError("{} is {}; use {} to {}".format(name, values[name], *_RANGES[kind]))


def _struct(name: str, /, **fields: type) -> type[Struct]:
    return type(f"attnd_{name}_t", (Struct,), {"_fields_": list(fields.items())})


PlanOptions = _struct("plan_options", batch_invariant=c_bool, replayable=c_bool, slice_us=c_int32)
PlanInfo = _struct(
    "plan_info",
    kernel=c_char_p,
    table=c_void_p,
    table_bytes=c_size_t,
    workspace_bytes=c_size_t,
    num_slices=c_int32,
)
Launch = _struct(
    "launch",
    stream=c_void_p,
    table=c_void_p,
    workspace=c_void_p,
    slice=c_int32,
    profile=c_void_p,
    profile_bytes=c_size_t,
    reuse_table=c_bool,
    reserved=c_uint8 * 7,
)
Rows = _struct("rows", data=c_void_p, token_stride=c_int64, head_stride=c_int64)
Pool = _struct("pool", data=c_void_p, page_stride=c_int64, token_stride=c_int64, head_stride=c_int64)

PagedBatch = _struct(
    "paged_batch",
    batch_size=c_int32,
    page_size=c_int32,
    qo_indptr=c_void_p,
    kv_starts=c_void_p,
    kv_lens=c_void_p,
)
Bounds = _struct("bounds", max_rows=c_int32, max_kv_len=c_int32)
Lengths = _struct("lengths", qo_indptr=c_void_p, kv_starts=c_void_p, kv_lens=c_void_p, table_stride=c_int64)
SharedPrefix = _struct("shared_prefix", group=c_int32, length=c_int32)
MlaProblem = _struct(
    "mla_problem",
    dtype=c_int32,
    num_heads=c_int32,
    sm_scale=c_float,
    causal=c_bool,
    batch=PagedBatch,
    bounds=Bounds,
    kv_dtype=c_int32,
    latent_dim=c_int32,
    no_rope=c_bool,
    reserved=c_uint8 * 7,
    row_bytes=c_int32,
    topk=c_int32,
    extra_topk=c_int32,
    extra_page_size=c_int32,
)
MlaTensors = _struct(
    "mla_tensors",
    q_nope=Rows,
    q_pe=Rows,
    ckv=Pool,
    kpe=Pool,
    num_pages=c_int64,
    kv_indices=c_void_p,
    o=Rows,
    lse=c_void_p,
    lengths=Lengths,
    sinks=c_void_p,
    k_scale=c_float,
    reserved=c_uint8 * 4,
    topk_indices=c_void_p,
    extra_indices=c_void_p,
    extra_ckv=Pool,
    extra_kpe=Pool,
    extra_num_pages=c_int64,
    max_scores=c_void_p,
)
MlaIndexProblem = _struct(
    "mla_index_problem",
    dtype=c_int32,
    kv_dtype=c_int32,
    num_heads=c_int32,
    head_dim=c_int32,
    topk=c_int32,
    row_bytes=c_int32,
    batch=PagedBatch,
    bounds=Bounds,
    causal=c_bool,
    reserved=c_uint8 * 7,
)
MlaIndexTensors = _struct(
    "mla_index_tensors",
    q=Rows,
    weights=c_void_p,
    k=Pool,
    num_pages=c_int64,
    kv_indices=c_void_p,
    kv_last=c_void_p,
    topk_indices=c_void_p,
    scores=c_void_p,
    lengths=Lengths,
    k_scale=c_float,
    reserved=c_uint8 * 4,
)
Attention = _struct(
    "attention",
    dtype=c_int32,
    num_q_heads=c_int32,
    num_kv_heads=c_int32,
    head_dim=c_int32,
    head_dim_v=c_int32,
    sm_scale=c_float,
    causal=c_bool,
    window=c_int32,
    logits_soft_cap=c_float,
)
PrefillProblem = _struct(
    "prefill_problem",
    attention=Attention,
    batch_size=c_int32,
    qo_indptr=c_void_p,
    kv_indptr=c_void_p,
    bounds=Bounds,
    kv_ranges=c_bool,
    reserved=c_uint8 * 7,
)
PrefillTensors = _struct(
    "prefill_tensors",
    q=Rows,
    k=Rows,
    v=Rows,
    sinks=c_void_p,
    o=Rows,
    lse=c_void_p,
    lengths=Lengths,
    kv_first=c_void_p,
    kv_last=c_void_p,
)
PagedAttentionProblem = _struct(
    "paged_attention_problem",
    attention=Attention,
    kv_dtype=c_int32,
    batch=PagedBatch,
    bounds=Bounds,
    shared_prefix=c_void_p,
    find_shared_prefix=c_bool,
    kv_ranges=c_bool,
    reserved=c_uint8 * 6,
)
PagedAttentionTensors = _struct(
    "paged_attention_tensors",
    q=Rows,
    k=Pool,
    v=Pool,
    num_pages=c_int64,
    kv_indices=c_void_p,
    k_scale=c_float,
    v_scale=c_float,
    sinks=c_void_p,
    o=Rows,
    lse=c_void_p,
    lengths=Lengths,
    kv_first=c_void_p,
    kv_last=c_void_p,
)
MergeStates = _struct(
    "merge_states",
    dtype=c_int32,
    num_parts=c_int32,
    num_rows=c_int64,
    head_dim=c_int32,
    o_parts=c_void_p,
    lse_parts=c_void_p,
    o=c_void_p,
    lse=c_void_p,
    part_rows=c_int64,
)

FmhaProblem = _struct(
    "fmha_problem",
    dtype=c_int32,
    num_heads=c_int32,
    head_dim=c_int32,
    sm_scale=c_float,
    causal=c_bool,
    p_dropout=c_float,
    seed=c_uint64,
    batch_size=c_int32,
    cu_seqlens=c_void_p,
)
FmhaFwdTensors = _struct("fmha_fwd_tensors", qkv=c_void_p, o=c_void_p, lse=c_void_p, probs=c_void_p)
FmhaBwdTensors = _struct(
    "fmha_bwd_tensors", qkv=c_void_p, o=c_void_p, lse=c_void_p, d_o=c_void_p, d_qkv=c_void_p
)

GroupedGemmProblem = _struct(
    "grouped_gemm_problem",
    dtype=c_int32,
    out_dtype=c_int32,
    m=c_int32,
    n=c_int32,
    k=c_int32,
    num_segments=c_int32,
    num_weights=c_int32,
    w_is_kn=c_bool,
    fast_accum=c_bool,
    x_scaling=c_int32,
    w_scaling=c_int32,
    expected_indptr=c_void_p,
)
GroupedGemmTensors = _struct(
    "grouped_gemm_tensors",
    x=c_void_p,
    w=c_void_p,
    seg_indptr=c_void_p,
    weight_indices=c_void_p,
    x_scale=c_void_p,
    w_scale=c_void_p,
    y=c_void_p,
)
MoeProblem = _struct(
    "moe_problem",
    dtype=c_int32,
    num_tokens=c_int32,
    top_k=c_int32,
    num_experts=c_int32,
    hidden_size=c_int32,
    intermediate_size=c_int32,
    weight_format=c_int32,
    scale_dtype=c_int32,
    bias_dtype=c_int32,
    activation_alpha=c_float,
    activation_limit=c_float,
    activation_offset=c_float,
    expert_offset=c_int32,
    gate_interleaved=c_bool,
    quantize_activations=c_bool,
    reserved=c_uint8 * 2,
)
MoeTensors = _struct(
    "moe_tensors",
    x=c_void_p,
    topk_ids=c_void_p,
    topk_weights=c_void_p,
    w_gate_up=c_void_p,
    w_down=c_void_p,
    y=c_void_p,
    w_gate_up_scale=c_void_p,
    w_down_scale=c_void_p,
    b_gate_up=c_void_p,
    b_down=c_void_p,
)

GatedDeltaProblem = _struct(
    "gated_delta_problem",
    dtype=c_int32,
    num_k_heads=c_int32,
    num_v_heads=c_int32,
    head_dim_k=c_int32,
    head_dim_v=c_int32,
    decay_lower_bound=c_float,
    batch=PagedBatch,
    bounds=Bounds,
    decay_per_channel=c_bool,
    reserved=c_uint8 * 7,
)
Strided = _struct("strided", data=c_void_p, stride=c_int64)
DeltaSlots = _struct("delta_slots", state=Strided, conv_state=Strided, num_slots=c_int64, indices=c_void_p)
DeltaPages = _struct(
    "delta_pages",
    state=Strided,
    conv_state=Strided,
    log_qkv=Strided,
    log_k=Strided,
    log_u=Strided,
    log_g=Strided,
    num_pages=c_int64,
)
GatedDeltaTensors = _struct(
    "gated_delta_tensors",
    mixed_qkv=Strided,
    a=Strided,
    b=Strided,
    conv_weight=c_void_p,
    a_log=c_void_p,
    dt_bias=c_void_p,
    o=Rows,
    initial=DeltaSlots,
    final=DeltaSlots,
    pages=DeltaPages,
    kv_indices=c_void_p,
    lengths=Lengths,
)

KvAppend = _struct(
    "kv_append",
    dtype=c_int32,
    kv_dtype=c_int32,
    num_tokens=c_int32,
    num_heads=c_int32,
    k_dim=c_int32,
    v_dim=c_int32,
    page_size=c_int32,
    k_scale=c_float,
    v_scale=c_float,
    slots=c_void_p,
    k=Rows,
    v=Rows,
    k_pool=Pool,
    v_pool=Pool,
)
QkvSplit = _struct(
    "qkv_split",
    dtype=c_int32,
    num_tokens=c_int64,
    q_width=c_int64,
    k_width=c_int64,
    v_width=c_int64,
    mixed_qkv=c_void_p,
    token_stride=c_int64,
    column_stride=c_int64,
    q=c_void_p,
    k=c_void_p,
    v=c_void_p,
)


def library_path() -> str:
    """$ATTND_LIBRARY, else the wheel's own, else that of the attnd on PATH, else the system's."""
    if chosen := os.environ.get("ATTND_LIBRARY") or bundled(SONAME):
        return chosen
    if program := shutil.which("attnd"):
        folder = Path(program).resolve().parent
        for pattern in (f"{folder.name}/{SONAME}", f"lib*/{SONAME}", f"lib/*-linux-*/{SONAME}"):
            if found := sorted(folder.parent.glob(pattern)):
                return str(found[0])
    return SONAME


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(library_path())
    except OSError as error:
        raise OSError(
            f"cannot load attnd's kernels ({error}); install attnd, or set ATTND_LIBRARY to its {SONAME}"
        ) from error
    loaded.attnd_last_error.restype = loaded.attnd_device_family.restype = c_char_p
    loaded.attnd_plan_configure_sized.restype = None
    loaded.attnd_plan_info.restype = ctypes.POINTER(PlanInfo)
    return loaded


def call(function: str, *arguments: Any) -> None:
    """Calls attnd_<function>, passing each struct by address and size, and raises if it fails."""
    passed: list[Any] = []
    for value in arguments:
        passed += (
            [ctypes.byref(value), c_size_t(ctypes.sizeof(value))] if isinstance(value, Struct) else [value]
        )
    if status := getattr(library(), f"attnd_{function}" + "_sized" * (len(passed) > len(arguments)))(*passed):
        raise error(status)


def error(status: int) -> Exception:
    """For this thread's latest failure."""
    kinds: dict[int, type[Exception]] = {
        STATUS_INVALID_ARGUMENT: ValueError,
        STATUS_OUT_OF_MEMORY: MemoryError,
    }
    return kinds.get(status, RuntimeError)(library().attnd_last_error().decode(errors="replace"))


@functools.cache
def sized_function(name: str, *after: type) -> Any:
    """attnd_<name>_sized, taking plain integers: a handle, a struct's address and size, and the rest."""
    return ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_size_t, *after)((f"attnd_{name}_sized", library()))


def offset_of(struct: Any, path: str) -> int:
    """Of a field such as "lengths.kv_lens"."""
    name, _, rest = path.partition(".")
    inner = offset_of(dict(struct._fields_)[name], rest) if rest else 0
    return int(getattr(struct, name).offset) + inner
