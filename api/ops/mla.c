/* mla: multi-head latent attention over paged KV. */
#include "api/ops/attention.h"
#include "api/ops/mla_lists.h"
#include "api/ops/paged.h"
#include "kernels/profile/decode.h"

enum { Q_NOPE, Q_PE, SINKS = PAGED_SLOTS_END, O = LIST_SLOTS_END, LSE, TRACE };
enum { SM_SCALE = CACHE_PARAMETERS_END, CAUSAL, K_SCALE };
enum { PROFILE_BYTES = 4 * MIB };

typedef struct {
    attnd_mla_problem_t problem;
    float k_scale;          /* of the caller's pools */
    bool lists_in_place[2]; /* so that only calls that agree share a launch */
} settings_t;

static attnd_status_t check_queries(const call_t *call) {
    if (SIZE(call, HEADS) < 1 || SIZE(call, HEADS) > ATTND_MLA_MAX_HEADS)
        return refuse_shape(call, Q_NOPE, "use 1 to %d heads", ATTND_MLA_MAX_HEADS);
    if (SIZE(call, LATENT_DIM) != 256 && SIZE(call, LATENT_DIM) != 512)
        return refuse_shape(call, Q_NOPE, "use a latent_dim of 256 or 512");
    int32_t rope_dim = SIZE(call, ROPE_DIM);
    if (call->cache && call->cache->config.kind == CACHE_MLA)
        rope_dim = call->cache->parts[PART_V].type.dim;
    if (!call_has(call, Q_PE) && rope_dim)
        return INVALID("mla needs the input q_pe, since the keys have a rotary part");
    if (call_has(call, Q_PE) && rope_dim != SIZE(call, ROPE_DIM))
        return refuse_shape(call, Q_PE, "the cache %s has rope_dim %d", call->cache->named.name,
                            rope_dim);
    if (rope_dim != 0 && rope_dim != ATTND_MLA_ROPE_DIM)
        return refuse_shape(call, Q_PE, "use a rope_dim of 64, or no rotary part");
    return ATTND_OK;
}

static attnd_status_t check(call_t *call) {
    TRY(check_queries(call));
    settings_t *settings = call->settings;
    attnd_mla_problem_t *problem = &settings->problem;
    problem->dtype = call->dtype;
    problem->num_heads = SIZE(call, HEADS);
    problem->sm_scale = call->parameters[SM_SCALE].real;
    problem->causal = call->parameters[CAUSAL].flag;
    problem->latent_dim = SIZE(call, LATENT_DIM);
    problem->no_rope = SIZE(call, ROPE_DIM) == 0;
    TRY(check_paged_source(call, CACHE_MLA, &call->parameters[CAUSAL]));
    TRY(read_pool_type(call, &problem->kv_dtype));
    TRY(read_pool_scale(call, K_SCALE, &settings->k_scale));
    TRY(check_lists(call, problem));
    for (int slot = TOPK_INDICES; slot <= EXTRA_INDICES; slot++)
        settings->lists_in_place[slot - TOPK_INDICES] = call_reads_in_place(call, slot);
    double pair_flops = 2.0 * problem->num_heads * (2 * problem->latent_dim + SIZE(call, ROPE_DIM));
    if (problem->topk)
        call->job->flops = pair_flops * SIZE(call, TOKENS) * (problem->topk + problem->extra_topk);
    else
        count_paged_work(call, pair_flops);
    call->args[TRACE].type.sides[0] = PROFILE_BYTES;
    call->may_merge &= !call_has(call, TRACE);
    return ATTND_OK;
}

