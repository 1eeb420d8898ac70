/* Paged decode: o = softmax(q K^T) V for the pieces of decode.h, at the speed of memory.
 *
 * Warps   8, or 4 for heads of 256. Each takes one KV head, up to 16 rows, and every n-th tile of
 *         the piece's keys, n being the number of warps left for that head and those rows.
 * Tile    16 or 32 keys. Queries, scores and sums stay in registers; sums are FP32.
 * Shared  A ring of three tiles for each warp, holding K and V in turn: 96 KiB in all.
 * Sync    None between warps while they stream. At the end of a piece each warp leaves its rows in
 *         its own ring, and the block merges them.
 * FP8     is widened to FP16 in registers, whatever the type of the queries. */
#include "kernels/attention/decode.h"

#include "kernels/attention/portable.cuh"
#include "kernels/device/cuda.cuh"
#include "kernels/ptx/barrier.cuh"

namespace {

using fp8 = __nv_fp8_e4m3;

constexpr int SLOTS = 3;

struct decode_params {
    uint4 *table;
    float *partials;
    attnd_rows_t q, o;
    pool_view k, v;
    const int32_t *kv_indices;
    const float *sinks;
    float *lse;
    int num_kv_heads, group, head_dim;
    int head_shift, page_shift; /* log2 of heads_per_block and of page_size */
    int window;
    bool causal, bf16, evict_first;
    score_scales scales;
    float v_scale;
};

template <typename KV, int D>
struct shape {
    static constexpr bool FP8 = sizeof(KV) == 1;
    static constexpr int DIM = D, WARPS = DECODE_WARPS(D), THREADS = 32 * WARPS;
    static constexpr int KEYS = D == 64 || FP8 ? 32 : 16;
    static constexpr int PARTIAL_FLOATS = D + DECODE_PARTIAL_EXTRA;
    using element = KV;
    using operand = std::conditional_t<FP8, half, KV>;
    using tile = shared_tile<KEYS, D * sizeof(KV)>;
    static constexpr int RING_BYTES = SLOTS * (D == 256 ? 8192 : 4096);
    static_assert(SLOTS * tile::BYTES <= RING_BYTES);
    static_assert(DECODE_WARP_ROWS * PARTIAL_FLOATS * sizeof(float) <= RING_BYTES);
};

/* How a block's warps share a piece: heads vary fastest, then blocks of rows, then tiles of keys.
 */
struct roles {
    int head_shift, way_shift;

    __device__ int head(int warp) const {
        return warp & ((1 << head_shift) - 1);
    }
    __device__ int first_row(int warp) const {
        return ((warp & ((1 << way_shift) - 1)) >> head_shift) * DECODE_WARP_ROWS;
    }
    __device__ int way(int warp) const {
        return warp >> way_shift;
    }
    __device__ int warp(int head, int row, int way) const {
        return head + (row / DECODE_WARP_ROWS << head_shift) + (way << way_shift);
    }
};

__device__ __forceinline__ int first_kv_head(const decode_params &p) {
    return blockIdx.x << p.head_shift;
}

/* ---- Streaming keys and values ---- */

/* A warp's tiles. Lane l looks up the page of each tile's key l, two tiles before its copy. */
template <typename S>
struct kv_stream {
    const decode_params &p;
    const int32_t *indices;
    int kv_head, key_end;
    uint64_t policy;

    __device__ int page_of(int first_key) const {
        int key = first_key + lane_id() % S::KEYS;
        return key < key_end ? __ldg(indices + (key >> p.page_shift)) : 0;
    }

