/* Decode: o = softmax(q K^T) V for the tiles of tiles.h that have few rows, at the speed of memory.
 *
 * Tile    16 rows, by 16 or 32 keys a step. Queries, scores and sums stay in registers.
 * Warps   8 stay on each SM. From one to all of a block's share a tile, as the planner says, and
 *         each of those has all its rows and every n-th step. They take tiles from a counter.
 * Shared  For each warp, a ring of three buffers that hold K and V alternately: 96 KiB a block.
 *         A tile's queries come in by the third.
 * Sync    None between warps while they stream. At the end of a tile each warp leaves its rows in
 *         its own ring, and the tile's warps merge them. Where a segment merges itself, the split
 *         that ends last then merges them all.
 * FP8     is widened to FP16 in registers, whatever the type of the queries. */
#include "kernels/attention/gpu.h"
#include "kernels/attention/tiles.cuh"
#include "kernels/device/cuda.cuh"
#include "kernels/tile/mma.cuh"
#include "kernels/tile/rows.cuh"

namespace {

using fp8 = __nv_fp8_e4m3;

constexpr int SM_WARPS = 8, SLOTS = 3, PLANNING_KEYS = 16, CLAIM_STEPS = 3;

/* Smaller heads than D are padded with zeros. */
template <typename KV, int D>
struct decode_shape {
    static constexpr bool FP8 = sizeof(KV) == 1;
    static constexpr int DIM = D, KEYS = D == 64 || FP8 ? 32 : 16, WARPS = D == 256 ? 4 : 8;
    static constexpr int RING_BYTES = SLOTS * (D == 256 ? 8192 : 4096), ROW_FLOATS = D + 4;
    using element = KV;
    using operand = std::conditional_t<FP8, half, KV>;
    using tile = shared_tile<KEYS, D * sizeof(KV)>;
    using q_tile = shared_tile<WARP_ROWS, 2 * D>;
    static_assert(q_tile::BYTES <= tile::BYTES);
    static_assert(SLOTS * tile::BYTES <= RING_BYTES);
    static_assert(WARP_ROWS * ROW_FLOATS * sizeof(float) <= RING_BYTES);
};

/* ---- Streaming keys and values ---- */

/* A warp's steps. Lane l looks up the page of each step's key l, two steps before its copy. */
template <typename S>
struct kv_stream {
    const gathering_params &p;
    const int32_t *indices;
    int kv_head, key_end;
    uint64_t policy;

    __device__ kv_stream(const gathering_params &p, const tile_t &tile)
        : p(p), indices(p.args.tensors.kv_indices + tile.kv_start),
          kv_head(kv_head_of(p.args, tile)), key_end(tile.key_end),
          policy(p.args.table.counts->evict_first[DECODE_KERNEL] ? l2_evict_first()
                                                                 : l2_evict_normal()) {
    }

    __device__ int page_of(int first_key) const {
        int key = first_key + lane_id() % S::KEYS;
        return key < key_end ? indices[p.pages.quotient(key)] : 0;
    }

    __device__ void copy(uint32_t slot, const pool_view &pool, int dim, int first_key,
                         int page) const {
        if (first_key < key_end)
            gather_rows<S::KEYS>(
                typename S::tile{slot}, 0,
                pool.row(page, p.pages.remainder(first_key + lane_id() % S::KEYS), kv_head),
                key_end - first_key, dim * sizeof(typename S::element) / 16, policy);
        cp_async_commit();
    }

    __device__ void copy_k(uint32_t slot, int first_key, int page) const {
        copy(slot, p.k, p.args.attention.head_dim, first_key, page);
    }

    __device__ void copy_v(uint32_t slot, int first_key, int page) const {
        copy(slot, p.v, p.args.attention.head_dim_v, first_key, page);
    }
};

/* A tile, and the pages of one warp's first steps in it. */
template <typename S>
struct tile_start {
    tile_t tile;
    int key, stride, pages[3];

