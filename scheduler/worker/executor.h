/* Runs batches on one stream: plan, copy in, append, compute, copy out. One thread at a time.
 *
 * A long job runs in slices. After a quantum of them it pauses, keeping its plan and its device
 * memory, so that the jobs behind it get the worker too. */
#pragma once

#include "scheduler/batch.h"
#include "scheduler/worker/tables.h"

enum { SLICE_US = 1000 };

typedef struct executor {
    /* Set before executor_init. */
    store_t *store;
    int64_t quantum_ns;
    void (*between_slices)(struct executor *executor);

    transfer_t transfer;
    tables_t tables;
    block_t workspace; /* a batch that needs more borrows a block instead */
    struct run *workspace_holder;
    struct run *spare; /* so that a batch allocates no host memory */
    int num_paused;
} executor_t;

/* `executor_destroy` accepts what a failed `executor_init` leaves, and all zeros. */
attnd_status_t executor_init(executor_t *executor, int index, bool is_urgent,
                             size_t workspace_bytes);
void executor_destroy(executor_t *executor);

/* Starts the jobs, or continues one that was paused. Leaves in each its results, `is_paused` or
 * `must_wait`. Nothing is left running on the stream. */
void executor_run(executor_t *executor, job_t **jobs, int num_jobs);
