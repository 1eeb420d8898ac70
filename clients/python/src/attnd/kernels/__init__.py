"""attnd's kernels in this process, on PyTorch tensors and the current stream.

Each op is a function, which plans and runs. Ops that have a plan are also a class, whose `plan` does
the host's work once and whose `run` only launches, so it can be repeated or captured in a CUDA graph.

A bad argument raises ValueError. Indices in host memory are checked; those on a GPU are trusted.
"""

from ._abi import library_path
from ._attention import (
    PagedAttentionPlan,
    PrefillPlan,
    State,
    merge_states,
    paged_attention,
    prefill,
)
from ._batch import Bounds, Lengths, PagedBatch
from ._delta import DeltaResult, GatedDeltaPlan, PagedGatedDeltaPlan, gated_delta
from ._fmha import FmhaPlan, fmha
from ._gemm import GroupedGemmPlan, grouped_gemm
from ._index import MlaIndexPlan, Selection, mla_index
from ._mla import MlaPlan, mla
from ._moe import MoePlan, moe
from ._movement import kv_append, qkv_split
from ._plan import family
from ._profile import profile_trace

__all__ = [
    "Bounds",
    "DeltaResult",
    "FmhaPlan",
    "GatedDeltaPlan",
    "GroupedGemmPlan",
    "Lengths",
    "MlaIndexPlan",
    "MlaPlan",
    "MoePlan",
    "PagedAttentionPlan",
    "PagedBatch",
    "PagedGatedDeltaPlan",
    "PrefillPlan",
    "Selection",
    "State",
    "family",
    "fmha",
    "gated_delta",
    "grouped_gemm",
    "kv_append",
    "library_path",
    "merge_states",
    "mla",
    "mla_index",
    "moe",
    "paged_attention",
    "prefill",
    "profile_trace",
    "qkv_split",
]
