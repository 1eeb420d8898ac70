/* y[tokens, n] = x[tokens, k] w[n, k]^T for each segment, with mma.sync and FP32 sums.
 *
 * Tile    64 x 64 or 128 x 128; a stage holds 128 bytes of k. FP8 is widened to FP16 in registers,
 *         which is exact and needs no FP8 tensor cores.
 * Warps   Four, each with a quarter of the tile. All of them find the tiles and load.
 * Shared  96 KiB of stages: the tokens, then the weights, with the 128-byte swizzle. */
#include "kernels/device/cuda.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/mma.cuh"

namespace {

constexpr int THREADS = 128, SHARED_BYTES = 96 * KIB;
constexpr int SLICES = GEMM_STEP_BYTES / 32; /* of k in a stage, one for each ldmatrix */
constexpr int PASS_ROWS = THREADS / 8;       /* that one cp.async of each thread covers */

struct params {
    const char *x, *w;
    void *y;
    tile_schedule schedule;
    int n, k;
    attnd_dtype_t out_dtype;
    gemm_scales scales;
};

template <typename T, int Side, bool WeightsKN>
struct variant {
    using type = T;
    static constexpr bool is_fp8 = sizeof(T) == 1, weights_kn = WeightsKN;
    static constexpr int side = Side, operand_bytes = Side * GEMM_STEP_BYTES;
    static constexpr int stages = SHARED_BYTES / (2 * operand_bytes);
    static constexpr int blocks = Side / 32; /* of 16 rows, along each side of a warp's quarter */
    using sums = float[blocks][blocks][8];
};

/* Where this warp's quarter of the tile starts. */
template <typename V>
__device__ int warp_token() {
    return threadIdx.x / 64 * (V::side / 2);
}

template <typename V>
__device__ int warp_weight_row() {
    return threadIdx.x / 32 % 2 * (V::side / 2);
}

/* ---- Loading ---- */

/* A thread's share of copying a tile's operands, step by step. What lies outside becomes zero. */
template <typename V>
struct loader {
    const params &p;
    const char *x, *w;
    int64_t row_bytes, w_pass_bytes;
    int row = threadIdx.x / 8, chunk = threadIdx.x % 8, tokens, weight_rows, step = 0;

    __device__ loader(const params &p, const gemm_tile &tile) : p(p), tokens(tile.tokens) {
        int first_row = tile.column * V::side;
        weight_rows = p.n - first_row;
        row_bytes = (int64_t)p.k * sizeof(typename V::type);
        x = p.x + (tile.first_token + row) * row_bytes + chunk * 16;
        w = p.w + tile.weight * (p.n * row_bytes) + chunk * 16;
        if constexpr (V::weights_kn) {
            w += ((int64_t)row * p.n + first_row) * 2;
            w_pass_bytes = (int64_t)PASS_ROWS * p.n * 2;
        } else {
            w += (first_row + row) * row_bytes;
            w_pass_bytes = PASS_ROWS * row_bytes;
        }
    }

    __device__ __forceinline__ void copy_rows(uint32_t to, const char *from, int64_t pass_bytes,
                                              int rows) const {
        bool within_k = step * (int64_t)GEMM_STEP_BYTES + chunk * 16 < row_bytes;
#pragma unroll
        for (int i = 0; i < V::side; i += PASS_ROWS, from += pass_bytes)
            cp_async_16(to + i * GEMM_STEP_BYTES, from, within_k && row + i < rows);
    }

    /* Into panels of 64 k x 64 weight rows. */
    __device__ __forceinline__ void copy_kn_weights(uint32_t to) {
#pragma unroll
        for (int i = 0; i < 64; i += PASS_ROWS, w += w_pass_bytes)
#pragma unroll
            for (int column = 0; column < V::side; column += 64)
                cp_async_16(to + (column + i) * GEMM_STEP_BYTES, w + column * 2,
                            step * 64 + row + i < p.k && column + chunk * 8 < weight_rows);
    }

    __device__ __forceinline__ void load_next(uint32_t stage) {
        uint32_t to = stage + swizzle_128b(row, chunk, V::side);
        copy_rows(to, x, PASS_ROWS * row_bytes, tokens);
        x += GEMM_STEP_BYTES;
        if constexpr (V::weights_kn) {
            copy_kn_weights(to + V::operand_bytes);
        } else {
            copy_rows(to + V::operand_bytes, w, w_pass_bytes, weight_rows);
            w += GEMM_STEP_BYTES;
        }
        cp_async_commit();
        step++;
    }
};

/* ---- Multiplying ---- */

/* 32 bytes of k. Each x is an A operand, and each w two B operands. */
template <typename V>
struct fragments {
    uint32_t x[V::blocks][4], w[V::blocks][4];

