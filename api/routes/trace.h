/* GET /v2/trace: records the jobs that finish during a few seconds, as a Perfetto timeline. */
#pragma once

#include "api/context.h"

/* Does nothing if `trace` is NULL. */
void trace_add_job(struct trace *trace, int op, const job_t *job);

/* Answers the request whose time is up. Returns the nanoseconds until it will be, or -1. */
int64_t trace_poll(api_t *api);
