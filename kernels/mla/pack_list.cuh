/* Turns a token's index lists into the slots of its keys. Those that count are packed in order, so
 * attention needs no mask for skipped entries. */
#pragma once

#include "kernels/mla/work.cuh"
#include "kernels/tile/tokens.cuh"

constexpr int32_t SKIPPED_ENTRY = -1; /* no pool has the slot that this would name */

struct mla_lists {
    attnd_lengths_t lengths;
    int32_t batch_size, usual_rows;
    const int32_t *kv_indices, *lists[2];
    int32_t widths[2];
    uint32_t extra_slots;
    divider page_size;
    bool causal;
};

/* Lengths that the host has are the start of launch.table. */
mla_lists mla_describe_lists(const attnd_mla_problem_t &problem, const attnd_mla_tensors_t &tensors,
                             const attnd_launch_t &launch);

/* Entries of the second list follow those of the first. */
__device__ __forceinline__ int32_t read_entry(const mla_lists &p, int64_t token, int at) {
    int extra = at - p.widths[0];
    return extra < 0             ? p.lists[0][token * p.widths[0] + at]
           : extra < p.widths[1] ? p.lists[1][token * p.widths[1] + extra]
                                 : SKIPPED_ENTRY;
}

__device__ __forceinline__ int32_t slot_of(const mla_lists &p, uint32_t kv_start, uint32_t visible,
                                           int at, uint32_t entry) {
    bool is_extra = at >= p.widths[0], counts = entry < (is_extra ? p.extra_slots : visible);
    int32_t page = counts && !is_extra ? p.kv_indices[kv_start + p.page_size.quotient(entry)] : 0;
    return !counts    ? SKIPPED_ENTRY
           : is_extra ? (int32_t)entry | MLA_EXTRA_SLOT
                      : (int32_t)(page * p.page_size.divisor + p.page_size.remainder(entry));
}

/* Whole block. Returns the number of slots, or MLA_NONE for padding. Several `blocks` may share a
 * list, and then take 32 entries in turn. */
template <int WARPS, int LANE_ENTRIES>
__device__ __forceinline__ int32_t pack_list(const mla_lists &p, int32_t token, int32_t *packed,
                                             int rank = 0, int blocks = 1) {
    __shared__ uint32_t warp_counts[WARPS];
    int warp = threadIdx.x / 32, lane = lane_id(), apart = 32 * blocks;
    int own = warp * LANE_ENTRIES * apart + 32 * rank + lane, stride = WARPS * LANE_ENTRIES * apart;
    int32_t entries[LANE_ENTRIES];
#pragma unroll
    for (int i = 0; i < LANE_ENTRIES; i++)
        entries[i] = read_entry(p, token, own + apart * i);
    token_place place = place_token(p.lengths, p.batch_size, p.usual_rows, token);
    if (!place.has(token))
        return MLA_NONE;

    uint32_t count = 0, visible = place.visible(token, p.causal);
    for (int first = 0; first < p.widths[0] + p.widths[1]; first += stride) {
        int32_t slots[LANE_ENTRIES];
        uint32_t kept = 0;
#pragma unroll
        for (int i = 0; i < LANE_ENTRIES; i++) {
            slots[i] = slot_of(p, place.kv_start, visible, first + own + apart * i, entries[i]);
            entries[i] = read_entry(p, token, first + stride + own + apart * i);
        }
#pragma unroll
        for (int32_t slot : slots)
            kept += slot != SKIPPED_ENTRY;
        warp_counts[warp] = __reduce_add_sync(ALL_LANES, kept);
        __syncthreads();
        uint32_t of_warp = lane < WARPS ? warp_counts[lane] : 0;
        uint32_t at = count + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0);
        count += __reduce_add_sync(ALL_LANES, of_warp);
#pragma unroll
        for (int32_t slot : slots) {
            uint32_t keepers = __ballot_sync(ALL_LANES, slot != SKIPPED_ENTRY);
            if (slot != SKIPPED_ENTRY)
                packed[at + __popc(keepers & ((1u << lane) - 1))] = slot;
            at += __popc(keepers);
        }
        __syncthreads();
    }
    return count;
}
