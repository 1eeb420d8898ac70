/* The jobs that share a launch, as their op sees them on a worker's thread. */
#pragma once

#include "scheduler/job.h"

#include <attnd/attnd.h>

enum { MAX_BATCH_JOBS = 1024 };

/* A range of a batch's device memory. */
typedef struct {
    bool is_used;
    size_t offset, bytes;
    const void *contents; /* host memory to fill it from, or NULL */
} section_t;

/* Each operand slot has a section, and these follow. */
enum {
    SECTION_TABLE = MAX_OPERANDS,
    SECTION_PAGE_LISTS,
    SECTION_SLOTS,
    SECTION_WORKSPACE,
    NUM_SECTIONS
};

struct batch {
    job_t **jobs;
    int num_jobs;
    const attnd_device_t *device;
    int32_t num_slices; /* in `run` */
    attnd_plan_t *plan; /* configured; an op with no plan leaves it alone */
    const char *kernel; /* the plan's, unless the op names one; static storage */

    /* For jobs on a cache: all their sequences in order, and the layer's memory. */
    attnd_paged_batch_t paged;
    attnd_pool_t pools[MAX_PARTS];
    float scales[KV_PARTS];
    int64_t num_pages;
    const int32_t *kv_indices;

    /* In `run`: each slot's device address, 16-byte aligned; NULL if the jobs have none. */
    void *data[NUM_SECTIONS];

    /* The executor's. */
    store_t *store;
    transfer_t *transfer;
    arena_t *scratch;
    section_t sections[NUM_SECTIONS];
};

/* In `plan`. Host memory that lasts until the batch ends; NULL when memory is short. */
static inline void *batch_scratch(batch_t *batch, size_t bytes) {
    return arena_alloc(batch->scratch, bytes ? bytes : 1);
}

/* In `plan`. The same, but its contents are on the device as data[slot] by the time of `run`. The
 * slot is one of PLACE_NONE (joined indices, say), or an output of just these bytes. */
static inline void *batch_stage(batch_t *batch, int slot, size_t bytes) {
    void *contents = batch_scratch(batch, bytes);
    batch->sections[slot] = (section_t){.is_used = true, .bytes = bytes, .contents = contents};
    return contents;
}

/* In `run`, for an op that `slices_by_rows`: how many of `total` rows this launch covers, and the
 * first of them, which is a multiple of 16. */
static inline int64_t batch_slice_rows(const batch_t *batch, const attnd_launch_t *launch,
                                       int64_t total, int64_t *first) {
    int64_t each = round_up(ceil_div(total, batch->num_slices), 16);
    *first = min64(each * max64(launch->slice - 1, 0), total);
    return min64(each, total - *first);
}
