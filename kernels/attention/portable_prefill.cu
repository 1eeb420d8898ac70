/* Prefill over dense or paged KV with mma.sync: one block for each tile of tiles.h.
 *
 * Tile    128 rows by 64 keys a step; 64 rows for heads of 256. Sums are FP32.
 * Warps   4, each with a quarter of the rows, and each copying a quarter of every step's keys.
 * Shared  Q, one K and one V: at most 96 KiB. The output leaves through Q's place.
 * Sync    Two barriers a step. V arrives during Q K^T, and the next K during the softmax and P V.
 * FP8     Each thread copies 8 bytes to where their 16 belong, and widens them before the barrier.
 */
#include "kernels/attention/tiles.h"

#include "kernels/tile/epilogue.cuh"
#include "kernels/tile/mma.cuh"
#include "kernels/tile/paged.cuh"
#include "kernels/tile/rows.cuh"
#include "kernels/tile/softmax.cuh"

namespace {

constexpr int WARPS = 4, THREADS = 32 * WARPS, KEYS = 64, WARP_KEYS = KEYS / WARPS;
constexpr int DENSE_SHIFT = 31; /* dense KV is one endless page */

struct prefill_params {
    tile_args_t args;
    pool_view k, v;
    score_scales scales;
    int page_shift;
    bool fp8;
};

constexpr int tile_rows(int head_dim) {
    return head_dim == 256 ? 64 : 128;
}

/* Smaller heads than these are padded with zeros. */
template <typename Element, int K_DIM, int V_DIM>
struct shape {
    using T = Element;
    static constexpr int ROWS = tile_rows(K_DIM), WARP_ROWS = ROWS / WARPS, M = WARP_ROWS / 16;
    using q_tile = shared_tile<ROWS, 2 * K_DIM>;
    using o_tile = shared_tile<ROWS, 2 * V_DIM>;
    using k_tile = shared_tile<KEYS, 2 * K_DIM>;
    using v_tile = shared_tile<KEYS, 2 * V_DIM>;
    using scores = float[M][KEYS / 2];
    using output = float[M][V_DIM / 2];
    static constexpr int SHARED_BYTES = q_tile::BYTES + k_tile::BYTES + v_tile::BYTES;
    static_assert(SHARED_BYTES <= 99 * KIB && o_tile::BYTES <= q_tile::BYTES);
};

/* A row of the tile. */
struct query {
    uint32_t token, head;

    __device__ query(const prefill_params &p, const tile_t &tile, uint32_t row)
        : token(row / p.args.shape.heads), head(tile.head + row % p.args.shape.heads) {
    }

    __device__ uint16_t *in(const attnd_rows_t &rows, const tile_t &tile) const {
        return (uint16_t *)rows.data + (tile.q_start + token) * rows.token_stride +
               head * rows.head_stride;
    }
};

/* ---- Keys and values ---- */

/* This warp's share of each step. Lane l looks after its key l % WARP_KEYS. */
struct kv_source {
    const prefill_params &p;
    int start, len, head, first_row;

    __device__ int page_at(int step_key) const {
        int key = step_key + first_row + lane_id() % WARP_KEYS;
        if (p.page_shift == DENSE_SHIFT)
            return start;
        return key < len ? __ldg(p.args.tensors.kv_indices + start + (key >> p.page_shift)) : 0;
    }

    template <typename Tile>
    __device__ void copy(Tile to, const pool_view &pool, int step_key, int page) const {
        int key = step_key + first_row, num_chunks = p.args.attention.head_dim / 8;
        uint32_t token = (key + lane_id() % WARP_KEYS) & ((1u << p.page_shift) - 1);
        const char *source = pool.row(page, token, head);
        if (p.fp8)
            for_each_chunk<WARP_KEYS>(
                to, first_row, source, [&](int row, int chunk, uint32_t at, char *from) {
                    cp_async_8(at, from + 8 * chunk, row < len - key && chunk < num_chunks);
                });
        else
            gather_rows<WARP_KEYS>(to, first_row, source, len - key, num_chunks);
        cp_async_commit();
    }

