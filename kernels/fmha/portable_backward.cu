/* The backward pass on mma.sync; fragments.cuh has the mathematics.
 *
 * Each tile of the table is visited twice. As keys, it meets every query and sums dK and dV; as
 * queries, it meets every key and sums dQ. That is seven products where five would do, but no two
 * blocks add to the same value, so the result is deterministic and small batches fill the GPU.
 *
 * Tile    128 rows x 64 of the other side (32 at head size 128), two stages of cp.async.
 * Warps   8, with 16 rows each.
 * Shared  K and V, or Q and dO, which later carry the gradients; two stages of the other two. */
#include "kernels/fmha/portable.cuh"

namespace {

struct arguments {
    fmha_scalars s;
    fmha_items items;
    attnd_fmha_bwd_tensors_t tensors;
    float *delta; /* [T, H] */
};

template <int D>
constexpr int STEP = D == 128 ? 32 : 64;

template <typename T, int D>
struct query_stage {
    head_tile<T, STEP<D>, D> q, d_o;
    query_stats<STEP<D>> stats;
};

template <typename T, int D>
struct shared_memory {
    head_tile<T, FMHA_TILE_ROWS, D> own[2];
    union {
        key_stage<T, STEP<D>, D> keys[2];
        query_stage<T, D> queries[2];
    };
};

template <typename T, int D>
__global__ void __launch_bounds__(THREADS) sum_rows(const __grid_constant__ arguments a) {
    constexpr int CHUNKS = D / 8;
    int64_t chunks = a.s.row(a.items.cu_seqlens[a.items.batch_size], 0) * CHUNKS;
    for (int64_t base = (int64_t)blockIdx.x * THREADS; base < chunks;
         base += (int64_t)gridDim.x * THREADS) {
        int64_t i = min64(base + threadIdx.x, chunks - 1);
        float sum = lanes_sum<1, CHUNKS / 2>(
            dot_chunks<T>(((const uint4 *)a.tensors.o)[i], ((const uint4 *)a.tensors.d_o)[i]));
        if (i % CHUNKS == 0)
            a.delta[i / CHUNKS] = sum * a.s.keep_rate;
    }
}

/* Where an item's rows start in the tensors. */
template <typename T, int D>
struct item_rows {
    const arguments &a;
    const fmha_item &item;

    template <int ROWS>
    __device__ __forceinline__ void load(head_tile<T, ROWS, D> &tile, int part, int first) const {
        tile.load((const T *)a.tensors.qkv + a.s.row(item.start + first, part, item.head) * D,
                  a.s.row(1, 0, 0) * D, item.length - first);
    }

    template <int ROWS>
    __device__ __forceinline__ void load_d_o(head_tile<T, ROWS, D> &tile, int first) const {
        tile.load((const T *)a.tensors.d_o + a.s.row(item.start + first, item.head) * D,
                  a.s.row(1, 0) * D, item.length - first);
    }

    /* A query's lse in base 2, and its delta. */
    __device__ __forceinline__ float2 stats(int query) const {
        if (query >= item.length)
            return {INFINITY, 0};
        int64_t row = a.s.row(item.start + query, item.head);
        return {lse_in_base_2(a.tensors.lse[row]), a.delta[row]};
    }

