/* The kernel that prepares a round of MLA over index lists; see mla_rounds_t.
 *
 * A block takes a token, and packs its list into the workspace. It then copies the token's items
 * and merges from the table, with their keys scaled to the count. */
#include "kernels/mla/pack_list.cuh"
#include "kernels/plan/split.h"

namespace {

constexpr int WARPS = 16, THREADS = 32 * WARPS, LANE_ENTRIES = 4, BLOCKS_PER_SM = 4;

struct pack_params : mla_lists {
    divider heads;
    bool may_pad;
    int32_t first_token, num_blocks, planned_tiles, spare_partial;
    const mla_slice_t *planned;
    mla_slice_t *packed;
};

__device__ __forceinline__ mla_item_t fit_item(const pack_params &p, mla_item_t item,
                                               int32_t kv_start, int32_t count) {
    int32_t keys = max(count, 0), tiles = (keys + MLA_TILE_KEYS - 1) / MLA_TILE_KEYS;
    auto scaled = [&](int32_t key) {
        return (key + MLA_TILE_KEYS - 1) / MLA_TILE_KEYS * tiles / p.planned_tiles * MLA_TILE_KEYS;
    };
    item.first_row += p.first_token * p.heads.divisor;
    item.kv_start = kv_start;
    item.key_begin = scaled(item.key_begin);
    item.key_end = min(scaled(item.key_end), keys);
    item.last_visible = keys - 1;
    if (count == MLA_NONE && item.partial == MLA_NONE)
        item.partial = p.spare_partial;
    return item;
}

__global__ void __launch_bounds__(THREADS)
    pack_lists_kernel(const __grid_constant__ pack_params p) {
    follow_previous_kernel();
    mla_slice_t header = *p.planned;
    int32_t tokens = (header.num_items - p.num_blocks) / header.group_blocks;
    /* An item that is no block's first lies at a place of its token's. */
    auto own_item = [&](int32_t token) {
        int member = threadIdx.x - p.num_blocks;
        return member < 0 ? (int)threadIdx.x
               : member < header.group_blocks && token < tokens
                   ? p.num_blocks + token * header.group_blocks + member
                   : MLA_NONE;
    };
    auto *merges = (const mla_merge_t *)(mla_items(p.planned) + header.num_items);
    int32_t slots_at = sizeof header + header.num_items * sizeof(mla_item_t) +
                       header.num_merges * sizeof(mla_merge_t);
    /* Token 0 has the idle blocks' items, even in an empty batch. */
    for (int32_t token = blockIdx.x; token < max(tokens, 1); token += gridDim.x) {
        int at = own_item(token);
        mla_item_t item = mla_items(p.planned)[max(at, 0)];
        mla_merge_t merge = {};
        if ((int)threadIdx.x < header.num_merges)
            merge = merges[threadIdx.x];
        int32_t kv_start = slots_at / sizeof(int32_t) + token * (p.widths[0] + p.widths[1]);
        int32_t count = tokens ? pack_list<WARPS, LANE_ENTRIES>(p, p.first_token + token,
                                                                (int32_t *)p.packed + kv_start)
                               : 0;
        if (at != MLA_NONE && p.heads.quotient(item.first_row) == token)
            mla_items(p.packed)[at] = fit_item(p, item, kv_start, count);
        if (merge.num_rows > 0 && p.heads.quotient(merge.first_row) == token) {
            merge.first_row += p.first_token * p.heads.divisor;
            merge.num_rows = count == MLA_NONE ? 0 : merge.num_rows;
            ((mla_merge_t *)(mla_items(p.packed) + header.num_items))[threadIdx.x] = merge;
        }
    }
    header.merges_early &= !p.may_pad;
    if (blockIdx.x == 0 && threadIdx.x == 0)
        *p.packed = header;
}

} // namespace

mla_lists mla_describe_lists(const attnd_mla_problem_t &problem, const attnd_mla_tensors_t &tensors,
                             const attnd_launch_t &launch) {
    int32_t batch_size = problem.batch.batch_size;
    return {
        .lengths = lengths_on_device(problem.bounds) ? tensors.lengths
                                                     : lengths_in_table(launch.table, batch_size),
        .batch_size = batch_size,
        .usual_rows = (int32_t)max64(mla_num_tokens(&problem) / max64(batch_size, 1), 1),
        .kv_indices = tensors.kv_indices,
        .lists = {tensors.topk_indices, tensors.extra_indices},
        .widths = {problem.topk, problem.extra_topk},
        .extra_slots = (uint32_t)(tensors.extra_num_pages * problem.extra_page_size),
        .page_size = divider(problem.batch.page_size),
        .causal = problem.causal,
    };
}

attnd_status_t mla_pack_lists(const attnd_plan_t *plan, const attnd_mla_tensors_t &tensors,
                              const attnd_launch_t &launch, int32_t round) {
    static_assert(THREADS >= 2 * SPLIT_MAX_WORKERS, "a thread copies one item and one merge");
    const attnd_mla_problem_t &problem = plan->problem.mla;
    const mla_state_t &state = *PLAN_STATE(plan, const mla_state_t);
    const mla_rounds_t &rounds = state.rounds;
    int64_t tokens = mla_num_tokens(&problem), blocks = plan->device->num_units * BLOCKS_PER_SM;
    pack_params p = {};
    static_cast<mla_lists &>(p) = mla_describe_lists(problem, tensors, launch);
    p.may_pad = lengths_on_device(problem.bounds);
    p.heads = divider(problem.num_heads);
    p.first_token = round * rounds.tokens;
    p.num_blocks = state.batch.num_blocks;
    p.planned_tiles = (int32_t)ceil_div(rounds.planned_keys, MLA_TILE_KEYS);
    p.spare_partial = rounds.spare_partial;
    p.planned = (const mla_slice_t *)((const char *)launch.table +
                                      rounds.slice_offsets[round == rounds.count - 1]);
    p.packed = (mla_slice_t *)((char *)launch.workspace + rounds.packed_offset);
    if (!plan->options.replayable)
        blocks = min64(blocks, min64(tokens - p.first_token, rounds.tokens));
    launch_shape shape = {dim3(blocks), THREADS};
    shape.dependent = plan->device->compute_capability >= 90;
    return cuda_launch(pack_lists_kernel, shape, launch.stream, p);
}