    __device__ __forceinline__ void load(uint32_t stage, int slice) {
        int lane = lane_id();
        uint32_t weights = stage + V::operand_bytes;
#pragma unroll
        for (int i = 0; i < V::blocks; i++) {
            int token = warp_token<V>() + 16 * i, row = warp_weight_row<V>() + 16 * i;
            ldmatrix_x4(x[i],
                        stage + token * 128 + swizzle_128b(lane % 16, 2 * slice + lane / 16, 0));
            if constexpr (V::weights_kn)
                ldmatrix_x4_trans(w[i], weights + slice * 16 * 128 +
                                            swizzle_128b(lane % 16, row / 8 + lane / 16, 64));
            else
                ldmatrix_x4(
                    w[i], weights + row * 128 +
                              swizzle_128b(lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2, 0));
        }
    }

    template <typename T>
    __device__ __forceinline__ void multiply_as(typename V::sums &sums) const {
#pragma unroll
        for (int i = 0; i < V::blocks; i++)
#pragma unroll
            for (int j = 0; j < V::blocks; j++) {
                mma_16x8x16<T>(sums[i][j], x[i], w[j][0], w[j][1]);
                mma_16x8x16<T>(sums[i][j] + 4, x[i], w[j][2], w[j][3]);
            }
    }

    /* Two of each register's four FP8 values. Both operands take k in the same order. */
    __device__ fragments widened(int which) const {
        fragments wide;
#pragma unroll
        for (int i = 0; i < V::blocks * 4; i++) {
            wide.x[i / 4][i % 4] = widen_fp8x2<half>(x[i / 4][i % 4], which);
            wide.w[i / 4][i % 4] = widen_fp8x2<half>(w[i / 4][i % 4], which);
        }
        return wide;
    }

    __device__ __forceinline__ void multiply(typename V::sums &sums) const {
        if constexpr (V::is_fp8) {
            widened(0).template multiply_as<half>(sums);
            widened(1).template multiply_as<half>(sums);
        } else {
            multiply_as<typename V::type>(sums);
        }
    }
};

/* The thread's token number i, counted from the tile's first. Its sums start at
 * sums[i / 2][j][2 (i % 2)]: a pair, and 4 on the pair for eight weight rows further. */
template <typename V>
__device__ int thread_token(int i) {
    return warp_token<V>() + 8 * i + lane_id() / 4;
}

template <typename V>
__device__ __forceinline__ void add_scaled_step(const params &p, const gemm_tile &tile, int step,
                                                const typename V::sums &fresh,
                                                typename V::sums &sums) {
    float w_scale = p.scales.w.of_step<GEMM_SCALE_BLOCK>(tile.weight, tile.column * V::side, step);
#pragma unroll
    for (int i = 0; i < 2 * V::blocks; i++) {
        int token = tile.first_token + thread_token<V>(i);
        float scale = w_scale * p.scales.x.of_step<1>(0, token, step);
#pragma unroll
        for (int j = 0; j < V::blocks; j++)
#pragma unroll
            for (int at : {0, 1, 4, 5})
                sums[i / 2][j][i % 2 * 2 + at] += scale * fresh[i / 2][j][i % 2 * 2 + at];
    }
}

/* Each slice's fragments are read while the slice before it is multiplied. */
template <typename V>
__device__ __forceinline__ void multiply_tile(const params &p, const gemm_tile &tile,
                                              typename V::sums &sums) {
    extern __shared__ __align__(1024) char memory[];
    constexpr uint32_t STAGE_BYTES = 2 * V::operand_bytes;
    uint32_t first = shared_address(memory), last = first + (V::stages - 1) * STAGE_BYTES;
    loader<V> source(p, tile);
    __syncthreads();
#pragma unroll 1
    for (uint32_t stage = first; stage < last; stage += STAGE_BYTES)
        source.load_next(stage);
    cp_async_wait<V::stages - 2>();
    __syncthreads();

    fragments<V> operands[2];
    uint32_t reading = first, writing = last;
    operands[0].load(reading, 0);
#pragma unroll 1
    for (int step = 0; step < tile.steps; step++) {
        typename V::sums fresh = {};
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            if (slice == SLICES - 1) {
                cp_async_wait<V::stages - 2>();
                __syncthreads();
                writing = reading;
                reading = reading == last ? first : reading + STAGE_BYTES;
            }
            operands[(slice + 1) % 2].load(reading, (slice + 1) % SLICES);
            if (slice == 0)
                source.load_next(writing);
            operands[slice % 2].multiply(V::is_fp8 ? fresh : sums);
        }
        if constexpr (V::is_fp8)
            add_scaled_step<V>(p, tile, step, fresh, sums);
    }
    cp_async_wait<0>();
}

