"""Ops that move values and compute nothing. They need no plan, and can be captured as they are."""

import torch
from torch import Tensor

from . import _abi
from ._arguments import ArgumentCache, Arguments, Integers, dtype_code, scale, shape_of
from ._compile import torch_op
from ._plan import launch

_APPENDS = ArgumentCache(
    _abi.KvAppend, {"k": "k", "v": "v", "k_cache": "k_pool", "v_cache": "v_pool", "slots": "slots"}
)


def _describe_append(
    a: Arguments,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Integers,
    k_scale: float | None,
    v_scale: float | None,
) -> _abi.Struct:
    tokens, *heads, k_dim = shape_of("k", k, [None] * (2 if k.dim() == 2 else 3))
    pages, page_size, *_ = shape_of("k_cache", k_cache, [None, None, *heads, k_dim])
    if (v is None) != (v_cache is None):
        raise ValueError("only one of v and v_cache is None; give both or neither")
    append = _abi.KvAppend(
        dtype=dtype_code("k", k.dtype),
        kv_dtype=dtype_code("k_cache", k_cache.dtype),
        num_tokens=tokens,
        num_heads=heads[0] if heads else 1,
        k_dim=k_dim,
        page_size=page_size,
        k_scale=scale("k_scale", k_scale),
        v_scale=scale("v_scale", v_scale),
        slots=a.indices("slots", slots, [tokens], range(-1, pages * page_size), dtype=torch.int64),
        k=a.rows("k", k, k.dtype, *k.shape),
        k_pool=a.pool("k_cache", k_cache, k_cache.dtype, *k_cache.shape),
    )
    if v is not None and v_cache is not None:
        append.v_dim = v_dim = shape_of("v", v, [tokens, *heads, None])[-1]
        append.v = a.rows("v", v, k.dtype, *v.shape)
        append.v_pool = a.pool("v_cache", v_cache, k_cache.dtype, pages, page_size, *heads, v_dim)
    return append


@torch_op("kv_append", mutates=["k_cache", "v_cache"])
def kv_append(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Integers,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> None:
    """Writes token t's rows to slots[t], which is page * page_size + position in the page, or -1 to skip.

    Rows are [tokens, heads, dim] and caches [pages, page_size, heads, dim]. For MLA, k is ckv and v is
    kpe or None, and neither they nor the caches have the heads' dimension. FP8 caches get value / scale.
    """
    device = k.device
    words, _copies = _APPENDS.pack(
        _describe_append, device, (k, v, k_cache, v_cache, slots), (k_scale, v_scale)
    )
    launch("kv_append", device, words, "auto")  # every GPU family has the same kernel


def _new_qkv(mixed_qkv: Tensor, **sizes: int) -> tuple[Tensor, ...]:
    return tuple(
        mixed_qkv.new_empty(1, mixed_qkv.shape[0], sizes[f"num_{x}_heads"], sizes[f"head_{x}"]) for x in "qkv"
    )


@torch_op("qkv_split", _new_qkv)
def qkv_split(
    mixed_qkv: Tensor,
    *,
    num_q_heads: int,
    num_k_heads: int,
    num_v_heads: int,
    head_q: int,
    head_k: int,
    head_v: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [tokens, width], of any strides, into contiguous q, k and v of [1, tokens, heads, dim]."""
    shapes = (num_q_heads, head_q), (num_k_heads, head_k), (num_v_heads, head_v)
    if any(size < 0 for shape in shapes for size in shape):
        raise ValueError(f"the heads and sizes of q, k and v are {shapes}; none may be negative")
    widths = [heads * dim for heads, dim in shapes]
    a, dtype = Arguments(mixed_qkv.device), mixed_qkv.dtype
    token_stride, column_stride = a.strides("mixed_qkv", mixed_qkv, dtype, [None, sum(widths)])
    q, k, v = (a.new(None, dtype, 1, len(mixed_qkv), *shape) for shape in shapes)
    launch(
        "qkv_split",
        a.device,
        _abi.QkvSplit(
            dtype=dtype_code("mixed_qkv", dtype),
            num_tokens=len(mixed_qkv),
            q_width=widths[0],
            k_width=widths[1],
            v_width=widths[2],
            mixed_qkv=mixed_qkv.data_ptr(),
            token_stride=token_stride,
            column_stride=column_stride,
            q=q.data_ptr(),
            k=k.data_ptr(),
            v=v.data_ptr(),
        ),
    )
    return q, k, v
