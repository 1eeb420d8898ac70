/* The forward pass on mma.sync: O = (softmax(Q K^T) Z / r) V, and on request the probabilities.
 *
 * Tile    128 queries x 64 keys (32 at head size 128), two stages of cp.async.
 * Warps   8, with 16 queries each, held in registers.
 * Shared  Q, which later carries O; two stages of K, V and the keys' dropout keys. */
#include "kernels/fmha/portable.cuh"

namespace {

struct arguments {
    fmha_scalars s;
    fmha_items items;
    attnd_fmha_fwd_tensors_t tensors;
};

template <typename T, int D>
struct shared_memory {
    static constexpr int KEYS = D == 128 ? 32 : 64;
    using stage_t = key_stage<T, KEYS, D>;
    head_tile<T, FMHA_TILE_ROWS, D> q;
    stage_t stages[2];
    static_assert(sizeof q + sizeof stages <= 99 * KIB);
};

/* Calls use(scores, stage, first key) for each step of keys that the warp's queries see. */
template <typename T, int D, typename Use>
__device__ __forceinline__ void for_each_step(const arguments &a, const fmha_item &item,
                                              const query_rows &rows, uint64_t stream, Use use) {
    using shared_t = shared_memory<T, D>;
    using stage_t = typename shared_t::stage_t;
    shared_t &shared = dynamic_shared<shared_t>();
    const T *qkv = (const T *)a.tensors.qkv;
    __syncthreads(); /* the previous item is done with shared memory */
    shared.q.load(qkv + a.s.row(item.start + item.first, PART_Q, item.head) * D,
                  a.s.row(1, 0, 0) * D, item.length - item.first);
    warp_rows<T, D, D <= 64> q = {shared.q, rows.operand_row};
    stream_stages<shared_t::KEYS>(
        shared.stages, 0, item.visible_keys(a.s.causal),
        [&](stage_t &stage, int first) { stage.load(qkv, a.s, item, stream, first); },
        [&](const stage_t &stage, int first) {
            if (first == 0)
                q.fetch();
            if (!rows.sees(first, item.length, a.s.causal))
                return;
            float scores[shared_t::KEYS / 2];
            q.times_rows(scores, stage.k);
            rows.mask(scores, first, item.length, a.s.causal);
            use(scores, stage, first);
        });
}

template <typename T, int D>
__device__ __forceinline__ void attend(const arguments &a, const fmha_item &item) {
    using shared_t = shared_memory<T, D>;
    uint64_t stream = dropout_stream(a.s.seed, item.sequence, item.head);
    query_rows rows(item, stream);
    online_softmax softmax;
    float o[D / 2] = {}, factors[2];
    for_each_step<T, D>(a, item, rows, stream, [&](auto &scores, const auto &stage, int) {
        softmax.update(scores, o, a.s.scales());
        uint32_t p[shared_t::KEYS / 4];
        pack_fragment<T>(p, scores);
        if (a.s.thresholds)
            drop_pairs(p, rows.keys, stage.dropout, a.s.thresholds);
        add_weighted_rows<T>(o, p, stage.v.view());
    });

#pragma unroll
    for (int row = 0; row < 2; row++) {
        float lse;
        softmax.max[row] = true_max(softmax.max[row], a.s.log2_scale);
        softmax.finish(row, -INFINITY, factors[row], lse);
        factors[row] *= a.s.inverse_keep_rate;
        if (lane_id() % 4 == 0 && rows.own + 8 * row < item.length)
            a.tensors.lse[a.s.row(item.start + rows.own + 8 * row, item.head)] = lse;
    }
    scale_rows(o, factors);
    dynamic_shared<shared_t>().q.store(
        o, rows.operand_row, (T *)a.tensors.o + a.s.row(item.start + item.first, item.head) * D,
        a.s.row(1, 0) * D, item.length - item.first);
}

template <typename T, int D>
__global__ void __launch_bounds__(THREADS, 2) forward(const __grid_constant__ arguments a) {
    for (int i = a.items.begin + blockIdx.x, end = a.items.end(); i < end; i += gridDim.x)
        attend<T, D>(a, a.items.at(i, a.s.num_heads));
}

/* ---- Probabilities: the scores again, now that lse is known ---- */

__global__ void clear_probs(const __grid_constant__ arguments a) {
    int64_t side = a.items.header->longest;
    int64_t count = side * side * a.items.batch_size * a.s.num_heads;
    int64_t thread = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    for (int64_t i = thread; i < count / 8; i += (int64_t)gridDim.x * THREADS)
        ((uint4 *)a.tensors.probs)[i] = {};
    if (thread < count % 8)
        ((uint16_t *)a.tensors.probs)[count - 1 - thread] = 0;
}

template <typename T, int D>
__device__ __forceinline__ void write_tile_probs(const arguments &a, const fmha_item &item) {
    uint64_t stream = dropout_stream(a.s.seed, item.sequence, item.head);
    query_rows rows(item, stream);
    int64_t side = a.items.header->longest;
    uint16_t *own = (uint16_t *)a.tensors.probs + lane_id() % 4 * 2 +
                    (a.s.row(item.sequence, item.head) * side + rows.own) * side;
    float log2_lse[2];
    int ends[2];
    find_ends(ends, rows.own, item.length, a.s.causal, lane_id() % 4 * 2);
#pragma unroll
    for (int row = 0; row < 2; row++) {
        int query = rows.own + 8 * row;
        ends[row] = query < item.length ? ends[row] : 0;
        query = min(query, item.length - 1);
        log2_lse[row] = lse_in_base_2(a.tensors.lse[a.s.row(item.start + query, item.head)]);
    }
    for_each_step<T, D>(a, item, rows, stream, [&](auto &scores, const auto &stage, int first) {
        recompute_rows(scores, a.s.log2_scale, log2_lse);
#pragma unroll
        for (int i = 0; i < shared_memory<T, D>::KEYS / 4; i++) {
            int row = i % 2, column = first + fragment_column(2 * i);
            uint32_t pair = pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
            pair |= 0x80008000 & ~keep_bits(stage.dropout.draws(i, rows.keys), a.s.thresholds);
            uint16_t *to = own + 8 * row * side + column;
            if (side % 2 == 0 && column + 1 < ends[row]) {
                *(uint32_t *)to = pair;
                continue;
            }
            if (column < ends[row])
                to[0] = (uint16_t)pair;
            if (column + 1 < ends[row])
                to[1] = (uint16_t)(pair >> 16);
        }
    });
}

template <typename T, int D>
__global__ void __launch_bounds__(THREADS, 2) write_probs(const __grid_constant__ arguments a) {
    for (int i = a.items.begin + blockIdx.x, end = a.items.end(); i < end; i += gridDim.x)
        write_tile_probs<T, D>(a, a.items.at(i, a.s.num_heads));
}

attnd_status_t run(const attnd_plan_t *plan, const void *given, const attnd_launch_t *launch) {
    const auto *tensors = (const attnd_fmha_fwd_tensors_t *)given;
    arguments a = {fmha_scalars(plan->problem.fmha), {plan, launch}, *tensors};
    TRY(with_type_and_dim(plan->problem.fmha, [&](auto type, auto dim) {
        using T = decltype(type);
        launch_shape shape = {a.items.blocks(8 * plan->device->num_units), THREADS,
                              sizeof(shared_memory<T, dim.value>)};
        return cuda_launch(forward<T, dim.value>, shape, launch->stream, a);
    }));
    return fmha_write_probs(plan, tensors, launch);
}

} // namespace

attnd_status_t fmha_write_probs(const attnd_plan_t *plan, const attnd_fmha_fwd_tensors_t *tensors,
                                const attnd_launch_t *launch) {
    if (!tensors->probs)
        return ATTND_OK;
    arguments a = {fmha_scalars(plan->problem.fmha), {plan, launch}, *tensors};
    unsigned blocks = 8 * plan->device->num_units;
    if (launch->slice <= 1)
        TRY(cuda_launch(clear_probs, {blocks, THREADS}, launch->stream, a));
    return with_type_and_dim(plan->problem.fmha, [&](auto type, auto dim) {
        using T = decltype(type);
        launch_shape shape = {blocks, THREADS, sizeof(shared_memory<T, dim.value>)};
        return cuda_launch(write_probs<T, dim.value>, shape, launch->stream, a);
    });
}

const kernel_t fmha_fwd_portable = {"portable_fmha_fwd", FAMILY_PORTABLE, nullptr,
                                    fmha_plan_tiles_forward, run};
