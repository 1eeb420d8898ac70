/* The warp groups that compute for sm90_prefill.cuh.
 *
 * The groups alternate. Each issues the scores of one step and the values of the step before, and
 * runs its softmax while those values, and then the other group's products, keep the tensor cores
 * busy:
 *
 *     tensor cores   QK(j) PV(j-1) | QK(j) PV(j-1) | QK(j+1) PV(j) | ...
 *     group 0                 softmax(j)                      softmax(j+1)
 *     group 1                                 softmax(j)
 *
 * The softmax takes nearly all the time that this leaves, so most steps look for no maximum. They
 * weigh their scores against the old one, and do it again in the rare case that this overflows. */
#pragma once

#include "kernels/attention/sm90_prefill.cuh"
#include "kernels/tile/softmax.cuh"

namespace prefill {

enum { BARRIER_PING_PONG = 1 }; /* and one more for each group */

template <typename T, typename C, typename Trace>
struct group_worker {
    /* P V finishes these first keys early, so that the softmax can overwrite their weights. */
    static constexpr int EARLY_KEYS = 48, SCORES = C::KEYS / 2;

    const params &p;
    shared_storage<C> &shared;
    Trace &trace;
    const int warp, group; /* the warp within its group */

    uint32_t q[C::Q_IN_REGISTERS ? C::DIM / 4 : 1];
    float scores[SCORES];
    uint32_t weights[SCORES / 2];
    float output[C::DIM_V / 2];
    online_softmax softmax;
    float added[2];  /* the sums of `weights`, which the softmax does not have yet */
    bool has_output; /* false until a tile's first P V */

    ring_cursor<C::K_STAGES> k_at; /* of the next Q K */
    ring_cursor<C::V_STAGES> v_at; /* of the next P V */

    uint32_t n = 0;             /* the block's current tile */
    int key, last_key;          /* where the current step starts, and the tile's last step */
    int begins[2], ends[2];     /* the keys that this thread's rows see */
    int plain_begin, plain_end; /* steps that start between these need no cap and no mask */

    __device__ __forceinline__ group_worker(const params &p, shared_storage<C> &shared,
                                            Trace &trace, int warp)
        : p(p), shared(shared), trace(trace), warp(warp % 4), group(warp / 4) {
    }

    __device__ __forceinline__ void run() {
        if (group == 1)
            yield_tensor_cores();
        if constexpr (C::Q_IN_REGISTERS) {
            if (!take_queries())
                return;
            release_rows();
            first_step();
            while (middle_steps(), take_queries())
                crossing_step();
            last_step();
        } else {
            while (take_queries()) {
                first_step();
                middle_steps();
                last_step();
            }
        }
    }

  private:
    /* ---- Steps. Each ends with its weights ready, and the next K and V in shared memory. ---- */

    __device__ __forceinline__ void first_step() {
        shared.k_ring.wait_full(k_at);
        acquire_tensor_cores();
        multiply_qk();
        yield_tensor_cores();
        open_tile();
        finish_qk<0>();
        start_softmax();
        weigh<0, SCORES>();
        await_stages(v_at);
    }

    /* The rest of the tile's steps. */
    __device__ __forceinline__ void middle_steps() {
        while (key > last_key) {
            int floor = max(last_key, min(plain_begin, key) + C::KEYS - 1);
            bool too_large;
            if (key > floor && key - C::KEYS <= plain_end) {
                do
                    too_large = middle_step<true>();
                while (!too_large & (key > floor));
            } else {
                too_large = middle_step<false>();
            }
            if (too_large)
                weigh_again();
        }
        n++;
    }

    /* Returns whether the weights are too large to keep. */
    template <bool Plain>
    __device__ __forceinline__ bool middle_step() {
        multiply_both();
        key -= C::KEYS;
        has_output = true;
        keep_weights();
        finish_qk<1>();
        trace.begin(EVENT_SOFTMAX_UPDATE);
        if constexpr (!Plain)
            prepare_scores();
        weigh<0, EARLY_KEYS / 2>();
        await_stages(v_at.next());
        finish_pv();
        weigh<EARLY_KEYS / 2, SCORES>();
        trace.end(EVENT_SOFTMAX_UPDATE);
        return softmax.overflows<T>(added);
    }

    __device__ __forceinline__ void last_step() {
        acquire_tensor_cores();
        multiply_pv();
        yield_tensor_cores();
        float factors[2];
        close_tile(factors);
        finish_pv();
        write_output(factors);
        release_rows();
    }

