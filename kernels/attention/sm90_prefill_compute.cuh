/* The warp groups that compute for sm90_prefill.cuh.
 *
 * In its turn a group issues the scores of one step and the values of the step before. It runs
 * the softmax while those values, and then the other group's turn, keep the tensor cores busy:
 *
 *     tensor cores   QK(j) PV(j-1) | QK(j) PV(j-1) | QK(j+1) PV(j) | ...
 *     group 0              softmax(j)                        softmax(j+1)
 *     group 1                              softmax(j) */
#pragma once

#include "kernels/attention/sm90_prefill.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/wgmma.cuh"

#ifndef TURNS
#define TURNS 1
#endif
#ifndef NO_MAX
#define NO_MAX 0
#endif
#ifndef Q_SHARED
#define Q_SHARED 0
#endif

#ifndef LEAN
#define LEAN 0
#endif
#ifndef NO_EXP
#define NO_EXP 0
#endif
namespace prefill {

enum { BARRIER_TURN = 1 }; /* and one more for each group */

template <typename T, typename C, typename Trace>
struct group_worker {
    const params &p;
    shared_storage<C> &shared;
    Trace &trace;
    const int warp, group; /* the warp within its group */

    uint32_t q[C::Q_IN_REGISTERS ? C::DIM / 4 : 1];
    float scores[C::KEYS / 2];
    uint32_t weights[C::KEYS / 4]; /* P of the step before */
    float output[C::DIM_V / 2];
    online_softmax softmax;
    ring_cursor<C::K_STAGES> k_at;
    ring_cursor<C::V_STAGES> v_at;

    uint32_t n = 0;         /* the block's current tile */
    int key, last_key;      /* where the current step starts, and the tile's last step */
    int begins[2], ends[2]; /* the keys that this thread's rows see */
    bool special;
    bool has_output; /* false until a tile's first PV */

    __device__ __forceinline__ group_worker(const params &p, shared_storage<C> &shared,
                                            Trace &trace, int warp)
        : p(p), shared(shared), trace(trace), warp(warp % 4), group(warp / 4) {
    }

    __device__ __forceinline__ void run() {
        if (group == 1)
            pass_turn();
        if (!open_tile())
            return;
        first_step();
        if constexpr (C::Q_IN_REGISTERS)
            release_rows();
        for (;;) {
            while (key > last_key)
                middle_step();
            n++;
            if constexpr (C::Q_IN_REGISTERS) {
                if (!open_tile())
                    break;
                crossing_step();
            } else {
                last_step();
                if (!open_tile())
                    return;
                first_step();
            }
        }
        mbarrier_wait(&shared.rows_full[group], n % 2);
        last_step();
    }

  private:
    /* ---- Steps ---- */

    __device__ __forceinline__ void first_step() {
        special = __any_sync(ALL_LANES,
                             (p.cap_factor != 0) | (ends[0] < key + C::KEYS) | (begins[1] > key));
        await_k();
        await_turn();
        multiply_qk();
        pass_turn();
        finish_qk<0>();
        start_softmax();
        pack_fragment<T>(weights, scores);
        await_v(v_at);
    }

    __device__ __forceinline__ void middle_step() {
        key -= C::KEYS;
        multiply_both();
        trace.begin(EVENT_SOFTMAX_UPDATE);
        float factors[2];
        prepare_scores();
#if NO_MAX == 2
        bool raised = exceeds();
        if (__builtin_expect(raised, 0)) {
            softmax.raise_max(scores, p.scale, factors);
            set_limits();
        }
#else
        bool raised = NO_MAX ? false : softmax.raise_max(scores, p.scale, factors);
#endif
        if (!NO_EXP)
            softmax.exponentiate(scores, p.scale);
        if (NO_EXP == 1)
            for (int i = 0; i < C::KEYS / 2; i++) {
                scores[i] = fmaf(scores[i], p.scale, -softmax.max[i / 2 % 2]);
                softmax.sum[i / 2 % 2] += scores[i];
            }
        wgmma_pin(scores);
        trace.end(EVENT_SOFTMAX_UPDATE);
        await_next_v();
        finish_pv();
        trace.begin(EVENT_RESCALE_O);
        if (__builtin_expect(raised, 0))
            scale_rows(output, factors);
        pack_fragment<T>(weights, scores);
        trace.end(EVENT_RESCALE_O);
        has_output = true;
    }

    __device__ __forceinline__ void last_step() {
        await_turn();
        multiply_pv();
        pass_turn();
        finish_pv();
        write_output(softmax);
    }

    /* The last step of one tile together with the first of the next. */
    __device__ __forceinline__ void crossing_step() {
        multiply_both();
        online_softmax finished = softmax;
        start_softmax();
        await_next_v();
        finish_pv();
        pack_fragment<T>(weights, scores);
        write_output(finished);
    }

    /* ---- Tiles ---- */

