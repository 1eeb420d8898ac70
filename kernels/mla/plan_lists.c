/* Planning MLA over index lists on a GPU; see mla_rounds_t. Only the number of tokens matters, so
 * lengths on the device need no planning kernel. */
#include "kernels/mla/mla.h"
#include "kernels/mla/schedule.h"

enum { MOST_SLOT_BYTES = 16 << 20, MOST_ROUND_TOKENS = 1 << 14 };

/* Whole waves, where they fit. A replayable plan has one round, however many tokens come. */
static int64_t count_round_tokens(const attnd_plan_t *plan, int64_t groups, int64_t tile_ns) {
    int64_t tokens = mla_num_tokens(&plan->problem.mla), width = mla_list_width(&plan->problem.mla);
    if (plan->options.replayable)
        return tokens;
    int64_t most = min64(MOST_SLOT_BYTES / (width * (int64_t)sizeof(int32_t)), MOST_ROUND_TOKENS);
    int64_t wave_ns = (ceil_div(width, MLA_TILE_KEYS) + MLA_ITEM_COST) * tile_ns;
    if (plan->options.slice_us)
        most = min64(most, ceil_div(plan->options.slice_us * 1000L, wave_ns) * groups);
    return tokens <= most ? tokens : most < groups ? most : most - most % groups;
}

/* `batch` has all but its lengths. */
static attnd_status_t add_round(attnd_plan_t *plan, mla_batch_t batch, int32_t tokens, int32_t keys,
                                size_t *offset, int64_t *partials) {
    void *memory = plan_scratch(plan, 0, mla_scratch_bytes(tokens, 2L * tokens));
    int32_t *qo_indptr = plan_scratch(plan, 1, (2 * (size_t)tokens + 1) * sizeof *qo_indptr);
    if (!memory || !qo_indptr)
        return ATTND_OUT_OF_MEMORY;
    int32_t *kv_lens = qo_indptr + tokens + 1;
    for (int32_t i = 0; i <= tokens; i++)
        qo_indptr[i] = i;
    for (int32_t i = 0; i < tokens; i++)
        kv_lens[i] = keys;
    batch.lengths = (attnd_lengths_t){.qo_indptr = qo_indptr, .kv_lens = kv_lens};
    batch.batch_size = tokens;
    mla_scratch_t scratch = mla_scratch_at(memory, tokens, 2L * tokens);
    int32_t units = mla_list_units(&batch, &scratch, batch.group_blocks);
    return mla_add_slice(plan, &batch, &scratch, batch.group_blocks, 0, units, offset, partials);
}

attnd_status_t mla_plan_rounds(attnd_plan_t *plan, int64_t tile_ns) {
    const attnd_mla_problem_t *problem = &plan->problem.mla;
    mla_state_t *state = PLAN_STATE(plan, mla_state_t);
    mla_batch_t batch = state->batch;
    int64_t tokens = mla_num_tokens(problem), width = mla_list_width(problem);
    batch.causal = false;
    if (tokens > 4L * problem->batch.batch_size) /* then a sequence's tokens share keys in L2 */
        batch.evict_first_tiles = batch.memory_share = 0;

    mla_rounds_t *rounds = &state->rounds;
    int64_t each = count_round_tokens(plan, batch.num_blocks / batch.group_blocks, tile_ns);
    if (each * (width + MLA_TILE_KEYS) > INT32_MAX / 2)
        return INVALID("a replayable plan takes at most %d rows with lists of this length",
                       (int)(INT32_MAX / 2 / (width + MLA_TILE_KEYS)));
    rounds->tokens = (int32_t)each;
    rounds->count = each ? (int32_t)ceil_div(tokens, each) : 1;
    /* With batch_invariant no list is split, and the planner splits none that is this short. */
    rounds->planned_keys =
        (int32_t)(batch.batch_invariant ? min64(width, MLA_INVARIANT_SPLIT_KEYS) : width);
    plan->info.num_slices = plan->options.slice_us ? rounds->count : 1;

    if (!lengths_on_device(problem->bounds))
        TRY(plan_table_add_lengths(plan, &problem->batch));
    int64_t partials = plan->options.replayable ? 2L * batch.num_blocks : 0;
    TRY(add_round(plan, batch, rounds->tokens, rounds->planned_keys, &rounds->slice_offsets[0],
                  &partials));
    rounds->slice_offsets[1] = rounds->slice_offsets[0];
    if (each && tokens % each)
        TRY(add_round(plan, batch, (int32_t)(tokens % each), rounds->planned_keys,
                      &rounds->slice_offsets[1], &partials));
    rounds->spare_partial = (int32_t)partials;
    partials += lengths_on_device(problem->bounds);
    plan_workspace_add(plan, (size_t)partials * sizeof(mla_partial_t));
    rounds->packed_offset =
        plan_workspace_add(plan, mla_slice_bytes(&batch, each * batch.group_blocks) +
                                     (size_t)(each * width) * sizeof(int32_t));
    return ATTND_OK;
}