    /* The last step of one tile together with the first of the next. */
    __device__ __forceinline__ void crossing_step() {
        multiply_both();
        float factors[2];
        close_tile(factors);
        open_tile();
        finish_qk<1>();
        start_softmax();
        finish_pv();
        weigh<0, SCORES>();
        write_output(factors);
        release_rows();
        await_stages(v_at);
    }

    /* ---- The softmax ---- */

    __device__ __forceinline__ void prepare_scores() {
        if (p.cap_factor != 0)
            cap_scores(scores, p.cap_factor);
        mask_scores_outside(scores, {begins[0] - key, begins[1] - key},
                            {ends[0] - key, ends[1] - key});
    }

    __device__ __forceinline__ void start_softmax() {
        if (key < plain_begin || key > plain_end)
            prepare_scores();
        float factors[2];
        softmax = {};
        /* Unused rows hold stale data, which must not trigger the overflow test. */
        for (int row = 0; row < 2; row++)
            if (token_in_group(row) >= p.group_tokens)
                softmax.max[row] = INFINITY;
        softmax.raise_max(scores, p.scale, factors);
        has_output = false;
    }

    template <int First, int End>
    __device__ __forceinline__ void weigh() {
        softmax.try_weights<T, First, End>(weights, added, scores, p.scale);
    }

    __device__ __forceinline__ void weigh_again() {
        trace.begin(EVENT_RESCALE_O);
        float factors[2];
        softmax.raise_max(scores, p.scale, factors);
        weigh<0, SCORES>();
        scale_rows(output, factors);
        trace.end(EVENT_RESCALE_O);
    }

    __device__ __forceinline__ void keep_weights() {
        softmax.sum[0] += added[0];
        softmax.sum[1] += added[1];
    }

    /* ---- Tiles ---- */

    __device__ __forceinline__ int row_in_group(int row) const {
        return 16 * warp + 8 * row + lane_id() / 4;
    }

    __device__ __forceinline__ int first_token() const {
        return (cluster_rank() * GROUPS + group) * p.group_tokens;
    }

    __device__ __forceinline__ int token_in_group(int row) const {
        return row_in_group(row) * p.inverse_heads >> 16;
    }

    /* The row that this lane names to ldmatrix and stmatrix. */
    __device__ __forceinline__ int operand_row() const {
        return 16 * warp + lane_id() % 16;
    }

    /* Waits for the Q of tile n, and for the last O to have left. False if there is no such
     * tile. */
    __device__ __forceinline__ bool take_queries() {
        trace.begin(EVENT_WAIT_Q);
        bool exists = uniform(shared.await_tile(n).num_steps) > 0;
        if (exists || (C::Q_IN_REGISTERS && n > 0))
            mbarrier_wait(&shared.rows_full[group], n % 2);
        if constexpr (C::Q_IN_REGISTERS)
            shared.rows[group].read(q, operand_row());
        trace.end(EVENT_WAIT_Q);
        return exists;
    }

    __device__ __forceinline__ void open_tile() {
        const tile_t &tile = shared.tiles[n % TILE_SLOTS];
        const attnd_attention_t &attention = p.args.attention;
        last_key = uniform(tile.first_step) * C::KEYS;
        key = last_key + (uniform(tile.num_steps) - 1) * C::KEYS;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            int position = tile.position + first_token() + token_in_group(row);
            begins[row] = keys_begin(&attention, position);
            ends[row] = keys_end(&attention, position, tile.kv_len);
        }
        plain_begin = p.cap_factor != 0 ? INT_MAX : __shfl_sync(ALL_LANES, begins[1], 31);
        plain_end = uniform(ends[0]) - C::KEYS;
    }

    __device__ __forceinline__ int head_of(const tile_t &tile, int row) const {
        return tile.head + row_in_group(row) - token_in_group(row) * p.args.shape.heads;
    }

    /* Ends the softmax of tile n - 1, and writes its lse. */
    __device__ __forceinline__ void close_tile(float (&factors)[2]) {
        const tile_t &tile = shared.tiles[(n - 1) % TILE_SLOTS];
        float sinks[2] = {-INFINITY, -INFINITY}, lse[2];
        if (const float *all = p.args.tensors.sinks) {
            sinks[0] = all[head_of(tile, 0)];
            sinks[1] = all[head_of(tile, 1)];
        }
        keep_weights();
        softmax.finish(0, sinks[0], factors[0], lse[0]);
        softmax.finish(1, sinks[1], factors[1], lse[1]);
        if (p.args.tensors.lse)
            write_lse(tile, lse);
    }

