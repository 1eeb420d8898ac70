#include "api/telemetry/telemetry.h"

#include "core/alloc.h"

#define US(count) ((int64_t)(count)*1000)
#define MS(count) US((count)*1000)

const int64_t time_bounds_ns[HISTOGRAM_BOUNDS] = {
    US(10), US(25), US(50), US(100), US(250), US(500), MS(1),    US(2500),
    MS(5),  MS(10), MS(25), MS(50),  MS(100), MS(250), MS(1000), MS(10000)};
const int64_t batch_bounds[HISTOGRAM_BOUNDS] = {1,  2,  4,  8,   12,  16,  24,  32,
                                                48, 64, 96, 128, 192, 256, 512, 1024};

int64_t unix_time_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (int64_t)time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

attnd_status_t telemetry_init(telemetry_t *telemetry, size_t num_routes) {
    telemetry->started_unix_ms = unix_time_ms();
    telemetry->outcomes = mem_zalloc(num_routes + 1, sizeof *telemetry->outcomes);
    return telemetry->outcomes ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

void telemetry_free(telemetry_t *telemetry) {
    mem_free(telemetry->outcomes);
}

static void observe(histogram_t *histogram, const int64_t *bounds, int64_t value) {
    int bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && value > bounds[bucket])
        bucket++;
    histogram->buckets[bucket]++;
    histogram->count++;
    histogram->sum += value;
}

void telemetry_on_reply(telemetry_t *telemetry, size_t route, int op, attnd_status_t status,
                        int64_t arrived_ns) {
    telemetry->outcomes[route][status]++;
    if (op < 0)
        return;
    op_stats_t *stats = &telemetry->ops[op];
    stats->outcomes[status]++;
    stats->last_ns = now_ns();
    if (arrived_ns)
        *(status == ATTND_OK ? &stats->success_ns : &stats->failure_ns) +=
            stats->last_ns - arrived_ns;
}

void telemetry_on_job(telemetry_t *telemetry, int op, const job_t *job) {
    op_stats_t *stats = &telemetry->ops[op];
    observe(&stats->queue_ns, time_bounds_ns, job->started_ns - job->arrived_ns);
    observe(&stats->compute_ns, time_bounds_ns, job->computed_ns - job->launched_ns);
    stats->input_ns += job->launched_ns - job->started_ns;
    stats->output_ns += job->finished_ns - job->computed_ns;
    if (job->leads_batch)
        observe(&stats->batch_requests, batch_bounds, job->batch_requests);
    if (telemetry->trace)
        trace_add_job(telemetry->trace, ops[op]->name, job);
}