static attnd_status_t plan(batch_t *batch) {
    const settings_t *settings = batch_settings(batch);
    TRY(plan_callers_pages(batch));
    attnd_mla_problem_t problem = settings->problem;
    problem.batch = batch->paged;
    if (problem.topk)
        TRY(plan_lists(batch, &problem));
    return attnd_mla_plan(batch->plan, &problem);
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    const settings_t *settings = batch_settings(batch);
    locate_callers_pages(batch);
    attnd_mla_tensors_t tensors = {
        .q_nope.data = batch->data[Q_NOPE],
        .q_pe.data = batch->data[Q_PE],
        .ckv = batch->pools[PART_K],
        .kpe = batch->pools[PART_V],
        .num_pages = batch->num_pages,
        .kv_indices = batch->kv_indices,
        .o.data = batch->data[O],
        .lse = batch->data[LSE],
        .sinks = batch->data[SINKS],
        .k_scale = batch->jobs[0]->cache ? batch->scales[PART_K] : settings->k_scale,
        .topk_indices = batch->data[TOPK_INDICES],
        .extra_indices = batch->data[EXTRA_INDICES],
        .extra_ckv.data = batch->data[EXTRA_CKV],
        .extra_kpe.data = batch->data[EXTRA_KPE],
        .extra_num_pages = SIZE(batch->jobs[0], EXTRA_PAGES),
    };
    if (!batch->data[TRACE] || launch->slice > 1)
        return attnd_mla_run(batch->plan, &tensors, launch);
    attnd_launch_t profiled = *launch;
    profiled.profile = batch->data[TRACE];
    profiled.profile_bytes = PROFILE_BYTES;
    TRY(device_memset(batch->device, profiled.profile, 0, PROFILE_BYTES, launch->stream));
    return attnd_mla_run(batch->plan, &tensors, &profiled);
}

/* Turns the kernel's records into a Perfetto trace. */
static attnd_status_t finish(call_t *call) {
    argument_t *trace = &call->args[TRACE];
    text_t text = {0};
    attnd_status_t status =
        profile_decode(trace->host, trace->bytes, call->job->kernel, &text, NULL);
    if (status == ATTND_OK && !(trace->host = arena_copy(call->arena, text.data, text.length)))
        status = ATTND_OUT_OF_MEMORY;
    trace->bytes = text.length;
    trace->count = trace->type.sides[0] = (int64_t)text.length;
    text_free(&text);
    return status;
}

/* clang-format off */
const op_t op_mla = {
    .name = "mla",
    .tensors = {
        [Q_NOPE] = {"q_nope", DT_HALF, {TOKENS, HEADS, LATENT_DIM}, MAIN_TYPE},
        [Q_PE] = {"q_pe", DT_HALF, {TOKENS, HEADS, ROPE_DIM}, MAIN_TYPE | OPTIONAL},
        [NEW_K] = {"ckv", DT_HALF, {TOKENS, LATENT_DIM}, MAIN_TYPE | OPTIONAL},
        [NEW_V] = {"kpe", DT_HALF, {TOKENS, ROPE_DIM}, MAIN_TYPE | OPTIONAL},
        CACHE_INPUTS(OPTIONAL),
        [POOL_K] = {"ckv_cache", DT_POOL, {PAGES, PAGE_SLOTS, LATENT_DIM}, SHARED | OPTIONAL},
        [POOL_V] = {"kpe_cache", DT_POOL, {PAGES, PAGE_SLOTS, ROPE_DIM}, SHARED | OPTIONAL},
        PAGE_TABLE_INPUTS,
        [SINKS] = {"sinks", DT(FP32), {HEADS}, SHARED | OPTIONAL},
        [TOPK_INDICES] = {"topk_indices", DT_INDEX, {TOKENS, TOP_K}, INDICES | IN_PLACE | OPTIONAL},
        [EXTRA_INDICES] = {"extra_indices", DT_INDEX, {TOKENS, EXTRA_TOP_K}, INDICES | IN_PLACE | OPTIONAL},
        [EXTRA_CKV] = {"extra_ckv_cache", DT_POOL, {EXTRA_PAGES, EXTRA_PAGE_SLOTS, LATENT_DIM}, SHARED | OPTIONAL},
        [EXTRA_KPE] = {"extra_kpe_cache", DT_POOL, {EXTRA_PAGES, EXTRA_PAGE_SLOTS, ROPE_DIM}, SHARED | OPTIONAL},
        [O] = {"o", DT_HALF, {TOKENS, HEADS, LATENT_DIM}, OUTPUT | MAIN_TYPE},
        [LSE] = {"lse", DT(FP32), {TOKENS, HEADS}, OUTPUT | OPTIONAL},
        [TRACE] = {"trace", DT(UINT8), {ANY}, OUTPUT | OPTIONAL | REPLY_ONLY},
    },
    .parameters = {
        CACHE_PARAMETERS(false),
        [SM_SCALE] = SCALE_PARAMETER("sm_scale", true),
        [CAUSAL] = {"causal", .kind = IS_FLAG},
        [K_SCALE] = SCALE_PARAMETER("k_scale", false),
    },
    .settings_bytes = sizeof(settings_t),
    .check = check,
    .runner = {.plan = plan, .run = run},
    .finish = finish,
};
/* clang-format on */