    /* The whole block calls. On return the tile is there, and every warp is done with the other. */
    template <typename T, typename Tile>
    __device__ void await(Tile tile) const {
        cp_async_wait<0>();
        if (p.fp8)
            for_each_chunk<WARP_KEYS>(tile, first_row, nullptr, [](int, int, uint32_t at, char *) {
                uint4 bytes = load_shared_16(at);
                store_shared_16(at, {widen_fp8x2<T>(bytes.x), widen_fp8x2<T>(bytes.x >> 16),
                                     widen_fp8x2<T>(bytes.y), widen_fp8x2<T>(bytes.y >> 16)});
            });
        __syncthreads();
    }
};

/* ---- A warp's rows ---- */

template <typename S>
__device__ __forceinline__ void mask_step(typename S::scores &s, const prefill_params &p,
                                          const tile_t &tile, int first_row, int key) {
    int begins[S::M][2], ends[S::M][2];
#pragma unroll
    for (int r = 0; r < 2 * S::M; r++) {
        int position = tile.position + query(p, tile, first_row + 8 * r + lane_id() / 4).token;
        begins[r / 2][r % 2] = keys_begin(&p.args.attention, position) - key;
        ends[r / 2][r % 2] = keys_end(&p.args.attention, position, tile.kv_len) - key;
    }
    if (p.args.attention.window)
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
    float factors[S::M][2];
    bool raised = false;
#pragma unroll
    for (int m = 0; m < S::M; m++)
        raised |= softmax[m].raise_max(s[m], scale, factors[m]);
    if (raised)
#pragma unroll
        for (int m = 0; m < S::M; m++)
            scale_rows(o[m], factors[m]);
#pragma unroll
    for (int m = 0; m < S::M; m++)
        softmax[m].exponentiate(s[m], scale);
}

template <typename S>
__device__ __forceinline__ void
write_rows(typename S::output &o, const online_softmax (&softmax)[S::M], const prefill_params &p,
           const tile_t &tile, typename S::o_tile staging, int first_row) {
    const tile_tensors_t &t = p.args.tensors;
    int num_rows = tile.num_tokens * p.args.shape.heads - first_row;
#pragma unroll
    for (int m = 0; m < S::M; m++) {
        float factors[2], lse;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int row = 16 * m + 8 * r + lane_id() / 4;
            query at(p, tile, first_row + row);
            softmax[m].finish(r, t.sinks ? t.sinks[at.head] : -INFINITY, factors[r], lse);
            factors[r] *= t.v_scale;
            if (t.lse && row < num_rows && lane_id() % 4 == 0)
                t.lse[(tile.q_start + at.token) * p.args.attention.num_q_heads + at.head] = lse;
        }
        scale_rows(o[m], factors);
    }
    __syncwarp();
    store_fragments<typename S::T>(staging, first_row, o);
    __syncwarp();
    scatter_rows<S::WARP_ROWS>(staging, first_row,
                               query(p, tile, first_row + lane_id()).in(t.o, tile), num_rows,
                               p.args.attention.head_dim_v / 8);
}

template <typename S>
__device__ __forceinline__ void attend(const prefill_params &p, const tile_t &tile,
                                       uint32_t shared) {
    using T = typename S::T;
    const attnd_attention_t &attention = p.args.attention;
    typename S::q_tile q = {shared};
    typename S::k_tile k = {q.base + q.BYTES};
    typename S::v_tile v = {k.base + k.BYTES};
    int warp = warp_index(), first_row = warp * S::WARP_ROWS;
    int key = tile.first_step * KEYS, last_key = key + (tile.num_steps - 1) * KEYS;

    kv_source kv = {p, tile.kv_start, tile.kv_len,
                    tile.head / (attention.num_q_heads / attention.num_kv_heads), warp * WARP_KEYS};
    int page = kv.page_at(key), num_rows = tile.num_tokens * p.args.shape.heads - first_row;
    gather_rows<S::WARP_ROWS>(q, first_row,
                              query(p, tile, first_row + lane_id()).in(p.args.tensors.q, tile),
                              num_rows, attention.head_dim / 8);
    kv.copy(k, p.k, key, page);

    /* All of the warp's rows see the keys from clear_begin to clear_end, and none any from `end`.
     */
    int first = tile.position + query(p, tile, first_row).token;
    int last = tile.position + query(p, tile, first_row + S::WARP_ROWS - 1).token;
    int clear_begin = keys_begin(&attention, last),
        clear_end = keys_end(&attention, first, tile.kv_len);
    int end = num_rows > 0 ? keys_end(&attention, last, tile.kv_len) : 0;

    typename S::output o = {};
    online_softmax softmax[S::M];
    for (; key <= last_key; key += KEYS) {
        kv.await<T>(k);
        kv.copy(v, p.v, key, page);
        page = kv.page_at(key + KEYS);
        typename S::scores s = {};
        if (key < end)
            add_scores<T>(s, q, first_row, k);

        kv.await<T>(v);
        if (key < last_key)
            kv.copy(k, p.k, key + KEYS, page);
        if (key >= end)
            continue;
        if (p.scales.capped())
#pragma unroll
            for (int m = 0; m < S::M; m++)
                cap_scores(s[m], p.scales.before_cap);
        if (key < clear_begin || key + KEYS > clear_end)
            mask_step<S>(s, p, tile, first_row, key);
        weigh_keys<S>(s, o, softmax, p.scales.to_base_2);
        add_values<T>(o, s, v);
    }
    write_rows<S>(o, softmax, p, tile, {q.base}, first_row);
}

