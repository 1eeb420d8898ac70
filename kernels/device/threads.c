#include "kernels/device/threads.h"

#include "core/alloc.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

typedef struct {
    struct thread_pool *pool;
    pthread_t thread;
    void *scratch;
} member_t;

struct thread_pool {
    pthread_mutex_t turn; /* held by the one caller whose loop runs */
    pthread_mutex_t lock; /* guards the fields from here to `next` */
    pthread_cond_t posted, finished;
    int seats; /* how many more members may join the loop */
    int busy;
    bool stopping;
    task_t task;
    void *context;
    int64_t count;
    atomic_int_fast64_t next;
    int num_members, num_started;
    member_t members[]; /* the first stands for the caller */
};

static void take_tasks(struct thread_pool *pool, void *scratch) {
    for (int64_t i; (i = atomic_fetch_add(&pool->next, 1)) < pool->count;)
        pool->task(pool->context, i, scratch);
}

static void *serve(void *argument) {
    member_t *member = argument;
    struct thread_pool *pool = member->pool;
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        if (pool->seats == 0) {
            pthread_cond_wait(&pool->posted, &pool->lock);
            continue;
        }
        pool->seats--;
        pool->busy++;
        pthread_mutex_unlock(&pool->lock);
        take_tasks(pool, member->scratch);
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
    pthread_mutex_lock(&pool->turn);
    pthread_mutex_lock(&pool->lock);
    pool->task = task;
    pool->context = context;
    pool->count = count;
    pool->next = 0;
    pool->seats = (int)min64(count, pool->num_members) - 1;
    for (int i = 0; i < pool->seats; i++)
        pthread_cond_signal(&pool->posted);
    pthread_mutex_unlock(&pool->lock);

    take_tasks(pool, pool->members[0].scratch);

    pthread_mutex_lock(&pool->lock);
    pool->seats = 0; /* a member that has not woken yet is not waited for */
    while (pool->busy)
        pthread_cond_wait(&pool->finished, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_mutex_unlock(&pool->turn);
}

static attnd_status_t start_members(struct thread_pool *pool) {
    for (int i = 0; i < pool->num_members; i++) {
        member_t *member = &pool->members[i];
        member->pool = pool;
        member->scratch = mem_aligned(THREAD_SCRATCH_BYTES, 4096);
        if (!member->scratch)
            return ATTND_OUT_OF_MEMORY;
        int error = i ? pthread_create(&member->thread, NULL, serve, member) : 0;
        if (error)
            return FAIL(ATTND_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(error));
        pool->num_started = i + 1;
    }
    return ATTND_OK;
}

attnd_status_t thread_pool_create(int num_threads, struct thread_pool **result) {
    struct thread_pool *pool = mem_zalloc(1, sizeof *pool + (size_t)num_threads * sizeof(member_t));
    if (!pool)
        return ATTND_OUT_OF_MEMORY;
    pthread_mutex_init(&pool->turn, NULL);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->finished, NULL);
    pool->num_members = num_threads;
    attnd_status_t status = start_members(pool);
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
        pthread_join(pool->members[i].thread, NULL);
    for (int i = 0; i < pool->num_members; i++)
        mem_free(pool->members[i].scratch);
    mem_free(pool);
}
