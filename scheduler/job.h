/* A job: one checked request, as the scheduler sees it. The submitter zeroes it, fills in the top
 * half, and keeps it and all that it points to (holding its cache, tensors and regions) until
 * `done`.
 *
 * A job has exactly one of three bodies:
 *   apply  bookkeeping on the loop thread, in its turn on its sequences (fork, truncate, delete...)
 *   chore  blocking work on the chore thread (allocate, upload, download, open a region...)
 *   op     inference on a worker, perhaps in one launch with other jobs */
#pragma once

#include "kvcache/access.h"
#include "scheduler/cache.h"
#include "tensors/region.h"
#include "tensors/tensor.h"

typedef struct job job_t;
typedef struct batch batch_t;

enum { MAX_OPERANDS = 16 };

typedef enum {
    PLACE_NONE,   /* absent, or an index tensor that only the op's host code reads */
    PLACE_HOST,   /* `host`, at any alignment; fastest inside a buffer of tensors/buffers.h */
    PLACE_TENSOR, /* an input: `tensor` */
    PLACE_REGION, /* `region` from `offset` on */
    PLACE_KEEP,   /* an output that becomes the resident tensor `keep_name`, of `keep_type` */
    PLACE_DEVICE, /* an output that the kernel must write and nobody wants */
} place_t;

typedef struct {
    place_t place;
    bool is_output;
    /* A launch of several jobs joins their operands of a slot end to end, in job order, unless the
     * operand is shared: then the jobs must have the same tensor, or the same few host bytes. */
    bool is_shared;
    size_t bytes;
    void *host;
    tensor_t *tensor;
    region_t *region;
    size_t offset;
    const char *keep_name;
    const tensor_type_t *keep_type;
} operand_t;

/* How an op computes a batch (see batch.h). Both run on a worker, and either may be NULL. */
typedef struct {
    /* Calls attnd_<op>_plan on batch->plan, and stages index tensors. Nothing has been written yet,
     * so a failure is harmless; a batch that fails here is tried again one job at a time. */
    attnd_status_t (*plan)(batch_t *batch);
    /* Calls attnd_<op>_run; once for each slice. New KV rows are in the cache by then. */
    attnd_status_t (*run)(batch_t *batch, const attnd_launch_t *launch);
} op_runner_t;

/* A job's place in one sequence's queue. */
typedef struct turn {
    job_t *job;
    struct turn *ahead, *behind;
} turn_t;

struct job {
    /* Loop thread, from sched_poll, exactly once after a successful sched_submit. */
    void (*done)(job_t *job);

    attnd_status_t (*apply)(job_t *job);
    attnd_status_t (*chore)(job_t *job, transfer_t *transfer);
    const op_runner_t *op;

    /* The sequences that an apply or an op touches, if any. An apply needs only the entries' ids
     * and `writes`. Repeated ids are refused. */
    cache_t *cache;
    kv_access_t access;
    turn_t *turns; /* room for one for each entry */

    operand_t operands[MAX_OPERANDS];
    int new_rows[NUM_PARTS]; /* the slots of an op's new KV rows, if access.writes */
    attnd_dtype_t new_rows_dtype;

    /* Jobs may share a launch if they have the same op, cache, layer, operand slots and key: bytes
     * that hold whatever else must agree (types, head counts, parameters). NULL runs alone. */
    const void *key;
    size_t key_bytes;
    bool batch_invariant;

    /* The work, roughly: a fixed part, and a part for each pair of query row and cached token. */
    double flops, flops_per_pair;
    int64_t timeout_us; /* refused if not started by then; 0 for no limit */
    int64_t spent_ns;   /* of that time, before the job was submitted */

    /* ---- Results, for `done`. Where sequences are the cause, their entries are `at_fault`. ----
     */

    attnd_status_t status;
    char message[ERROR_MESSAGE_BYTES];
    const char *kernel;
    int32_t batch_requests; /* 0 if it never ran */
    bool leads_batch;       /* true in one job of each launch */
    int worker;
    /* Queued from `arrived`; planned and copied in from `started`; on the device from `launched`;
     * copied out from `computed`. Small copies ride with the launch. */
    int64_t arrived_ns, started_ns, launched_ns, computed_ns, finished_ns;

    /* ---- The scheduler's own ---- */

    enum { JOB_NEW, JOB_BLOCKED, JOB_READY, JOB_RUNNING, JOB_FINISHED } state;
    int lane;
    bool took_effect; /* its rows may have been written, so it commits even if it failed later */
    int32_t turns_to_wait;
    int64_t cost_ns;
    size_t joined_bytes;
    link_t link, waiting_link;
};
