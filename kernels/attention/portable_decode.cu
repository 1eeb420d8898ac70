/* Paged decode: o = softmax(q K^T) V for the items of decode.h, at the speed of memory.
 *
 * Warps   8, or 4 for heads of 256. Each takes one KV head, up to 16 rows, and every n-th tile of
 *         the item's keys, n being the number of warps left for that head and those rows.
 * Tile    16 or 32 keys. Queries, scores and sums stay in registers; sums are FP32.
 * Shared  A ring of three tiles for each warp, holding K and V alternately: 96 KiB in all.
 * Sync    None between warps while they stream. At the end of an item each warp leaves its rows in
 *         its own ring, and the block merges them.
 * FP8     is widened to FP16 in registers, whatever the type of the queries. */
#include "kernels/attention/decode_merge.cuh"
#include "kernels/tile/mma.cuh"
#include "kernels/tile/rows.cuh"

namespace {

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
                                             const decode_item_t &item, int kv_head,
                                             int first_row) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int row = first_row + lane_id() / 4 + 8 * r;
        uint32_t token = (uint32_t)(item.first_row + row) / p.group;
        int head = kv_head * p.group + item.first_row + row - token * p.group;
        const uint32_t *pairs = (const uint32_t *)((const uint16_t *)p.q.data +
                                                   (item.first_token + token) * p.q.token_stride +
                                                   head * p.q.head_stride);
        int num_steps = row < item.num_rows ? p.head_dim / 16 : 0;
#pragma unroll
        for (int step = 0; step < S::DIM / 16; step++) {
            const uint32_t *from = pairs + 8 * step + lane_id() % 4 * (S::FP8 ? 2 : 1);
            q.a[step][0][r] = step < num_steps ? __ldg(from) : 0;
            q.a[step][0][r + 2] = step < num_steps ? __ldg(from + (S::FP8 ? 1 : 4)) : 0;
        }
        int end = item.position + token + 1;
        q.unit[r] = 1;
        q.first_key[r] = p.window && end > p.window ? end - p.window : 0;
        q.key_end[r] = p.causal ? min(end, item.key_end) : item.key_end;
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
    softmax.update(s, o, p.scales.to_base_2);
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
__device__ __forceinline__ void write_partials(float *to, const float (&o)[1][S::DIM / 2],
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
__device__ __forceinline__ void attend(const decode_params &p, const decode_item_t &item,
                                       roles roles, int warp, char *ring) {
    int kv_head = first_kv_head(p) + roles.head(warp), first_row = roles.first_row(warp);
    if (first_row >= item.num_rows)
        return;
    int key = item.key_begin + roles.way(warp) * S::KEYS;
    int stride = (S::WARPS >> roles.way_shift) * S::KEYS;
    kv_stream<S> stream = {p, p.kv_indices + item.kv_start, kv_head, item.key_end,
                           p.evict_first ? l2_evict_first() : l2_evict_normal()};
    int pages[3] = {stream.page_of(key), stream.page_of(key + stride),
                    stream.page_of(key + 2 * stride)};
    query_rows<S> q;
    load_queries(q, p, item, kv_head, first_row);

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
    for (; key < item.key_end; key += stride) {
        int later_page = stream.page_of(key + 3 * stride);
        float s[1][S::KEYS / 2] = {};
        cp_async_wait<S::SLOTS - 1>();
        __syncwarp();
        score_keys<S>(s, q, {k_slot});
        __syncwarp();
        stream.copy(k_slot, p.v, key + stride, pages[1]);

        weigh_keys(s[0], o[0], softmax, p, q, key);

        cp_async_wait<S::SLOTS - 1>();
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
    write_partials<S>((float *)ring, o, softmax, item.num_rows - first_row);
}

/* ---- The kernel ---- */

__device__ __forceinline__ decode_item_t load_item(const uint4 *from) {
    static_assert(sizeof(decode_item_t) == 3 * sizeof(uint4));
    uint4 words[3] = {__ldcg(from), __ldcg(from + 1), __ldcg(from + 2)};
    decode_item_t item;
    memcpy(&item, words, sizeof item);
    return item;
}

/* Asks L2 for the warp's first tile while the stream's previous kernel is still ending. That kernel
 * may yet write the table or the indices, so what they hold now is only a guess, kept in bounds. */
template <typename S>
__device__ __forceinline__ void prefetch_first_tile(const decode_params &p, uint32_t link,
                                                    int warp) {
    decode_item_t guess = load_item(p.table + link);
    roles roles(p, min(guess.num_rows, S::WARPS * DECODE_WARP_ROWS));
    uint32_t key = guess.key_begin + roles.way(warp) * S::KEYS + lane_id() % S::KEYS;
    uint32_t index = guess.kv_start + (key >> p.page_shift);
    if (key >= guess.key_end || index >= p.num_indices)
        return;
    uint32_t page = __ldcg(p.kv_indices + index), token = key & ((1 << p.page_shift) - 1);
    if (page >= p.num_pages)
        return;
    uint32_t kv_head = first_kv_head(p) + roles.head(warp);
    int row_bytes = p.head_dim * sizeof(typename S::element);
    for (int at = lane_id() / S::KEYS * 64; at < row_bytes; at += 32 / S::KEYS * 64) {
        prefetch_l2(p.k.row(page, token, kv_head) + at);
        prefetch_l2(p.v.row(page, token, kv_head) + at);
    }
}

template <typename S>
__global__ void __launch_bounds__(S::THREADS, 1)
    paged_decode(const __grid_constant__ decode_params p) {
    extern __shared__ __align__(1024) char rings[];
    int warp = warp_index();
    uint32_t link = blockIdx.y * (sizeof(decode_item_t) / 16);
#if __CUDA_ARCH__ >= 900
    allow_next_kernel();
    prefetch_first_tile<S>(p, link, warp);
    wait_for_previous_kernel();
#endif
    for (;;) {
        decode_item_t item = load_item(p.table + link);
        if (item.num_rows == 0)
            return;
        link = item.next;
        if (link)
            prefetch_l2(p.table + link + 1);
        roles roles(p, item.num_rows);
        attend<S>(p, item, roles, warp, rings + warp * S::RING_BYTES);
        __syncthreads();
        merge_warps<S>(p, item, roles, rings);
        if (item.num_splits > 1)
            merge_splits<S>(p, item);
        if (link == 0)
            return;
        __syncthreads();
    }
}

/* ---- The host's side ---- */

struct variant {
    attnd_dtype_t kv_dtype;
    int dim;
    void (*kernel)(decode_params);
    int threads;
    size_t shared_bytes;
};

template <typename KV, int D>
constexpr variant variant_of(attnd_dtype_t kv_dtype) {
    using S = decode_shape<KV, D>;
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
        .num_indices = decode->num_indices,
        .num_pages = (uint32_t)t->num_pages,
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
    dim3 grid(a.num_kv_heads / decode->heads_per_block, decode->num_block_groups);
    bool dependent = plan->device->compute_capability >= 90;
    return cuda_launch(v->kernel, {grid, v->threads, v->shared_bytes, 1, dependent}, launch->stream,
                       p);
}
