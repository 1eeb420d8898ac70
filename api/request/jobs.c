#include "api/request/jobs.h"

static attnd_status_t hold_until_the_end(request_t *r, void *object, const char *noun,
                                         const char *name) {
    if (!object)
        return FAIL(ATTND_NOT_FOUND, "there is no %s \"%.200s\"; GET /v2/%ss lists those there are",
                    noun, name, noun);
    return request_defer(r, named_release, named_hold(object));
}

attnd_status_t request_find_cache(request_t *r, const char *name, cache_t **cache) {
    *cache = registry_find(&r->api->store->caches, name);
    return hold_until_the_end(r, *cache, "cache", name);
}

attnd_status_t request_find_tensor(request_t *r, const char *name, tensor_t **tensor) {
    *tensor = registry_find(&r->api->store->tensors, name);
    return hold_until_the_end(r, *tensor, "tensor", name);
}

job_t *request_new_job(request_t *r) {
    return memset(&r->job, 0, sizeof r->job);
}

static attnd_status_t finish_job(request_t *r) {
    if (r->job.status == ATTND_OK)
        return r->after_job(r);
    r->has_failed_job = true;
    return FAIL(r->job.status, "%s", r->job.message);
}

static void on_done(job_t *job) {
    request_t *r = job->context;
    if (job->op && job->batch_requests > 0 && job->status == ATTND_OK)
        telemetry_on_job(&r->api->telemetry, r->op, job);
    request_resume(r, finish_job);
}

static void cancel(request_t *r) {
    sched_cancel(r->api->sched, &r->job);
}

static attnd_status_t submit(request_t *r) {
    job_t *job = &r->job;
    job->spent_ns = job->timeout_us ? now_ns() - r->arrived_ns : 0;
    TRY(sched_submit(r->api->sched, job));
    bool is_cancellable = !job->apply && !job->waits_for_disk;
    request_suspend(r, is_cancellable ? cancel : NULL);
    if (r->is_detached && is_cancellable)
        cancel(r);
    return ATTND_OK;
}

attnd_status_t request_submit(request_t *r, step_t next) {
    r->job.done = on_done;
    r->job.context = r;
    r->after_job = next;
    return r->job.cache ? request_in_cache_order(r, r->job.cache, submit) : submit(r);
}

static attnd_status_t run_task(job_t *job, transfer_t *transfer) {
    request_t *r = job->context;
    return r->task(r, transfer);
}

attnd_status_t request_task(request_t *r, task_t task, step_t next) {
    r->task = task;
    request_new_job(r)->task = run_task;
    return request_submit(r, next);
}

attnd_status_t request_disk_task(request_t *r, task_t task, step_t next) {
    r->task = task;
    request_new_job(r)->task = run_task;
    r->job.waits_for_disk = true;
    return request_submit(r, next);
}

static attnd_status_t run_apply(job_t *job) {
    request_t *r = job->context;
    return job->access.num_entries ? job_blame(job, r->apply(r)) : r->apply(r);
}

attnd_status_t request_apply(request_t *r, cache_t *cache, const int64_t *seq_ids, size_t count,
                             bool writes, step_t apply, step_t next) {
    job_t *job = request_new_job(r);
    TRY(job_add_sequences(job, cache, (int32_t)count, &r->arena));
    for (size_t i = 0; i < count; i++)
        job->access.entries[i].id = seq_ids[i];
    job->access.writes = writes;
    job->apply = run_apply;
    r->apply = apply;
    return request_submit(r, next);
}
