/* Counts and times, which /metrics and the protocol's statistics report. Loop thread only. */
#pragma once

#include "api/ops/op.h"
#include "api/routes/routes.h"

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

typedef struct stats {
    op_stats_t ops[NUM_OPS];
    double started_s;                 /* since 1970 */
    int64_t outcomes[][STATUS_COUNT]; /* by route, and then those with none */
} stats_t;

attnd_status_t stats_create(stats_t **stats);
void stats_destroy(stats_t *stats);

/* `route` may be NULL. */
void stats_count_request(const exchange_t *x, const route_t *route, attnd_status_t status);

/* A job that ran. */
void stats_count_job(stats_t *stats, int op, const job_t *job);
