#include "kernels/moe/routing.h"

#include "kernels/device/cuda.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/math.cuh"

namespace {

constexpr int ROW_THREADS = 256, CHUNK = 8; /* a thread moves 16 bytes of a row */

/* A counting sort in which blocks need not communicate: block e reads all the ids, and places the
 * slots of expert e. Each warp takes a stretch of them. An id of -1 is above every expert's. */
__global__ void __launch_bounds__(1024) sort_slots(const moe_routing_t r) {
    __shared__ uint32_t lower_of_warp[32], equal_of_warp[32];
    uint32_t expert = blockIdx.x, slots = r.problem.num_tokens * r.problem.top_k;
    uint32_t lane = lane_id(), warp = threadIdx.x / 32, warps = blockDim.x / 32;
    uint32_t stretch = (slots + blockDim.x - 1) / blockDim.x * 32, first = warp * stretch + lane;
    auto id_at = [&](uint32_t slot) { return slot < slots ? r.tensors.topk_ids[slot] : ~0u; };
    follow_previous_kernel();

    uint32_t lower = 0, equal = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < stretch; i += 32) {
        uint32_t id = id_at(first + i);
        lower += id < expert;
        equal += id == expert;
    }
    lower_of_warp[warp] = __reduce_add_sync(ALL_LANES, lower);
    equal_of_warp[warp] = __reduce_add_sync(ALL_LANES, equal);
    __syncthreads();

    uint32_t before = lane < warps ? lower_of_warp[lane] + (lane < warp) * equal_of_warp[lane] : 0;
    uint32_t row = __reduce_add_sync(ALL_LANES, before);
    if (threadIdx.x == 0 && expert == 0)
        r.expert_indptr[0] = 0;
    if (threadIdx.x == blockDim.x - 1)
        r.expert_indptr[expert + 1] = row + equal_of_warp[warp];
#pragma unroll 8
    for (uint32_t i = 0; i < stretch; i += 32) {
        bool mine = id_at(first + i) == expert;
        uint32_t lanes = __ballot_sync(ALL_LANES, mine);
        if (mine)
            r.row_of_slot[first + i] = row + __popc(lanes & ((1u << lane) - 1));
        row += __popc(lanes);
    }
}

/* The part of x or y that a thread of the two kernels below takes. */
struct token_chunk {
    const moe_routing_t &r;
    int64_t index, token;
    int chunks;

    __device__ explicit token_chunk(const moe_routing_t &r)
        : r(r), index((int64_t)blockIdx.x * ROW_THREADS + threadIdx.x),
          chunks(r.problem.hidden_size / CHUNK) {
        token = index / chunks;
    }
    __device__ bool exists() const {
        return token < r.problem.num_tokens;
    }
    __device__ int64_t slot(int choice) const {
        return token * r.problem.top_k + choice;
    }
    /* The same part of the row for one of the token's choices; NULL if that is skipped. */
    __device__ uint4 *in_rows(int choice) const {
        int64_t row = r.row_of_slot[slot(choice)];
        bool skipped =
            (uint32_t)r.tensors.topk_ids[slot(choice)] >= (uint32_t)r.problem.num_experts;
        return skipped ? nullptr : (uint4 *)r.rows + (row - token) * chunks + index;
    }
};

/* Choices go in batches, so that their loads are in flight together. */
constexpr int BATCH = 8;

__global__ void __launch_bounds__(ROW_THREADS)
    copy_to_experts(const __grid_constant__ moe_routing_t r) {
    token_chunk at(r);
    follow_previous_kernel();
    if (!at.exists())
        return;
    uint4 values = __ldcs((const uint4 *)r.tensors.x + at.index);
    for (int first = 0; first < r.problem.top_k; first += BATCH) {
        uint4 *rows[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            rows[i] = first + i < r.problem.top_k ? at.in_rows(first + i) : nullptr;
#pragma unroll
        for (uint4 *row : rows)
            if (row)
                *row = values;
    }
}

template <typename T>
__global__ void __launch_bounds__(ROW_THREADS)
    sum_experts(const __grid_constant__ moe_routing_t r) {
    token_chunk at(r);
    follow_previous_kernel();
    if (!at.exists())
        return;
    float2 sums[4] = {};
    for (int first = 0; first < r.problem.top_k; first += BATCH) {
        const uint4 *rows[BATCH];
        uint4 values[BATCH];
        float weights[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            rows[i] = first + i < r.problem.top_k ? at.in_rows(first + i) : nullptr;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            values[i] = rows[i] ? __ldcs(rows[i]) : uint4{};
            weights[i] = rows[i] ? r.tensors.topk_weights[at.slot(first + i)] : 0;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            uint32_t pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
#pragma unroll
            for (int j = 0; j < 4; j++) {
                float2 pair = unpack_pair<T>(pairs[j]);
                sums[j] = {fmaf(weights[i], pair.x, sums[j].x),
                           fmaf(weights[i], pair.y, sums[j].y)};
            }
        }
    }
    auto packed = [&](int j) { return pack_pair<T>(sums[j].x, sums[j].y); };
    ((uint4 *)r.tensors.y)[at.index] = {packed(0), packed(1), packed(2), packed(3)};
}

launch_shape over_chunks(const moe_routing_t &r) {
    int64_t chunks = (int64_t)r.problem.num_tokens * (r.problem.hidden_size / CHUNK);
    return {.grid = (unsigned)ceil_div(chunks, ROW_THREADS),
            .threads = ROW_THREADS,
            .dependent = r.overlaps};
}

} // namespace

attnd_status_t moe_dispatch(const moe_routing_t *r, void *stream) {
    int slots = r->problem.num_tokens * r->problem.top_k;
    launch_shape over_experts = {.grid = (unsigned)r->problem.num_experts,
                                 .threads = slots <= 2048 ? 256 : 1024,
                                 .dependent = r->overlaps};
    TRY(cuda_launch(sort_slots, over_experts, stream, *r));
    return cuda_launch(copy_to_experts, over_chunks(*r), stream, *r);
}

attnd_status_t moe_combine(const moe_routing_t *r, void *stream) {
    auto kernel = r->problem.dtype == ATTND_FP16 ? sum_experts<half> : sum_experts<bfloat16>;
    return cuda_launch(kernel, over_chunks(*r), stream, *r);
}