    __device__ void look_up(const gathering_params &p, int way, int warps) {
        key = tile.key_begin + way * S::KEYS, stride = warps * S::KEYS;
#pragma unroll
        for (int i = 0; i < 3; i++)
            pages[i] = kv_stream<S>(p, tile).page_of(key + i * stride);
    }
};

/* ---- A warp's rows ---- */

template <typename S>
struct query_rows {
    uint32_t a[S::DIM / 16][1][4];
    float unit[2]; /* what 1 in `a` stands for */
    int begins[2], ends[2];
};

/* Starts copying the tile's queries. A head past the last repeats that one. */
template <typename S>
__device__ __forceinline__ void copy_queries(typename S::q_tile to, const tile_args_t &args,
                                             tile_t tile) {
    tile.is_prefix = false;
    tile_row row(args, tile, lane_id() % WARP_ROWS);
    row.head = min(row.head, args.attention.num_q_heads - 1);
    gather_rows<WARP_ROWS>(to, 0, row.q(args, tile), tile.num_tokens * args.shape.heads,
                           args.attention.head_dim / 8);
    cp_async_commit();
}

/* ldmatrix hands a lane four neighbouring FP8 values where it would two pairs eight apart, so for
 * FP8 the queries' columns are permuted to match. */
template <typename S>
__device__ __forceinline__ void read_queries(query_rows<S> &q, typename S::q_tile from) {
#pragma unroll
    for (int step = 0; step < S::DIM / 16; step++) {
        uint32_t(&a)[4] = q.a[step][0];
        if constexpr (!S::FP8)
            ldmatrix_x4(a, from.down_first(0, 2 * step));
#pragma unroll
        for (int r = 0; S::FP8 && r < 2; r++) {
            uint4 x = load_shared_16(from.at(lane_id() / 4, lane_id() % 4 / 2, 8 * r, 2 * step));
            a[r] = lane_id() % 2 ? x.z : x.x, a[r + 2] = lane_id() % 2 ? x.w : x.y;
        }
    }
}

template <typename S>
__device__ __forceinline__ void narrow_queries(query_rows<S> &q) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float largest = 0;
#pragma unroll
        for (auto &a : q.a)
            largest = largest_of_pair(largest_of_pair(largest, a[0][r]), a[0][r + 2]);
        q.unit[r] = narrowing_unit(largest);
#pragma unroll
        for (auto &a : q.a) {
            a[0][r] = narrow_pair(a[0][r], q.unit[r]);
            a[0][r + 2] = narrow_pair(a[0][r + 2], q.unit[r]);
        }
    }
}

template <typename S>
__device__ __forceinline__ void score_keys(float (&s)[1][S::KEYS / 2], const query_rows<S> &q,
                                           typename S::tile k) {
#pragma unroll
    for (int step = 0; step < S::DIM / 16; step += S::FP8 ? 2 : 1) {
        if constexpr (!S::FP8) {
            multiply_rows<typename S::operand>(s, q.a[step], k, step);
        } else {
#pragma unroll
            for (int n = 0; n < S::KEYS / 8; n += 2) {
                uint32_t b[4];
                ldmatrix_x4(b, k.down_first(8 * n, step));
#pragma unroll
                for (int i = 0; i < 4; i++)
                    mma_16x8x16<half>(&s[0][4 * (n + i % 2)], q.a[step + i / 2][0],
                                      widen_fp8x2<half>(b[i], 0), widen_fp8x2<half>(b[i], 1));
            }
        }
    }
}

/* Turns the scores of the step at `key` into weights, and keeps o in step with them. */
template <typename S>
__device__ __forceinline__ void weigh_keys(float (&s)[S::KEYS / 2], float (&o)[S::DIM / 2],
                                           online_softmax &softmax, const gathering_params &p,
                                           const query_rows<S> &q, int key) {
    if constexpr (S::FP8)
        scale_rows(s, q.unit);
    if (p.scales.capped())
        cap_scores(s, p.scales.before_cap);
    if (key < max(q.begins[0], q.begins[1]))
        mask_scores_before(s, {q.begins[0] - key, q.begins[1] - key});
    if (key + S::KEYS > min(q.ends[0], q.ends[1]))
        mask_scores_from(s, {q.ends[0] - key, q.ends[1] - key});
    softmax.update(s, o, row_scales{p.scales.to_base_2, p.scales.to_base_2});
}

/* Transposing FP8 as pairs gives a lane two keys of two columns. So of each 16 columns, the even
 * ones add up in one fragment of o and the odd ones in the next. */
