/* mla: multi-head latent attention over paged KV. */
#include "api/ops/attention.h"
#include "api/ops/paged.h"
#include "kernels/profile/decode.h"

enum { Q_NOPE, Q_PE, O = PAGED_SLOTS_END, LSE, TRACE };
enum { SM_SCALE = CACHE_PARAMETERS_END, CAUSAL };
enum { LATENT = ATTND_MLA_LATENT_DIM, ROPE = ATTND_MLA_ROPE_DIM };
enum { PROFILE_BYTES = 4 * MIB };

static attnd_status_t check(call_t *call) {
    int32_t heads = SIZE(call, HEADS);
    if (heads < 1 || heads > ATTND_MLA_MAX_HEADS)
        return refuse_shape(call, Q_NOPE, "use 1 to %d heads", ATTND_MLA_MAX_HEADS);
    attnd_mla_problem_t *problem = call->settings;
    problem->dtype = call->dtype;
    problem->num_heads = heads;
    problem->sm_scale = call->parameters[SM_SCALE].real;
    problem->causal = call->parameters[CAUSAL].flag;
    TRY(check_paged_source(call, CACHE_MLA, &call->parameters[CAUSAL],
                           2.0 * heads * (2 * LATENT + ROPE)));
    call->args[TRACE].type.sides[0] = PROFILE_BYTES;
    call->may_merge &= !call_has(call, TRACE);
    return ATTND_OK;
}

static attnd_status_t plan(batch_t *batch) {
    TRY(plan_callers_pages(batch));
    attnd_mla_problem_t problem = *(const attnd_mla_problem_t *)batch_settings(batch);
    problem.batch = batch->paged;
    return attnd_mla_plan(batch->plan, &problem);
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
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
        [Q_NOPE] = {"q_nope", DT_HALF, {TOKENS, HEADS, LATENT}, MAIN_TYPE},
        [Q_PE] = {"q_pe", DT_HALF, {TOKENS, HEADS, ROPE}, MAIN_TYPE},
        [NEW_K] = {"ckv", DT_HALF, {TOKENS, LATENT}, MAIN_TYPE | OPTIONAL},
        [NEW_V] = {"kpe", DT_HALF, {TOKENS, ROPE}, MAIN_TYPE | OPTIONAL},
        CACHE_INPUTS(OPTIONAL),
        [POOL_K] = {"ckv_cache", DT_HALF, {PAGES, PAGE_SLOTS, LATENT}, MAIN_TYPE | SHARED | OPTIONAL},
        [POOL_V] = {"kpe_cache", DT_HALF, {PAGES, PAGE_SLOTS, ROPE}, MAIN_TYPE | SHARED | OPTIONAL},
        PAGE_TABLE_INPUTS,
        [O] = {"o", DT_HALF, {TOKENS, HEADS, LATENT}, OUTPUT | MAIN_TYPE},
        [LSE] = {"lse", DT(FP32), {TOKENS, HEADS}, OUTPUT | OPTIONAL},
        [TRACE] = {"trace", DT(UINT8), {ANY}, OUTPUT | OPTIONAL | REPLY_ONLY},
    },
    .parameters = {
        CACHE_PARAMETERS(false),
        [SM_SCALE] = SCALE_PARAMETER("sm_scale", true),
        [CAUSAL] = {"causal", .kind = IS_FLAG},
    },
    .settings_bytes = sizeof(attnd_mla_problem_t),
    .check = check,
    .runner = {plan, run},
    .finish = finish,
};
/* clang-format on */
