/* Prefill over dense or paged KV with mma.sync: one block for each tile of tiles.h.
 *
 * Tile    128 rows by 64 keys a step; less for heads of 256 and more. Sums are FP32.
 * Warps   4, or 2 for heads beyond 256. They share out the rows, and the copies of each step.
 * Shared  Q, one K and one V: at most 96 KiB. The output leaves through Q's place.
 * Sync    Two barriers a step. V arrives during Q K^T, and the next K during the softmax and P V.
 * FP8     Each thread copies 8 bytes to where their 16 belong, and widens them before the barrier.
 */
#include "kernels/attention/gpu.h"
#include "kernels/attention/tiles.cuh"
#include "kernels/tile/epilogue.cuh"
#include "kernels/tile/mma.cuh"
#include "kernels/tile/rows.cuh"

namespace {

constexpr int WARP_KEYS = 16;

/* Smaller heads than these are padded with zeros, and wider values take several tiles. */
template <typename Element, int K_DIM, int V_DIM>
struct shape {
    using T = Element;
    static constexpr int WARPS = K_DIM > 256 ? 2 : 4, M = K_DIM >= 256 ? 1 : 2;
    static constexpr int OWN_ROWS = M * WARP_ROWS, ROWS = WARPS * OWN_ROWS,
                         KEYS = WARPS * WARP_KEYS;
    using q_tile = shared_tile<ROWS, 2 * K_DIM>;
    using o_tile = shared_tile<ROWS, 2 * V_DIM>;
    using k_tile = shared_tile<KEYS, 2 * K_DIM>;
    using v_tile = shared_tile<KEYS, 2 * V_DIM>;
    using scores = float[M][KEYS / 2];
    using output = float[M][V_DIM / 2];
    static constexpr int SHARED_BYTES = q_tile::BYTES + k_tile::BYTES + v_tile::BYTES;
    static_assert(SHARED_BYTES <= 99 * KIB && o_tile::BYTES <= q_tile::BYTES);
};

/* ---- Keys and values ---- */

/* This warp's share of each step. Lane l looks after its key l % WARP_KEYS. */
struct kv_source {
    const gathering_params &p;
    int start, end, head, first_row;

    __device__ bool is_fp8() const {
        return p.args.kv_dtype == ATTND_FP8_E4M3;
    }

    __device__ int page_at(int step_key) const {
        int key = step_key + first_row + lane_id() % WARP_KEYS;
        if (p.args.page_size == 0)
            return start;
        return key < end ? p.args.tensors.kv_indices[(int64_t)start + p.pages.quotient(key)] : 0;
    }

    /* The pool's columns from `column` up to `dim`. */
    template <typename Tile>
    __device__ void copy(Tile to, const pool_view &pool, int column, int dim, int step_key,
                         int page) const {
        int key = step_key + first_row, num_chunks = (dim - column) / 8;
        const char *source = pool.row(page, p.pages.remainder(key + lane_id() % WARP_KEYS), head);
        if (is_fp8())
            for_each_chunk<WARP_KEYS>(
                to, first_row, source + column, [&](int row, int chunk, uint32_t at, char *from) {
                    cp_async_8(at, from + 8 * chunk, row < end - key && chunk < num_chunks);
                });
        else
            gather_rows<WARP_KEYS>(to, first_row, source + 2 * column, end - key, num_chunks);
        cp_async_commit();
    }

