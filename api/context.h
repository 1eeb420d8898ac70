/* What routes share: the daemon's parts, and the way from a request to the scheduler. */
#pragma once

#include "api/api.h"
#include "scheduler/scheduler.h"

struct api {
    api_config_t config;
    sched_t *sched;
    store_t *store;
    struct state_dir *state_dir; /* or NULL */
    struct stats *stats;
    struct trace *trace; /* the one being recorded, or NULL */

    list_t exchanges, spare_exchanges;
    list_t line; /* see line.c */
    size_t inflight_bytes;
    int64_t connections;
    bool draining, has_failed;
};

/* Call it before changing a cache in any way but through a job, which does so itself. */
attnd_status_t api_before_write(api_t *api);

/* The object of that name, held until the exchange ends, or a 404. */
attnd_status_t exchange_find_cache(exchange_t *x, const char *name, cache_t **cache);
attnd_status_t exchange_find_tensor(exchange_t *x, const char *name, tensor_t **tensor);

/* ---- Jobs. An exchange has one, and may use it again once it is done. ---- */

/* Zeroes the exchange's job, for the route to fill in, apart from `done`. */
job_t *exchange_new_job(exchange_t *x);

exchange_t *exchange_of_job(job_t *job);

/* Submits the job. If it succeeds `next` runs, even if the client is gone; if not, its error and
 * the sequences at fault are the reply. An op's job is counted in the statistics, and is dropped if
 * its client leaves before it starts. */
attnd_status_t exchange_submit(exchange_t *x, step_t next);

/* The same for a new job that runs `chore` on the chore thread... */
typedef attnd_status_t (*chore_t)(exchange_t *x, transfer_t *transfer);
attnd_status_t exchange_chore(exchange_t *x, chore_t chore, step_t next);

/* ...and for one that runs `apply` on the loop, in its turn on a few distinct sequences. */
attnd_status_t exchange_apply(exchange_t *x, cache_t *cache, const int64_t *seq_ids, size_t count,
                              bool writes, step_t apply, step_t next);