    __device__ void copy(uint32_t slot, const pool_view &pool, int first_key, int page) const {
        if (first_key < key_end) {
            uint32_t token = (first_key + lane_id() % S::KEYS) & ((1 << p.page_shift) - 1);
            gather_rows<S::KEYS>(typename S::tile{slot}, 0, pool.row(page, token, kv_head),
                                 key_end - first_key, p.head_dim * sizeof(typename S::element) / 16,
                                 policy);
        }
        cp_async_commit();
    }
};

/* ---- A warp's rows ---- */

template <typename S>
struct query_rows {
    uint32_t a[S::DIM / 16][1][4];
    float unit[2]; /* what 1 in `a` stands for */
    int first_key[2], key_end[2];
};

/* Moves BF16 queries into FP16's range, which loses nothing that matters, and returns the power
 * of two that undoes it. */
template <typename S>
__device__ __forceinline__ float narrow_queries(query_rows<S> &q, int r) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < S::DIM / 8; i++) {
        float2 pair = unpack_pair<bfloat16>(q.a[i / 2][0][r + i % 2 * 2]);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    int exponent = max(__float_as_int(quad_max(largest)) >> 23, 64) - 14;
    float factor = __int_as_float((254 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < S::DIM / 8; i++) {
        uint32_t &bits = q.a[i / 2][0][r + i % 2 * 2];
        float2 pair = unpack_pair<bfloat16>(bits);
        bits = pack_pair<half>(pair.x * factor, pair.y * factor);
    }
    return __int_as_float(exponent << 23);
}

/* ldmatrix hands a lane four neighbouring FP8 values where it would two pairs eight apart, so for
 * FP8 the queries' columns are permuted to match. */
template <typename S>
__device__ __forceinline__ void load_queries(query_rows<S> &q, const decode_params &p,
                                             const decode_piece_t &piece, int kv_head,
                                             int first_row) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int row = first_row + lane_id() / 4 + 8 * r;
        uint32_t token = (uint32_t)(piece.first_row + row) / p.group;
        int head = kv_head * p.group + piece.first_row + row - token * p.group;
        const uint32_t *pairs = (const uint32_t *)((const uint16_t *)p.q.data +
                                                   (piece.first_token + token) * p.q.token_stride +
                                                   head * p.q.head_stride);
        int num_steps = row < piece.num_rows ? p.head_dim / 16 : 0;
#pragma unroll
        for (int step = 0; step < S::DIM / 16; step++) {
            const uint32_t *from = pairs + 8 * step + lane_id() % 4 * (S::FP8 ? 2 : 1);
            q.a[step][0][r] = step < num_steps ? __ldg(from) : 0;
            q.a[step][0][r + 2] = step < num_steps ? __ldg(from + (S::FP8 ? 1 : 4)) : 0;
        }
        int end = piece.position + token + 1;
        q.unit[r] = 1;
        q.first_key[r] = p.window && end > p.window ? end - p.window : 0;
        q.key_end[r] = p.causal ? min(end, piece.key_end) : piece.key_end;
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
                                      widen_fp8x2<half>(b[i]), widen_fp8x2<half>(b[i] >> 16));
            }
        }
    }
}

/* Turns the scores of the tile at `key` into weights, and keeps o in step with them. */
template <typename S>
__device__ __forceinline__ void weigh_keys(float (&s)[S::KEYS / 2], float (&o)[S::DIM / 2],
                                           online_softmax &softmax, const decode_params &p,
                                           const query_rows<S> &q, int key) {
    if constexpr (S::FP8)
        scale_rows(s, q.unit);
    if (p.scales.capped())
        cap_scores(s, p.scales.before_cap);
    if (key < q.first_key[1])
        mask_scores_before(s, {q.first_key[0] - key, q.first_key[1] - key});
    if (key + S::KEYS > q.key_end[0])
        mask_scores_from(s, {q.key_end[0] - key, q.key_end[1] - key});
    float factors[2];
    if (softmax.raise_max(s, p.scales.to_base_2, factors))
        scale_rows(o, factors);
    softmax.exponentiate(s, p.scales.to_base_2);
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
                mma_16x8x16<half>(even, a, widen_fp8x2<half>(b0), widen_fp8x2<half>(b1));
                mma_16x8x16<half>(even + 4, a, widen_fp8x2<half>(b0 >> 16),
                                  widen_fp8x2<half>(b1 >> 16));
            }
        }
    }
}

