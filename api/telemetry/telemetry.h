/* Counts and times, which /metrics, the protocol's statistics and /v2/trace report. It is told of
 * events, and knows no request. Loop thread only. */
#pragma once

#include "api/ops/op.h"
#include "api/telemetry/trace.h"

enum { HISTOGRAM_BOUNDS = 16 };

/* buckets[i] counts the values above bounds[i - 1] and up to bounds[i]; the last has no bound. */
typedef struct {
    int64_t buckets[HISTOGRAM_BOUNDS + 1];
    int64_t count, sum;
} histogram_t;

extern const int64_t time_bounds_ns[HISTOGRAM_BOUNDS], batch_bounds[HISTOGRAM_BOUNDS];

typedef struct {
    int64_t outcomes[STATUS_COUNT];
    int64_t success_ns, failure_ns; /* from a request's last byte to its reply */
    int64_t input_ns, output_ns;
    int64_t last_ns;
    histogram_t queue_ns, compute_ns; /* by request */
    histogram_t batch_requests;       /* by launch */
} op_stats_t;

typedef struct {
    op_stats_t ops[NUM_OPS];
    int64_t (*outcomes)[STATUS_COUNT]; /* by route, and then for requests with none */
    int64_t started_unix_ms;
    trace_t *trace; /* the one being recorded, or NULL */
} telemetry_t;

attnd_status_t telemetry_init(telemetry_t *telemetry, size_t num_routes);
void telemetry_free(telemetry_t *telemetry);

/* A reply begins. `op` is -1, and `arrived_ns` 0, if the request did not get that far. */
void telemetry_on_reply(telemetry_t *telemetry, size_t route, int op, attnd_status_t status,
                        int64_t arrived_ns);

/* An op's job has run. */
void telemetry_on_job(telemetry_t *telemetry, int op, const job_t *job);

int64_t unix_time_ms(void);
