#include "api/routes/trace.h"

#include "api/ops/op.h"
#include "api/routes/routes.h"
#include "core/perfetto.h"

#include <stdio.h>

/* A recording ends early once it has this many requests. */
enum { MAX_SECONDS = 60, MAX_RECORDS = 200000 };

typedef struct {
    int op, worker, batch_requests;
    bool leads_batch;
    const char *kernel;
    int64_t arrived_ns, started_ns, launched_ns, computed_ns, finished_ns;
} record_t;

typedef struct trace {
    exchange_t *x;
    int64_t begin_ns, end_ns;
    int num_workers;
    record_t *records;
    size_t count;
} trace_t;

void trace_add_job(trace_t *trace, int op, const job_t *job) {
    if (!trace || trace->count == MAX_RECORDS)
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
    const char *op = ops[r->op]->name;
    snprintf(detail, sizeof detail, "%s, %d request%s", op, r->batch_requests,
             r->batch_requests == 1 ? "" : "s");
    add_slice(timeline, track, "plan and copy in", detail, r->started_ns, r->launched_ns);
    add_slice(timeline, track, r->kernel ? r->kernel : op, detail, r->launched_ns, r->computed_ns);
    add_slice(timeline, track, "copy out", detail, r->computed_ns, r->finished_ns);
}

static attnd_status_t encode(exchange_t *x) {
    const trace_t *trace = x->state;
    perfetto_t timeline = {0};
    int daemon = perfetto_add_track(&timeline, PERFETTO_TOP, "attnd"), workers[MAX_WORKERS];
    add_slice(&timeline, perfetto_add_track(&timeline, daemon, "recording"), "recording", NULL,
              trace->begin_ns, trace->end_ns);
    for (int worker = 0; worker < trace->num_workers; worker++)
        workers[worker] = perfetto_add_track(&timeline, daemon, "worker %d", worker);
    int queue = perfetto_add_track(&timeline, daemon, "queue");

    for (const record_t *r = trace->records; r < trace->records + trace->count; r++) {
        add_slice(&timeline, queue, ops[r->op]->name, NULL, r->arrived_ns, r->started_ns);
        if (r->leads_batch)
            add_launch(&timeline, workers[r->worker], r);
    }
    attnd_status_t status = perfetto_write(&timeline, &x->text);
    perfetto_free(&timeline);
    return status;
}

static attnd_status_t reply(exchange_t *x) {
    return exchange_reply_as(x, CONTENT_BYTES);
}

static attnd_status_t encode_and_reply(exchange_t *x) {
    return exchange_offload(x, encode, reply);
}

static void finish(exchange_t *x) {
    x->api->trace->end_ns = now_ns();
    x->api->trace = NULL;
    exchange_resume(x, encode_and_reply);
}

int64_t trace_poll(api_t *api) {
    const trace_t *trace = api->trace;
    if (!trace)
        return -1;
    int64_t left_ns = trace->end_ns - now_ns();
    if (left_ns > 0 && trace->count < MAX_RECORDS && !api->draining)
        return left_ns;
    finish(trace->x);
    return -1;
}

attnd_status_t route_trace(exchange_t *x) {
    double seconds = 1;
    TRY(exchange_query_number(x, "seconds", &seconds));
    if (seconds < 0 || seconds > MAX_SECONDS)
        return INVALID("seconds is %g; use 0 to %d", seconds, MAX_SECONDS);
    if (x->api->trace)
        return FAIL(ATTND_CONFLICT, "another trace is being recorded; ask again when it has ended");
    trace_t *trace = x->state = arena_alloc(&x->arena, sizeof *trace);
    record_t *records = arena_alloc(&x->arena, MAX_RECORDS * sizeof *records);
    if (!trace || !records)
        return ATTND_OUT_OF_MEMORY;
    *trace = (trace_t){.x = x,
                       .begin_ns = x->arrived_ns,
                       .end_ns = x->arrived_ns + (int64_t)(seconds * 1e9),
                       .num_workers = sched_load(x->api->sched).num_workers,
                       .records = records};
    x->api->trace = trace;
    exchange_suspend(x, finish);
    return ATTND_OK;
}