/* Writes the first `num_rows` rows in the form of partial results. */
template <typename S>
__device__ __forceinline__ void leave_rows(float *to, const float (&o)[1][S::DIM / 2],
                                           const online_softmax &softmax, int num_rows) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float sum = quad_sum(softmax.sum[r]);
        int row = lane_id() / 4 + 8 * r, quarter = lane_id() % 4;
        if (row >= num_rows)
            continue;
        float *values = to + row * S::PARTIAL_FLOATS;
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

template <typename S>
__device__ __forceinline__ void attend(const decode_params &p, const decode_piece_t &piece,
                                       roles roles, int warp, char *ring) {
    int kv_head = first_kv_head(p) + roles.head(warp), first_row = roles.first_row(warp);
    if (first_row >= piece.num_rows)
        return;
    int key = piece.key_begin + roles.way(warp) * S::KEYS;
    int stride = (S::WARPS >> roles.way_shift) * S::KEYS;
    kv_stream<S> stream = {p, p.kv_indices + piece.kv_start, kv_head, piece.key_end,
                           p.evict_first ? l2_evict_first() : l2_evict_normal()};
    int pages[3] = {stream.page_of(key), stream.page_of(key + stride),
                    stream.page_of(key + 2 * stride)};
    query_rows<S> q;
    load_queries(q, p, piece, kv_head, first_row);

    uint32_t k_slot = shared_address(ring), v_slot = k_slot + S::tile::BYTES;
    uint32_t next_slot = v_slot + S::tile::BYTES;
    stream.copy(k_slot, p.k, key, pages[0]);
    stream.copy(v_slot, p.v, key, pages[0]);
    stream.copy(next_slot, p.k, key + stride, pages[1]);
    if (S::FP8 && p.bf16) {
        q.unit[0] = narrow_queries(q, 0);
        q.unit[1] = narrow_queries(q, 1);
    }

    float o[1][S::DIM / 2] = {};
    online_softmax softmax;
    for (; key < piece.key_end; key += stride) {
        int later_page = stream.page_of(key + 3 * stride);
        float s[1][S::KEYS / 2] = {};
        cp_async_wait<SLOTS - 1>();
        __syncwarp();
        score_keys<S>(s, q, {k_slot});
        __syncwarp();
        stream.copy(k_slot, p.v, key + stride, pages[1]);

        weigh_keys(s[0], o[0], softmax, p, q, key);

        cp_async_wait<SLOTS - 1>();
        __syncwarp();
        if constexpr (S::FP8)
            add_fp8_values<S>(o, s, {v_slot});
        else
            add_values<typename S::operand>(o, s, typename S::tile{v_slot});
        __syncwarp();
        stream.copy(v_slot, p.k, key + 2 * stride, pages[2]);

        uint32_t refilled = v_slot;
        v_slot = k_slot, k_slot = next_slot, next_slot = refilled;
        pages[1] = pages[2], pages[2] = later_page;
    }
    leave_rows<S>((float *)ring, o, softmax, piece.num_rows - first_row);
}

/* ---- Merging ---- */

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

/* Calls visit(head, row, column) for this thread's share of the piece, four columns at a time. */
template <typename S, typename Visit>
__device__ __forceinline__ void for_each_output(const decode_params &p, const decode_piece_t &piece,
                                                Visit visit) {
    constexpr int ROW_THREADS = S::DIM / 4;
    int column = threadIdx.x % ROW_THREADS * 4;
    if (column >= p.head_dim)
        return;
    for (int i = threadIdx.x / ROW_THREADS; i < piece.num_rows << p.head_shift;
         i += S::THREADS / ROW_THREADS)
        visit(i & ((1 << p.head_shift) - 1), i >> p.head_shift, column);
}

