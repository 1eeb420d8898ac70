/* A recording of the jobs that finish during a few seconds, and its Perfetto timeline. */
#pragma once

#include "core/arena.h"
#include "core/text.h"
#include "scheduler/job.h"

typedef struct {
    int64_t begin_ns, end_ns;
    int num_workers;
    struct trace_record *records;
    size_t count;
} trace_t;

/* Takes the room for the records from `arena`. The caller sets the other fields. */
attnd_status_t trace_reserve(trace_t *trace, arena_t *arena);

bool trace_is_full(const trace_t *trace);
void trace_add_job(trace_t *trace, const char *op, const job_t *job);

/* Any thread, once the recording has ended. */
attnd_status_t trace_write(const trace_t *trace, text_t *text);
