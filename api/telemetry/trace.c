#include "api/telemetry/trace.h"

#include "core/perfetto.h"
#include "scheduler/scheduler.h"

#include <stdio.h>

enum { MAX_RECORDS = 200000 };

typedef struct trace_record {
    const char *op, *kernel;
    int worker, batch_requests;
    bool leads_batch;
    int64_t arrived_ns, started_ns, launched_ns, computed_ns, finished_ns;
} record_t;

attnd_status_t trace_reserve(trace_t *trace, arena_t *arena) {
    trace->records = arena_alloc(arena, MAX_RECORDS * sizeof(record_t));
    return trace->records ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

bool trace_is_full(const trace_t *trace) {
    return trace->count == MAX_RECORDS;
}

void trace_add_job(trace_t *trace, const char *op, const job_t *job) {
    if (trace_is_full(trace))
        return;
    trace->records[trace->count++] = (record_t){
        .op = op,
        .worker = job->worker,
        .batch_requests = job->batch_requests,
        .leads_batch = job->leads_batch,
        .kernel = job->kernel,
        .arrived_ns = job->arrived_ns,
        .started_ns = job->started_ns,
        .launched_ns = job->launched_ns,
        .computed_ns = job->computed_ns,
        .finished_ns = job->finished_ns,
    };
}

static void add_slice(perfetto_t *timeline, int track, const char *name, const char *detail,
                      int64_t begin_ns, int64_t end_ns) {
    if (end_ns > begin_ns)
        perfetto_add_slice(timeline, track, name, detail, (uint64_t)begin_ns, (uint64_t)end_ns);
}

static void add_launch(perfetto_t *timeline, int track, const record_t *r) {
    char detail[64];
    const char *op = r->op;
    snprintf(detail, sizeof detail, "%s, %d request%s", op, r->batch_requests,
             r->batch_requests == 1 ? "" : "s");
    add_slice(timeline, track, "plan and copy in", detail, r->started_ns, r->launched_ns);
    add_slice(timeline, track, r->kernel ? r->kernel : op, detail, r->launched_ns, r->computed_ns);
    add_slice(timeline, track, "copy out", detail, r->computed_ns, r->finished_ns);
}

attnd_status_t trace_write(const trace_t *trace, text_t *text) {
    perfetto_t timeline = {0};
    int daemon = perfetto_add_track(&timeline, PERFETTO_TOP, "attnd"), workers[MAX_WORKERS];
    add_slice(&timeline, perfetto_add_track(&timeline, daemon, "recording"), "recording", NULL,
              trace->begin_ns, trace->end_ns);
    for (int worker = 0; worker < trace->num_workers; worker++)
        workers[worker] = perfetto_add_track(&timeline, daemon, "worker %d", worker);
    int queue = perfetto_add_track(&timeline, daemon, "queue");

    for (const record_t *r = trace->records; r < trace->records + trace->count; r++) {
        add_slice(&timeline, queue, r->op, NULL, r->arrived_ns, r->started_ns);
        if (r->leads_batch)
            add_launch(&timeline, workers[r->worker], r);
    }
    attnd_status_t status = perfetto_write(&timeline, text);
    perfetto_free(&timeline);
    return status;
}
