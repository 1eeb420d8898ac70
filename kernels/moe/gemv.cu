/* The layer for so few tokens that hardly two share an expert: each slot is a matrix-vector product
 * of its own. Nothing is sorted, and the down launch also makes the weighted sum. Both launches run
 * one kernel, so that the second finds its instructions in the caches.
 *
 * Block   Eight columns of a slot's activations, or of a token's y.
 * Item    What a warp has in flight: two stretches, each 256 bytes of eight rows. They are gate and
 *         up rows, or neighbouring bytes of the same down rows.
 * Warps   Take the block's items in turn, over k and in the down launch over the token's slots.
 *         Weights go from DRAM straight to registers. The warps' sums are added in their order.
 * Shared  For each warp, the inputs of its item. */
#include "kernels/device/cuda.cuh"
#include "kernels/device/l2.h"
#include "kernels/moe/activations.cuh"
#include "kernels/moe/formats.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/tile/divider.cuh"

namespace {

constexpr int COLUMNS = 8, STRETCHES = 2, MAX_WARPS = 8;
constexpr int LOADS = 4, QUAD_BYTES = 64; /* a thread's for a stretch, and what a quad's brings */
constexpr int STRETCH_BYTES = LOADS * QUAD_BYTES;

struct params {
    moe_gemm_t g;
    const int32_t *ids;
    const float *weights; /* of the slots, for the down launch */
    uint32_t block_slots;
    divider slot_items, slots_of_input;
    bool evicts_first;
};

/* A warp's inputs in shared memory, as the B operands of its products. Those have the first
 * stretch's in their even columns and the second's in the odd, so a lane gets both sums of a row.
 */
template <typename Format>
struct item_inputs {
    static constexpr int LOAD_CHUNKS = 16 * Format::STEP / Format::STEP_BYTES / CHUNK;
    static constexpr int CHUNKS = LOADS * 4 * LOAD_CHUNKS; /* of a stretch */
    static constexpr int PASSES = (CHUNKS + 31) / 32;

    uint32_t base;

    __device__ __forceinline__ void put(int stretch, uint32_t chunk, uint4 values) const {
        uint32_t load = chunk / LOAD_CHUNKS;
        store_shared_16(at(stretch, load / 4, load % 4, chunk % LOAD_CHUNKS), values);
    }

    /* One of the chunks that meet a load of this lane's weights. */
    __device__ __forceinline__ uint4 get(int load, int chunk) const {
        return load_shared_16(at(threadIdx.x / 4 % STRETCHES, load, threadIdx.x % 4, chunk));
    }

  private:
    __device__ __forceinline__ uint32_t at(int stretch, int load, int lane, int chunk) const {
        return base + (((load * LOAD_CHUNKS + chunk) * STRETCHES + stretch) * 4 + lane) * 16;
    }
};

/* A thread's share of a stretch. Beyond the row's end, it is zeros. */
struct stretch {
    uint4 codes[LOADS];
    uint32_t scale_bits[LOADS]; /* one for each load of MXFP4; odd lanes have the second of FP8 */
    float input_scale;          /* with FP8 weights, of the chunk that this lane staged */

