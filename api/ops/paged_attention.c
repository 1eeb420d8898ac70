/* paged_attention: grouped-query attention over paged KV, in 16 bits or FP8. */
#include "api/ops/attention.h"
#include "api/ops/paged.h"

enum { Q, SINKS, O = PAGED_SLOTS_END, LSE };
enum { ATTENTION = CACHE_PARAMETERS_END, K_SCALE = ATTENTION + NUM_ATTENTION_PARAMETERS, V_SCALE };

typedef struct {
    attnd_paged_attention_problem_t problem;
    float scales[MAX_PARTS]; /* of the caller's pools */
} settings_t;

static attnd_status_t check_pool_types(const call_t *call) {
    attnd_dtype_t k = call->args[POOL_K].type.dtype, v = call->args[POOL_V].type.dtype;
    if (k != v)
        return INVALID("v_cache is %s; use %s, as k_cache does", attnd_dtype_name(v),
                       attnd_dtype_name(k));
    if (k != call->dtype && k != ATTND_FP8_E4M3)
        return INVALID("k_cache is %s; use FP8_E4M3, or %s as q does", attnd_dtype_name(k),
                       attnd_dtype_name(call->dtype));
    return ATTND_OK;
}

static attnd_status_t read_scales(const call_t *call, settings_t *settings) {
    for (int part = 0; part < MAX_PARTS; part++) {
        const parameter_t *scale = &call->parameters[K_SCALE + part];
        const char *name = call->op->parameters[K_SCALE + part].name;
        if (scale->is_given && call->cache)
            return INVALID("%s is a parameter only with the caller's pools; a cache has its own",
                           name);
        if (scale->is_given && settings->problem.kv_dtype != ATTND_FP8_E4M3)
            return INVALID("%s is given, but k_cache is %s; only FP8_E4M3 pools are scaled", name,
                           attnd_dtype_name(settings->problem.kv_dtype));
        settings->scales[part] = scale->real;
    }
    return ATTND_OK;
}

static attnd_status_t check(call_t *call) {
    settings_t *settings = call->settings;
    const cache_t *cache = call->cache;
    const parameter_t *attention = &call->parameters[ATTENTION];
    SIZE(call, VALUE_DIM) = SIZE(call, HEAD_DIM);
    call->job->access.window = attention_window(attention);
    call->job->is_causal = attention[AT_CAUSAL].flag;
    TRY(check_paged_source(call, CACHE_GQA, &attention[AT_CAUSAL], attention_pair_flops(call)));
    if (cache)
        SIZE(call, KV_HEADS) = cache->parts[PART_K].type.heads;
    else
        TRY(check_pool_types(call));
    settings->problem.kv_dtype = cache ? cache->config.dtype : call->args[POOL_K].type.dtype;
    TRY(read_scales(call, settings));
    return read_attention(call, attention, &settings->problem.attention);
}

static attnd_status_t plan(batch_t *batch) {
    const settings_t *settings = batch_settings(batch);
    TRY(plan_callers_pages(batch));
    attnd_paged_attention_problem_t problem = settings->problem;
    problem.batch = batch->paged;
    return attnd_paged_attention_plan(batch->plan, &problem);
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    const settings_t *settings = batch_settings(batch);
    const float *scales = batch->jobs[0]->cache ? batch->scales : settings->scales;
    locate_callers_pages(batch);
    attnd_paged_attention_tensors_t tensors = {
        .q.data = batch->data[Q],
        .k = batch->pools[PART_K],
        .v = batch->pools[PART_V],
        .num_pages = batch->num_pages,
        .kv_indices = batch->kv_indices,
        .k_scale = scales[PART_K],
        .v_scale = scales[PART_V],
        .sinks = batch->data[SINKS],
        .o.data = batch->data[O],
        .lse = batch->data[LSE],
    };
    return attnd_paged_attention_run(batch->plan, &tensors, launch);
}

#define DT_POOL (DT_HALF | DT(FP8_E4M3))

/* clang-format off */
const op_t op_paged_attention = {
    .name = "paged_attention",
    .tensors = {
        [Q] = {"q", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, MAIN_TYPE},
        [SINKS] = {"sinks", DT(FP32), {HEADS}, SHARED | OPTIONAL},
        [NEW_K] = {"k", DT_HALF, {TOKENS, KV_HEADS, HEAD_DIM}, MAIN_TYPE | OPTIONAL},
        [NEW_V] = {"v", DT_HALF, {TOKENS, KV_HEADS, HEAD_DIM}, MAIN_TYPE | OPTIONAL},
        CACHE_INPUTS(OPTIONAL),
        [POOL_K] = {"k_cache", DT_POOL, {PAGES, PAGE_SLOTS, KV_HEADS, HEAD_DIM}, SHARED | OPTIONAL},
        [POOL_V] = {"v_cache", DT_POOL, {PAGES, PAGE_SLOTS, KV_HEADS, HEAD_DIM}, SHARED | OPTIONAL},
        PAGE_TABLE_INPUTS,
        [O] = {"o", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, OUTPUT | MAIN_TYPE},
        [LSE] = {"lse", DT(FP32), {TOKENS, HEADS}, OUTPUT | OPTIONAL},
    },
    .parameters = {
        CACHE_PARAMETERS(false),
        ATTENTION_PARAMETERS(ATTENTION),
        [K_SCALE] = SCALE_PARAMETER("k_scale", false),
        [V_SCALE] = SCALE_PARAMETER("v_scale", false),
    },
    .settings_bytes = sizeof(settings_t),
    .check = check,
    .runner = {plan, run},
};
/* clang-format on */
