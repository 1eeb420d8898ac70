/* The kernels round the GEMMs of a mixture-of-experts layer; launches.h has the terms. */
#include "kernels/device/cuda.cuh"
#include "kernels/moe/activations.cuh"
#include "kernels/ptx/barrier.cuh"

namespace {

constexpr int THREADS = 256; /* each moves a chunk of a row */
constexpr int THREAD_SLOTS = 4, BLOCK_SLOTS = THREADS * THREAD_SLOTS, SHARED_EXPERTS = 1024;

/* ---- Converting rows ---- */

/* Gives the codes and their scale, and replaces the values by what those stand for. */
template <typename T>
__device__ __forceinline__ void quantize(uint32_t (&pairs)[CHUNK / 2], uint2 &codes, float &scale) {
    scaled_chunk<T> chunk({pairs[0], pairs[1], pairs[2], pairs[3]});
    scale = moe_activation_scale(chunk.largest);
    codes = chunk.to_fp8(1 / scale);
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i++) {
        float2 pair = unpack_pair<half>(widen_fp8x2<half>(i < 2 ? codes.x : codes.y, i % 2));
        pairs[i] = pack_pair<T>(pair.x * scale, pair.y * scale);
    }
}

__device__ __forceinline__ void convert_chunk(const moe_conversion_t &c, uint32_t block) {
    int64_t chunk = (int64_t)block * THREADS + threadIdx.x, row = chunk / (c.padded_width / CHUNK);
    int first = (int)(chunk * CHUNK - row * c.padded_width);
    bool exists = row < c.num_rows;
    const uint16_t *from = c.from + row * c.width;
    uint32_t pairs[CHUNK / 2] = {};
    if (c.order != ATTND_WEIGHTS_PLAIN) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            int k = first / MOE_STEP * MOE_STEP +
                    moe_permuted_k(c.order, threadIdx.x % (MOE_STEP / CHUNK) * CHUNK + i);
            pairs[i / 2] |= (uint32_t)(exists && k < c.width ? from[k] : 0) << i % 2 * 16;
        }
    } else if (exists && first < c.width) {
        uint4 four = *(const uint4 *)(from + first);
        pairs[0] = four.x, pairs[1] = four.y, pairs[2] = four.z, pairs[3] = four.w;
    }
    uint2 codes = {};
    float scale = 1;
    if (c.quantizes && c.dtype == ATTND_FP16)
        quantize<half>(pairs, codes, scale);
    else if (c.quantizes)
        quantize<bfloat16>(pairs, codes, scale);
