/* Planning and launching the indexer's rounds on a GPU. */
#include "kernels/index/gpu.cuh"

#include "core/dtype.h"

namespace {

constexpr int64_t MOST_WORKSPACE_BYTES = 128 * MIB; /* unless one token needs more */
constexpr double FLOP_PER_US = 3e8;
constexpr int LEAST_SORTED = 64;

struct state_t {
    int32_t num_rounds, round_tokens, most_keys, sorted;
    size_t ranks_at, candidates_at;
};

index_params make_params(const attnd_plan_t *plan, const attnd_mla_index_tensors_t &t,
                         const attnd_launch_t &launch) {
    const attnd_mla_index_problem_t &problem = plan->problem.index;
    const state_t &state = *PLAN_STATE(plan, const state_t);
    auto q_bytes = (int64_t)dtype_size(problem.dtype),
         k_bytes = (int64_t)dtype_size(problem.kv_dtype);
    index_params p = {};
    p.batch_size = problem.batch.batch_size;
    p.lengths = lengths_on_device(problem.bounds) ? t.lengths
                                                  : lengths_in_table(launch.table, p.batch_size);
    p.usual_rows = (int32_t)max64(index_num_tokens(&problem) / max64(p.batch_size, 1), 1);
    p.kv_indices = t.kv_indices;
    p.kv_last = t.kv_last;
    p.causal = problem.causal;
    p.q = (const char *)t.q.data;
    p.q_token_bytes = t.q.token_stride * q_bytes;
    p.q_head_bytes = t.q.head_stride * q_bytes;
    p.q_is_fp8 = problem.dtype == ATTND_FP8_E4M3;
    p.weights = t.weights;
    p.num_heads = problem.num_heads;
    p.head_dim = problem.head_dim;
    p.token_parts = divider((uint32_t)ceil_div(problem.num_heads, INDEX_PART_HEADS));
    p.k = (const char *)t.k.data;
    p.page_bytes = t.k.page_stride * k_bytes;
    p.key_bytes = t.k.token_stride * k_bytes;
    p.scales_at = problem.row_bytes ? problem.batch.page_size * problem.head_dim : 0;
    p.k_scale = t.k_scale;
    p.page_size = divider(problem.batch.page_size);
    p.most_keys = state.most_keys;
    p.visible = (int32_t *)launch.workspace;
    p.ranks = (uint32_t *)((char *)launch.workspace + state.ranks_at);
    p.candidates = (uint64_t *)((char *)launch.workspace + state.candidates_at);
    p.topk = problem.topk;
    p.sorted = state.sorted;
    p.topk_indices = t.topk_indices;
    p.scores = t.scores;
    return p;
}

} // namespace

attnd_status_t index_plan_rounds(attnd_plan_t *plan) {
    const attnd_mla_index_problem_t &problem = plan->problem.index;
    if (plan->options.replayable && !lengths_on_device(problem.bounds))
        return INVALID("mla_index is not replayable with host lengths on a GPU; give bounds");
    state_t &state = *PLAN_STATE(plan, state_t);
    state.most_keys = (int32_t)round_up(max64(index_longest(&problem), 1), INDEX_STEP_KEYS);
    for (state.sorted = LEAST_SORTED; state.sorted < problem.topk;)
        state.sorted *= 2;
    int64_t rank_bytes = state.most_keys * (int64_t)sizeof(uint32_t);
    int64_t candidate_bytes =
        state.sorted > INDEX_SHARED_TOPK ? state.sorted * (int64_t)sizeof(uint64_t) : 0;

    int64_t tokens = index_num_tokens(&problem), units = plan->device->num_units;
    int64_t most = min64(MOST_WORKSPACE_BYTES / (rank_bytes + candidate_bytes), INDEX_ROUND_TOKENS);
    double token_us = 2.0 * state.most_keys * max64(problem.num_heads, 64) *
                      max64(problem.head_dim, 128) / FLOP_PER_US;
    if (plan->options.slice_us)
        most = min64(most, (int64_t)(plan->options.slice_us / token_us));
    /* Selecting takes an SM for each token, so a round has whole waves where they fit. */
    most = tokens <= most ? tokens : most < units ? most : most - most % units;
    state.round_tokens = (int32_t)max64(most, 1);
    state.num_rounds = (int32_t)ceil_div(tokens, state.round_tokens);
    if (plan->options.slice_us)
        plan->info.num_slices = (int32_t)max64(state.num_rounds, 1);

    plan_workspace_add(plan, state.round_tokens * sizeof(int32_t));
    state.ranks_at = plan_workspace_add(plan, state.round_tokens * rank_bytes);
    state.candidates_at = plan_workspace_add(plan, state.round_tokens * candidate_bytes);
    return lengths_on_device(problem.bounds) ? ATTND_OK
                                             : plan_table_add_lengths(plan, &problem.batch);
}

attnd_status_t index_run_rounds(const index_scorer &scorer, const attnd_plan_t *plan,
                                const void *tensors, const attnd_launch_t *launch) {
    const state_t &state = *PLAN_STATE(plan, const state_t);
    index_params p = make_params(plan, *(const attnd_mla_index_tensors_t *)tensors, *launch);
    for (int32_t i = 0; i < state.num_rounds; i++) {
        if (launch->slice && plan->info.num_slices > 1 && launch->slice != i + 1)
            continue;
        p.first_token = i * state.round_tokens;
        p.num_tokens = (int32_t)min64(index_num_tokens(&plan->problem.index) - p.first_token,
                                      state.round_tokens);
        int64_t blocks = min64(plan->device->num_units * scorer.blocks_per_sm,
                               (int64_t)p.num_tokens * (p.most_keys / INDEX_STEP_KEYS));
        launch_shape shape = {dim3(blocks), scorer.threads, scorer.shared_bytes};
        shape.dependent = plan->device->compute_capability >= 90;
        TRY(cuda_launch(scorer.kernel, shape, launch->stream, p));
        TRY(index_launch_selection(p, shape.dependent, launch->stream));
    }
    return ATTND_OK;
}