    template <typename Format>
    __device__ __forceinline__ void load(const params &p, int expert, int row, uint32_t number) {
        const moe_gemm_t &g = p.g;
        uint32_t first = number * STRETCH_BYTES + threadIdx.x % 4 * 16;
        const char *from = g.w + ((int64_t)expert * g.n + row) * g.w_row_bytes + first;
        const uint8_t *scales = (const uint8_t *)scales_of_row<Format>(g, expert, row);
        uint64_t policy = p.evicts_first ? l2_evict_first() : l2_evict_normal();
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            codes[i] = load_global_16_if(first + i * QUAD_BYTES < g.w_row_bytes,
                                         from + i * QUAD_BYTES, policy);
        if constexpr (Format::FORMAT == ATTND_WEIGHTS_MXFP4) {
            scales += first / 16;
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                scale_bits[i] = first + i * QUAD_BYTES < g.w_row_bytes ? __ldg(scales + 4 * i) : 0;
        } else if constexpr (Format::FORMAT == ATTND_WEIGHTS_FP8_BLOCK) {
            uint32_t block = 2 * number + threadIdx.x % 2;
            scale_bits[0] = block * GEMM_SCALE_BLOCK >= g.w_row_bytes ? 0
                            : g.problem.scale_dtype == ATTND_BF16
                                ? __ldg((const uint16_t *)scales + block)
                                : __ldg((const uint32_t *)scales + block);
        }
    }
};

using item_weights = stretch[STRETCHES];

/* ---- For each format: `arrange` gives a chunk of inputs the form that the products take, and
 * `multiply` gives both stretches' sums. The whole warp calls. ---- */

/* Multiplies a chunk of inputs by pair(stretch, i) for i from 0 to 3. */
template <typename T, typename Pair>
__device__ __forceinline__ void multiply_chunk(float (&sums)[4], uint4 x, Pair pair) {
    uint32_t w[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        w[i] = pair(i % STRETCHES, i / STRETCHES);
    mma_16x8x16<T>(sums, w, x.x, x.y);
    mma_16x8x16<T>(sums, w + 4, x.z, x.w);
}

__device__ __forceinline__ uint32_t word(uint4 four, int i) {
    return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
}

template <typename T>
__device__ __forceinline__ uint4 arrange(plain_weights<T>, const moe_gemm_t &, uint4 x, float &) {
    return x;
}

template <typename T>
__device__ __forceinline__ float2 multiply(const moe_gemm_t &, const item_weights &w,
                                           item_inputs<plain_weights<T>> inputs) {
    float sums[4] = {};
#pragma unroll
    for (int load = 0; load < LOADS; load++)
        multiply_chunk<T>(sums, inputs.get(load, 0),
                          [&](int s, int i) { return word(w[s].codes[load], i); });
    return {sums[0], sums[3]};
}

/* Rounds as a / b does if all three are normal numbers. That operator calls a function for the
 * others, which makes the kernel spill weights that are still on their way. */
__device__ __forceinline__ float divide(float a, float b) {
    float reciprocal = fast_reciprocal(b);
    reciprocal = fmaf(fmaf(-b, reciprocal, 1), reciprocal, reciprocal);
    float quotient = a * reciprocal;
    return fmaf(fmaf(-b, quotient, a), reciprocal, quotient);
}

/* FP8 weights widen to FP16 in one instruction, so the inputs become FP16 too, with a scale for
 * every 128. Unless they are quantised, that is a power of two, which keeps all the bits of values
 * down to 2^-28 of the largest. */
template <typename T>
__device__ __forceinline__ uint4 arrange(fp8_weights<T>, const moe_gemm_t &g, uint4 x,
                                         float &scale) {
    scaled_chunk<T> chunk(x);
    if (g.problem.quantize_activations) {
        scale = divide(fmaxf(chunk.largest, 1e-10f), 448); /* as moe_activation_scale */
        uint2 codes = chunk.to_fp8(divide(1, scale));
        return widen_fp8x8<half>(codes.x, codes.y);
    }
    scale = __uint_as_float(__float_as_uint(fmaxf(chunk.largest, 0x1p-100f)) & 0x7F800000);
    scale *= 0x1p-14f;
    float factor = __uint_as_float(0x7F000000 - __float_as_uint(scale));
    auto pair = [&](int i) {
        return pack_pair<half>(chunk.values[i] * factor, chunk.values[i + 1] * factor);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
}

template <typename T>
__device__ __forceinline__ float2 multiply(const moe_gemm_t &g, const item_weights &w,
                                           item_inputs<fp8_weights<T>> inputs) {
    float totals[STRETCHES] = {};
#pragma unroll
    for (int block = 0; block < 2; block++) {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int load = 2 * block + i / 2, chunk = i % 2;
            multiply_chunk<half>(sums, inputs.get(load, chunk), [&](int s, int j) {
                return widen_fp8x2<half>(word(w[s].codes[load], 2 * chunk + j / 2), j % 2);
            });
        }
#pragma unroll
        for (int s = 0; s < STRETCHES; s++) {
            uint32_t bits = __shfl_sync(ALL_LANES, w[s].scale_bits[0], block, 4)
                            << 16 * (g.problem.scale_dtype == ATTND_BF16);
            float of_inputs = __shfl_sync(ALL_LANES, w[s].input_scale, block * SCALE_LANES);
            totals[s] = fmaf(sums[3 * s] * of_inputs, __uint_as_float(bits), totals[s]);
        }
    }
    return {totals[0], totals[1]};
}

/* An expanded pair has two values that are four apart. */
template <typename T>
__device__ __forceinline__ uint4 arrange(mxfp4_weights<T>, const moe_gemm_t &, uint4 x, float &) {
    return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
            __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
}

template <typename T>
__device__ __forceinline__ float2 multiply(const moe_gemm_t &, const item_weights &w,
                                           item_inputs<mxfp4_weights<T>> inputs) {
    mxfp4_weights<T> rows[STRETCHES];
    bool large = false;
#pragma unroll
    for (int s = 0; s < STRETCHES; s++) {
        const uint32_t *bits = w[s].scale_bits;
        large |= rows[s].keep_own_scales(bits[0] | bits[1] << 8 | bits[2] << 16 | bits[3] << 24);
    }
    float sums[4] = {};
    auto sum = [&](bool must_finish) {
#pragma unroll
        for (int i = 0; i < 4 * LOADS; i++) {
            int load = i / 4, chunk = i % 4;
            multiply_chunk<T>(sums, inputs.get(load, chunk), [&](int s, int j) {
                rows[s].take({word(w[s].codes[load], chunk)}, load);
                uint32_t pair = rows[s].expand(j / 2, j % 2);
                return must_finish ? rows[s].finish(pair, load) : pair;
            });
        }
    };
    if (__builtin_expect(__any_sync(ALL_LANES, large), false))
        sum(true);
    else
        sum(false);
    return {sums[0], sums[3]};
}

/* ---- Summing ---- */

/* Whole warp. Gives even lanes the first stretch's sum and odd lanes the second's, with its bias if
 * it starts a row. The down launch loads its first weights while the gated one still runs. */
template <typename Format>
__device__ __forceinline__ float sum_item(const params &p, uint32_t slot, int expert, uint32_t item,
                                          item_inputs<Format> inputs) {
    using I = item_inputs<Format>;
    const moe_gemm_t &g = p.g;
    uint32_t lane = threadIdx.x % 32, column = blockIdx.x * COLUMNS + lane / 4;
    auto number = [&](int s) { return g.gated ? item : STRETCHES * item + s; };
    auto row = [&](int s) { return g.gated ? gated_row(g, column, s) : column; };
    item_weights w;
#pragma unroll
    for (int s = 0; s < STRETCHES; s++)
        w[s].load<Format>(p, expert, row(s), number(s));
    uint32_t bias = g.bias && number(lane % 2) == 0 ? load_bias(g, expert, row(lane % 2)) : 0;
    wait_for_previous_kernel();

    const uint4 *x =
        (const uint4 *)(g.x + (uint64_t)p.slots_of_input.quotient(slot) * g.x_row_bytes);
    uint4 chunks[STRETCHES][I::PASSES];
#pragma unroll
    for (int s = 0; s < STRETCHES; s++)
#pragma unroll
        for (int i = 0; i < I::PASSES; i++) {
            uint32_t at = number(s) * I::CHUNKS + (32 * i + lane) % I::CHUNKS;
            chunks[s][i] = at * CHUNK < (uint32_t)g.k ? x[at] : uint4{};
        }
    __syncwarp();
#pragma unroll
    for (int s = 0; s < STRETCHES; s++)
#pragma unroll
        for (int i = 0; i < I::PASSES; i++)
            if (I::CHUNKS >= 32 || lane < I::CHUNKS)
                inputs.put(s, 32 * i + lane, arrange(Format(), g, chunks[s][i], w[s].input_scale));
    __syncwarp();
    float2 sums = multiply(g, w, inputs);
    return (lane % 2 ? sums.y : sums.x) + widen_bias(g, bias);
}

template <typename Format>
__global__ void __launch_bounds__(32 * MAX_WARPS, 4) expert_gemv(const __grid_constant__ params p) {
    __shared__ uint4 inputs[MAX_WARPS][STRETCHES * item_inputs<Format>::CHUNKS];
    __shared__ float warp_sums[32 * MAX_WARPS];
    const moe_gemm_t &g = p.g;
    uint32_t warp = warp_index(), warps = blockDim.x / 32;
    if (g.gated)
        follow_previous_kernel();
    float &own = warp_sums[threadIdx.x]; /* here, since loads take all the registers */
    own = 0;
#pragma unroll 1
    for (uint32_t i = warp; i < p.block_slots * p.slot_items.divisor; i += warps) {
        uint32_t slot = blockIdx.y * p.block_slots + p.slot_items.quotient(i);
        int expert = moe_local_expert(&g.problem, p.ids[slot]);
        float weight = g.gated ? 1 : p.weights[slot];
        if (expert < 0)
            continue;
        float sum = sum_item<Format>(p, slot, expert, p.slot_items.remainder(i),
                                     {shared_address(inputs[warp])});
        own = fmaf(weight, sum, own);
    }
    follow_previous_kernel();

    __syncthreads();
    if (threadIdx.x >= COLUMNS)
        return;
    float sums[STRETCHES] = {};
#pragma unroll
    for (uint32_t i = 0; i < MAX_WARPS * STRETCHES; i++)
        if (i / STRETCHES < warps)
            sums[i % STRETCHES] += warp_sums[i / STRETCHES * 32 + 4 * threadIdx.x + i % STRETCHES];
    float result = g.gated ? activate(g.problem, sums[0], sums[1]) : sums[0] + sums[1];
    g.y[(int64_t)blockIdx.y * g.y_width + blockIdx.x * COLUMNS + threadIdx.x] =
        (uint16_t)pack_pair<typename Format::type>(result, 0);
}

} // namespace

attnd_status_t moe_gemv(const attnd_device_t *device, const moe_gemm_t *g,
                        const attnd_moe_tensors_t *tensors, void *stream) {
    uint32_t top_k = g->problem.top_k, slots = g->problem.num_tokens * top_k;
    int64_t slot_items = ceil_div(g->w_row_bytes, STRETCH_BYTES * (g->gated ? 1 : STRETCHES));
    params p = {
        .g = *g,
        .ids = tensors->topk_ids,
        .weights = tensors->topk_weights,
        .block_slots = g->gated ? 1 : top_k,
        .slot_items = divider((uint32_t)slot_items),
        .slots_of_input = divider(g->gated ? top_k : 1),
        .evicts_first = l2_evicts_stream_first(device, (double)slots * g->n * g->w_row_bytes),
    };
    int64_t items = p.block_slots * slot_items;
    launch_shape shape = {.grid = dim3(g->y_width / COLUMNS, slots / p.block_slots),
                          .threads = 32 * (int)ceil_div(items, ceil_div(items, MAX_WARPS)),
                          .dependent = device->compute_capability >= 90};
    return with_format(g->problem, [&](auto format) {
        return cuda_launch(expert_gemv<decltype(format)>, shape, stream, p);
    });
}