#pragma unroll 4
    for (int i = 0; exists && i < (c.row_of_slot ? c.top_k : 1); i++) {
        int64_t to_row = c.row_of_slot ? __ldcg(c.row_of_slot + row * c.top_k + i) : row;
        int64_t to = (to_row * c.padded_width + first) / CHUNK;
        if (to_row >= 0 && c.scales) {
            ((uint2 *)c.to)[to] = codes;
            c.scales[to / SCALE_LANES] = scale;
        } else if (to_row >= 0) {
            ((uint4 *)c.to)[to] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
}

__global__ void __launch_bounds__(THREADS) convert(const __grid_constant__ moe_conversion_t c) {
    follow_previous_kernel();
    convert_chunk(c, blockIdx.x);
}

unsigned count_blocks(const moe_conversion_t &c) {
    return (unsigned)ceil_div(c.num_rows * c.padded_width / CHUNK, THREADS);
}

/* ---- Routing: a counting sort. The order of an expert's rows varies, which changes no result. */

__host__ __device__ uint32_t count_slots(const moe_routing_t &r) {
    return r.problem.num_tokens * r.problem.top_k;
}

/* A single block keeps its counts in shared memory, and needs no second launch. */
__host__ __device__ bool fits_one_block(const moe_routing_t &r) {
    return count_slots(r) <= BLOCK_SLOTS && r.problem.num_experts <= SHARED_EXPERTS;
}

__device__ __forceinline__ int expert_of(const moe_routing_t &r, uint32_t slot) {
    return slot < count_slots(r) ? moe_local_expert(&r.problem, r.tensors.topk_ids[slot]) : -1;
}

__device__ __forceinline__ void place(const moe_routing_t &r, uint32_t slot, uint32_t row) {
    r.row_of_slot[slot] = row;
    r.token_of_row[row] = slot / r.problem.top_k;
}

/* Whole block. Returns the sum of `own` over the threads before this one, plus `total`, to which it
 * then adds that of all. */
__device__ __forceinline__ uint2 exclusive_sums(uint2 own, uint2 &total) {
    __shared__ uint2 of_warp[THREADS / 32];
    uint2 sums = {warp_inclusive_sum(own.x), warp_inclusive_sum(own.y)}, before = {};
    if (lane_id() == 31)
        of_warp[threadIdx.x / 32] = sums;
    __syncthreads();
#pragma unroll
    for (uint32_t warp = 0; warp < THREADS / 32; warp++) {
        before = warp == threadIdx.x / 32 ? total : before;
        total = {total.x + of_warp[warp].x, total.y + of_warp[warp].y};
    }
    __syncthreads();
    return {before.x + sums.x - own.x, before.y + sums.y - own.y};
}

/* Whole block. Clears `counts`, and then fills `first_rows`, which may be the same array. */
__device__ __forceinline__ void list_strips(const moe_routing_t &r, volatile uint32_t *counts,
                                            volatile uint32_t *first_rows) {
    uint32_t tokens = r.tile_tokens, band_rows = MOE_BAND_STRIPS * tokens;
    uint2 total = {};
    for (int first = 0; first < r.problem.num_experts; first += THREADS) {
        int expert = first + threadIdx.x;
        uint32_t rows = expert < r.problem.num_experts ? counts[expert] : 0;
        uint32_t strips = (rows + tokens - 1) / tokens;
        uint2 before = exclusive_sums({rows, strips}, total);
        if (rows > 0) {
            counts[expert] = 0;
            first_rows[expert] = before.x;
        }
        for (uint32_t i = 0; i < strips; i++) {
            uint32_t band = i / MOE_BAND_STRIPS, skipped = band * band_rows;
            uint32_t count = min(strips - band * MOE_BAND_STRIPS, (uint32_t)MOE_BAND_STRIPS);
            r.strips[before.y + i] = {expert, (int)(before.x + skipped),
                                      (int)min(rows - skipped, band_rows),
                                      (uint16_t)(i % MOE_BAND_STRIPS), (uint16_t)count};
        }
    }
    if (threadIdx.x == 0)
        *r.num_strips = total.y, *r.early_tiles_done = 0;
}

/* The first `sorting_blocks` give each slot its rank among its expert's, and the last of them to
 * finish lists the strips. The other blocks convert x. */
__global__ void __launch_bounds__(THREADS)
    route(const __grid_constant__ moe_routing_t r, const __grid_constant__ moe_conversion_t x,
          uint32_t sorting_blocks) {
    __shared__ uint32_t shared_counts[SHARED_EXPERTS];
    for (int i = threadIdx.x; i < SHARED_EXPERTS; i += THREADS)
        shared_counts[i] = 0;
    follow_previous_kernel();
    if (blockIdx.x >= sorting_blocks)
        return convert_chunk(x, blockIdx.x - sorting_blocks);

    uint32_t first = blockIdx.x * BLOCK_SLOTS + threadIdx.x;
    bool counts_in_block = r.problem.num_experts <= SHARED_EXPERTS;
    uint32_t *counts = counts_in_block ? shared_counts : r.counters;
    int experts[THREAD_SLOTS], ranks[THREAD_SLOTS];
#pragma unroll
    for (int i = 0; i < THREAD_SLOTS; i++)
        experts[i] = expert_of(r, first + i * THREADS);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < THREAD_SLOTS; i++)
        ranks[i] = experts[i] < 0 ? -1 : (int)atomicAdd(counts + experts[i], 1);
    if (counts_in_block && !fits_one_block(r)) {
        __syncthreads();
        for (int i = threadIdx.x; i < r.problem.num_experts; i += THREADS)
            if (shared_counts[i] > 0)
                shared_counts[i] = atomicAdd(r.counters + i, shared_counts[i]);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < THREAD_SLOTS; i++)
            ranks[i] += experts[i] < 0 ? 0 : shared_counts[experts[i]];
    }
