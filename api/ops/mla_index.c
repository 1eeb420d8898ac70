/* mla_index: the best keys for each query row, as lists that mla takes. */
#include "api/ops/attention.h"
#include "api/ops/paged.h"
#include "kernels/index/index.h"

enum { Q, WEIGHTS, KV_LAST = PAGED_SLOTS_END, TOPK_INDICES, SCORES };
enum { TOPK = CACHE_PARAMETERS_END, CAUSAL, K_SCALE };

typedef struct {
    attnd_mla_index_problem_t problem;
    float k_scale; /* of the caller's pool */
    bool has_kv_last;
} settings_t;

static attnd_status_t check(call_t *call) {
    settings_t *settings = call->settings;
    attnd_mla_index_problem_t *problem = &settings->problem;
    problem->dtype = call->dtype;
    problem->num_heads = SIZE(call, HEADS);
    problem->head_dim = SIZE(call, HEAD_DIM);
    problem->topk = SIZE(call, TOP_K) = (int32_t)call->parameters[TOPK].integer;
    problem->causal = call->parameters[CAUSAL].flag;
    settings->has_kv_last = call_has(call, KV_LAST);
    if (problem->num_heads < 1 || problem->num_heads > ATTND_INDEX_MAX_HEADS)
        return refuse_shape(call, Q, "use 1 to %d heads", ATTND_INDEX_MAX_HEADS);
    if (index_check_head_dim(problem->head_dim) != ATTND_OK)
        return refuse_shape(call, Q, "use a head_dim that is a multiple of 16, up to %d",
                            ATTND_INDEX_MAX_HEAD_DIM);
    SIZE(call, KV_HEADS) = 1;
    TRY(check_paged_source(call, CACHE_INDEX, &call->parameters[CAUSAL]));
    count_paged_work(call, 2.0 * problem->num_heads * problem->head_dim);
    TRY(read_pool_type(call, &problem->kv_dtype));
    return read_pool_scale(call, K_SCALE, &settings->k_scale);
}

static attnd_status_t plan(batch_t *batch) {
    const settings_t *settings = batch_settings(batch);
    TRY(plan_callers_pages(batch));
    if (settings->has_kv_last)
        TRY(join_indices(batch, KV_LAST, FOR_DEVICE, NULL));
    attnd_mla_index_problem_t problem = settings->problem;
    problem.batch = batch->paged;
    return attnd_mla_index_plan(batch->plan, &problem);
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    const settings_t *settings = batch_settings(batch);
    locate_callers_pages(batch);
    attnd_mla_index_tensors_t tensors = {
        .q.data = batch->data[Q],
        .weights = batch->data[WEIGHTS],
        .k = batch->pools[PART_K],
        .num_pages = batch->num_pages,
        .kv_indices = batch->kv_indices,
        .kv_last = batch->data[KV_LAST],
        .topk_indices = batch->data[TOPK_INDICES],
        .scores = batch->data[SCORES],
        .k_scale = batch->jobs[0]->cache ? batch->scales[PART_K] : settings->k_scale,
    };
    return attnd_mla_index_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_mla_index = {
    .name = "mla_index",
    .tensors = {
        [Q] = {"q", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, MAIN_TYPE},
        [WEIGHTS] = {"weights", DT(FP32), {TOKENS, HEADS}},
        [NEW_K] = {"k", DT_HALF, {TOKENS, 1, HEAD_DIM}, MAIN_TYPE | OPTIONAL},
        CACHE_INPUTS(OPTIONAL),
        [POOL_K] = {"k_cache", DT_POOL, {PAGES, PAGE_SLOTS, 1, HEAD_DIM}, SHARED | OPTIONAL},
        PAGE_TABLE_INPUTS,
        [KV_LAST] = {"kv_last", DT_INDEX, {TOKENS}, INDICES | OPTIONAL},
        [TOPK_INDICES] = {"topk_indices", DT(INT32), {TOKENS, TOP_K}, OUTPUT},
        [SCORES] = {"scores", DT(FP32), {TOKENS, TOP_K}, OUTPUT | OPTIONAL},
    },
    .parameters = {
        CACHE_PARAMETERS(false),
        [TOPK] = {"topk", IS_INTEGER, 1, ATTND_MLA_MAX_TOPK, .is_required = true},
        [CAUSAL] = {"causal", .kind = IS_FLAG},
        [K_SCALE] = SCALE_PARAMETER("k_scale", false),
    },
    .settings_bytes = sizeof(settings_t),
    .check = check,
    .runner = {.plan = plan, .run = run},
};
/* clang-format on */
