/* A job's states:  BLOCKED (behind others on its sequences) -> READY (in a lane) -> RUNNING (pages
 * reserved; on a worker, or paused in its lane between slices) -> ENDING (committing or aborting,
 * and leaving its queues) -> FINISHED (waiting for its `done`). */
#include "scheduler/scheduler.h"

#include "core/alloc.h"
#include "kvcache/expiry.h"
#include "scheduler/policy.h"
#include "scheduler/queues.h"
#include "scheduler/worker/worker.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

#define NEVER INT64_MAX
#define RETRY_EXPIRY_NS ((int64_t)1000000000)
#define TRIM_AFTER_IDLE_NS ((int64_t)5000000000)

struct sched {
    sched_config_t config;
    store_t store;
    worker_pool_t pool;
    policy_t policy;
    int num_workers;                   /* that run ops */
    int num_threads;                   /* those, the task worker, and any disk worker */
    worker_t workers[MAX_WORKERS + 2]; /* the quick ones first */

    list_t waiting; /* BLOCKED and READY, by waiting_link */
    list_t ready[NUM_LANES];
    list_t ending, finished;
    size_t num_running;
    job_t removal; /* of the saved state; JOB_NEW unless it is under way */

    int64_t now_ns;
    int64_t deadline_ns, expiry_ns, trim_ns; /* nothing of each kind is due before these */
    char fault[ERROR_MESSAGE_BYTES];
};

static void read_clock(sched_t *sched) {
    const sched_config_t *config = &sched->config;
    sched->now_ns = config->clock_ns ? config->clock_ns(config->context) : now_ns();
}

/* ---- Starting and stopping ---- */

static attnd_status_t start(sched_t *sched) {
    worker_pool_t *pool = &sched->pool;
    const attnd_device_t *device = sched->store.device = sched->config.device;
    /* Two quick workers keep a GPU busy: one plans and copies while the other's kernel runs. */
    int count = sched->config.num_workers ? sched->config.num_workers
                : device_is_gpu(device)   ? 3
                                          : 2;
    assert(count >= 1 && count <= MAX_WORKERS);
    sched->num_workers = count;
    sched->num_threads = count + 1 + sched->config.has_disk_worker;
    TRY(memory_create(device, sched->config.memory_limit_bytes, &sched->store.memory));
    TRY(buffers_create(device, &sched->store.buffers));

    size_t share = memory_limit(sched->store.memory) / 8 / (size_t)count;
    pool->workspace_bytes = (size_t)min64((int64_t)share, 256 * MIB) / 256 * 256;
    sched->policy = policy_for(device, pool->workspace_bytes);
    for (int i = 0; i < sched->num_threads; i++) {
        lane_t lane = i > count                 ? LANE_DISK
                      : i == count              ? LANE_TASK
                      : i == count - 1 && i > 0 ? LANE_BULK
                                                : LANE_QUICK;
        TRY(worker_start(&sched->workers[i], pool, i, lane));
    }
    return ATTND_OK;
}

attnd_status_t sched_create(const sched_config_t *config, sched_t **result) {
    sched_t *sched = mem_zalloc(1, sizeof *sched);
    if (!sched)
        return ATTND_OUT_OF_MEMORY;
    sched->config = *config;
    sched->pool = (worker_pool_t){&sched->store, config->poll_us, config->is_simulated,
                                  config->wake, .context = config->context};
    sched->store.page_tables.limit_bytes =
        config->sequence_memory_bytes ? config->sequence_memory_bytes : SIZE_MAX;
    sched->deadline_ns = sched->trim_ns = NEVER;
    attnd_status_t status = start(sched);
    if (status == ATTND_OK)
        *result = sched;
    else
        sched_destroy(sched);
    return status;
}

void sched_destroy(sched_t *sched) {
    if (!sched)
        return;
    assert(!sched_load(sched).waiting && !sched_load(sched).running);
    for (int i = 0; i < sched->num_threads; i++)
        worker_stop(&sched->workers[i]);
    store_t *store = &sched->store;
    registry_destroy(&store->caches);
    registry_destroy(&store->tensors);
    registry_destroy(&store->regions);
    buffers_destroy(store->buffers);
    memory_destroy(store->memory);
    mem_free(sched);
}

store_t *sched_store(sched_t *sched) {
    return &sched->store;
}

