/* paged_attention: grouped-query attention over paged KV, in 16 bits or FP8. */
#include "api/ops/attention.h"
#include "api/ops/paged.h"
#include "kvcache/groups.h"

enum { Q, SINKS, KV_FIRST = PAGED_SLOTS_END, KV_LAST, O, LSE };
enum { ATTENTION = CACHE_PARAMETERS_END, K_SCALE = ATTENTION + NUM_ATTENTION_PARAMETERS, V_SCALE };

typedef struct {
    attnd_paged_attention_problem_t problem;
    float scales[KV_PARTS]; /* of the caller's pools */
    ranges_t ranges;
} settings_t;

static attnd_status_t check(call_t *call) {
    settings_t *settings = call->settings;
    const parameter_t *attention = &call->parameters[ATTENTION];
    call->job->access.window = attention_window(attention);
    call->job->is_causal = attention[AT_CAUSAL].flag;
    TRY(check_paged_source(call, CACHE_GQA, &attention[AT_CAUSAL]));
    if (call->cache) {
        SIZE(call, KV_HEADS) = call->cache->parts[PART_K].type.heads;
        SIZE(call, VALUE_DIM) = call->cache->parts[PART_V].type.dim;
    }
    count_paged_work(call, attention_pair_flops(call));
    TRY(read_pool_type(call, &settings->problem.kv_dtype));
    TRY(read_pool_scale(call, K_SCALE, &settings->scales[PART_K]));
    TRY(read_pool_scale(call, V_SCALE, &settings->scales[PART_V]));
    settings->ranges = read_ranges(call, KV_FIRST);
    return read_attention(call, attention, &settings->problem.attention);
}

/* Each sequence's full pages before its first query row. */
static void list_pages(const batch_t *batch, page_list_t *lists) {
    const attnd_paged_batch_t *paged = &batch->paged;
    for (int32_t j = 0, b = 0; j < batch->num_jobs; j++) {
        const job_t *job = batch->jobs[j];
        for (int32_t i = 0; i < SIZE(job, SEQUENCES); i++, b++) {
            int32_t rows = paged->qo_indptr[b + 1] - paged->qo_indptr[b];
            lists[b] = (page_list_t){0};
            if (rows == 0 || paged->kv_lens[b] <= rows)
                continue;
            lists[b].count = (paged->kv_lens[b] - rows) / paged->page_size;
            lists[b].pages = job->cache ? job->access.entries[i].sequence->pages
                                        : job->operands[KV_INDICES].indices +
                                              job->operands[KV_INDPTR].indices[i];
        }
    }
}

static attnd_status_t find_shared_prefixes(batch_t *batch,
                                           attnd_paged_attention_problem_t *problem) {
    int32_t count = batch->paged.batch_size;
    if (count < 2 || problem->attention.window)
        return ATTND_OK;
    page_list_t *lists = batch_scratch(batch, (size_t)count * sizeof *lists);
    attnd_shared_prefix_t *prefix = batch_scratch(batch, (size_t)count * sizeof *prefix);
    if (!lists || !prefix)
        return ATTND_OUT_OF_MEMORY;
    list_pages(batch, lists);
    int64_t saved_pages;
    TRY(groups_find(lists, count, batch->paged.page_size, batch->scratch, prefix, &saved_pages));
    problem->shared_prefix = saved_pages ? prefix : NULL;
    return ATTND_OK;
}

static attnd_status_t plan(batch_t *batch) {
    const settings_t *settings = batch_settings(batch);
    TRY(plan_callers_pages(batch));
    attnd_paged_attention_problem_t problem = settings->problem;
    problem.batch = batch->paged;
    TRY(stage_ranges(batch, KV_FIRST, settings->ranges, &problem.kv_ranges));
    TRY(find_shared_prefixes(batch, &problem));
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
        .kv_first = batch->data[KV_FIRST],
        .kv_last = batch->data[KV_LAST],
    };
    return attnd_paged_attention_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_paged_attention = {
    .name = "paged_attention",
    .tensors = {
        [Q] = {"q", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, MAIN_TYPE},
        [SINKS] = {"sinks", DT(FP32), {HEADS}, SHARED | OPTIONAL},
        [NEW_K] = {"k", DT_HALF, {TOKENS, KV_HEADS, HEAD_DIM}, MAIN_TYPE | OPTIONAL},
        [NEW_V] = {"v", DT_HALF, {TOKENS, KV_HEADS, VALUE_DIM}, MAIN_TYPE | OPTIONAL},
        CACHE_INPUTS(OPTIONAL),
        [POOL_K] = {"k_cache", DT_POOL, {PAGES, PAGE_SLOTS, KV_HEADS, HEAD_DIM}, SHARED | OPTIONAL},
        [POOL_V] = {"v_cache", DT_POOL, {PAGES, PAGE_SLOTS, KV_HEADS, VALUE_DIM}, SHARED | OPTIONAL},
        PAGE_TABLE_INPUTS,
        RANGE_INPUTS(KV_FIRST),
        [O] = {"o", DT_HALF, {TOKENS, HEADS, VALUE_DIM}, OUTPUT | MAIN_TYPE},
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
    .runner = {.plan = plan, .run = run},
};
/* clang-format on */
