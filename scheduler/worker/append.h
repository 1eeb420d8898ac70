/* Writes a batch's new KV rows into its cache, after copying the shared pages that they touch. */
#pragma once

#include "scheduler/batch.h"

typedef enum {
    APPEND_NOTHING,
    /* A few rows that need no conversion go straight from the requests to their pages, in the
     * launch that gathers the other operands. */
    APPEND_BY_COPY,
    /* The rows are gathered like any operand, and attnd_kv_append puts them in their slots. */
    APPEND_BY_KERNEL,
    /* The op's own kernel writes checkpoints, so its job must run to the end. */
    APPEND_BY_OP,
} append_method_t;

append_method_t append_method(const batch_t *batch);

/* For APPEND_BY_KERNEL: stages the slot in the cache of each new row. */
attnd_status_t append_stage_slots(batch_t *batch);

/* Copies may be left for the caller's next transfer_launch. */
attnd_status_t append_rows(const batch_t *batch, append_method_t method);