sched_load_t sched_load(const sched_t *sched) {
    return (sched_load_t){sched->waiting.count,
                          sched->num_running + sched->ending.count + sched->finished.count,
                          sched->num_workers};
}

const char *sched_fault(const sched_t *sched) {
    return sched->fault[0] ? sched->fault : NULL;
}

/* ---- A job's changes of state ---- */

static void enter_lane(sched_t *sched, job_t *job, lane_t lane) {
    job->lane = lane;
    job->queued_ns = sched->now_ns;
    list_append(&sched->ready[lane], &job->link);
}

static void make_ready(sched_t *sched, job_t *job) {
    policy_place(&sched->policy, job);
    job->state = JOB_READY;
    enter_lane(sched, job, job->lane);
}

static void unblock(void *sched, job_t *job) {
    if (job->state == JOB_BLOCKED)
        make_ready(sched, job);
}

/* For a job that left the waiting ones, and turned out unable to start. */
static void wait_again(sched_t *sched, job_t *job, lane_t lane) {
    job->state = JOB_READY;
    list_append(&sched->waiting, &job->waiting_link);
    enter_lane(sched, job, lane);
}

/* Ends one group of the job's entries, and the job itself after the last. */
static void end_group(sched_t *sched, job_t *job) {
    if (job->cache && job->access.num_reserved > 0) {
        job->cache->kv.now_ns = sched->now_ns;
        (job->took_effect ? kv_commit : kv_abort)(&job->cache->kv, &job->access);
    }
    if (job->access.num_reserved == 0)
        queues_leave(job, unblock, sched);
    job->state = job->num_joined > 0 ? JOB_ENDING : JOB_FINISHED;
    job->finished_ns = sched->now_ns;
    list_append(job->state == JOB_ENDING ? &sched->ending : &sched->finished, &job->link);
    if (job->cache)
        sched->expiry_ns = min64(sched->expiry_ns, expiry_due_ns(job->cache, sched->now_ns));
}

static void finish(sched_t *sched, job_t *job, attnd_status_t status) {
    job_fail(job, status);
    if (status == ATTND_OUT_OF_PAGES && job->cache)
        job->shortage = job->cache->kv.shortage;
    job->state = JOB_ENDING;
    end_group(sched, job);
}

static void refuse_waiting(sched_t *sched, job_t *job, attnd_status_t status) {
    if (job->state == JOB_READY)
        list_remove(&sched->ready[job->lane], &job->link);
    if (job->state == JOB_READY && job->lane == LANE_JOIN)
        job->cache->num_joining--;
    list_remove(&sched->waiting, &job->waiting_link);
    job->started_ns = sched->now_ns;
    finish(sched, job, status);
}

static int64_t deadline_of(const job_t *job) {
    if (job->timeout_us <= 0)
        return NEVER;
    return job->arrived_ns - job->spent_ns + min64(job->timeout_us, NEVER / 4000) * 1000;
}

static attnd_status_t check_deadline(const sched_t *sched, const job_t *job) {
    if (sched->now_ns <= deadline_of(job))
        return ATTND_OK;
    return FAIL(ATTND_DEADLINE_EXCEEDED,
                "timeout is %" PRId64 " us, and the request had not started by then",
                job->timeout_us);
}

/* For a job just taken from its lane: the last chance to refuse it with no effect. */
static attnd_status_t admit(sched_t *sched, job_t *job) {
    list_remove(&sched->waiting, &job->waiting_link);
    job->started_ns = sched->now_ns;
    TRY(check_deadline(sched, job));
    if (!job->cache || job->task)
        return ATTND_OK;
    job->cache->kv.now_ns = sched->now_ns;
    bool needs_pages = job->op && job->access.num_reserved < job->access.num_entries;
    return needs_pages ? kv_reserve(&job->cache->kv, &job->access) : ATTND_OK;
}

/* ---- The saved state, which is removed off the loop before the first change ---- */

static attnd_status_t remove_saved_state(job_t *job, transfer_t *transfer) {
    (void)transfer;
    const sched_t *sched = job->context;
    return sched->config.remove_saved_state(sched->config.context);
}