    /* The token, within its tile, of one of this thread's two rows. */
    __device__ __forceinline__ int row_in_group(int row) const {
        return 16 * warp + 8 * row + lane_id() / 4;
    }

    __device__ __forceinline__ int first_token() const {
        return (cluster_rank() * GROUPS + group) * p.group_tokens;
    }

    __device__ __forceinline__ int token_in_group(int row) const {
        return row_in_group(row) * p.inverse_heads >> 16;
    }

    /* Where this lane points ldmatrix and stmatrix, for 16 columns of its warp's rows. */
    __device__ __forceinline__ uint32_t fragment_address(int column) const {
        int lane = lane_id();
        uint32_t first = shared_address(&shared.rows[group]) +
                         swizzle_128b(16 * warp + lane % 16, lane / 16, GROUP_ROWS);
        return (first ^ column % PANEL_COLUMNS * 2) +
               column / PANEL_COLUMNS * GROUP_ROWS * PANEL_ROW_BYTES;
    }

    /* False when there are no more. */
    __device__ __forceinline__ bool open_tile() {
        trace.begin(EVENT_WAIT_Q);
        const tile_t &tile = shared.await_tile(n);
        /* The shuffles tell the compiler that the loops are uniform. */
        int num_steps = __shfl_sync(ALL_LANES, tile.num_steps, 0);
        if (num_steps == 0) {
            trace.end(EVENT_WAIT_Q);
            return false;
        }
        last_key = __shfl_sync(ALL_LANES, tile.first_step, 0) * C::KEYS;
        key = last_key + (num_steps - 1) * C::KEYS;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            int position = tile.position + first_token() + token_in_group(row);
            begins[row] = keys_begin(&p.args.attention, position);
            ends[row] = keys_end(&p.args.attention, position, tile.kv_len);
        }
        mbarrier_wait(&shared.rows_full[group], n % 2);
        if constexpr (C::Q_IN_REGISTERS) {
#pragma unroll
            for (int column = 0; column < C::DIM; column += 16)
                ldmatrix_x4(&q[column / 4], fragment_address(column));
        }
        trace.end(EVENT_WAIT_Q);
        return true;
    }

    __device__ __forceinline__ int head_of(const tile_t &tile, int row) const {
        return tile.head + row_in_group(row) - token_in_group(row) * p.args.shape.heads;
    }

    /* Writes O and lse of tile n - 1. */
    __device__ __forceinline__ void write_output(const online_softmax &finished) {
        trace.begin(EVENT_WRITE_O);
        const tile_t &tile = shared.tiles[(n - 1) % TILE_SLOTS];
        float sinks[2] = {-INFINITY, -INFINITY}, factors[2], lse[2];
        if (const float *all = p.args.tensors.sinks) {
            sinks[0] = all[head_of(tile, 0)];
            sinks[1] = all[head_of(tile, 1)];
        }
        finished.finish(0, sinks[0], factors[0], lse[0]);
        finished.finish(1, sinks[1], factors[1], lse[1]);
#pragma unroll
        for (int column = 0; column < C::DIM_V; column += 16) {
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float *two = &output[column / 2 + 2 * i];
                pairs[i] = pack_pair<T>(two[0] * factors[i % 2], two[1] * factors[i % 2]);
            }
            stmatrix_x4(fragment_address(column), pairs);
        }
        release_rows();
        if (p.args.tensors.lse)
            write_lse(tile, lse);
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

    /* ---- The softmax ---- */

    int limits[2];
    __device__ __forceinline__ void set_limits() {
        for (int row = 0; row < 2; row++) {
            float limit = (softmax.max[row] + 7) * p.inverse_scale;
            limits[row] = limit >= 0 ? __float_as_int(limit) : INT_MIN;
        }
    }
    __device__ __forceinline__ bool exceeds() {
        int tops[4] = {limits[0], limits[0], limits[1], limits[1]};
#pragma unroll
        for (int i = 0; i < C::KEYS / 2; i += 8)
#pragma unroll
            for (int j = 0; j < 4; j++)
                asm("{ .reg .s32 a, b; mov.b32 a, %1; mov.b32 b, %2; max.s32 a, a, b; max.s32 %0, "
                    "%0, a; }"
                    : "+r"(tops[j])
                    : "f"(scores[i + j]), "f"(scores[i + 4 + j]));
        return __any_sync(ALL_LANES, (max(tops[0], tops[1]) > limits[0]) |
                                         (max(tops[2], tops[3]) > limits[1]));
    }

    __device__ __forceinline__ void prepare_scores() {
        if (LEAN)
            return;
        if (__builtin_expect(!special, 1))
            return;
        if (p.cap_factor != 0)
            cap_scores(scores, p.cap_factor);
        if (__any_sync(ALL_LANES, ends[0] < key + C::KEYS))
            mask_scores_from(scores, {ends[0] - key, ends[1] - key});
        if (__any_sync(ALL_LANES, begins[1] > key))
            mask_scores_before(scores, {begins[0] - key, begins[1] - key});
    }

