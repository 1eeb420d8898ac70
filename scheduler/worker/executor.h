/* Runs batches on one stream: plan, copy in, append, compute, copy out. One thread at a time. */
#pragma once

#include "core/arena.h"
#include "scheduler/batch.h"
#include "scheduler/worker/tables.h"
#include "tensors/buffers.h"

typedef struct {
    memory_t *memory;
    const buffers_t *buffers;
    int index;
    bool is_urgent;
    size_t workspace_bytes, table_bytes;
    /* Called before each slice of a long job but the first. */
    void (*between_slices)(void *context);
    void *context;
} executor_config_t;

typedef struct {
    executor_config_t config;
    copy_batch_t copies;
    tables_t tables;
    block_t workspace; /* a batch that needs more borrows a block instead */
    attnd_plan_t *plan;
    arena_t scratch;
} executor_t;

/* `executor_destroy` accepts what a failed `executor_init` leaves, and all zeros. */
attnd_status_t executor_init(executor_t *executor, const executor_config_t *config);
void executor_destroy(executor_t *executor);

/* Leaves each job's results in it. Nothing is left running on the stream. */
void executor_run(executor_t *executor, job_t **jobs, int num_jobs, int32_t slice_us);
