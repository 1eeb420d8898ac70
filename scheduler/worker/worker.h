/* A thread that does one thing at a time for the loop: a batch, or a blocking task.
 *
 * Ownership follows `state`. While it is WORKER_BUSY the worker owns its jobs and their sequences'
 * page lists; otherwise the loop does. */
#pragma once

#include "scheduler/worker/executor.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

/* What all workers share. */
typedef struct {
    store_t *store;
    int64_t poll_us;
    bool is_simulated; /* no threads */
    void (*wake)(void *context);
    void *context;
    size_t workspace_bytes;
    atomic_int num_quick_batches; /* in progress; bulk work gives way to them */
} worker_pool_t;

typedef enum { WORKER_IDLE, WORKER_BUSY, WORKER_DONE } worker_state_t;

typedef struct {
    worker_pool_t *pool;
    lane_t lane;
    _Atomic worker_state_t state;
    atomic_int_fast64_t progress_ns; /* when it last started a batch or a slice */

    job_t *jobs[MAX_BATCH_JOBS];
    int num_jobs;                    /* may be 0 for the task worker, which then only tidies */
    bool should_trim;                /* the task worker frees spare memory too */
    char fault[ERROR_MESSAGE_BYTES]; /* set if the device is lost */

    executor_t executor; /* the task worker has only its `transfer` */

    pthread_t thread;
    sem_t wakeups;
    atomic_bool is_asleep, should_stop;
    bool has_thread;
} worker_t;

/* `worker_stop` accepts what a failed `worker_start` leaves, and all zeros. */
attnd_status_t worker_start(worker_t *worker, worker_pool_t *pool, int index, lane_t lane);
void worker_stop(worker_t *worker);

/* Loop thread: hands over what is in `jobs`. */
void worker_assign(worker_t *worker, int64_t now_ns);

/* Does the assigned work on the calling thread. */
void worker_work(worker_t *worker);