static void after_removal(job_t *removal) {
    sched_t *sched = removal->context;
    list_t *changes = &sched->ready[LANE_SAVED];
    removal->state = JOB_NEW;
    sched->store.page_tables.is_saved = removal->status != ATTND_OK;
    sched->expiry_ns = sched->now_ns + (removal->status == ATTND_OK ? 0 : RETRY_EXPIRY_NS);
    for (job_t *job; (job = LIST_ITEM(changes->first, job_t, link));) {
        if (removal->status != ATTND_OK) {
            refuse_waiting(sched, job, FAIL(removal->status, "%s", removal->message));
        } else {
            list_remove(changes, &job->link);
            make_ready(sched, job);
        }
    }
}

static void start_removal(sched_t *sched) {
    if (sched->removal.state != JOB_NEW)
        return;
    sched->removal = (job_t){.done = after_removal, .context = sched, .task = remove_saved_state};
    wait_again(sched, &sched->removal, LANE_TASK);
}

/* Ends a job that will not run on a worker, unless what is in its way is about to go. */
static void finish_or_retry(sched_t *sched, job_t *job, attnd_status_t status) {
    if (status == ATTND_OVERLOADED && sched->store.page_tables.is_saved) {
        wait_again(sched, job, LANE_SAVED);
        start_removal(sched);
    } else if (status == ATTND_OUT_OF_PAGES && job->cache &&
               job->cache->kv.shortage.needed <= pages_unheld(&job->cache->kv.pool)) {
        wait_again(sched, job, LANE_PAGES);
    } else {
        finish(sched, job, status);
    }
}

bool sched_lacks_pages(const sched_t *sched, const cache_t *cache) {
    for (link_t *link = sched->ready[LANE_PAGES].first; link; link = link->next)
        if (CONTAINER_OF(link, job_t, link)->cache == cache)
            return true;
    return false;
}

void sched_retry_for_pages(sched_t *sched) {
    for (job_t *job; (job = LIST_ITEM(list_shift(&sched->ready[LANE_PAGES]), job_t, link));)
        make_ready(sched, job);
}

/* ---- Jobs that come back from a worker ---- */

static attnd_status_t keep_outputs(sched_t *sched, const job_t *job) {
    registry_t *tensors = &sched->store.tensors;
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (job->operands[slot].place == PLACE_KEEP) {
            TRY(registry_reserve(tensors, (size_t)(MAX_OPERANDS - slot)));
            TRY(registry_put(tensors, job->operands[slot].tensor));
        }
    return ATTND_OK;
}

static void complete(sched_t *sched, job_t *job) {
    if (job->is_paused) {
        enter_lane(sched, job, job->lane);
        return;
    }
    sched->num_running--;
    if (job->must_wait && !job->is_cancelled) {
        job->must_wait = false;
        sched->deadline_ns = min64(sched->deadline_ns, deadline_of(job));
        wait_again(sched, job, job->lane);
        return;
    }
    if (job->must_wait)
        job_fail(job, job_check_cancelled(job));
    attnd_status_t status = job->status == ATTND_OK ? keep_outputs(sched, job) : ATTND_OK;
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (job->operands[slot].place == PLACE_KEEP)
            named_release(job->operands[slot].tensor);
    finish(sched, job, status);
}

/* ---- Moving work along ---- */

static attnd_status_t lost_device(const sched_t *sched) {
    return FAIL(ATTND_DEVICE_ERROR, "the device is lost: %.400s", sched->fault);
}

static void collect(sched_t *sched, worker_t *worker) {
    for (int j = 0; j < worker->num_jobs; j++)
        complete(sched, worker->jobs[j]);
    if (!worker->should_trim)
        sched->trim_ns = sched->now_ns + TRIM_AFTER_IDLE_NS;
    if (worker->fault[0] && !sched->fault[0])
        snprintf(sched->fault, sizeof sched->fault, "%s", worker->fault);
    worker->state = WORKER_IDLE;
}

static void apply(sched_t *sched, job_t *job) {
    attnd_status_t status = admit(sched, job);
    if (status == ATTND_OK)
        status = job->apply(job);
    finish_or_retry(sched, job, status);
}

/* A lone worker serves both lanes, first the job that has been in its lane longer. */
static list_t *lane_of(sched_t *sched, const worker_t *worker) {
    list_t *own = &sched->ready[worker->lane], *bulk = &sched->ready[LANE_BULK];
    if (sched->num_workers > 1 || lane_runs_tasks(worker->lane) || !bulk->first)
        return own;
    const job_t *quick_job = LIST_ITEM(own->first, job_t, link);
    const job_t *bulk_job = CONTAINER_OF(bulk->first, job_t, link);
    return quick_job && quick_job->queued_ns <= bulk_job->queued_ns ? own : bulk;
}

