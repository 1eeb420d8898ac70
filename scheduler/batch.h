/* The jobs that share a launch, as their op sees them on a worker's thread. */
#pragma once

#include "scheduler/job.h"

#include <attnd/attnd.h>

enum { MAX_BATCH_JOBS = 1024 };

struct batch {
    job_t **jobs;
    int num_jobs;
    const attnd_device_t *device;
    attnd_plan_t *plan; /* configured; an op with no plan leaves it alone */
    const char *kernel; /* the plan's, unless the op names one; static storage */

    /* For jobs on a cache: all their sequences in order, and the layer's memory. */
    attnd_paged_batch_t paged;
    attnd_pool_t pools[NUM_PARTS];
    float scales[NUM_PARTS];
    int64_t num_pages;
    const int32_t *kv_indices;

    /* In `run`: each slot's device address, 16-byte aligned; NULL if the jobs have none. */
    void *data[MAX_OPERANDS];
};

/* In `plan`. Host memory that lasts until the batch ends; NULL when memory is short. */
void *batch_scratch(batch_t *batch, size_t bytes);

/* In `plan`. The same, but its contents are on the device as data[slot] by the time of `run`. The
 * slot is one of PLACE_NONE (joined indices, say), or an output of just these bytes. */
void *batch_stage(batch_t *batch, int slot, size_t bytes);
