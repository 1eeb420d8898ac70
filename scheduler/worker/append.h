/* Writes a batch's new KV rows into its cache, after copying the shared pages that they touch. */
#pragma once

#include "scheduler/batch.h"
#include "scheduler/worker/copies.h"
#include "tensors/buffers.h"

typedef enum {
    APPEND_NOTHING,
    /* A few rows that need no conversion go straight from the requests to their pages, in the
     * launch that gathers the other operands. */
    APPEND_BY_COPY,
    /* The rows are gathered like any operand, and attnd_kv_append puts them in their slots. */
    APPEND_BY_KERNEL,
} append_method_t;

append_method_t append_method(const batch_t *batch, const buffers_t *buffers);

/* One slot for each new row. */
void append_list_slots(const batch_t *batch, int64_t *slots);

/* `slots` is that list on the device. Copies may be left for the caller's next copy_batch_launch.
 */
attnd_status_t append_rows(const batch_t *batch, append_method_t method, const int64_t *slots,
                           const buffers_t *buffers, copy_batch_t *copies);