    __device__ __forceinline__ void store(float (&gradient)[D / 2], int part, int operand_row,
                                          head_tile<T, FMHA_TILE_ROWS, D> &through) const {
        float factor = (part == PART_V ? 1 : a.s.sm_scale) * a.s.inverse_keep_rate;
        scale_rows(gradient, {factor, factor});
        T *to = (T *)a.tensors.d_qkv + a.s.row(item.start + item.first, part, item.head) * D;
        through.store(gradient, operand_row, to, a.s.row(1, 0, 0) * D, item.length - item.first);
    }
};

template <typename T, int D>
__device__ __forceinline__ void sum_key_gradients(const arguments &a, const fmha_item &item) {
    constexpr int N = STEP<D> / 2;
    auto &shared = dynamic_shared<shared_memory<T, D>>();
    static_assert(sizeof shared <= 99 * KIB);
    item_rows<T, D> rows = {a, item};
    rows.load(shared.own[0], PART_K, item.first);
    rows.load(shared.own[1], PART_V, item.first);
    int warp_row = threadIdx.x / 32 * WARP_ROWS,
        operand_row = warp_row + key_of_row(lane_id() % 16);
    int first_key = item.first + warp_row, own_key = first_key + key_of_row(lane_id() / 4);
    uint64_t stream = dropout_stream(a.s.seed, item.sequence, item.head);
    uint32_t dropout_key = dropout_column_key(stream, own_key);
    warp_rows<T, D, D <= 64> k = {shared.own[0], operand_row}, v = {shared.own[1], operand_row};
    float d_k[D / 2] = {}, d_v[D / 2] = {};

    int begin = a.s.causal ? item.first : 0, thread = threadIdx.x;
    float2 next_stats = thread < STEP<D> ? rows.stats(begin + thread) : float2();
    auto load = [&](query_stage<T, D> &stage, int first) {
        rows.load(stage.q, PART_Q, first);
        rows.load_d_o(stage.d_o, first);
        if (thread >= STEP<D>)
            return;
        stage.stats.set(thread, next_stats.x, next_stats.y,
                        dropout_row_key(stream, first + thread));
        next_stats = rows.stats(first + STEP<D> + thread);
    };
    auto use = [&](const query_stage<T, D> &stage, int first) {
        if (first == begin) {
            k.fetch();
            v.fetch();
        }
        if (first_key >= item.length || (a.s.causal && first + STEP<D> <= first_key))
            return;
        float p[N], d_p[N];
        k.times_rows(p, stage.q);
        if (a.s.causal && first < first_key + WARP_ROWS)
            mask_scores_before(p, {own_key - first, own_key + 1 - first});
        v.times_rows(d_p, stage.d_o);
        recompute_probabilities(p, a.s.log2_scale, stage.stats);
        if (stage.stats.has_lowered())
            limit_to_one(p);
        uint32_t kept[N / 2], d_s[N / 2];
        differentiate<T, true>(kept, d_s, p, d_p, stage.stats, dropout_key, a.s.thresholds);
        add_weighted_rows<T>(d_v, kept, stage.d_o.view());
        add_weighted_rows<T>(d_k, d_s, stage.q.view());
    };
    stream_stages<STEP<D>>(shared.queries, begin, item.length, load, use);
    rows.store(d_k, PART_K, operand_row, shared.own[0]);
    rows.store(d_v, PART_V, operand_row, shared.own[1]);
}

template <typename T, int D>
__device__ __forceinline__ void sum_query_gradients(const arguments &a, const fmha_item &item) {
    constexpr int N = STEP<D> / 2;
    using stage_t = key_stage<T, STEP<D>, D>;
    auto &shared = dynamic_shared<shared_memory<T, D>>();
    item_rows<T, D> rows = {a, item};
    rows.load(shared.own[0], PART_Q, item.first);
    rows.load_d_o(shared.own[1], item.first);
    uint64_t stream = dropout_stream(a.s.seed, item.sequence, item.head);
    query_rows queries(item, stream);
    float2 stats[2] = {rows.stats(queries.own), rows.stats(queries.own + 8)};
    warp_rows<T, D, true> q = {shared.own[0], queries.operand_row};
    warp_rows<T, D, true> d_o = {shared.own[1], queries.operand_row};
    float d_q[D / 2] = {};

    auto load = [&](stage_t &stage, int first) {
        stage.load((const T *)a.tensors.qkv, a.s, item, stream, first);
    };
    auto use = [&](const stage_t &stage, int first) {
        if (first == 0) {
            q.fetch();
            d_o.fetch();
        }
        if (!queries.sees(first, item.length, a.s.causal))
            return;
        float scores[N], d_p[N];
        q.times_rows(scores, stage.k);
        queries.mask(scores, first, item.length, a.s.causal);
        d_o.times_rows(d_p, stage.v);
        recompute_rows(scores, a.s.log2_scale, {stats[0].x, stats[1].x});
        uint32_t d_s[N / 2];
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            float delta = stats[i % 2].y;
            float2 kept = keep_or_zero(d_p[2 * i], d_p[2 * i + 1],
                                       stage.dropout.draws(i, queries.keys), a.s.thresholds);
            d_s[i] = pack_pair<T>(scores[2 * i] * (kept.x - delta),
                                  scores[2 * i + 1] * (kept.y - delta));
        }
        add_weighted_rows<T>(d_q, d_s, stage.k.view());
    };
    stream_stages<STEP<D>>(shared.keys, 0, item.visible_keys(a.s.causal), load, use);
    rows.store(d_q, PART_Q, queries.operand_row, shared.own[0]);
}

/* Blocks 2 i and 2 i + 1 share an item. */
template <typename T, int D>
__global__ void __launch_bounds__(THREADS, D == 32 ? 2 : 1)
    backward(const __grid_constant__ arguments a) {
    for (int i = a.items.begin + blockIdx.x / 2, end = a.items.end(); i < end; i += gridDim.x / 2) {
        fmha_item item = a.items.at(i, a.s.num_heads);
        if (blockIdx.x % 2 == 0)
            sum_key_gradients<T, D>(a, item);
        else
            sum_query_gradients<T, D>(a, item);
        __syncthreads();
    }
}

attnd_status_t run(const attnd_plan_t *plan, const void *tensors, const attnd_launch_t *launch) {
    arguments a = {fmha_scalars(plan->problem.fmha),
                   {plan, launch},
                   *(const attnd_fmha_bwd_tensors_t *)tensors,
                   (float *)launch->workspace};
    unsigned full_gpu = 8 * plan->device->num_units;
    return with_type_and_dim(plan->problem.fmha, [&](auto type, auto dim) {
        using T = decltype(type);
        if (launch->slice <= 1)
            TRY(cuda_launch(sum_rows<T, dim.value>, {full_gpu, THREADS}, launch->stream, a));
        launch_shape shape = {2 * a.items.blocks(full_gpu), THREADS,
                              sizeof(shared_memory<T, dim.value>)};
        return cuda_launch(backward<T, dim.value>, shape, launch->stream, a);
    });
}

} // namespace

const kernel_t fmha_bwd_portable = {"portable_fmha_bwd", FAMILY_PORTABLE, nullptr,
                                    fmha_plan_tiles_backward, run};
