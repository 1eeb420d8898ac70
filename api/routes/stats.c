/* The statistics of the protocol. perf_analyzer reads every field unchecked. */

#include "api/routes/routes.h"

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

attnd_status_t route_model_stats(request_t *r) {
    int only = -1;
    if (r->name)
        TRY(op_find(r->name, &only));
    json_begin_object(&r->text, NULL);
    json_begin_array(&r->text, "model_stats");
    for (int op = 0; op < NUM_OPS; op++)
        if (only < 0 || op == only)
            put_op(&r->text, ops[op]->name, &r->api->telemetry.ops[op]);
    json_end_array(&r->text);
    json_end_object(&r->text);
    return request_reply(r);
}