/* Returns whether it took any job from a lane. */
static bool dispatch(sched_t *sched, worker_t *worker) {
    int taken = policy_take_batch(&sched->policy, lane_of(sched, worker), worker->jobs);
    worker->num_jobs = 0;
    for (int j = 0; j < taken; j++) {
        job_t *job = worker->jobs[j];
        attnd_status_t status = job->is_paused ? ATTND_OK : admit(sched, job);
        if (status != ATTND_OK) {
            finish_or_retry(sched, job, status);
            continue;
        }
        sched->num_running += !job->is_paused;
        job->is_paused = false;
        job->state = JOB_RUNNING;
        job->worker = (int)(worker - sched->workers);
        worker->jobs[worker->num_jobs++] = job;
    }
    worker->should_trim = false;
    if (worker->num_jobs)
        worker_assign(worker, sched->now_ns);
    return taken > 0;
}

static void advance(sched_t *sched) {
    read_clock(sched);
    worker_t *workers = sched->workers, *end = workers + sched->num_threads;
    for (worker_t *worker = workers; worker < end; worker++)
        if (worker->state == WORKER_DONE)
            collect(sched, worker);

    while (sched->fault[0] && sched->waiting.first)
        refuse_waiting(sched, CONTAINER_OF(sched->waiting.first, job_t, waiting_link),
                       lost_device(sched));

    /* Every job that ends here can make others ready. */
    for (bool moved = true; moved && !sched->fault[0];) {
        moved = false;
        for (link_t *link; (link = list_shift(&sched->ready[LANE_APPLY]));)
            apply(sched, CONTAINER_OF(link, job_t, link));
        for (worker_t *worker = workers; worker < end; worker++)
            moved |= worker->state == WORKER_IDLE && dispatch(sched, worker);
    }
}

/* Joins one group of the job's queues. The job is in no lane. */
static void join_group(sched_t *sched, job_t *job) {
    attnd_status_t status = queues_join(job);
    job->state = JOB_BLOCKED;
    if (status != ATTND_OK) {
        refuse_waiting(sched, job, status);
    } else if (job->cache && job->num_joined < job->access.num_entries) {
        job->state = JOB_READY;
        job->lane = LANE_JOIN;
        job->cache->num_joining++;
        list_prepend(&sched->ready[LANE_JOIN], &job->link);
    } else if (job->queues_to_wait == 0) {
        make_ready(sched, job);
    }
}

/* Does about one group of each kind of work that huge jobs leave for the loop. */
static void step_huge_jobs(sched_t *sched) {
    job_t *job;
    for (int64_t joined = 0;
         joined < KV_GROUP_ENTRIES &&
         (job = LIST_ITEM(list_shift(&sched->ready[LANE_JOIN]), job_t, link));) {
        joined += job->access.num_entries + 1;
        job->cache->num_joining--;
        join_group(sched, job);
    }
    if ((job = LIST_ITEM(list_shift(&sched->ready[LANE_RESERVE]), job_t, link))) {
        attnd_status_t status = admit(sched, job);
        if (status == ATTND_OK) {
            list_append(&sched->waiting, &job->waiting_link);
            make_ready(sched, job);
        } else {
            finish_or_retry(sched, job, status);
        }
    }
    if ((job = LIST_ITEM(list_shift(&sched->ending), job_t, link)))
        end_group(sched, job);
}

attnd_status_t sched_submit(sched_t *sched, job_t *job) {
    assert(job->done && !!job->apply + !!job->task + !!job->op == 1);
    if (sched->fault[0])
        return lost_device(sched);
    if ((job->op || job->cache) && sched->waiting.count >= sched->config.max_queue)
        return FAIL(ATTND_OVERLOADED, "%zu requests are waiting, which is --max-queue; try again",
                    sched->waiting.count);

    read_clock(sched);
    job->status = ATTND_OK;
    job->took_effect = false;
    job->arrived_ns = sched->now_ns;
    list_append(&sched->waiting, &job->waiting_link);
    sched->deadline_ns = min64(sched->deadline_ns, deadline_of(job));
    if (job->cache && (job->cache->num_joining || job->access.num_entries > KV_GROUP_ENTRIES)) {
        job->state = JOB_READY;
        job->cache->num_joining++;
        enter_lane(sched, job, LANE_JOIN);
    } else {
        join_group(sched, job);
    }
    advance(sched);
    return ATTND_OK;
}

