#include "scheduler/worker/worker.h"

#include <malloc.h>
#include <stdio.h>
#include <string.h>

/* Most prompts finish within one quantum, and so in the order of their arrival. */
enum { QUANTUM_NS = 100000000 };

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

/* A slice holds every SM, and stream priority evicts nothing, so quick batches get the device to
 * themselves for up to a slice's time. Each side then has at least half of it. */
static void give_way(executor_t *executor) {
    worker_t *worker = CONTAINER_OF(executor, worker_t, executor);
    int64_t until_ns = now_ns() + SLICE_US * 1000;
    while (worker->lane == LANE_BULK && worker->pool->num_quick_batches > 0 && now_ns() < until_ns)
        relax();
    worker->progress_ns = now_ns();
}

static void run_task(worker_t *worker) {
    memory_t *memory = worker->pool->store->memory;
    if (worker->lane == LANE_TASK)
        memory_sweep(memory);
    if (worker->should_trim) {
        memory_trim(memory);
        malloc_trim(0); /* the C library would keep what deleted sequences took */
    }
    if (worker->num_jobs == 0)
        return;
    job_t *job = worker->jobs[0];
    job_fail(job, job_check_cancelled(job));
    if (job->status == ATTND_OK)
        job_fail(job, job->task(job, &worker->executor.transfer));
    job->is_paused &= job->status == ATTND_OK;
}

/* A refused launch leaves the device usable. After a lasting fault even waiting fails. */
static void check_device(worker_t *worker) {
    bool is_suspect = false;
    for (int j = 0; j < worker->num_jobs; j++)
        is_suspect |= worker->jobs[j]->status == ATTND_DEVICE_ERROR;
    if (is_suspect && transfer_wait(&worker->executor.transfer) != ATTND_OK)
        snprintf(worker->fault, sizeof worker->fault, "%s", attnd_last_error());
}

void worker_work(worker_t *worker) {
    worker_pool_t *pool = worker->pool;
    if (lane_runs_tasks(worker->lane)) {
        run_task(worker);
    } else {
        bool is_quick = worker->jobs[0]->lane == LANE_QUICK;
        pool->num_quick_batches += is_quick;
        executor_run(&worker->executor, worker->jobs, worker->num_jobs);
        pool->num_quick_batches -= is_quick;
    }
    check_device(worker);
    worker->state = WORKER_DONE;
    pool->wake(pool->context);
}

/* Spins for a moment first: waking a sleeping thread costs about as much as a small request. */
static bool await_work(worker_t *worker) {
    int64_t poll_us = lane_runs_tasks(worker->lane) ? 0 : worker->pool->poll_us;
    for (int64_t until_ns = now_ns() + poll_us * 1000; now_ns() < until_ns; relax())
        if (worker->state == WORKER_BUSY)
            return true;

    worker->is_asleep = true;
    while (worker->state != WORKER_BUSY && !worker->should_stop)
        sem_wait(&worker->wakeups);
    worker->is_asleep = false;
    return worker->state == WORKER_BUSY;
}

static void *serve(void *argument) {
    worker_t *worker = argument;
    static const char *const names[] = {"attnd-quick", "attnd-bulk", "attnd-tasks", "attnd-disk"};
    pthread_setname_np(pthread_self(), names[worker->lane]);
    device_bind_thread(worker->pool->store->device); /* a failure shows in the first launch */
    while (await_work(worker))
        worker_work(worker);
    return NULL;
}

void worker_assign(worker_t *worker, int64_t now_ns) {
    worker->progress_ns = now_ns;
    worker->state = WORKER_BUSY;
    if (worker->is_asleep)
        sem_post(&worker->wakeups);
}

attnd_status_t worker_start(worker_t *worker, worker_pool_t *pool, int index, lane_t lane) {
    worker->pool = pool;
    worker->lane = lane;
    executor_t *executor = &worker->executor;
    *executor = (executor_t){.store = pool->store,
                             .quantum_ns = pool->is_simulated ? 0 : QUANTUM_NS,
                             .between_slices = give_way};
    TRY(lane_runs_tasks(lane)
            ? transfer_init(&executor->transfer, pool->store->device, false)
            : executor_init(executor, index, lane == LANE_QUICK, pool->workspace_bytes));
    if (pool->is_simulated)
        return ATTND_OK;

    sem_init(&worker->wakeups, 0, 0);
    int error = pthread_create(&worker->thread, NULL, serve, worker);
    if (error)
        return FAIL(ATTND_OUT_OF_MEMORY, "cannot start a worker: %s", strerror(error));
    worker->has_thread = true;
    return ATTND_OK;
}

void worker_stop(worker_t *worker) {
    if (worker->has_thread) {
        worker->should_stop = true;
        sem_post(&worker->wakeups);
        pthread_join(worker->thread, NULL);
    }
    executor_destroy(&worker->executor);
}