    __device__ __forceinline__ void write_output(const float (&factors)[2]) {
        trace.begin(EVENT_WRITE_O);
#pragma unroll
        for (int column = 0; column < C::DIM_V; column += 16) {
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float *two = &output[column / 2 + 2 * i];
                pairs[i] = pack_pair<T>(two[0] * factors[i % 2], two[1] * factors[i % 2]);
            }
            stmatrix_x4(shared.rows[group].fragment_at(operand_row(), lane_id() / 16, column / 16),
                        pairs);
        }
        trace.end(EVENT_WRITE_O);
    }

    /* The first two lanes of each quad write a row each. */
    __device__ __forceinline__ void write_lse(const tile_t &tile, const float (&lse)[2]) {
        int row = lane_id() % 4, token = token_in_group(row);
        int64_t at =
            (int64_t)(tile.q_start + first_token() + token) * p.args.attention.num_q_heads +
            head_of(tile, row);
        if (row < 2 && token < min(p.group_tokens, tile.num_tokens - first_token()))
            p.args.tensors.lse[at] = row ? lse[1] : lse[0];
        __syncwarp();
    }

    __device__ __forceinline__ void release_rows() {
        fence_async_shared();
        __syncwarp();
        mbarrier_arrive_if(lane_id() == 0, &shared.rows_done[group]);
    }

    /* ---- The tensor cores ---- */

    __device__ __forceinline__ void acquire_tensor_cores() {
        trace.begin(EVENT_WAIT_PEER);
        named_barrier_sync(BARRIER_PING_PONG + group, GROUPS * GROUP_THREADS);
        trace.end(EVENT_WAIT_PEER);
    }

    __device__ __forceinline__ void yield_tensor_cores() {
        named_barrier_arrive(BARRIER_PING_PONG + (group ^ 1), GROUPS * GROUP_THREADS);
    }

    /* In a middle step this also ends a basic block. Within one, ptxas would move finish_pv's wait
     * ahead of the early weights. */
    __device__ __forceinline__ void await_stages(ring_cursor<C::V_STAGES> v) {
        trace.begin(EVENT_WAIT_FULL);
        mbarrier_wait(&shared.k_ring.full[k_at.stage], k_at.parity, &shared.v_ring.full[v.stage],
                      v.parity);
        trace.end(EVENT_WAIT_FULL);
    }

    __device__ __forceinline__ void multiply_both() {
        acquire_tensor_cores();
        multiply_qk<false>();
        multiply_pv<false>();
        yield_tensor_cores();
    }

    template <bool Alone = true>
    __device__ __forceinline__ void multiply_qk() {
        trace.begin(EVENT_GEMM_QK);
        wgmma_pin(weights);
        wgmma_fence();
        if constexpr (C::Q_IN_REGISTERS)
            issue_abt<T>(scores, q, shared.k[k_at.stage]);
        else
            issue_abt<T>(scores, shared.rows[group], shared.k[k_at.stage]);
        if (Alone)
            wgmma_commit();
    }

    template <bool Alone = true>
    __device__ __forceinline__ void multiply_pv() {
        trace.begin(EVENT_GEMM_PV);
        if (Alone) {
            wgmma_pin(weights);
            wgmma_fence();
        }
        issue_ab<T>(output, weights, shared.v[v_at.stage], has_output, 0, EARLY_KEYS);
        if (!Alone) {
            wgmma_commit();
            wgmma_fence();
        }
        issue_ab<T>(output, weights, shared.v[v_at.stage], true, EARLY_KEYS);
        wgmma_commit();
    }

    template <int Pending>
    __device__ __forceinline__ void finish_qk() {
        wgmma_wait<Pending>();
        wgmma_pin(scores);
        trace.end(EVENT_GEMM_QK);
        shared.k_ring.release_to(k_at, 0, lane_id() == 0);
        k_at.advance();
    }

    __device__ __forceinline__ void finish_pv() {
        wgmma_wait<0>();
        wgmma_pin(output);
        trace.end(EVENT_GEMM_PV);
        shared.v_ring.release_to(v_at, p.blocks - 1, lane_id() == 0);
        v_at.advance();
    }
};

} // namespace prefill
