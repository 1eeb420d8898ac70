/* prefill: attention over a ragged batch that brings its own K and V. */
#include "api/ops/attention.h"
#include "api/ops/indices.h"

enum { Q, K, V, QO_INDPTR, KV_INDPTR, SINKS, KV_FIRST, KV_LAST, O, LSE };

typedef struct {
    attnd_attention_t attention;
    ranges_t ranges;
} settings_t;

static attnd_status_t split_queries(call_t *call) {
    if (call_has(call, QO_INDPTR)) {
        TRY(count_sequences(call, QO_INDPTR));
        return check_split(call, QO_INDPTR, Q);
    }
    if (call_has(call, KV_INDPTR) && call->args[KV_INDPTR].count != 2)
        return refuse_shape(call, KV_INDPTR, "use [2] for one sequence, or give qo_indptr too");
    SIZE(call, SEQUENCES) = 1;
    return default_indices(call, QO_INDPTR, 2, SIZE(call, TOKENS));
}

static attnd_status_t split_keys(call_t *call) {
    if (call_has(call, KV_INDPTR))
        return check_split(call, KV_INDPTR, K);
    if (SIZE(call, SEQUENCES) == 1)
        return default_indices(call, KV_INDPTR, 2, SIZE(call, KV_TOKENS));
    if (SIZE(call, KV_TOKENS) != SIZE(call, TOKENS))
        return INVALID("q has %d rows and k has %d; say how k is split with kv_indptr",
                       SIZE(call, TOKENS), SIZE(call, KV_TOKENS));
    call->args[KV_INDPTR].indices = call->args[QO_INDPTR].indices;
    call->args[KV_INDPTR].count = call->args[QO_INDPTR].count;
    return ATTND_OK;
}

static attnd_status_t check(call_t *call) {
    settings_t *settings = call->settings;
    settings->ranges = read_ranges(call, KV_FIRST);
    TRY(read_attention(call, call->parameters, &settings->attention));
    TRY(split_queries(call));
    TRY(split_keys(call));
    call->job->access.window = attention_window(call->parameters);
    call->job->is_causal = call->parameters[AT_CAUSAL].flag;
    const int32_t *rows = call->args[QO_INDPTR].indices, *keys = call->args[KV_INDPTR].indices;
    for (int32_t b = 0; b < SIZE(call, SEQUENCES); b++)
        call->job->flops +=
            attention_pair_flops(call) *
            job_count_pairs(call->job, rows[b + 1] - rows[b], keys[b + 1] - keys[b]);
    call->may_merge = true;
    return ATTND_OK;
}

static attnd_status_t plan(batch_t *batch) {
    const settings_t *settings = batch_settings(batch);
    attnd_prefill_problem_t problem = {
        .attention = settings->attention,
        .batch_size = batch_total(batch, SEQUENCES),
    };
    TRY(join_indices(batch, QO_INDPTR, AS_INDPTR, &problem.qo_indptr));
    TRY(join_indices(batch, KV_INDPTR, AS_INDPTR, &problem.kv_indptr));
    TRY(stage_ranges(batch, KV_FIRST, settings->ranges, &problem.kv_ranges));
    return attnd_prefill_plan(batch->plan, &problem);
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    attnd_prefill_tensors_t tensors = {
        .q.data = batch->data[Q],
        .k.data = batch->data[K],
        .v.data = batch->data[V],
        .sinks = batch->data[SINKS],
        .o.data = batch->data[O],
        .lse = batch->data[LSE],
        .kv_first = batch->data[KV_FIRST],
        .kv_last = batch->data[KV_LAST],
    };
    return attnd_prefill_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_prefill = {
    .name = "prefill",
    .tensors = {
        [Q] = {"q", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, MAIN_TYPE},
        [K] = {"k", DT_HALF, {KV_TOKENS, KV_HEADS, HEAD_DIM}, MAIN_TYPE},
        [V] = {"v", DT_HALF, {KV_TOKENS, KV_HEADS, VALUE_DIM}, MAIN_TYPE},
        [QO_INDPTR] = {"qo_indptr", DT_INDEX, {ANY}, INDICES | OPTIONAL},
        [KV_INDPTR] = {"kv_indptr", DT_INDEX, {ANY}, INDICES | OPTIONAL},
        [SINKS] = {"sinks", DT(FP32), {HEADS}, SHARED | OPTIONAL},
        RANGE_INPUTS(KV_FIRST),
        [O] = {"o", DT_HALF, {TOKENS, HEADS, VALUE_DIM}, OUTPUT | MAIN_TYPE},
        [LSE] = {"lse", DT(FP32), {TOKENS, HEADS}, OUTPUT | OPTIONAL},
    },
    .parameters = {ATTENTION_PARAMETERS(0)},
    .settings_bytes = sizeof(settings_t),
    .check = check,
    .runner = {.plan = plan, .run = run},
};
/* clang-format on */
