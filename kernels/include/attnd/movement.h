/* Ops that move values and compute nothing: appending KV, and splitting fused QKV. No plans. */
#ifndef ATTND_MOVEMENT_H
#define ATTND_MOVEMENT_H

#include <attnd/runtime.h>

/* Writes token t's rows to slot slots[t], which is page * page_size + position in the page; a
 * negative slot is skipped. For MLA, k is ckv and v is kpe, with one head. */
typedef struct attnd_kv_append {
    attnd_dtype_t dtype;    /* of the rows: FP16 or BF16 */
    attnd_dtype_t kv_dtype; /* of the pools: the same (default), or FP8_E4M3 */
    int32_t num_tokens, num_heads;
    int32_t k_dim, v_dim; /* multiples of 8; a v_dim of 0 writes k alone */
    int32_t page_size;
    float k_scale, v_scale; /* FP8 pools get value / scale, rounded and saturated; default 1 */
    const int64_t *slots;   /* device, [num_tokens] */
    attnd_rows_t k, v;
    attnd_pool_t k_pool, v_pool;
} attnd_kv_append_t;

ATTND_DIRECT_FUNCTION(attnd_kv_append, attnd_kv_append_t);

/* Splits [tokens, q_width + k_width + v_width] into three packed tensors, bit for bit. The input
 * may have any strides, and pointers need only their element's alignment. */
typedef struct attnd_qkv_split {
    attnd_dtype_t dtype; /* FP16, BF16 or FP32 */
    int64_t num_tokens;
    int64_t q_width, k_width, v_width;
    const void *mixed_qkv;
    int64_t token_stride, column_stride; /* default: the total width, and 1 */
    void *q, *k, *v;
} attnd_qkv_split_t;

ATTND_DIRECT_FUNCTION(attnd_qkv_split, attnd_qkv_split_t);

#endif
