/* Orders jobs, admits them, merges them into batches and runs those on worker threads. It also owns
 * what jobs work on: the device's memory, the caches, the resident tensors and the regions.
 *
 * Every function here is for the loop thread, and none of them waits for the device. */
#pragma once

#include "scheduler/batch.h"

enum { MAX_WORKERS = KV_MAX_DEVICE_COPIES };

typedef struct {
    const attnd_device_t *device;
    int num_workers;           /* up to MAX_WORKERS; 0 for the default */
    size_t memory_limit_bytes; /* 0 for the default */
    size_t max_queue; /* jobs that may wait; only those of ops and on sequences are refused */
    int64_t poll_us;  /* how long an idle worker spins before it sleeps */
    int64_t launch_timeout_ms; /* a launch that lasts longer is a device fault; 0 for no limit */
    bool has_disk_worker;
    size_t sequence_memory_bytes; /* see kv_shared_t; 0 for no limit */

    void *context;
    /* Called on a worker's thread when sched_poll has something to do. */
    void (*wake)(void *context);
    /* Called on the task thread before the first change while store->page_tables.is_saved. A
     * failure refuses the change. */
    attnd_status_t (*remove_saved_state)(void *context);

    /* For simulation: the time, and workers with no threads, which sched_step runs. */
    int64_t (*clock_ns)(void *context);
    bool is_simulated;
} sched_config_t;

typedef struct sched sched_t;

/* Sets the workers' memory aside and starts them. */
attnd_status_t sched_create(const sched_config_t *config, sched_t **sched);

/* No job may be unfinished, and nothing of the store may still be held. Accepts NULL. */
void sched_destroy(sched_t *sched);

store_t *sched_store(sched_t *sched);

/* Starts the job at once if it can. On success `done` follows, never from within this call; on
 * failure (a full queue, a device fault) it does not. */
attnd_status_t sched_submit(sched_t *sched, job_t *job);

/* The client has left. A job that has not started is finished with no effect, and one that has
 * stops before its next slice: KV rows that it has written stay, and it keeps no output. `done`
 * follows either way. */
void sched_cancel(sched_t *sched, job_t *job);

/* A job that lacks pages which only dirty ones could supply waits for them. This says whether any
 * does; the next lets them try again, and is due whenever dirty pages have been cleaned. */
bool sched_lacks_pages(const sched_t *sched, const cache_t *cache);
void sched_retry_for_pages(sched_t *sched);

/* Collects finished work, starts more, enforces timeouts and ttl_s, and calls `done`. Cheap when
 * there is nothing to do. Call it at the end of each iteration of the loop; it returns the
 * nanoseconds after which it must be called again even if nothing happens, or -1 for never. */
int64_t sched_poll(sched_t *sched);

typedef struct {
    size_t waiting, running; /* jobs; both are 0 when every `done` has been called */
    int num_workers;
} sched_load_t;
sched_load_t sched_load(const sched_t *sched);

/* NULL, or why the device is lost for good. By then sched_poll has failed all jobs but those that
 * are paused or on a worker that hangs, which never finish: answer their clients and leave with
 * _exit. */
const char *sched_fault(const sched_t *sched);

/* For simulation: does the work handed to this worker (the one after the last does tasks), and
 * returns false if there was none. */
bool sched_step(sched_t *sched, int worker);