    /* The whole block calls. On return the tile is there, and every warp is done with the other. */
    template <typename T, typename Tile>
    __device__ void await(Tile tile) const {
        cp_async_wait<0>();
        if (is_fp8())
            for_each_chunk<WARP_KEYS>(tile, first_row, nullptr, [](int, int, uint32_t at, char *) {
                uint4 bytes = load_shared_16(at);
                store_shared_16(at, widen_fp8x8<T>(bytes.x, bytes.y));
            });
        __syncthreads();
    }
};

/* ---- A warp's rows ---- */

/* Lane l gives the keys that the warp's row l sees, counted from the step's first. */
template <typename S>
__device__ __forceinline__ void mask_step(typename S::scores &s, int own_begin, int own_end,
                                          bool before) {
    int begins[S::M][2], ends[S::M][2];
#pragma unroll
    for (int r = 0; r < 2 * S::M; r++) {
        begins[r / 2][r % 2] = __shfl_sync(ALL_LANES, own_begin, 8 * r + lane_id() / 4);
        ends[r / 2][r % 2] = __shfl_sync(ALL_LANES, own_end, 8 * r + lane_id() / 4);
    }
    if (before)
#pragma unroll
        for (int m = 0; m < S::M; m++)
            mask_scores_before(s[m], begins[m]);
#pragma unroll
    for (int m = 0; m < S::M; m++)
        mask_scores_from(s[m], ends[m]);
}

template <typename S>
__device__ __forceinline__ void weigh_keys(typename S::scores &s, typename S::output &o,
                                           online_softmax (&softmax)[S::M], float scale) {
    row_scales scales = {scale, scale};
    bool lags = false;
#pragma unroll
    for (int m = 0; m < S::M; m++)
        lags |= softmax[m].lags(s[m], scales);
    if (lags) {
#pragma unroll
        for (int m = 0; m < S::M; m++) {
            float factors[2];
            softmax[m].raise_max(s[m], scales, factors);
            scale_rows(o[m], factors);
        }
    }
#pragma unroll
    for (int m = 0; m < S::M; m++)
        softmax[m].exponentiate(s[m], scales);
}

template <typename S>
__device__ __forceinline__ void
write_rows(typename S::output &o, const online_softmax (&softmax)[S::M], const gathering_params &p,
           const tile_t &tile, typename S::o_tile staging, int first_row) {
    const tile_args_t &args = p.args;
    /* A quad has 2 M rows, and each of its lanes finishes one. */
    int mine = lane_id() % (2 * S::M);
    float max = 0, sum = 0;
#pragma unroll
    for (int r = 0; r < 2 * S::M; r++) {
        float whole = quad_sum(softmax[r / 2].sum[r % 2]);
        max = r == mine ? softmax[r / 2].max[r % 2] : max;
        sum = r == mine ? whole : sum;
    }
    float factor = tile_row(args, tile, first_row + 8 * mine + lane_id() / 4)
                       .finish(args, tile, max, sum, p.scales.to_base_2, lane_id() % 4 == mine);
    if (tile.slot != NO_SLOT) {
#pragma unroll
        for (int r = 0; r < 2 * S::M; r++)
            tile_row(args, tile, first_row + 8 * r + lane_id() / 4)
                .write_partial(args, tile, o[r / 2], r % 2);
        return;
    }
#pragma unroll
    for (int m = 0; m < S::M; m++)
        scale_rows(o[m], {__shfl_sync(ALL_LANES, factor, 2 * m, 4),
                          __shfl_sync(ALL_LANES, factor, 2 * m + 1, 4)});
    __syncwarp();
    store_fragments<typename S::T>(staging, first_row, o);
    __syncwarp();
    tile_row own(args, tile, first_row + lane_id());
    int num_chunks = (args.attention.head_dim_v - tile.column) / 8;
    for_each_chunk<S::OWN_ROWS>(staging, first_row, own.exists ? own.o(args, tile) : nullptr,
                                [&](int, int chunk, uint32_t from, char *to) {
                                    if (to && chunk < num_chunks)
                                        store_global_16(to + 16 * chunk, load_shared_16(from));
                                });
}

template <typename S>
__device__ __forceinline__ void attend(const gathering_params &p, const tile_t &tile,
                                       uint32_t shared) {
    using T = typename S::T;
    const tile_args_t &args = p.args;
    const attnd_attention_t &attention = args.attention;
    typename S::q_tile q = {shared};
    typename S::k_tile k = {q.base + q.BYTES};
    typename S::v_tile v = {k.base + k.BYTES};
    int warp = warp_index(), first_row = warp * S::OWN_ROWS, key = tile.key_begin;

    kv_source kv = {p, tile.kv_start, tile.key_end, kv_head_of(p.args, tile), warp * WARP_KEYS};
    int page = kv.page_at(key);
    tile_row own(args, tile, first_row + lane_id() % S::OWN_ROWS);
    const void *own_q = own.exists ? own.q(args, tile) : nullptr;
    for_each_chunk<S::OWN_ROWS>(q, first_row, own_q, [&](int, int chunk, uint32_t to, char *from) {
        cp_async_16(to, from + 16 * chunk, from && chunk < attention.head_dim / 8);
    });
    kv.copy(k, p.k, 0, attention.head_dim, key, page);

    /* All the warp's rows see the keys from clear_begin to clear_end, and none any from `end`. */
    int own_begin, own_end;
    visible_keys(args, tile, own.token, own_begin, own_end);
    int clear_begin = __reduce_max_sync(ALL_LANES, own_begin);
    int clear_end = __reduce_min_sync(ALL_LANES, own_end);
    int end = __reduce_max_sync(ALL_LANES, own.exists ? own_end : 0);

    typename S::output o = {};
    online_softmax softmax[S::M];
    for (; key < tile.key_end; key += S::KEYS) {
        kv.await<T>(k);
        kv.copy(v, p.v, tile.column, attention.head_dim_v, key, page);
        page = kv.page_at(key + S::KEYS);
        typename S::scores s = {};
        if (key < end)
            add_scores<T>(s, q, first_row, k);

        kv.await<T>(v);
        if (key + S::KEYS < tile.key_end)
            kv.copy(k, p.k, 0, attention.head_dim, key + S::KEYS, page);
        if (key >= end)
            continue;
        if (p.scales.capped())
#pragma unroll
            for (int m = 0; m < S::M; m++)
                cap_scores(s[m], p.scales.before_cap);
        if (key < clear_begin || key + S::KEYS > clear_end)
            mask_step<S>(s, own_begin - key, own_end - key, key < clear_begin);
        weigh_keys<S>(s, o, softmax, p.scales.to_base_2);
        add_values<T>(o, s, v);
    }
    cp_async_wait<0>(); /* a tile with no keys has not waited for its Q */
    write_rows<S>(o, softmax, p, tile, {q.base}, first_row);
}

template <typename S>
__global__ void __launch_bounds__(32 * S::WARPS, 2)
    prefill(const __grid_constant__ gathering_params p) {
    extern __shared__ __align__(1024) char shared[];
    allow_next_kernel();
    tile_range range(p.args, PREFILL_KERNEL);
    int segment = 0;
    for (uint32_t i = blockIdx.x; i < range.count; i += gridDim.x) {
        attend<S>(p, find_tile<S::KEYS>(p.args, range.first + i, segment), shared_address(shared));
        __syncwarp();
    }
}

/* ---- The host's side ---- */

struct variant {
    int dim, dim_v, warps, rows;
    void (*fp16)(gathering_params), (*bf16)(gathering_params);
    size_t shared_bytes;
};

template <int K_DIM, int V_DIM>
constexpr variant variant_of() {
    using S = shape<half, K_DIM, V_DIM>;
    return {K_DIM,          V_DIM,      S::WARPS,
            S::ROWS,        prefill<S>, prefill<shape<bfloat16, K_DIM, V_DIM>>,
            S::SHARED_BYTES};
}

const variant variants[] = {variant_of<64, 64>(),   variant_of<96, 96>(),   variant_of<128, 128>(),
                            variant_of<192, 128>(), variant_of<256, 256>(), variant_of<512, 256>()};

const variant &find_variant(const attnd_attention_t &attention) {
    const variant *v = variants;
    while (v->dim < attention.head_dim || v->dim_v < min(attention.head_dim_v, 256))
        v++;
    return *v;
}

tile_design_t design(const attnd_device_t *device, const gpu_problem_t *problem) {
    constexpr float FLOP_PER_US = 1.3e6f; /* of one block */
    const variant &v = find_variant(problem->attention);
    int keys = v.warps * WARP_KEYS;
    return {
        .group_rows = v.rows,
        .groups = 1,
        .keys = keys,
        .columns = v.dim_v,
        .workers = resident_blocks(device, v.shared_bytes, 2),
        .step_us = 2.0f * (float)(v.rows * keys * (v.dim + v.dim_v)) / FLOP_PER_US,
        .tile_us = 3,
        .clusters = false,
        .streams = false,
    };
}

attnd_status_t launch_tiles(const attnd_device_t *, const tile_args_t *args, int32_t workers,
                            const attnd_launch_t *launch) {
    const variant &v = find_variant(args->attention);
    /* One block for each tile where the host knows them, so that the GPU balances them. */
    int blocks = args->end_tile == INT32_MAX ? 4 * workers : args->end_tile - args->first_tile;
    launch_shape shape = {dim3(blocks), 32 * v.warps, v.shared_bytes};
    return cuda_launch(args->attention.dtype == ATTND_FP16 ? v.fp16 : v.bf16, shape, launch->stream,
                       gathering_params(*args));
}

} // namespace

const tile_kernel_t portable_prefill = {
    .name = "portable_prefill",
    .family = FAMILY_PORTABLE,
    .covers = nullptr,
    .design = design,
    .launch = launch_tiles,
};