/* The only place where the sink joins in, so it counts once however the keys were split. */
__device__ __forceinline__ void write_output(const decode_params &p, const decode_piece_t &piece,
                                             int head, int row, int column, partial merged) {
    uint32_t token = (uint32_t)(piece.first_row + row) / p.group;
    int q_head = (first_kv_head(p) + head) * p.group + piece.first_row + row - token * p.group;
    token += piece.first_token;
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

/* Whether this block is the last of `count` to reach the piece's merge number `merge`, in which
 * case it sees what the others wrote before. */
__device__ __forceinline__ bool is_last(const decode_params &p, const decode_piece_t &piece,
                                        int merge, int count) {
    __syncthreads();
    uint32_t *counter = (uint32_t *)(p.table + piece.counters) + merge * gridDim.x + blockIdx.x;
    return __syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count));
}

/* A sequence's partial results are [slot][KV head][row]. */
template <typename S>
__device__ __forceinline__ float *partial_row(const decode_params &p, const decode_piece_t &piece,
                                              int slot, int head, int row) {
    int64_t before = (int64_t)(piece.partials + slot * piece.num_rows) * p.num_kv_heads;
    return p.partials +
           (before + (first_kv_head(p) + head) * piece.num_rows + row) * S::PARTIAL_FLOATS;
}

constexpr int RESULT = -1; /* in place of a slot */

template <typename S>
__device__ __forceinline__ void write_row(const decode_params &p, const decode_piece_t &piece,
                                          int slot, int head, int row, int column, partial merged) {
    if (slot == RESULT)
        return write_output(p, piece, head, row, column, merged);
    float *to = partial_row<S>(p, piece, slot, head, row);
    *(float4 *)(to + column) = merged.values;
    if (column == 0)
        *(float2 *)(to + S::DIM) = {merged.top, merged.sum};
}

template <typename S>
__device__ __forceinline__ void merge_warps(const decode_params &p, const decode_piece_t &piece,
                                            roles roles, const char *rings) {
    for_each_output<S>(p, piece, [&](int head, int row, int column) {
        const float *first = (const float *)(rings + roles.warp(head, row, 0) * S::RING_BYTES) +
                             row % DECODE_WARP_ROWS * S::PARTIAL_FLOATS;
        partial merged =
            merge_rows<S, 4>(first, (S::RING_BYTES / 4) << roles.way_shift,
                             S::WARPS >> roles.way_shift, column, [](auto *from) { return *from; });
        write_row<S>(p, piece, piece.num_parts == 1 ? RESULT : piece.part, head, row, column,
                     merged);
    });
}

/* Merges `count` slots from `first` on into slot `to`. */
template <typename S>
__device__ __forceinline__ void merge_slots(const decode_params &p, const decode_piece_t &piece,
                                            int first, int count, int to) {
    int64_t slot_floats = (int64_t)p.num_kv_heads * piece.num_rows * S::PARTIAL_FLOATS;
    for_each_output<S>(p, piece, [&](int head, int row, int column) {
        partial merged =
            merge_rows<S, DECODE_FAN_IN>(partial_row<S>(p, piece, first, head, row), slot_floats,
                                         count, column, [](auto *from) { return __ldcg(from); });
        write_row<S>(p, piece, to, head, row, column, merged);
    });
}

template <typename S>
__device__ __forceinline__ void merge_parts(const decode_params &p, const decode_piece_t &piece) {
    int early = decode_early_merges(piece.num_parts), group = piece.part / DECODE_FAN_IN;
    int first = group * DECODE_FAN_IN, count = min(piece.num_parts - first, (int)DECODE_FAN_IN);
    int merge = group, to = early ? piece.num_parts + group : RESULT;
    while (is_last(p, piece, merge, count)) {
        merge_slots<S>(p, piece, first, count, to);
        if (to == RESULT)
            return;
        merge = early, first = piece.num_parts, count = early, to = RESULT;
    }
}

__device__ __forceinline__ decode_piece_t load_piece(const uint4 *from) {
    static_assert(sizeof(decode_piece_t) == 3 * sizeof(uint4));
    uint4 words[3] = {from[0], from[1], from[2]};
    decode_piece_t piece;
    memcpy(&piece, words, sizeof piece);
    return piece;
}