template <typename S>
__device__ __forceinline__ void add_fp8_values(float (&o)[1][S::DIM / 2],
                                               const float (&weights)[1][S::KEYS / 2],
                                               typename S::tile v) {
#pragma unroll
    for (int step = 0; step < S::KEYS / 16; step++) {
        uint32_t a[4];
        pack_operand<half>(a, weights[0], step);
#pragma unroll
        for (int chunk = 0; chunk < S::DIM / 16; chunk += 2) {
            uint32_t b[4];
            ldmatrix_x4_trans(b, v.down_first(16 * step, chunk));
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                uint32_t b0 = __byte_perm(b[i], 0, 0x3120), b1 = __byte_perm(b[i + 1], 0, 0x3120);
                float *even = &o[0][8 * chunk + 4 * i];
                mma_16x8x16<half>(even, a, widen_fp8x2<half>(b0, 0), widen_fp8x2<half>(b1, 0));
                mma_16x8x16<half>(even + 4, a, widen_fp8x2<half>(b0, 1), widen_fp8x2<half>(b1, 1));
            }
        }
    }
}

/* Leaves the first `num_rows` rows in shared memory as partial results. */
template <typename S>
__device__ __forceinline__ void leave_rows(float *to, const float (&o)[1][S::DIM / 2],
                                           const online_softmax &softmax, int num_rows) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float sum = quad_sum(softmax.sum[r]);
        int row = lane_id() / 4 + 8 * r, quarter = lane_id() % 4;
        if (row >= num_rows)
            continue;
        float *values = to + row * S::ROW_FLOATS;
#pragma unroll
        for (int n = 0; n < S::DIM / 8; n += 2) {
            const float *x = &o[0][4 * n + 2 * r], *y = x + 4;
            if constexpr (S::FP8) {
                *(float4 *)&values[8 * n + 4 * quarter] = {x[0], y[0], x[1], y[1]};
            } else {
                *(float2 *)&values[8 * n + 2 * quarter] = {x[0], x[1]};
                *(float2 *)&values[8 * n + 8 + 2 * quarter] = {y[0], y[1]};
            }
        }
        if (quarter == 0)
            *(float2 *)&values[S::DIM] = {softmax.max[r], sum};
    }
}

/* Calls near_end(n) for each n from `lead` down to 0, when the warp has at most n steps left. */
template <typename S, typename NearEnd>
__device__ __forceinline__ void attend(const gathering_params &p, tile_start<S> start, char *ring,
                                       int lead, NearEnd near_end) {
    const tile_args_t &args = p.args;
    auto &[tile, key, stride, pages] = start;
    kv_stream<S> stream(p, tile);
    query_rows<S> q;
    uint32_t k_slot = shared_address(ring), v_slot = k_slot + S::tile::BYTES;
    uint32_t next_slot = v_slot + S::tile::BYTES;
    copy_queries<S>({next_slot}, args, tile);
    stream.copy_k(k_slot, key, pages[0]);
    stream.copy_v(v_slot, key, pages[0]);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        q.unit[r] = 1;
        visible_keys(args, tile, token_of_row(args.shape, lane_id() / 4 + 8 * r), q.begins[r],
                     q.ends[r]);
    }
    cp_async_wait<2>();
    __syncwarp();
    read_queries(q, {next_slot});
    __syncwarp();
    stream.copy_k(next_slot, key + stride, pages[1]);
    if (S::FP8 && args.attention.dtype == ATTND_BF16)
        narrow_queries(q);

    float o[1][S::DIM / 2] = {};
    online_softmax softmax;
#pragma unroll 1
    for (int left = lead; left >= 0; left--) {
        for (; key < tile.key_end - left * stride; key += stride) {
            int later_page = stream.page_of(key + 3 * stride);
            float s[1][S::KEYS / 2] = {};
            cp_async_wait<SLOTS - 1>();
            __syncwarp();
            score_keys<S>(s, q, {k_slot});
            __syncwarp();
            stream.copy_v(k_slot, key + stride, pages[1]);

            weigh_keys(s[0], o[0], softmax, p, q, key);

            cp_async_wait<SLOTS - 1>();
            __syncwarp();
            if constexpr (S::FP8)
                add_fp8_values<S>(o, s, {v_slot});
            else
                add_values<typename S::operand>(o, s, typename S::tile{v_slot});
            __syncwarp();
            stream.copy_k(v_slot, key + 2 * stride, pages[2]);

            uint32_t refilled = v_slot;
            v_slot = k_slot, k_slot = next_slot, next_slot = refilled;
            pages[1] = pages[2], pages[2] = later_page;
        }
        near_end(left);
    }
    leave_rows<S>((float *)ring, o, softmax, tile.num_tokens * args.shape.heads);
}

/* ---- The block ---- */

/* The tile's `warps` warps call. Merges the partial results loader(row, column)(i) for i below
 * `count`, and writes them as the tile's. Each thread takes four columns of a row at a time. */
