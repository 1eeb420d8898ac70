/* The end of a decode item: merging the block's warps, then the sequence's splits, and writing o
 * and lse. The whole block calls merge_warps and merge_splits.
 *
 * A partial row, in shared memory or in the workspace, is DIM floats not yet divided by their sum,
 * then the maximum that they are relative to, then the sum. Rows always merge in the order of their
 * slots, whichever block does it, so results are the same from run to run. */
#pragma once

#include "kernels/attention/decode.cuh"
#include "kernels/ptx/barrier.cuh"

/* Four values of a row, not yet divided by `sum`; all are relative to 2^top. */
struct partial {
    float4 values;
    float top, sum;
};

/* Merges, in order, `count` partial rows `stride` floats apart, loading BATCH at a time. */
template <typename S, int BATCH, typename Load>
__device__ __forceinline__ partial merge_rows(const float *row, int64_t stride, int count,
                                              int column, Load load) {
    partial merged = {{}, -FLT_MAX, 0};
    for (int first = 0; first < count; first += BATCH) {
        float4 values[BATCH];
        float2 states[BATCH];
        float top = merged.top;
#pragma unroll
        for (int i = 0; i < BATCH; i++, row += stride) {
            values[i] = first + i < count ? load((const float4 *)(row + column)) : float4{};
            states[i] =
                first + i < count ? load((const float2 *)(row + S::DIM)) : float2{-FLT_MAX, 0};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            top = fmaxf(top, states[i].x);
        float kept = fast_exp2(merged.top - top);
        float4 &v = merged.values;
        merged = {{v.x * kept, v.y * kept, v.z * kept, v.w * kept}, top, merged.sum * kept};
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float weight = fast_exp2(states[i].x - top);
            v = {fmaf(weight, values[i].x, v.x), fmaf(weight, values[i].y, v.y),
                 fmaf(weight, values[i].z, v.z), fmaf(weight, values[i].w, v.w)};
            merged.sum = fmaf(weight, states[i].y, merged.sum);
        }
    }
    return merged;
}

/* Calls visit(head, row, column) for this thread's share of the item, four columns at a time. */
template <typename S, typename Visit>
__device__ __forceinline__ void for_each_output(const decode_params &p, const decode_item_t &item,
                                                Visit visit) {
    constexpr int ROW_THREADS = S::DIM / 4;
    int column = threadIdx.x % ROW_THREADS * 4;
    if (column >= p.head_dim)
        return;
    for (int i = threadIdx.x / ROW_THREADS; i < item.num_rows << p.head_shift;
         i += S::THREADS / ROW_THREADS)
        visit(i & ((1 << p.head_shift) - 1), i >> p.head_shift, column);
}

/* The only place where the sink joins in, so it counts once however the keys were split. */
__device__ __forceinline__ void write_output(const decode_params &p, const decode_item_t &item,
                                             int head, int row, int column, partial merged) {
    uint32_t token = (uint32_t)(item.first_row + row) / p.group;
    int q_head = (first_kv_head(p) + head) * p.group + item.first_row + row - token * p.group;
    token += item.first_token;
    float factor, lse;
    finish_row(merged.top, merged.sum, p.sinks ? __ldg(p.sinks + q_head) : -INFINITY, factor, lse);
    factor *= p.v_scale;
    auto pack = [&](float x, float y) {
        return p.bf16 ? pack_pair<bfloat16>(x * factor, y * factor)
                      : pack_pair<half>(x * factor, y * factor);
    };
    uint16_t *to = (uint16_t *)p.o.data + token * p.o.token_stride + q_head * p.o.head_stride;
    *(uint2 *)(to + column) = {pack(merged.values.x, merged.values.y),
                               pack(merged.values.z, merged.values.w)};
    if (p.lse && column == 0)
        p.lse[(int64_t)token * p.num_kv_heads * p.group + q_head] = lse;
}

/* Whether this block is the last of `count` to reach the item's merge number `merge`, in which
 * case it sees what the others wrote before. */
__device__ __forceinline__ bool is_last(const decode_params &p, const decode_item_t &item,
                                        int merge, int count) {
    __syncthreads();
    uint32_t *counter = (uint32_t *)(p.table + item.counters) + merge * gridDim.x + blockIdx.x;
    return __syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count));
}

/* A sequence's partial results are [slot][KV head][row]. */
template <typename S>
__device__ __forceinline__ float *partial_row(const decode_params &p, const decode_item_t &item,
                                              int slot, int head, int row) {
    int64_t before = (int64_t)(item.partials + slot * item.num_rows) * p.num_kv_heads;
    return p.partials +
           (before + (first_kv_head(p) + head) * item.num_rows + row) * S::PARTIAL_FLOATS;
}

constexpr int RESULT = -1; /* in place of a slot */

template <typename S>
__device__ __forceinline__ void write_row(const decode_params &p, const decode_item_t &item,
                                          int slot, int head, int row, int column, partial merged) {
    if (slot == RESULT)
        return write_output(p, item, head, row, column, merged);
    float *to = partial_row<S>(p, item, slot, head, row);
    *(float4 *)(to + column) = merged.values;
    if (column == 0)
        *(float2 *)(to + S::DIM) = {merged.top, merged.sum};
}

template <typename S>
__device__ __forceinline__ void merge_warps(const decode_params &p, const decode_item_t &item,
                                            roles roles, const char *rings) {
    for_each_output<S>(p, item, [&](int head, int row, int column) {
        const float *first = (const float *)(rings + roles.warp(head, row, 0) * S::RING_BYTES) +
                             row % DECODE_WARP_ROWS * S::PARTIAL_FLOATS;
        partial merged =
            merge_rows<S, 4>(first, (S::RING_BYTES / 4) << roles.way_shift,
                             S::WARPS >> roles.way_shift, column, [](auto *from) { return *from; });
        write_row<S>(p, item, item.num_splits == 1 ? RESULT : item.split, head, row, column,
                     merged);
    });
}

/* Merges `count` slots from `first` on into slot `to`. */
template <typename S>
__device__ __forceinline__ void merge_slots(const decode_params &p, const decode_item_t &item,
                                            int first, int count, int to) {
    int64_t slot_floats = (int64_t)p.num_kv_heads * item.num_rows * S::PARTIAL_FLOATS;
    for_each_output<S>(p, item, [&](int head, int row, int column) {
        partial merged =
            merge_rows<S, DECODE_FAN_IN>(partial_row<S>(p, item, first, head, row), slot_floats,
                                         count, column, [](auto *from) { return __ldcg(from); });
        write_row<S>(p, item, to, head, row, column, merged);
    });
}

template <typename S>
__device__ __forceinline__ void merge_splits(const decode_params &p, const decode_item_t &item) {
    int early = decode_early_merges(item.num_splits), group = item.split / DECODE_FAN_IN;
    int first = group * DECODE_FAN_IN, count = min(item.num_splits - first, (int)DECODE_FAN_IN);
    int merge = group, to = early ? item.num_splits + group : RESULT;
    while (is_last(p, item, merge, count)) {
        merge_slots<S>(p, item, first, count, to);
        if (to == RESULT)
            return;
        merge = early, first = item.num_splits, count = early, to = RESULT;
    }
}
