#include "api/routes/stats.h"

#include "api/context.h"
#include "core/alloc.h"

#define US(count) ((int64_t)(count)*1000)
#define MS(count) US((count)*1000)

const int64_t time_bounds_ns[HISTOGRAM_BOUNDS] = {
    US(10), US(25), US(50), US(100), US(250), US(500), MS(1),    US(2500),
    MS(5),  MS(10), MS(25), MS(50),  MS(100), MS(250), MS(1000), MS(10000)};
const int64_t batch_bounds[HISTOGRAM_BOUNDS] = {1,  2,  4,  8,   12,  16,  24,  32,
                                                48, 64, 96, 128, 192, 256, 512, 1024};

static int64_t unix_time_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (int64_t)time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

attnd_status_t stats_create(stats_t **result) {
    stats_t *stats = mem_zalloc(1, sizeof *stats + (num_routes + 1) * sizeof stats->outcomes[0]);
    if (!stats)
        return ATTND_OUT_OF_MEMORY;
    stats->started_s = (double)unix_time_ms() / 1000;
    *result = stats;
    return ATTND_OK;
}

void stats_destroy(stats_t *stats) {
    mem_free(stats);
}

static void observe(histogram_t *histogram, const int64_t *bounds, int64_t value) {
    int bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && value > bounds[bucket])
        bucket++;
    histogram->buckets[bucket]++;
    histogram->count++;
    histogram->sum += value;
}

void stats_count_request(const exchange_t *x, const route_t *route, attnd_status_t status) {
    stats_t *stats = x->api->stats;
    stats->outcomes[route ? (size_t)(route - routes) : num_routes][status]++;
    if (x->op < 0)
        return;
    op_stats_t *op = &stats->ops[x->op];
    op->outcomes[status]++;
    op->last_ns = now_ns();
    if (x->arrived_ns)
        *(status == ATTND_OK ? &op->success_ns : &op->failure_ns) += op->last_ns - x->arrived_ns;
}

void stats_count_job(stats_t *stats, int index, const job_t *job) {
    op_stats_t *op = &stats->ops[index];
    observe(&op->queue_ns, time_bounds_ns, job->started_ns - job->arrived_ns);
    observe(&op->compute_ns, time_bounds_ns, job->computed_ns - job->launched_ns);
    op->input_ns += job->launched_ns - job->started_ns;
    op->output_ns += job->finished_ns - job->computed_ns;
    if (job->leads_batch)
        observe(&op->batch_requests, batch_bounds, job->batch_requests);
}

/* ---- The protocol's statistics. perf_analyzer reads every field unchecked. ---- */

static void put_duration(text_t *text, const char *key, int64_t count, int64_t ns) {
    json_begin_object(text, key);
    json_put_int(text, "count", count);
    json_put_int(text, "ns", ns);
    json_end_object(text);
}

static void put_op(text_t *text, const char *name, const op_stats_t *op) {
    int64_t failures = 0, ran = op->queue_ns.count;
    for (int status = ATTND_OK + 1; status < STATUS_COUNT; status++)
        failures += op->outcomes[status];
    json_begin_object(text, NULL);
    json_put_string(text, "name", name);
    json_put_string(text, "version", "1");
    json_put_int(text, "last_inference",
                 op->last_ns ? unix_time_ms() - (now_ns() - op->last_ns) / 1000000 : 0);
    json_put_int(text, "inference_count", ran);
    json_put_int(text, "execution_count", op->batch_requests.count);
    json_begin_object(text, "inference_stats");
    put_duration(text, "success", op->outcomes[ATTND_OK], op->success_ns);
    put_duration(text, "fail", failures, op->failure_ns);
    put_duration(text, "queue", ran, op->queue_ns.sum);
    put_duration(text, "compute_input", ran, op->input_ns);
    put_duration(text, "compute_infer", ran, op->compute_ns.sum);
    put_duration(text, "compute_output", ran, op->output_ns);
    put_duration(text, "cache_hit", 0, 0);
    put_duration(text, "cache_miss", 0, 0);
    json_end_object(text);
    json_put_raw(text, "batch_stats", "[]");
    json_put_raw(text, "response_stats", "{}");
    json_put_raw(text, "memory_usage", "[]");
    json_end_object(text);
}

attnd_status_t route_model_stats(exchange_t *x) {
    int only = -1;
    if (x->name)
        TRY(op_find(x->name, &only));
    json_begin_object(&x->text, NULL);
    json_begin_array(&x->text, "model_stats");
    for (int op = 0; op < NUM_OPS; op++)
        if (only < 0 || op == only)
            put_op(&x->text, ops[op]->name, &x->api->stats->ops[op]);
    json_end_array(&x->text);
    json_end_object(&x->text);
    return exchange_reply(x);
}
