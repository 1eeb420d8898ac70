/* The kernel that prepares a round of MLA over index lists; see mla_rounds_t.
 *
 * A block takes a token. It looks the positions up in the page table, and packs the slots of those
 * that count, in order, so the attention kernel needs no mask for skipped entries. It then copies
 * the token's items and merges from the table, with their keys scaled to the count. */
#include "kernels/mla/mla.h"
#include "kernels/mla/work.cuh"
#include "kernels/plan/split.h"
#include "kernels/tile/tokens.cuh"

namespace {

constexpr int WARPS = 16, THREADS = 32 * WARPS, LANE_ENTRIES = 4, WARP_ENTRIES = 32 * LANE_ENTRIES;
constexpr int32_t SKIPPED = -1; /* no pool has the slot that this would name */
constexpr int BLOCKS_PER_SM = 4;

struct pack_params {
    attnd_lengths_t lengths;
    int32_t batch_size, usual_rows;
    const int32_t *kv_indices, *lists[2];
    int32_t widths[2];
    uint32_t extra_slots;
    divider page_size, heads;
    bool causal, may_pad;
    int32_t first_token, num_blocks, planned_tiles, spare_partial;
    const mla_slice_t *planned;
    mla_slice_t *packed;
};

/* Entries of the second list follow those of the first. */
__device__ __forceinline__ int32_t read_entry(const pack_params &p, int64_t token, int at) {
    int extra = at - p.widths[0];
    return extra < 0             ? p.lists[0][token * p.widths[0] + at]
           : extra < p.widths[1] ? p.lists[1][token * p.widths[1] + extra]
                                 : SKIPPED;
}

__device__ __forceinline__ int32_t slot_of(const pack_params &p, uint32_t kv_start,
                                           uint32_t visible, int at, uint32_t entry) {
    bool is_extra = at >= p.widths[0], counts = entry < (is_extra ? p.extra_slots : visible);
    int32_t page = counts && !is_extra ? p.kv_indices[kv_start + p.page_size.quotient(entry)] : 0;
    return !counts    ? SKIPPED
           : is_extra ? (int32_t)entry | MLA_EXTRA_SLOT
                      : (int32_t)(page * p.page_size.divisor + p.page_size.remainder(entry));
}

/* Whole block. Returns the number of slots, or MLA_NONE for padding. */
__device__ __forceinline__ int32_t pack_list(const pack_params &p, int32_t token, int32_t *packed) {
    __shared__ uint32_t warp_counts[WARPS];
    int warp = threadIdx.x / 32, lane = lane_id(), own = warp * WARP_ENTRIES + lane;
    int32_t entries[LANE_ENTRIES];
#pragma unroll
    for (int i = 0; i < LANE_ENTRIES; i++)
        entries[i] = read_entry(p, token, own + 32 * i);
    token_place place = place_token(p.lengths, p.batch_size, p.usual_rows, token);
    if (!place.has(token))
        return MLA_NONE;

    uint32_t count = 0, visible = place.visible(token, p.causal);
    for (int first = 0; first < p.widths[0] + p.widths[1]; first += WARPS * WARP_ENTRIES) {
        int32_t slots[LANE_ENTRIES];
        uint32_t kept = 0;
#pragma unroll
        for (int i = 0; i < LANE_ENTRIES; i++) {
            slots[i] = slot_of(p, place.kv_start, visible, first + own + 32 * i, entries[i]);
            entries[i] = read_entry(p, token, first + WARPS * WARP_ENTRIES + own + 32 * i);
        }
#pragma unroll
        for (int32_t slot : slots)
            kept += slot != SKIPPED;
        warp_counts[warp] = __reduce_add_sync(ALL_LANES, kept);
        __syncthreads();
        uint32_t of_warp = lane < WARPS ? warp_counts[lane] : 0;
        uint32_t at = count + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0);
        count += __reduce_add_sync(ALL_LANES, of_warp);
#pragma unroll
        for (int32_t slot : slots) {
            uint32_t keepers = __ballot_sync(ALL_LANES, slot != SKIPPED);
            if (slot != SKIPPED)
                packed[at + __popc(keepers & ((1u << lane) - 1))] = slot;
            at += __popc(keepers);
        }
        __syncthreads();
    }
    return count;
}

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
        int32_t count =
            tokens ? pack_list(p, p.first_token + token, (int32_t *)p.packed + kv_start) : 0;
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

attnd_status_t mla_pack_lists(const attnd_plan_t *plan, const attnd_mla_tensors_t &tensors,
                              const attnd_launch_t &launch, int32_t round) {
    static_assert(THREADS >= 2 * SPLIT_MAX_WORKERS, "a thread copies one item and one merge");
    const attnd_mla_problem_t &problem = plan->problem.mla;
    const mla_state_t &state = *PLAN_STATE(plan, const mla_state_t);
    const mla_rounds_t &rounds = state.rounds;
    int64_t tokens = mla_num_tokens(&problem), blocks = plan->device->num_units * BLOCKS_PER_SM;
    pack_params p = {};
    p.may_pad = lengths_on_device(problem.bounds);
    p.batch_size = problem.batch.batch_size;
    p.lengths = p.may_pad ? tensors.lengths : lengths_in_table(launch.table, p.batch_size);
    p.usual_rows = (int32_t)max64(tokens / max64(p.batch_size, 1), 1);
    p.kv_indices = tensors.kv_indices;
    p.lists[0] = tensors.topk_indices, p.lists[1] = tensors.extra_indices;
    p.widths[0] = problem.topk, p.widths[1] = problem.extra_topk;
    p.extra_slots = (uint32_t)(tensors.extra_num_pages * problem.extra_page_size);
    p.page_size = divider(problem.batch.page_size);
    p.heads = divider(problem.num_heads);
    p.causal = problem.causal;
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
