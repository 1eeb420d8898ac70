#include "api/routes/trace.h"

#include "api/request/request.h"
#include "api/routes/routes.h"

enum { MAX_SECONDS = 60 };

static attnd_status_t encode(request_t *r) {
    return trace_write(r->state, &r->text);
}

static attnd_status_t reply(request_t *r) {
    return request_reply_as(r, CONTENT_BYTES);
}

static attnd_status_t encode_and_reply(request_t *r) {
    return request_offload(r, encode, reply);
}

static void finish(request_t *r) {
    r->api->telemetry.trace->end_ns = now_ns();
    r->api->telemetry.trace = NULL;
    request_resume(r, encode_and_reply);
}

int64_t trace_poll(api_t *api) {
    const trace_t *trace = api->telemetry.trace;
    if (!trace)
        return -1;
    int64_t left_ns = trace->end_ns - now_ns();
    if (left_ns > 0 && !trace_is_full(trace) && !api->draining)
        return left_ns;
    finish(api->tracing);
    return -1;
}

attnd_status_t route_trace(request_t *r) {
    double seconds = 1;
    TRY(request_query_number(r, "seconds", &seconds));
    if (seconds < 0 || seconds > MAX_SECONDS)
        return INVALID("seconds is %g; use 0 to %d", seconds, MAX_SECONDS);
    if (r->api->telemetry.trace)
        return FAIL(ATTND_CONFLICT, "another trace is being recorded; ask again when it has ended");
    trace_t *trace = r->state = arena_alloc(&r->arena, sizeof *trace);
    if (!trace)
        return ATTND_OUT_OF_MEMORY;
    *trace = (trace_t){.begin_ns = r->arrived_ns,
                       .end_ns = r->arrived_ns + (int64_t)(seconds * 1e9),
                       .num_workers = sched_load(r->api->sched).num_workers};
    TRY(trace_reserve(trace, &r->arena));
    r->api->telemetry.trace = trace;
    r->api->tracing = r;
    request_suspend(r, finish);
    return ATTND_OK;
}
