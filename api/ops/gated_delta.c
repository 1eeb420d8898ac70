/* gated_delta: the gated delta rule, on a cache or on states in the caller's tensors. */
#include "api/ops/paged.h"
#include "kernels/delta/delta.h"

#include <float.h>
#include <inttypes.h>

enum { MIXED_QKV, A, B, CONV_WEIGHT };
enum { A_LOG = CACHE_SLOTS_END, DT_BIAS, STATE, CONV_STATE, O, FINAL_STATE, FINAL_CONV_STATE };
enum { NUM_K_HEADS = CACHE_PARAMETERS_END, HEAD_DIM_K, DECAY_LOWER_BOUND };

typedef attnd_gated_delta_problem_t problem_t;

/* ---- Heads and decays ---- */

/* The key heads come from the parameters or the cache, and the values fill the rest of a row. */
static attnd_status_t read_heads(const call_t *call, problem_t *problem) {
    const cache_config_t *config = call->cache ? &call->cache->config : NULL;
    int32_t *sizes[] = {&problem->num_k_heads, &problem->head_dim_k};
    for (int i = NUM_K_HEADS; i <= HEAD_DIM_K; i++) {
        const parameter_t *given = &call->parameters[i];
        const char *name = call->op->parameters[i].name;
        if (!config && !given->is_given)
            return INVALID("gated_delta needs the parameter %s, or else a cache", name);
        int64_t size = !config           ? given->integer
                       : i == HEAD_DIM_K ? config->head_dim_k
                                         : config->num_k_heads;
        if (given->is_given && given->integer != size)
            return INVALID("%s is %" PRId64 ", and the cache %s has %" PRId64, name, given->integer,
                           call->cache->named.name, size);
        *sizes[i - NUM_K_HEADS] = (int32_t)size;
    }
    int32_t heads = problem->num_v_heads = SIZE(call, VALUE_HEADS);
    if (config && heads != config->num_v_heads)
        return refuse_shape(call, B, "the cache %s has num_v_heads %" PRId64,
                            call->cache->named.name, config->num_v_heads);
    if (delta_check_heads(problem->num_k_heads, heads, 16, 16) != ATTND_OK)
        return refuse_shape(call, B, "%s", attnd_last_error());

    int32_t keys = 2 * problem->num_k_heads * problem->head_dim_k;
    int32_t values = SIZE(call, CHANNELS) - keys, dim = problem->head_dim_v = values / heads;
    if (config && values != heads * config->head_dim_v)
        return refuse_shape(call, MIXED_QKV, "the cache %s has %" PRId64 " channels",
                            call->cache->named.name, keys + heads * config->head_dim_v);
    TRY(delta_check_heads(problem->num_k_heads, heads, problem->head_dim_k, 16));
    if (values % heads || delta_check_heads(1, 1, 16, dim) != ATTND_OK)
        return refuse_shape(call, MIXED_QKV,
                            "use %d channels for q and k, and then for each of the %d value heads "
                            "a multiple of 16 up to %d",
                            keys, heads, ATTND_DELTA_MAX_HEAD_DIM);
    return ATTND_OK;
}

static bool has_shape(const call_t *call, int slot, tensor_type_t wanted) {
    wanted.dtype = call->args[slot].type.dtype;
    return tensor_same_type(&call->args[slot].type, &wanted);
}

static attnd_status_t read_decays(const call_t *call, problem_t *problem) {
    int64_t tokens = SIZE(call, TOKENS), heads = problem->num_v_heads, dim = problem->head_dim_k;
    int per_channel = problem->decay_per_channel = call->args[A].type.rank == 3;
    tensor_type_t a = {.rank = 2 + per_channel, {tokens, heads, dim}};
    tensor_type_t dt_bias = {.rank = 1 + per_channel, {heads, dim}};
    if (!has_shape(call, A, a))
        return refuse_shape(call, A,
                            "use [%" PRId64 ", %" PRId64 "] for a decay in each head, with a third "
                            "side of %" PRId64 " for one in each channel",
                            tokens, heads, dim);
    if (call->cache && delta_decays(problem) != call->cache->config.decay_dim)
        return refuse_shape(call, A, "the cache %s has decay_dim %" PRId64, call->cache->named.name,
                            call->cache->config.decay_dim);
    if (!has_shape(call, DT_BIAS, dt_bias))
        return refuse_shape(call, DT_BIAS, "use %s, as for one token of a",
                            shape_text(&dt_bias).text);
    problem->decay_lower_bound = call->parameters[DECAY_LOWER_BOUND].real;
    return ATTND_OK;
}

/* ---- Where the states are ---- */

static attnd_status_t check_cached(call_t *call) {
    for (int slot = STATE; slot <= FINAL_CONV_STATE; slot++)
        if (slot != O && call_has(call, slot))
            return INVALID("%s is for the caller's states; leave out either it or the parameter "
                           "cache",
                           slot_name(call, slot));
    if (!call_has(call, START_POS))
        return INVALID("a request on a cache needs start_pos: the position of each sequence's "
                       "first new token");
    call->job->access.writes = true;
    return check_cache_sequences(call, MIXED_QKV);
}

static attnd_status_t check_callers_states(call_t *call, const problem_t *problem) {
    TRY(check_no_cache_inputs(call, SEQ_IDS));
    if (call_has(call, STATE) && (SIZE(call, KEY_DIM) != problem->head_dim_k ||
                                  SIZE(call, VALUE_DIM) != problem->head_dim_v))
        return refuse_shape(call, STATE, "its last sides are head_dim_k = %d and head_dim_v = %d",
                            problem->head_dim_k, problem->head_dim_v);
    if (call_has(call, STATE) || call_has(call, CONV_STATE))
        return split_rows(call, MIXED_QKV, call_has(call, STATE) ? STATE : CONV_STATE);
    SIZE(call, SEQUENCES) = 1;
    if (call_has(call, QO_INDPTR))
        TRY(count_sequences(call, QO_INDPTR));
    return split_rows(call, MIXED_QKV, QO_INDPTR);
}

