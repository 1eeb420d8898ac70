#include "kernels/device/threads.h"

#include "core/alloc.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

typedef struct {
    struct thread_pool *pool;
    pthread_t thread;
    void *scratch;
} worker_t;

struct thread_pool {
    pthread_mutex_t lock; /* guards the fields from here to `next` */
    pthread_cond_t posted, finished, released;
    /* One loop runs at a time, in order of arrival. A mutex would let a caller that runs slice
     * after slice keep the others out. */
    uint64_t num_arrived, num_released;
    int wanted; /* how many more workers should join the loop */
    int busy;
    bool stopping;
    task_t task;
    void *context;
    int64_t count;
    atomic_int_fast64_t next;
    int num_workers, num_started;
    worker_t workers[]; /* the first has no thread: its scratch is the caller's */
};

static void take_tasks(struct thread_pool *pool, void *scratch) {
    for (int64_t i; (i = atomic_fetch_add(&pool->next, 1)) < pool->count;)
        pool->task(pool->context, i, scratch);
}

static void *serve(void *argument) {
    worker_t *worker = argument;
    struct thread_pool *pool = worker->pool;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        if (pool->wanted == 0) {
            pthread_cond_wait(&pool->posted, &pool->lock);
            continue;
        }
        pool->wanted--;
        pool->busy++;
        pthread_mutex_unlock(&pool->lock);
        take_tasks(pool, worker->scratch);
        pthread_mutex_lock(&pool->lock);
        if (--pool->busy == 0)
            pthread_cond_signal(&pool->finished);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

void parallel_for(const attnd_device_t *device, int64_t count, task_t task, void *context) {
    struct thread_pool *pool = device->threads;
    if (count <= 0)
        return;
    pthread_mutex_lock(&pool->lock);
    for (uint64_t ticket = pool->num_arrived++; ticket != pool->num_released;)
        pthread_cond_wait(&pool->released, &pool->lock);
    pool->task = task;
    pool->context = context;
    pool->count = count;
    pool->next = 0;
    pool->wanted = (int)min64(count, pool->num_workers) - 1;
    for (int i = 0; i < pool->wanted; i++)
        pthread_cond_signal(&pool->posted);
    pthread_mutex_unlock(&pool->lock);

    take_tasks(pool, pool->workers[0].scratch);

    pthread_mutex_lock(&pool->lock);
    pool->wanted = 0; /* a worker that has not woken yet is not waited for */
    while (pool->busy)
        pthread_cond_wait(&pool->finished, &pool->lock);
    pool->num_released++;
    pthread_cond_broadcast(&pool->released);
    pthread_mutex_unlock(&pool->lock);
}

static attnd_status_t start_workers(struct thread_pool *pool) {
    for (int i = 0; i < pool->num_workers; i++) {
        worker_t *worker = &pool->workers[i];
        worker->pool = pool;
        worker->scratch = mem_aligned(THREAD_SCRATCH_BYTES, 4096);
        if (!worker->scratch)
            return ATTND_OUT_OF_MEMORY;
        int error = i ? pthread_create(&worker->thread, NULL, serve, worker) : 0;
        if (error)
            return FAIL(ATTND_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(error));
        pool->num_started = i + 1;
    }
    return ATTND_OK;
}

attnd_status_t thread_pool_create(int num_threads, struct thread_pool **result) {
    struct thread_pool *pool = mem_zalloc(1, sizeof *pool + (size_t)num_threads * sizeof(worker_t));
    if (!pool)
        return ATTND_OUT_OF_MEMORY;
    pthread_cond_init(&pool->released, NULL);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->finished, NULL);
    pool->num_workers = num_threads;
    attnd_status_t status = start_workers(pool);
    if (status == ATTND_OK)
        *result = pool;
    else
        thread_pool_destroy(pool);
    return status;
}

void thread_pool_destroy(struct thread_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 1; i < pool->num_started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    for (int i = 0; i < pool->num_workers; i++)
        mem_free(pool->workers[i].scratch);
    mem_free(pool);
}
