/* From an exchange to the scheduler, and back. */
#include "api/flight.h"
#include "api/routes/stats.h"
#include "api/routes/trace.h"

static job_t *job_of(exchange_t *x) {
    return &flight_of(x)->job;
}

job_t *exchange_new_job(exchange_t *x) {
    return memset(job_of(x), 0, sizeof(job_t));
}

exchange_t *exchange_of_job(job_t *job) {
    return &CONTAINER_OF(job, flight_t, job)->x;
}

static attnd_status_t finish_job(exchange_t *x) {
    job_t *job = job_of(x);
    if (job->status == ATTND_OK)
        return flight_of(x)->after_job(x);
    flight_of(x)->has_failed_job = true;
    return FAIL(job->status, "%s", job->message);
}

static void on_done(job_t *job) {
    exchange_t *x = exchange_of_job(job);
    if (job->op && job->batch_requests > 0 && job->status == ATTND_OK) {
        stats_count_job(x->api->stats, x->op, job);
        trace_add_job(x->api->trace, x->op, job);
    }
    exchange_resume(x, finish_job);
}

static void cancel(exchange_t *x) {
    sched_cancel(x->api->sched, job_of(x));
}

attnd_status_t exchange_submit(exchange_t *x, step_t next) {
    job_t *job = job_of(x);
    job->done = on_done;
    flight_of(x)->after_job = next;
    TRY(sched_submit(x->api->sched, job));
    exchange_suspend(x, job->op ? cancel : NULL);
    return ATTND_OK;
}

static attnd_status_t run_chore(job_t *job, transfer_t *transfer) {
    exchange_t *x = exchange_of_job(job);
    return flight_of(x)->chore(x, transfer);
}

attnd_status_t exchange_chore(exchange_t *x, chore_t chore, step_t next) {
    flight_of(x)->chore = chore;
    exchange_new_job(x)->task = run_chore;
    return exchange_submit(x, next);
}

static attnd_status_t run_apply(job_t *job) {
    exchange_t *x = exchange_of_job(job);
    return flight_of(x)->apply(x);
}

attnd_status_t exchange_apply(exchange_t *x, cache_t *cache, const int64_t *seq_ids, size_t count,
                              bool writes, step_t apply, step_t next) {
    job_t *job = exchange_new_job(x);
    job->apply = run_apply;
    job->access.writes = writes;
    TRY(job_add_sequences(job, cache, (int32_t)count, &x->arena));
    for (size_t i = 0; i < count; i++)
        job->access.entries[i].id = seq_ids[i];
    flight_of(x)->apply = apply;
    return exchange_submit(x, next);
}
