/* A job: one checked request, as the scheduler sees it. The submitter zeroes it, fills in the top
 * half, and keeps it and all that it points to (holding its cache, tensors and regions) until
 * `done`.
 *
 * A job has exactly one of three bodies:
 *   apply  bookkeeping on the loop thread, in order on its sequences (fork, truncate, delete...)
 *   task   blocking work on the task thread (allocate, upload, download, open a region...)
 *   op     inference on a worker, perhaps in one launch with other jobs
 *
 * An apply that kv_may_change refuses is called again once the saved state is gone. A long task
 * does a slice of its work and sets `is_paused`; it is called again after the tasks that wait. */
#pragma once

#include "core/arena.h"
#include "kvcache/pages/access.h"
#include "kvcache/store.h"

typedef struct job job_t;
typedef struct batch batch_t;

enum { MAX_OPERANDS = 22 };

typedef enum {
    PLACE_NONE,   /* absent, or an index tensor that only the op's host code reads */
    PLACE_HOST,   /* `host`, at any alignment; fastest inside a buffer of tensors/buffers.h */
    PLACE_TENSOR, /* `tensor` from `offset` on; an output only if no other job has it */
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
    const int32_t *indices; /* an index tensor's host copy, for the op to join and stage */
    int64_t num_indices;
} operand_t;

/* How an op computes a batch (see batch.h). Both run on a worker, and either may be NULL. */
typedef struct {
    /* Calls attnd_<op>_plan on batch->plan, and stages index tensors. Nothing has been written yet,
     * so a failure is harmless; a batch that fails here is tried again one job at a time. */
    attnd_status_t (*plan)(batch_t *batch);
    /* Calls attnd_<op>_run; once for each slice. New KV rows are in the cache by then. */
    attnd_status_t (*run)(batch_t *batch, const attnd_launch_t *launch);
    /* Set by an op whose library call has no plan. It then uses batch_slice_rows. */
    bool slices_by_rows;
} op_runner_t;

/* A job's place in one sequence's queue. */
typedef struct queue_node {
    job_t *job;
    struct queue_node *ahead, *behind;
} queue_node_t;

typedef enum {
    LANE_QUICK, /* short jobs, merged, on high-priority streams */
    LANE_BULK,  /* long jobs, one at a time, in slices */
    LANE_TASK,
    LANE_DISK,
    LANE_APPLY,
    /* These wait for the loop, which handles one group of entries in each iteration. */
    LANE_JOIN,    /* a huge job, and later ones on its cache, joining their queues */
    LANE_RESERVE, /* a huge job taking its pages */
    LANE_SAVED,   /* changes that wait for the saved state to be removed */
    LANE_PAGES,   /* jobs that wait for dirty pages to be copied to host memory */
    NUM_LANES,
} lane_t;

struct job {
    /* Loop thread, from sched_poll, exactly once after a successful sched_submit. */
    void (*done)(job_t *job);
    void *context; /* the submitter's */

    attnd_status_t (*apply)(job_t *job);
    attnd_status_t (*task)(job_t *job, transfer_t *transfer);
    const op_runner_t *op;
    bool waits_for_disk; /* such tasks have a thread of their own */

    /* The sequences that an apply or an op touches, if any. An apply needs only the entries' ids
     * and `writes`. Repeated ids are refused. */
    cache_t *cache;
    kv_access_t access;
    queue_node_t *queue_nodes; /* one for each entry */

    operand_t operands[MAX_OPERANDS];
    int new_rows[KV_PARTS]; /* the slots of an op's new KV rows, if access.writes */
    attnd_dtype_t new_rows_dtype;

    /* For the op: the sizes of the job's axes, and its types, head counts and parameters. Jobs that
     * `may_merge` share a launch if they have the same op, cache, layer, slots and settings. */
    const int32_t *sizes;
    const void *settings;
    size_t settings_bytes;
    bool may_merge;
    bool batch_invariant;

    /* The work, roughly: a fixed part, and a part for each pair of query row and cached token. */
    double flops, flops_per_pair;
    bool is_causal;
    int64_t timeout_us; /* refused if not started by then; 0 for no limit */
    int64_t spent_ns;   /* of that time, before the job was submitted */

    /* ---- Results. Sequences that caused a failure have `at_fault` set in their entries. ---- */

    attnd_status_t status;
    char message[ERROR_MESSAGE_BYTES];
    struct kv_shortage shortage; /* with ATTND_OUT_OF_PAGES */
    bool
        took_effect; /* an op wrote its rows, or an apply did part of its work, even if it failed */
    const char *kernel;
    int32_t batch_requests; /* 0 if it never ran */
    bool leads_batch;       /* true in one job of each launch */
    int worker;
    /* A job waits from `arrived`, is planned and copied in from `started`, runs from `launched`
     * and is copied out from `computed`. Small copies count as part of the launch. */
    int64_t arrived_ns, started_ns, launched_ns, computed_ns, finished_ns;

    /* ---- The scheduler's own ---- */

    enum { JOB_NEW, JOB_BLOCKED, JOB_READY, JOB_RUNNING, JOB_ENDING, JOB_FINISHED } state;
    lane_t lane;
    atomic_bool is_cancelled;
    /* Left by a worker: the job has slices to go, or could not start for want of the memory that
     * paused jobs hold. */
    bool is_paused, must_wait;
    struct run *run; /* a paused op's progress */
    int32_t num_joined, queues_to_wait;
    int64_t queued_ns, cost_ns;
    size_t joined_bytes;
    link_t link, waiting_link;
};

#define JOB_BYTES_PER_SEQUENCE (sizeof(kv_entry_t) + sizeof(queue_node_t))

/* Gives the job `count` zeroed entries on `cache`, for the caller to fill in. */
attnd_status_t job_add_sequences(job_t *job, cache_t *cache, int32_t count, arena_t *arena);

/* Records a failure, with the thread's message, unless the job has one already. */
void job_fail(job_t *job, attnd_status_t status);

/* Fails if the job has been cancelled. Any thread. */
attnd_status_t job_check_cancelled(const job_t *job);

/* At most how many pairs of query and key a sequence has, given access.window. A window limits
 * only the keys before a query, so without `is_causal` it also reads those of the later rows. */
static inline double job_count_pairs(const job_t *job, int64_t rows, int64_t length) {
    int64_t keys = job->access.window ? job->access.window + (job->is_causal ? 0 : rows) : length;
    return (double)rows * (double)min64(keys, length);
}

/* For an apply on one sequence, or a fork's source and target: marks the one that `status` is about
 * as at fault, and returns `status`. */
attnd_status_t job_blame(job_t *job, attnd_status_t status);

static inline bool lane_runs_tasks(lane_t lane) {
    return lane == LANE_TASK || lane == LANE_DISK;
}