template <typename S, int LOADS_IN_FLIGHT, typename Loader>
__device__ __forceinline__ void merge_rows(const gathering_params &p, const tile_t &tile, int warps,
                                           int count, Loader loader) {
    constexpr int ROW_THREADS = S::DIM / 4;
    const tile_args_t &args = p.args;
    int end = tile.num_tokens * args.shape.heads * ROW_THREADS;
    for (int at = threadIdx.x & (32 * warps - 1); at < end; at += 32 * warps) {
        int r = at / ROW_THREADS, column = at % ROW_THREADS * 4;
        tile_row row(args, tile, r);
        if (!row.exists || column >= args.attention.head_dim_v)
            continue;
        partial<4> merged;
        merged.add_splits<LOADS_IN_FLIGHT>(count, loader(r, column));
        float factor =
            row.finish(args, tile, merged.top, merged.sum, p.scales.to_base_2, column == 0);
        const float *x = merged.values;
        if (tile.slot == NO_SLOT)
            write_values(args, row.o(args, tile) + column, merged, factor);
        else
            *(float4 *)(row.partial(args, tile) + column) = {x[0], x[1], x[2], x[3]};
    }
}

template <typename S>
__device__ __forceinline__ void merge_warps(const gathering_params &p, const tile_t &tile,
                                            int warps, const char *rings) {
    merge_rows<S, 4>(p, tile, warps, warps, [&](int row, int column) {
        return [=](int warp) {
            const float *from = (const float *)(rings + warp * S::RING_BYTES) + row * S::ROW_FLOATS;
            float4 x = *(const float4 *)(from + column);
            return partial<4>{{x.x, x.y, x.z, x.w}, from[S::DIM], from[S::DIM + 1]};
        };
    });
}

/* For a tile of segment `at`, which merges itself. The last of its splits to get here does so. */
template <typename S>
__device__ __forceinline__ void merge_splits(const gathering_params &p, tile_t tile, int at,
                                             int warps, int barrier) {
    const tile_args_t &args = p.args;
    const segment_t &segment = args.table.segments[at];
    int splits = segment.splits, dim = args.attention.head_dim_v;
    uint32_t *arrivals =
        args.table.arrivals + at * args.attention.num_kv_heads + kv_head_of(args, tile);
    tile_t first = tile;
    first.slot = segment.slot, tile.slot = NO_SLOT;
    named_barrier_sync(barrier, 32 * warps);
    bool counts = (threadIdx.x & (32 * warps - 1)) == 0;
    if (!named_barrier_any(barrier, 32 * warps, counts && arrives_last(arrivals, splits)))
        return;
    uint32_t stride =
        tile.num_tokens * args.attention.num_q_heads * partial_floats(&args.attention);
    merge_rows<S, SELF_MERGING_LOADS>(p, tile, warps, splits, [&](int row, int column) {
        const float *from = tile_row(args, first, row).partial(args, first);
        return [=, values = from + column, states = from + dim](uint32_t split) {
            float4 x = __ldcg((const float4 *)(values + split * stride));
            float2 state = __ldcg((const float2 *)(states + split * stride));
            return partial<4>{{x.x, x.y, x.z, x.w}, state.x, state.y};
        };
    });
}

/* A block starts with neighbouring tiles, which are the heads of one token's keys. Every tile leads
 * to one ticket, so the last of them wraps the counter back to 0. A long tile finds the next while
 * its last steps arrive. Short ones would balance badly if they claimed so early. */
