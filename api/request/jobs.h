/* How a handler reaches the store and the scheduler. A request has one job, which it may use again
 * once the job is done. */
#pragma once

#include "api/request/request.h"

/* The object of that name, held until the request ends, or a 404. */
attnd_status_t request_find_cache(request_t *r, const char *name, cache_t **cache);
attnd_status_t request_find_tensor(request_t *r, const char *name, tensor_t **tensor);

/* Zeroes the request's job, for the handler to fill in, apart from `done` and `context`. */
job_t *request_new_job(request_t *r);

/* Submits the job. If it succeeds `next` runs, even if the client is gone; if not, its error and
 * the sequences at fault are the reply. An op or a task is cancelled if its client leaves. */
attnd_status_t request_submit(request_t *r, step_t next);

/* The same for a new job that runs a blocking task on the task thread... */
attnd_status_t request_task(request_t *r, task_t task, step_t next);

/* ...or on the disk thread, where it runs even if its client leaves... */
attnd_status_t request_disk_task(request_t *r, task_t task, step_t next);

/* ...and for one that runs `apply` on the loop, once it is first in the queues of a few distinct
 * sequences. `cache` may be NULL if there are none. */
attnd_status_t request_apply(request_t *r, cache_t *cache, const int64_t *seq_ids, size_t count,
                             bool writes, step_t apply, step_t next);