/* ---- Storing ---- */

__device__ __forceinline__ void store_pair(const params &p, int64_t index, float first,
                                           float second) {
    if (p.out_dtype == ATTND_FP32)
        ((float2 *)p.y)[index / 2] = {first, second};
    else
        ((uint32_t *)p.y)[index / 2] = pack_output(p.out_dtype, first, second);
}

/* Stores this thread's share of one token's 16 weight rows from `row` on. Inlined, it would make
 * the caller's loop too long to unroll, which puts the sums in local memory. */
template <typename V>
__device__ __noinline__ void store_block(const params &p, int weight, int token, int row,
                                         float4 sums) {
    float values[4] = {sums.x, sums.y, sums.z, sums.w};
    int pair = lane_id() % 4 * 2;
    if constexpr (V::is_fp8) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            values[i] *= p.scales.x.of_total(0, token) *
                         p.scales.w.of_total(weight, row + pair + i / 2 * 8 + i % 2);
    }
    int64_t index = (int64_t)token * p.n + row;
    store_pair(p, index + pair, values[0], values[1]);
    if (row + 8 < p.n)
        store_pair(p, index + pair + 8, values[2], values[3]);
}

template <typename V>
__device__ __forceinline__ void store_tile(const params &p, const gemm_tile &tile,
                                           const typename V::sums &sums) {
#pragma unroll
    for (int i = 0; i < 2 * V::blocks; i++)
#pragma unroll
        for (int j = 0; j < V::blocks; j++) {
            int token = thread_token<V>(i);
            int row = tile.column * V::side + warp_weight_row<V>() + 16 * j;
            const float *own = sums[i / 2][j] + i % 2 * 2;
            if (token < tile.tokens && row < p.n)
                store_block<V>(p, tile.weight, tile.first_token + token, row,
                               {own[0], own[1], own[4], own[5]});
        }
}

template <typename V>
__global__ void __launch_bounds__(THREADS, 2) grouped_gemm(const __grid_constant__ params p) {
    tile_walker walker(p.schedule, blockIdx.x);
    for (gemm_tile tile; (tile = walker.next()).tokens;) {
        typename V::sums sums = {};
        multiply_tile<V>(p, tile, sums);
        store_tile<V>(p, tile, sums);
    }
}

using kernel_function = void (*)(params);

template <typename T>
kernel_function half_instance(int side, bool w_is_kn) {
    if (side == 64)
        return w_is_kn ? grouped_gemm<variant<T, 64, true>> : grouped_gemm<variant<T, 64, false>>;
    return w_is_kn ? grouped_gemm<variant<T, 128, true>> : grouped_gemm<variant<T, 128, false>>;
}

} // namespace

attnd_status_t gemm_portable_launch(const gemm_job_t *job,
                                    const attnd_grouped_gemm_tensors_t *tensors,
                                    const attnd_launch_t *launch) {
    const attnd_grouped_gemm_problem_t &problem = job->problem;
    int side = job->tiling.shape.tokens;
    kernel_function kernel =
        problem.dtype == ATTND_FP8_E4M3 ? grouped_gemm<variant<__nv_fp8_e4m3, 64, false>>
        : problem.dtype == ATTND_FP16   ? half_instance<half>(side, problem.w_is_kn)
                                        : half_instance<bfloat16>(side, problem.w_is_kn);
    params p = {.x = (const char *)tensors->x,
                .w = (const char *)tensors->w,
                .y = tensors->y,
                .schedule = tile_schedule(*job, *tensors, *launch),
                .n = problem.n,
                .k = problem.k,
                .out_dtype = problem.out_dtype,
                .scales = gemm_scales(problem, *tensors)};
    return cuda_launch(kernel, {dim3(job->num_clusters), THREADS, SHARED_BYTES}, launch->stream, p);
}
