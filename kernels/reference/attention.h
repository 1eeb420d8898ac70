/* Grouped-query attention for one query row, as its definition reads, in double precision. */
#pragma once

#include "core/util.h"
#include <attnd/attention.h>

BEGIN_C

enum { REFERENCE_MAX_HEAD_DIM = ATTND_MAX_HEAD_DIM };

/* Writes key number `key` of the row's sequence and KV head to `k`, and its value to `v`. It is
 * asked only for keys that the row sees. */
typedef void (*reference_key_t)(const void *context, int32_t key, float *k, float *v);

typedef struct {
    const float *q;
    int32_t position; /* row + kv_len - q_len */
    int32_t kv_len;
    const float *sink; /* or NULL */
    reference_key_t read_key;
    const void *context;
    const int32_t *kv_first, *kv_last; /* the row's own, or NULL */
} reference_query_t;

/* Writes head_dim_v values to `o` and returns the lse. `attention` may leave out its defaults. */
double reference_attention(const attnd_attention_t *attention, const reference_query_t *query,
                           double *o);

END_C
