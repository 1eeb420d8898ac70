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

HOST_DEVICE int32_t lengths_q_len(const attnd_lengths_t *lengths, int32_t b) {
    return lengths->qo_indptr[b + 1] - lengths->qo_indptr[b];
}

/* A place in kv_indices, or a row of dense KV. */
HOST_DEVICE int32_t lengths_kv_start(const attnd_lengths_t *lengths, int32_t b) {
    return lengths->kv_starts ? lengths->kv_starts[b] : (int32_t)(b * lengths->table_stride);
}

HOST_DEVICE int32_t lengths_kv_len(const attnd_lengths_t *lengths, int32_t b) {
    return lengths->kv_lens ? lengths->kv_lens[b]
                            : lengths->kv_starts[b + 1] - lengths->kv_starts[b];
}