void sched_cancel(sched_t *sched, job_t *job) {
    job->is_cancelled = true;
    if (job->state == JOB_BLOCKED || job->state == JOB_READY)
        refuse_waiting(sched, job, job_check_cancelled(job));
}

/* ---- What falls due with time. A result is when to look again. ---- */

static void enforce_timeouts(sched_t *sched) {
    if (sched->now_ns <= sched->deadline_ns)
        return;
    sched->deadline_ns = NEVER;
    for (link_t *link = sched->waiting.first; link;) {
        job_t *job = CONTAINER_OF(link, job_t, waiting_link);
        link = link->next;
        attnd_status_t status = check_deadline(sched, job);
        if (status == ATTND_OK)
            sched->deadline_ns = min64(sched->deadline_ns, deadline_of(job));
        else
            refuse_waiting(sched, job, status);
    }
}

static int64_t watch_launches(sched_t *sched) {
    int64_t timeout_ms = sched->config.launch_timeout_ms, next_ns = NEVER;
    for (int i = 0; timeout_ms && !sched->fault[0] && i < sched->num_workers; i++) {
        if (sched->workers[i].state != WORKER_BUSY)
            continue;
        int64_t due_ns = sched->workers[i].progress_ns + timeout_ms * 1000000;
        if (sched->now_ns > due_ns)
            snprintf(sched->fault, sizeof sched->fault,
                     "a launch has not ended after %" PRId64 " ms", timeout_ms);
        next_ns = min64(next_ns, due_ns);
    }
    return next_ns;
}

static void expire_sequences(sched_t *sched) {
    if (sched->now_ns < sched->expiry_ns || sched->fault[0])
        return;
    sched->expiry_ns = NEVER;
    const registry_t *caches = &sched->store.caches;
    for (size_t i = 0; i < caches->count; i++)
        if (expiry_sweep(caches->items[i], sched->now_ns, &sched->expiry_ns) != ATTND_OK)
            start_removal(sched);
    advance(sched);
}

/* The task worker wakes the loop when it is done, so a busy one needs no timer. */
static int64_t tidy(sched_t *sched) {
    worker_t *worker = &sched->workers[sched->num_workers];
    bool should_trim = sched->now_ns >= sched->trim_ns;
    if (worker->state != WORKER_IDLE || sched->fault[0])
        return should_trim ? NEVER : sched->trim_ns;
    if (should_trim) {
        buffers_trim(sched->store.buffers);
        sched->trim_ns = NEVER;
    }
    if (should_trim || memory_has_deferred(sched->store.memory)) {
        worker->num_jobs = 0;
        worker->should_trim = should_trim;
        worker_assign(worker, sched->now_ns);
    }
    return sched->trim_ns;
}

int64_t sched_poll(sched_t *sched) {
    read_clock(sched);
    enforce_timeouts(sched);
    watch_launches(sched);
    step_huge_jobs(sched);
    /* Replies take time to write, so workers are served again between them. */
    advance(sched);
    for (job_t *job; (job = LIST_ITEM(list_shift(&sched->finished), job_t, link)); advance(sched))
        job->done(job);

    expire_sequences(sched);
    int64_t next_ns = min64(sched->deadline_ns, watch_launches(sched));
    next_ns = min64(next_ns, min64(sched->fault[0] ? NEVER : sched->expiry_ns, tidy(sched)));
    if (sched->ready[LANE_JOIN].first || sched->ready[LANE_RESERVE].first || sched->ending.first ||
        sched->finished.first)
        next_ns = sched->now_ns;
    return next_ns == NEVER ? -1 : max64(next_ns - sched->now_ns, 0) + 1;
}

bool sched_step(sched_t *sched, int worker) {
    assert(sched->config.is_simulated && worker < sched->num_threads);
    if (sched->workers[worker].state != WORKER_BUSY)
        return false;
    worker_work(&sched->workers[worker]);
    return true;
}