template <typename S>
__global__ void __launch_bounds__(S::THREADS, 1)
    paged_decode(const __grid_constant__ decode_params p) {
    extern __shared__ __align__(1024) char rings[];
#if __CUDA_ARCH__ >= 900
    allow_next_kernel();
    wait_for_previous_kernel();
#endif
    int warp = warp_index();
    for (uint32_t link = blockIdx.y * (sizeof(decode_piece_t) / 16);;) {
        decode_piece_t piece = load_piece(p.table + link);
        if (piece.num_rows == 0)
            return;
        link = piece.next;
        if (link)
            prefetch_l2(p.table + link + 1);
        roles roles = {p.head_shift, p.head_shift + __ffs(decode_row_warps(piece.num_rows)) - 1};
        attend<S>(p, piece, roles, warp, rings + warp * S::RING_BYTES);
        __syncthreads();
        merge_warps<S>(p, piece, roles, rings);
        if (piece.num_parts > 1)
            merge_parts<S>(p, piece);
        if (link == 0)
            return;
        __syncthreads();
    }
}

struct variant {
    attnd_dtype_t kv_dtype;
    int dim;
    void (*kernel)(decode_params);
    int threads;
    size_t shared_bytes;
};

template <typename KV, int D>
constexpr variant variant_of(attnd_dtype_t kv_dtype) {
    using S = shape<KV, D>;
    return {kv_dtype, D, paged_decode<S>, S::THREADS, S::WARPS * S::RING_BYTES};
}

const variant variants[] = {
    variant_of<half, 64>(ATTND_FP16),      variant_of<half, 128>(ATTND_FP16),
    variant_of<half, 256>(ATTND_FP16),     variant_of<bfloat16, 64>(ATTND_BF16),
    variant_of<bfloat16, 128>(ATTND_BF16), variant_of<bfloat16, 256>(ATTND_BF16),
    variant_of<fp8, 64>(ATTND_FP8_E4M3),   variant_of<fp8, 128>(ATTND_FP8_E4M3),
    variant_of<fp8, 256>(ATTND_FP8_E4M3),
};

} // namespace

attnd_status_t decode_launch(const attnd_plan_t *plan, const decode_plan_t *decode,
                             const attnd_paged_attention_tensors_t *t,
                             const attnd_launch_t *launch) {
    const attnd_paged_attention_problem_t &problem = plan->problem.paged;
    const attnd_attention_t &a = problem.attention;
    int element_bytes = problem.kv_dtype == ATTND_FP8_E4M3 ? 1 : 2;
    decode_params p = {
        .table = (uint4 *)((char *)launch->table + decode->table_offset),
        .partials = (float *)((char *)launch->workspace + decode->workspace_offset),
        .q = t->q,
        .o = t->o,
        .k = {t->k, element_bytes},
        .v = {t->v, element_bytes},
        .kv_indices = t->kv_indices,
        .sinks = t->sinks,
        .lse = t->lse,
        .num_kv_heads = a.num_kv_heads,
        .group = a.num_q_heads / a.num_kv_heads,
        .head_dim = a.head_dim,
        .head_shift = __builtin_ctz(decode->heads_per_block),
        .page_shift = __builtin_ctz(problem.batch.page_size),
        .window = a.window,
        .causal = a.causal,
        .bf16 = a.dtype == ATTND_BF16,
        .evict_first = decode->evict_first,
        .scales = {a, t->k_scale},
        .v_scale = t->v_scale,
    };
    const variant *v = variants;
    while (v->kv_dtype != problem.kv_dtype || v->dim != decode_dim(a.head_dim))
        v++;
    dim3 grid(a.num_kv_heads / decode->heads_per_block, decode->num_gangs);
    bool dependent = plan->device->compute_capability >= 90;
    return cuda_launch(v->kernel, {grid, v->threads, v->shared_bytes, 1, dependent}, launch->stream,
                       p);
}
