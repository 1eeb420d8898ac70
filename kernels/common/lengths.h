/* Reading a batch's lengths, which are in host memory for a planner and in device memory for a
 * planning kernel. */
#pragma once

#include "core/util.h"
#include <attnd/attention.h>

enum { ATTENTION_MAX_KEYS = 1 << 30 };

HOST_DEVICE bool lengths_on_device(attnd_bounds_t bounds) {
    return bounds.max_rows > 0;
}

/* The rows of q, o and lse. */
static inline int64_t lengths_num_rows(attnd_bounds_t bounds, const int32_t *qo_indptr,
                                       int32_t batch_size) {
    return lengths_on_device(bounds) ? bounds.max_rows : qo_indptr[batch_size];
}

static inline attnd_lengths_t lengths_of_batch(const attnd_paged_batch_t *batch) {
    attnd_lengths_t lengths = {batch->qo_indptr, batch->kv_starts, batch->kv_lens, 0};
    return lengths;
}

/* Those that plan_table_add_lengths has put at the start of a table. */
static inline attnd_lengths_t lengths_in_table(const void *table, int32_t batch_size) {
    const int32_t *qo_indptr = (const int32_t *)table, *kv_starts = qo_indptr + batch_size + 1;
    attnd_lengths_t lengths = {qo_indptr, kv_starts, kv_starts + batch_size, 0};
    return lengths;
}

HOST_DEVICE int32_t lengths_q_len(const attnd_lengths_t *lengths, int32_t b) {
    return lengths->qo_indptr[b + 1] - lengths->qo_indptr[b];
}

/* The sequence of a query row that is no padding. */
HOST_DEVICE int32_t lengths_sequence_of(const attnd_lengths_t *lengths, int32_t batch_size,
                                        int64_t row) {
    int32_t b = 0;
    for (int32_t left = batch_size; left > 1; left -= left / 2)
        b += lengths->qo_indptr[b + left / 2] <= row ? left / 2 : 0;
    return b;
}

/* How many of its first keys a query row of paged sequence b sees. This may be negative. */
HOST_DEVICE int32_t lengths_visible(const attnd_lengths_t *lengths, int32_t b, int64_t row,
                                    bool causal) {
    return lengths->kv_lens[b] - (causal ? (int32_t)(lengths->qo_indptr[b + 1] - 1 - row) : 0);
}

/* A place in kv_indices, or a row of dense KV. */
HOST_DEVICE int32_t lengths_kv_start(const attnd_lengths_t *lengths, int32_t b) {
    return lengths->kv_starts ? lengths->kv_starts[b] : (int32_t)(b * lengths->table_stride);
}

HOST_DEVICE int32_t lengths_kv_len(const attnd_lengths_t *lengths, int32_t b) {
    return lengths->kv_lens ? lengths->kv_lens[b]
                            : lengths->kv_starts[b + 1] - lengths->kv_starts[b];
}