    __device__ __forceinline__ void start_softmax() {
        trace.begin(EVENT_SOFTMAX_UPDATE);
        float factors[2];
        prepare_scores();
        softmax = {};
        softmax.raise_max(scores, p.scale, factors);
        set_limits();
        softmax.exponentiate(scores, p.scale);
        wgmma_pin(scores);
        has_output = false;
        trace.end(EVENT_SOFTMAX_UPDATE);
    }

    /* ---- The tensor cores ---- */

    __device__ __forceinline__ void await_turn() {
        trace.begin(EVENT_WAIT_PEER);
        if (TURNS)
            named_barrier_sync(BARRIER_TURN + group, GROUPS * GROUP_THREADS);
        trace.end(EVENT_WAIT_PEER);
    }

    __device__ __forceinline__ void pass_turn() {
        if (TURNS)
            named_barrier_arrive(BARRIER_TURN + (group ^ 1), GROUPS * GROUP_THREADS);
    }

    __device__ __forceinline__ void await_k() {
        trace.begin(EVENT_WAIT_FULL);
        mbarrier_wait(&shared.k_ring.full[k_at.stage], k_at.parity);
        trace.end(EVENT_WAIT_FULL);
    }

    __device__ __forceinline__ void await_v(ring_cursor<C::V_STAGES> at) {
        trace.begin(EVENT_WAIT_FULL);
        mbarrier_wait(&shared.v_ring.full[at.stage], at.parity);
        trace.end(EVENT_WAIT_FULL);
    }

    /* Waiting here, between the softmax and finish_pv, also ends a basic block. Within one, ptxas
     * moves the wait for PV ahead of the softmax, and nothing overlaps. */
    __device__ __forceinline__ void await_next_v() {
        ring_cursor<C::V_STAGES> next = v_at;
        next.advance();
        await_v(next);
    }

    /* Returns with the scores ready, and PV still running. */
    __device__ __forceinline__ void multiply_both() {
        special = __any_sync(ALL_LANES,
                             (p.cap_factor != 0) | (ends[0] < key + C::KEYS) | (begins[1] > key));
        await_k();
        await_turn();
        multiply_qk();
        if (TURNS == 2)
            pass_turn();
        multiply_pv();
        if (TURNS != 2)
            pass_turn();
        trace.begin(EVENT_SPLIT_K);
        finish_qk<1>();
    }

    __device__ __forceinline__ void multiply_qk() {
        trace.begin(EVENT_GEMM_QK);
        uint64_t keys = wgmma_k_major(&shared.k[k_at.stage]);
        if constexpr (C::Q_IN_REGISTERS)
            wgmma_pin(q);
        wgmma_pin(weights);
        wgmma_pin(output);
        wgmma_fence();
#pragma unroll
        for (int column = 0; column < C::DIM; column += 16) {
            int panel = column / PANEL_COLUMNS * PANEL_ROW_BYTES,
                within = column % PANEL_COLUMNS * 2;
            uint64_t b = wgmma_advance(keys, panel * C::KEYS + within);
            if constexpr (C::Q_IN_REGISTERS && !Q_SHARED)
                wgmma<T, C::KEYS>(scores, &q[column / 4], b, column > 0);
            else
                wgmma<T, C::KEYS>(
                    scores,
                    wgmma_advance(wgmma_k_major(&shared.rows[group]), panel * GROUP_ROWS + within),
                    b, column > 0);
        }
        wgmma_commit();
    }

    __device__ __forceinline__ void multiply_pv() {
        trace.begin(EVENT_GEMM_PV);
        uint64_t values = wgmma_mn_major(&shared.v[v_at.stage], C::KEYS * PANEL_ROW_BYTES);
        wgmma_fence();
#pragma unroll
        for (int row = 0; row < C::KEYS; row += 16)
            wgmma<T, C::DIM_V, major::mn>(output, &weights[row / 4],
                                          wgmma_advance(values, row * PANEL_ROW_BYTES),
                                          has_output || row > 0);
        wgmma_commit();
    }

    template <int Pending>
    __device__ __forceinline__ void finish_qk() {
        wgmma_wait<Pending>();
        wgmma_pin(scores);
        trace.end(EVENT_GEMM_QK);
        if (lane_id() == 0)
            mbarrier_arrive_remote(&shared.k_ring.empty[k_at.stage], 0);
        k_at.advance();
    }

    __device__ __forceinline__ void finish_pv() {
        wgmma_wait<0>();
        wgmma_pin(output);
        wgmma_pin(weights);
        trace.end(EVENT_GEMM_PV);
        if (lane_id() == 0)
            mbarrier_arrive_remote(&shared.v_ring.empty[v_at.stage], p.blocks - 1);
        v_at.advance();
    }
};

} // namespace prefill