#pragma unroll
    for (int i = 0; i < THREAD_SLOTS; i++)
        if (first + i * THREADS < count_slots(r))
            r.row_of_slot[first + i * THREADS] = ranks[i];
    __syncthreads();

    if (!fits_one_block(r)) {
        uint32_t *finished = r.counters + r.problem.num_experts;
        if (__syncthreads_or(threadIdx.x == 0 && arrives_last(finished, sorting_blocks)))
            list_strips(r, r.counters, r.first_rows);
        return;
    }
    list_strips(r, shared_counts, shared_counts);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < THREAD_SLOTS; i++)
        if (experts[i] >= 0)
            place(r, first + i * THREADS, shared_counts[experts[i]] + ranks[i]);
}

/* Turns ranks into rows, once all blocks have counted. */
__global__ void __launch_bounds__(THREADS) place_slots(const __grid_constant__ moe_routing_t r) {
    uint32_t slot = blockIdx.x * THREADS + threadIdx.x;
    follow_previous_kernel();
    if (int expert = expert_of(r, slot); expert >= 0)
        place(r, slot, r.first_rows[expert] + r.row_of_slot[slot]);
}

/* ---- The weighted sum ---- */

/* Slots go in batches, so that their loads are in flight together. */
constexpr int BATCH = 8;

template <typename T>
__global__ void __launch_bounds__(THREADS) combine(const __grid_constant__ moe_routing_t r) {
    int chunks = r.problem.hidden_size / CHUNK;
    int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    /* A division of 64 bits would cost a large layer 0.5%. */
    int64_t token = index >> 32 ? index / chunks : (uint32_t)index / chunks;
    const int32_t *rows = r.row_of_slot + token * r.problem.top_k;
    const float *weights = r.tensors.topk_weights + token * r.problem.top_k;
    /* The GEMMs may have pushed both out of L2. */
    if (token < r.problem.num_tokens && lane_id() < 2)
        prefetch_l2(lane_id() ? (const void *)weights : rows);
    follow_previous_kernel();
    if (token >= r.problem.num_tokens)
        return;
    const uint4 *column = (const uint4 *)r.outputs + (index - token * chunks);
    float2 sums[4] = {};
    for (int first = 0; first < r.problem.top_k; first += BATCH) {
        int row[BATCH];
        float weight[BATCH];
        uint4 values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            row[i] = first + i < r.problem.top_k ? rows[first + i] : -1;
            weight[i] = first + i < r.problem.top_k ? weights[first + i] : 0;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            values[i] = row[i] < 0 ? uint4{} : __ldcs(column + (int64_t)row[i] * chunks);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            uint32_t pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
            float factor = row[i] < 0 ? 0 : weight[i];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                float2 pair = unpack_pair<T>(pairs[j]);
                sums[j] = {fmaf(factor, pair.x, sums[j].x), fmaf(factor, pair.y, sums[j].y)};
            }
        }
    }
    auto packed = [&](int j) { return pack_pair<T>(sums[j].x, sums[j].y); };
    ((uint4 *)r.tensors.y)[index] = {packed(0), packed(1), packed(2), packed(3)};
}

launch_shape over_blocks(int64_t blocks, bool overlaps) {
    return {.grid = (unsigned)blocks, .threads = THREADS, .dependent = overlaps};
}

} // namespace

attnd_status_t moe_route(const moe_routing_t *r, const moe_conversion_t *x, void *stream) {
    uint32_t sorting_blocks = (uint32_t)ceil_div(count_slots(*r), BLOCK_SLOTS);
    TRY(cuda_launch(route, over_blocks(sorting_blocks + count_blocks(*x), r->overlaps), stream, *r,
                    *x, sorting_blocks));
    if (fits_one_block(*r))
        return ATTND_OK;
    return cuda_launch(place_slots, over_blocks(ceil_div(count_slots(*r), THREADS), r->overlaps),
                       stream, *r);
}

bool moe_lists_strips_early(const moe_routing_t *r) {
    return !fits_one_block(*r);
}

attnd_status_t moe_convert(const moe_conversion_t *rows, bool overlaps, void *stream) {
    return cuda_launch(convert, over_blocks(count_blocks(*rows), overlaps), stream, *rows);
}

attnd_status_t moe_combine(const moe_routing_t *r, void *stream) {
    int64_t chunks = (int64_t)r->problem.num_tokens * (r->problem.hidden_size / CHUNK);
    return cuda_launch(r->problem.dtype == ATTND_FP16 ? combine<half> : combine<bfloat16>,
                       over_blocks(ceil_div(chunks, THREADS), r->overlaps), stream, *r);
}