template <typename S>
__global__ void __launch_bounds__(32 * S::WARPS, SM_WARPS / S::WARPS)
    paged_decode(const __grid_constant__ gathering_params p) {
    extern __shared__ __align__(1024) char rings[];
    __shared__ uint32_t tickets[S::WARPS], sinks[128];
    open_table(p.args, sinks);
    tile_counts_t *counts = p.args.table.counts;
    tile_range range(p.args, DECODE_KERNEL);
    int warps = min(counts->decode_warps, S::WARPS), shift = __ffs(warps) - 1;
    int warp = warp_index(), own = warp >> shift, way = warp & (warps - 1);
    uint32_t at_once = min(gridDim.x * (S::WARPS >> shift), range.count);
    uint32_t index = blockIdx.x * at_once / gridDim.x + own;
    if (index >= (blockIdx.x + 1) * at_once / gridDim.x)
        return outlast_previous_kernel();
    int segment = 0;
    tile_start<S> next = {find_tile<PLANNING_KEYS>(p.args, range.first + index, segment)};
    await_tensors(p.args);
    next.look_up(p, way, warps);
    for (bool claims = range.count > at_once;;) {
        tile_t tile = next.tile;
        int at = segment;
        bool is_long = claims && tile.key_end - tile.key_begin >= 2 * CLAIM_STEPS * next.stride;
        int lead = is_long ? CLAIM_STEPS : 0;
        uint32_t ticket = 0;
        index = range.count;
        attend<S>(p, next, rings + warp * S::RING_BYTES, lead, [&](int left) {
            if (claims && left == lead && way == 0 && lane_id() == 0)
                ticket = atomicInc(&counts->tickets[DECODE_KERNEL], range.count - 1);
            if (!claims || left != max(lead - 1, 0))
                return;
            if (way == 0 && lane_id() == 0)
                tickets[own] = ticket;
            named_barrier_sync(1 + own, 32 * warps);
            index = at_once + tickets[own];
            if (index < range.count) {
                next.tile = find_tile<PLANNING_KEYS>(p.args, range.first + index, segment);
                next.look_up(p, way, warps);
            }
        });
        named_barrier_sync(1 + own, 32 * warps);
        merge_warps<S>(p, tile, warps, rings + own * warps * S::RING_BYTES);
        if (p.args.table.segments[at].merges_itself)
            merge_splits<S>(p, tile, at, warps, 1 + own);
        if (index >= range.count)
            return;
        named_barrier_sync(1 + own, 32 * warps);
    }
}

/* ---- The host's side ---- */

struct variant {
    attnd_dtype_t kv_dtype;
    int dim;
    void (*kernel)(gathering_params);
    int warps;
    size_t shared_bytes;
};

template <typename KV, int D>
constexpr variant variant_of(attnd_dtype_t kv_dtype) {
    using S = decode_shape<KV, D>;
    return {kv_dtype, D, paged_decode<S>, S::WARPS, S::WARPS * S::RING_BYTES};
}

const variant variants[] = {
    variant_of<half, 64>(ATTND_FP16),      variant_of<half, 128>(ATTND_FP16),
    variant_of<half, 256>(ATTND_FP16),     variant_of<bfloat16, 64>(ATTND_BF16),
    variant_of<bfloat16, 128>(ATTND_BF16), variant_of<bfloat16, 256>(ATTND_BF16),
    variant_of<fp8, 64>(ATTND_FP8_E4M3),   variant_of<fp8, 128>(ATTND_FP8_E4M3),
    variant_of<fp8, 256>(ATTND_FP8_E4M3),
};

const variant *find_variant(const attnd_attention_t &attention, attnd_dtype_t kv_dtype) {
    for (const variant &v : variants)
        if (v.kv_dtype == kv_dtype && v.dim >= max(attention.head_dim, attention.head_dim_v))
            return &v;
    return nullptr;
}

bool covers(const gpu_problem_t *problem) {
    return problem->page_size && has_whole_chunks(problem) &&
           find_variant(problem->attention, problem->kv_dtype);
}

tile_design_t design(const attnd_device_t *device, const gpu_problem_t *problem) {
    const variant *v = find_variant(problem->attention, problem->kv_dtype);
    return {
        .group_rows = WARP_ROWS,
        .groups = 1,
        .keys = PLANNING_KEYS,
        .columns = v->dim,
        .workers = resident_blocks(device, v->shared_bytes, SM_WARPS / v->warps) * v->warps /
                   DECODE_WORKER_WARPS,
        .step_us = (problem->kv_dtype == ATTND_FP8_E4M3 ? 0.15f : 0.3f) * (float)v->dim / 128,
        .tile_us = 3.75f,
        .clusters = false,
        .streams = true,
    };
}

attnd_status_t launch_tiles(const attnd_device_t *device, const tile_args_t *args, int32_t workers,
                            const attnd_launch_t *launch) {
    const variant *v = find_variant(args->attention, args->kv_dtype);
    int blocks = min(workers * DECODE_WORKER_WARPS / v->warps, args->end_tile - args->first_tile);
    launch_shape shape = {dim3(blocks), 32 * v->warps, v->shared_bytes, 1,
                          device->compute_capability >= 90};
    return cuda_launch(v->kernel, shape, launch->stream, gathering_params(*args));
}

} // namespace

const tile_kernel_t portable_decode = {
    .name = "portable_decode",
    .family = FAMILY_PORTABLE,
    .covers = covers,
    .design = design,
    .launch = launch_tiles,
};
