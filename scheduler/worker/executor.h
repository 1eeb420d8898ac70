/* Runs batches on one stream: plan, copy in, append, compute, copy out. One thread at a time. */
#pragma once

#include "scheduler/batch.h"
#include "scheduler/worker/tables.h"

typedef struct executor {
    /* Set before executor_init. */
    store_t *store;
    void (*between_slices)(struct executor *executor);

    transfer_t transfer;
    tables_t tables;
    block_t workspace; /* a batch that needs more borrows a block instead */
    attnd_plan_t *plan;
    arena_t scratch;
} executor_t;

/* `executor_destroy` accepts what a failed `executor_init` leaves, and all zeros. */
attnd_status_t executor_init(executor_t *executor, int index, bool is_urgent,
                             size_t workspace_bytes);
void executor_destroy(executor_t *executor);

/* Leaves each job's results in it. Nothing is left running on the stream. */
void executor_run(executor_t *executor, job_t **jobs, int num_jobs, int32_t slice_us);