/* Where tile_find may start. Exact if the sequences are alike, which spares the search. */
__device__ __forceinline__ int guess_sequence(const tile_table_t *table, int index) {
    int guess = (int)((uint64_t)index * table->num_sequences / table->num_tiles);
    return ((const tile_sequence_t *)(table + 1))[guess].first_tile <= index ? guess : 0;
}

template <typename S>
__global__ void __launch_bounds__(THREADS, 2) prefill(const __grid_constant__ prefill_params p) {
    extern __shared__ __align__(1024) char shared[];
    uint32_t end = min(p.args.end_tile, p.args.table->num_tiles);
    for (uint32_t index = p.args.first_tile + blockIdx.x; index < end; index += gridDim.x) {
        int32_t cursor = guess_sequence(p.args.table, index);
        attend<S>(p, tile_find(&p.args.attention, &p.args.shape, p.args.table, index, &cursor),
                  shared_address(shared));
        __syncwarp();
    }
}

/* ---- The host's side ---- */

struct variant {
    int head_dim;
    void (*fp16)(prefill_params), (*bf16)(prefill_params);
    size_t shared_bytes;
};

template <int K_DIM, int V_DIM>
constexpr variant variant_of() {
    return {K_DIM, prefill<shape<half, K_DIM, V_DIM>>, prefill<shape<bfloat16, K_DIM, V_DIM>>,
            shape<half, K_DIM, V_DIM>::SHARED_BYTES};
}

const variant variants[] = {variant_of<64, 64>(), variant_of<96, 96>(), variant_of<128, 128>(),
                            variant_of<192, 128>(), variant_of<256, 256>()};

tile_shape_t choose_shape(const attnd_plan_t *plan, const tile_batch_t *batch) {
    int32_t rows = tile_rows(batch->attention.head_dim);
    int32_t heads = tiles_choose_heads(plan, batch, rows);
    return {rows / heads, heads, KEYS};
}

attnd_status_t launch_tiles(const attnd_plan_t *plan, const tile_plan_t *tiles,
                            const tile_args_t *args, const attnd_launch_t *launch) {
    bool fp8 = tiles->kv_dtype == ATTND_FP8_E4M3;
    prefill_params p = {
        .args = *args,
        .k = {args->tensors.k, fp8 ? 1 : 2},
        .v = {args->tensors.v, fp8 ? 1 : 2},
        .scales = {args->attention, args->tensors.k_scale},
        .page_shift = args->page_size ? __builtin_ctz(args->page_size) : DENSE_SHIFT,
        .fp8 = fp8,
    };
    const variant *v = variants;
    while (v->head_dim < args->attention.head_dim)
        v++;
    unsigned blocks =
        plan->options.replayable ? 2 * plan->device->num_units : args->end_tile - args->first_tile;
    return cuda_launch(args->attention.dtype == ATTND_FP16 ? v->fp16 : v->bf16,
                       {blocks, THREADS, v->shared_bytes}, launch->stream, p);
}

} // namespace

const tile_kernel_t tiles_portable = {
    .name = "portable_prefill",
    .family = FAMILY_PORTABLE,
    .covers = nullptr,
    .shape = choose_shape,
    .rows_per_unit = 256,
    .flop_per_us = 2e6,
    .launch = launch_tiles,
};