static attnd_status_t check(call_t *call) {
    problem_t *problem = call->settings;
    problem->dtype = call->dtype;
    if (call->cache)
        TRY(check_cache_kind(call, CACHE_DELTA));
    TRY(read_heads(call, problem));
    TRY(read_decays(call, problem));
    TRY(call->cache ? check_cached(call) : check_callers_states(call, problem));
    SIZE(call, KEY_DIM) = problem->head_dim_k;
    SIZE(call, VALUE_DIM) = problem->head_dim_v;
    double steps = (double)SIZE(call, TOKENS) + SIZE(call, SEQUENCES);
    call->job->flops = 2 * steps * delta_token_work(problem);
    call->may_merge = true;
    return ATTND_OK;
}

/* ---- On a worker ---- */

static attnd_status_t plan(batch_t *batch) {
    problem_t problem = *(const problem_t *)batch_settings(batch);
    if (batch->jobs[0]->cache) {
        problem.batch = batch->paged;
    } else {
        problem.batch.batch_size = batch_total(batch, SEQUENCES);
        TRY(join_indices(batch, QO_INDPTR, AS_INDPTR, &problem.batch.qo_indptr));
    }
    return attnd_gated_delta_plan(batch->plan, &problem);
}

static attnd_strided_t part_of(const batch_t *batch, int part) {
    return (attnd_strided_t){batch->pools[part].data, batch->pools[part].page_stride};
}

static attnd_delta_slots_t slots_in(const batch_t *batch, int state, int conv_state) {
    return (attnd_delta_slots_t){.state.data = batch->data[state],
                                 .conv_state.data = batch->data[conv_state],
                                 .num_slots = batch_total(batch, SEQUENCES)};
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    attnd_gated_delta_tensors_t tensors = {
        .mixed_qkv.data = batch->data[MIXED_QKV],
        .a.data = batch->data[A],
        .b.data = batch->data[B],
        .conv_weight = batch->data[CONV_WEIGHT],
        .a_log = batch->data[A_LOG],
        .dt_bias = batch->data[DT_BIAS],
        .o.data = batch->data[O],
        .initial = slots_in(batch, STATE, CONV_STATE),
        .final = slots_in(batch, FINAL_STATE, FINAL_CONV_STATE),
        .pages = {part_of(batch, PART_STATE), part_of(batch, PART_CONV_STATE),
                  part_of(batch, PART_LOG_QKV), part_of(batch, PART_LOG_K),
                  part_of(batch, PART_LOG_U), part_of(batch, PART_LOG_G), batch->num_pages},
        .kv_indices = batch->kv_indices,
    };
    return attnd_gated_delta_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_gated_delta = {
    .name = "gated_delta",
    .tensors = {
        [MIXED_QKV] = {"mixed_qkv", DT_HALF, {TOKENS, CHANNELS}, MAIN_TYPE},
        [A] = {"a", DT_HALF, {TOKENS, VALUE_HEADS}, MAIN_TYPE | ANY_RANK},
        [B] = {"b", DT_HALF, {TOKENS, VALUE_HEADS}, MAIN_TYPE},
        [CONV_WEIGHT] = {"conv_weight", DT_HALF, {CHANNELS, ATTND_DELTA_CONV_SIZE}, MAIN_TYPE | SHARED},
        CACHE_INPUTS(OPTIONAL),
        [A_LOG] = {"a_log", DT(FP32), {VALUE_HEADS}, SHARED},
        [DT_BIAS] = {"dt_bias", DT(FP32), {VALUE_HEADS}, SHARED | ANY_RANK},
        [STATE] = {"state", DT(FP32), {SEQUENCES, VALUE_HEADS, KEY_DIM, VALUE_DIM}, OPTIONAL},
        [CONV_STATE] = {"conv_state", DT_HALF, {SEQUENCES, DELTA_CONV_ROWS, CHANNELS}, MAIN_TYPE | OPTIONAL},
        [O] = {"o", DT_HALF, {TOKENS, VALUE_HEADS, VALUE_DIM}, OUTPUT | MAIN_TYPE},
        [FINAL_STATE] = {"final_state", DT(FP32), {SEQUENCES, VALUE_HEADS, KEY_DIM, VALUE_DIM}, OUTPUT | OPTIONAL},
        [FINAL_CONV_STATE] = {"final_conv_state", DT_HALF, {SEQUENCES, DELTA_CONV_ROWS, CHANNELS}, OUTPUT | OPTIONAL | MAIN_TYPE},
    },
    .parameters = {
        CACHE_PARAMETERS(false),
        [NUM_K_HEADS] = {"num_k_heads", IS_INTEGER, .low = 1, .high = ATTND_DELTA_MAX_HEADS},
        [HEAD_DIM_K] = {"head_dim_k", IS_INTEGER, .low = 16, .high = ATTND_DELTA_MAX_HEAD_DIM},
        [DECAY_LOWER_BOUND] = {"decay_lower_bound", IS_REAL, -FLT_MAX, 0, .wanted = "a negative number, or 0 for none"},
    },
    .settings_bytes = sizeof(problem_t),
    .check = check,
    .runner = {.plan = plan, .run = run},
};
/* clang-format on */
