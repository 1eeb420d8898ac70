/* MLA on Hopper: O = softmax(scale Q K^T) V, where V is the first 512 of K's 576 columns.
 * 16-bit operands, FP32 sums. docs/kernels/mla.md derives the schedule.
 *
 * Tile    64 query rows x 64 keys. A block works through its list of items (plan.h).
 * Warps   0-3, the scorer: keeps Q in registers, and computes S = Q K^T and P = softmax(S).
 *         4-11, two accumulators: each keeps 256 columns of O += P V. They also load.
 * Shared  A ring of three 72 KiB stages, which carries an item's Q and then its tiles of K. P
 *         replaces a tile's rotary panel, and O leaves through the item's last stage.
 * Sync    Copies signal full[stage], once for each half. The scorer signals scored[stage]. The
 *         accumulators are a stage's last readers, so they refill it after a barrier of their own.
 */
#include "kernels/mla/mla.h"
#include "kernels/mla/softmax.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace {

constexpr int ROWS = MLA_TILE_ROWS, KEYS = MLA_TILE_KEYS, STAGES = 3;
constexpr int GROUP_THREADS = 128, LOADER_THREADS = 2 * GROUP_THREADS, THREADS = 3 * GROUP_THREADS;
constexpr int SCORER_REGISTERS = 184, ACCUMULATOR_REGISTERS = 160;

constexpr int PANEL_COLUMNS = 64, PANEL_BYTES = KEYS * 128;
constexpr int LATENT_PANELS = LATENT / PANEL_COLUMNS, HALF_PANELS = LATENT_PANELS / 2;
constexpr int PANEL_STEPS = PANEL_COLUMNS / 16, LATENT_STEPS = LATENT / 16;
constexpr int REGISTER_STEPS = LATENT_STEPS - 1; /* of Q; shared memory holds the other five */
constexpr int HALF_COLUMNS = LATENT / 2;
static_assert(ROWS == KEYS && ROPE == PANEL_COLUMNS, "Q, P and O borrow the stages of K");

enum { BARRIER_SCORER = 1, BARRIER_ACCUMULATORS };

struct stage_t {
    char latent[LATENT_PANELS][PANEL_BYTES];
    char rope[PANEL_BYTES]; /* and then P */
};

struct shared_t {
    stage_t stages[STAGES];
    char q_rope[PANEL_BYTES];
    char q_last_step[ROWS * 32]; /* under the 32-byte swizzle */
    float rescale[STAGES][ROWS]; /* O's factor before this tile */
    mbarrier_t full[STAGES][2], scored[STAGES];
};
static_assert(sizeof(shared_t) <= 227 * KIB);

using ring_t = ring_cursor<STAGES>;

/* The first of this thread's two rows in an accumulator; the other is 8 further on. */
__device__ __forceinline__ int fragment_row() {
    return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
}

/* This lane's address for ldmatrix or stmatrix on the warp's 16 rows and 16 columns `step`. */
__device__ __forceinline__ uint32_t matrix_address(const void *tile, int step) {
    uint32_t row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
    uint32_t first = shared_address(tile) + swizzle_128b(row, threadIdx.x % 32 / 16, ROWS);
    return (first ^ step % PANEL_STEPS * 32) + step / PANEL_STEPS * PANEL_BYTES;
}

/* ---- Loading ---- */

/* Walks the block's items three stages ahead of the accumulators. Eight lanes copy a row's 128
 * bytes of each panel, and each thread serves two rows. Missing rows become zeros. */
struct loader {
    static constexpr int AT_QUERIES = -1;

    int item = blockIdx.x;
    int key = AT_QUERIES, key_end, kv_start;
    int pages[2]; /* of the next tile, fetched one step early */

    __device__ static int row(int i) {
        return threadIdx.x / 32 % 8 * 8 + threadIdx.x % 32 / 8 + 4 * i;
    }

    template <typename Locate>
    __device__ __forceinline__ static void copy(const mla_params &p, shared_t &shared, int stage,
                                                int num_rows, Locate locate) {
        uint32_t chunk = threadIdx.x % 8, to[2];
        const char *from[2];
        uint64_t policy = p.knob[1] ? L2_EVICT_NORMAL : L2_EVICT_FIRST;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            to[i] = shared_address(&shared.stages[stage]) + swizzle_128b(row(i), chunk, ROWS);
            from[i] = locate(i, false) + chunk * 16;
        }
#pragma unroll
        for (int panel = 0; panel < LATENT_PANELS; panel++) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                cp_async_16(to[i] + panel * PANEL_BYTES, from[i] + panel * 128, row(i) < num_rows,
                            policy);
            if (panel == HALF_PANELS - 1)
                mbarrier_arrive_after_cp_async(&shared.full[stage][0]);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            cp_async_16(to[i] + LATENT_PANELS * PANEL_BYTES, locate(i, true) + chunk * 16,
                        row(i) < num_rows, policy);
        mbarrier_arrive_after_cp_async(&shared.full[stage][1]);
    }

    template <typename Recorder>
    __device__ __forceinline__ void fill(const mla_params &p, shared_t &shared, int stage,
                                         Recorder &trace) {
        if (item == MLA_NONE)
            return;
        const mla_item_t &work = mla_items(p.slice)[item];
        if (key == AT_QUERIES) {
            trace.begin(EVENT_ISSUE_LOAD_Q);
            int first_row = work.first_row, num_rows = work.num_rows;
            key = work.key_begin, key_end = work.key_end, kv_start = work.kv_start;
            fetch_pages(p);
            copy(p, shared, stage, num_rows, [&](int i, bool rope) {
                return p.query_row(rope ? p.q_pe : p.q_nope, first_row + row(i));
            });
            trace.end(EVENT_ISSUE_LOAD_Q);
            return;
        }
        trace.begin(EVENT_ISSUE_LOAD_KV);
        int ahead = key + p.knob[2] * KEYS + threadIdx.x / 32 % 8 * 8 + threadIdx.x % 32,
            far = -1; // KNOB
        if (p.knob[2] && threadIdx.x % 32 < 8 && ahead < key_end &&
            (p.knob[3] == 0 || (threadIdx.x ^ blockIdx.x) % 2))
            far = p.page_of(kv_start, ahead); // KNOB
        copy(p, shared, stage, key_end - key, [&](int i, bool rope) {
            return (rope ? p.kpe : p.ckv).row(pages[i], (key + row(i)) & p.slot_mask);
        });
        if (far >= 0)
            bulk_prefetch(p.ckv.row(far, ahead & p.slot_mask), 1152); // KNOB
        key += KEYS;
        if (key < key_end) {
            fetch_pages(p);
        } else {
            item = work.next;
            key = AT_QUERIES;
        }
        trace.end(EVENT_ISSUE_LOAD_KV);
    }

    __device__ __forceinline__ void fetch_pages(const mla_params &p) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            pages[i] = key + row(i) < key_end ? p.page_of(kv_start, key + row(i)) : 0;
    }
};

/* ---- The scorer ---- */

__device__ __forceinline__ void take_queries(shared_t &shared, ring_t ring,
                                             uint32_t (&q)[4 * REGISTER_STEPS]) {
    const stage_t &stage = shared.stages[ring.stage];
#pragma unroll
    for (int step = 0; step < REGISTER_STEPS; step++) {
        if (step % (LATENT_STEPS / 2) == 0)
            mbarrier_wait(&shared.full[ring.stage][step / (LATENT_STEPS / 2)], ring.parity);
        ldmatrix_x4(&q[4 * step], matrix_address(stage.latent, step));
    }
#pragma unroll
    for (int i = 0; i < PANEL_BYTES; i += GROUP_THREADS * 16) {
        uint32_t at = i + threadIdx.x * 16;
        store_shared_16(shared_address(shared.q_rope) + at,
                        load_shared_16(shared_address(stage.rope) + at));
    }
    uint32_t row = threadIdx.x / 2, chunk = threadIdx.x % 2;
    store_shared_16(shared_address(shared.q_last_step) + row * 32 + (chunk ^ row / 4 % 2) * 16,
                    load_shared_16(shared_address(stage.latent) +
                                   swizzle_128b(row, 2 * REGISTER_STEPS + chunk, ROWS)));
    fence_async_shared();
    mbarrier_arrive(&shared.scored[ring.stage]);
    named_barrier_sync(BARRIER_SCORER, GROUP_THREADS);
}

__device__ __forceinline__ void arrive_if(bool condition, mbarrier_t *barrier) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_address(barrier)),
        "r"((int)condition)
        : "memory");
}

#ifndef LATE_HALF
#define LATE_HALF 0
#endif
#ifndef SIGNAL_STEP
#define SIGNAL_STEP 30
#endif

/* S = Q K^T. If `holding`, the previous tile's P is released as this product ends. */
template <typename T>
__device__ __forceinline__ void multiply_keys(shared_t &shared, ring_t ring, bool holding,
                                              const uint32_t *q, float (&s)[KEYS / 2]) {
    mbarrier_t *previous = &shared.scored[ring.stage == 0 ? STAGES - 1 : ring.stage - 1];
    uint64_t keys = wgmma_k_major(&shared.stages[ring.stage]);
    auto key_step = [&](int step) {
        return wgmma_advance(keys, step / PANEL_STEPS * PANEL_BYTES + step % PANEL_STEPS * 32);
    };
#pragma unroll
    for (int step = 0; step < REGISTER_STEPS; step++) {
        if (step % (LATENT_STEPS / 2) == 0) {
            mbarrier_wait(&shared.full[ring.stage][step / (LATENT_STEPS / 2)], ring.parity);
#ifndef NOFENCE
            fence_async_shared();
#endif
            wgmma_fence();
        }
        wgmma<T, KEYS>(s, &q[4 * step], key_step(step), step > 0);
        if (step == SIGNAL_STEP)
            arrive_if(holding, previous);
    }
    wgmma<T, KEYS>(s, wgmma_k_major<32>(shared.q_last_step), key_step(REGISTER_STEPS));
#pragma unroll
    for (int step = 0; step < PANEL_STEPS; step++)
        wgmma<T, KEYS>(s, wgmma_advance(wgmma_k_major(shared.q_rope), step * 32),
                       key_step(LATENT_STEPS + step));
    if (SIGNAL_STEP > 30)
        arrive_if(holding, previous);
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_pin(s);
}

/* Divides an item's last weights and factors by the row sums, so that O comes out normalised. */
__device__ __forceinline__ void finish_softmax(softmax_row (&rows)[2], float (&s)[KEYS / 2],
                                               float (&factors)[2]) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float inverse = rows[h].finish();
        factors[h] *= inverse;
#pragma unroll
        for (int i = 2 * h; i < KEYS / 2; i += 4)
            s[i] *= inverse, s[i + 1] *= inverse;
    }
}

template <typename T>
__device__ __forceinline__ void write_weights(stage_t &stage, const float (&s)[KEYS / 2]) {
    named_barrier_sync(BARRIER_SCORER, GROUP_THREADS); /* every warp has read the rotary panel */
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
        uint32_t pairs[4];
        pack_fragment<T>(pairs, &s[8 * step]);
        stmatrix_x4(matrix_address(stage.rope, step), pairs);
    }
    fence_async_shared();
}

template <typename T, typename Recorder>
__device__ __forceinline__ void run_scorer(const mla_params &p, shared_t &shared, Recorder &trace) {
    ring_t ring;
    for (int at = blockIdx.x; at != MLA_NONE; at = mla_items(p.slice)[at].next) {
        const mla_item_t &item = mla_items(p.slice)[at];
        int key = item.key_begin, key_end = item.key_end;
        int clear_end = unmasked_end(item);
        uint32_t q[4 * REGISTER_STEPS];
        trace.begin(EVENT_WAIT_FULL);
        take_queries(shared, ring, q);
        trace.end(EVENT_WAIT_FULL);

        /* P V should run during the next tile's softmax, when the tensor cores would otherwise
         * idle. So P is held back until that tile's Q K^T ends, unless its keys are late. */
        softmax_row rows[2];
        bool holding = false;
        do {
            mbarrier_t *previous = &shared.scored[ring.stage];
            ring.advance();
            bool late = !mbarrier_test(&shared.full[ring.stage][LATE_HALF], ring.parity);
            arrive_if(holding && late, previous);
            if constexpr (!std::is_empty_v<Recorder>) {
                trace.begin(EVENT_WAIT_FULL);
                mbarrier_wait(&shared.full[ring.stage][0], ring.parity);
                trace.end(EVENT_WAIT_FULL);
            }

            float s[KEYS / 2];
            trace.begin(EVENT_GEMM_QK);
            multiply_keys<T>(shared, ring, holding && !late, q, s);
            trace.end(EVENT_GEMM_QK);

            trace.begin(EVENT_SOFTMAX_UPDATE);
            if (key + KEYS > clear_end)
                mask_scores(p, item, fragment_row(), key, s);
            float factors[2];
            update_softmax(p.scale, rows, s, factors);
            key += KEYS;
            if (key >= key_end)
                finish_softmax(rows, s, factors);
            shared.rescale[ring.stage][fragment_row()] = factors[0];
            shared.rescale[ring.stage][fragment_row() + 8] = factors[1];
            trace.end(EVENT_SOFTMAX_UPDATE);

            trace.begin(EVENT_WRITE_P_SMEM);
            write_weights<T>(shared.stages[ring.stage], s);
            trace.end(EVENT_WRITE_P_SMEM);
            holding = true;
        } while (key < key_end);

        mbarrier_arrive(&shared.scored[ring.stage]);
        ring.advance();
        if (threadIdx.x % 4 < 2)
            p.write_log2_sum(item, fragment_row() + threadIdx.x % 2 * 8,
                             threadIdx.x % 2 ? rows[1].reference : rows[0].reference);
    }
}

/* ---- The accumulators ---- */

template <typename T>
__device__ __forceinline__ void multiply_values(const stage_t &stage, int half,
                                                float (&o)[HALF_COLUMNS / 2]) {
    uint64_t weights = wgmma_k_major(stage.rope);
    uint64_t values = wgmma_mn_major(stage.latent[half * HALF_PANELS], PANEL_BYTES);
    wgmma_pin(o);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++)
        wgmma<T, HALF_COLUMNS, major::k, major::mn>(o, wgmma_advance(weights, step * 32),
                                                    wgmma_advance(values, step * 16 * 128));
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_pin(o);
}

/* Each warp turns its 16 rows round in the spent stage, and stores 512 bytes at a time. */
template <typename T>
__device__ __forceinline__ void write_output(const mla_params &p, const mla_item_t &item,
                                             char *panels, int half,
                                             const float (&o)[HALF_COLUMNS / 2]) {
    int first = threadIdx.x / 32 % 4 * 16, lane = threadIdx.x % 32;
    int num_rows = item.num_rows - first;
    if (num_rows <= 0)
        return;
    char *lane_row = p.result_row(item, first + lane % 16) + half * HALF_COLUMNS * sizeof(T);
#pragma unroll
    for (int step = 0; step < HALF_COLUMNS / 16; step++) {
        uint32_t pairs[4];
        pack_fragment<T>(pairs, &o[8 * step]);
        stmatrix_x4(matrix_address(panels, step), pairs);
    }
    __syncwarp();
    uint4 values[16];
#pragma unroll
    for (int r = 0; r < 16; r++)
        values[r] = load_shared_16(shared_address(panels) + swizzle_128b(first + r, lane, ROWS));
#pragma unroll
    for (int r = 0; r < 16; r++) {
        char *to = (char *)__shfl_sync(ALL_LANES, (uint64_t)lane_row, r);
        if (r < num_rows)
            store_global_16(to + lane * 16, values[r]);
    }
}

template <typename T, typename Recorder>
__device__ __forceinline__ void run_accumulator(const mla_params &p, shared_t &shared, int half,
                                                Recorder &trace) {
    loader load;
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++)
        load.fill(p, shared, stage, trace);

    ring_t ring;
    for (int at = blockIdx.x; at != MLA_NONE; at = mla_items(p.slice)[at].next) {
        const mla_item_t &item = mla_items(p.slice)[at];
        int keys_left = item.key_end - item.key_begin;
        float o[HALF_COLUMNS / 2] = {};
        mbarrier_wait(&shared.scored[ring.stage], ring.parity); /* Q has moved to registers */
        do {
            load.fill(p, shared, ring.stage, trace);
            ring.advance();
            trace.begin(EVENT_WAIT_PEER);
            mbarrier_wait(&shared.scored[ring.stage], ring.parity);
            trace.end(EVENT_WAIT_PEER);

            trace.begin(EVENT_RESCALE_O);
            const float *factors = shared.rescale[ring.stage] + fragment_row();
            rescale_output({factors[0], factors[8]}, o);
            trace.end(EVENT_RESCALE_O);

            trace.begin(EVENT_GEMM_PV);
            multiply_values<T>(shared.stages[ring.stage], half, o);
            trace.end(EVENT_GEMM_PV);
            named_barrier_sync(BARRIER_ACCUMULATORS, LOADER_THREADS);
            keys_left -= KEYS;
        } while (keys_left > 0);

        profile_event_t event = item.partial == MLA_NONE ? EVENT_WRITE_O : EVENT_SPLIT_K;
        trace.begin(event);
        write_output<T>(p, item, shared.stages[ring.stage].latent[half * HALF_PANELS], half, o);
        trace.end(event);
        named_barrier_sync(BARRIER_ACCUMULATORS, LOADER_THREADS);
        load.fill(p, shared, ring.stage, trace);
        ring.advance();
    }
}

template <typename T, bool PROFILE>
__global__ __launch_bounds__(THREADS,
                             1) void mla_sm90_kernel(const __grid_constant__ mla_params p) {
    extern __shared__ __align__(1024) char memory[];
    shared_t &shared = *(shared_t *)memory;
    if (threadIdx.x < STAGES) {
        mbarrier_init(&shared.full[threadIdx.x][0], LOADER_THREADS);
        mbarrier_init(&shared.full[threadIdx.x][1], LOADER_THREADS);
        mbarrier_init(&shared.scored[threadIdx.x], GROUP_THREADS);
    }
    __syncthreads();
    follow_previous_kernel();
    if (mla_items(p.slice)[blockIdx.x].num_rows == 0)
        return;

    recorder<PROFILE> trace(p.profile);
    int group = warp_index() / 4;
    if (group == 0) {
        warpgroup_grow_registers<SCORER_REGISTERS>();
        run_scorer<T>(p, shared, trace);
    } else {
        warpgroup_shrink_registers<ACCUMULATOR_REGISTERS>();
        run_accumulator<T>(p, shared, group - 1, trace);
    }
    trace.close();
}

attnd_status_t plan_sm90(attnd_plan_t *plan) {
    return mla_plan_work(plan, 1700);
}

template <typename T>
mla_kernel_t choose_kernel(bool profile) {
#ifdef ONE
    return mla_sm90_kernel<half, false>;
#else
    return profile ? mla_sm90_kernel<T, true> : mla_sm90_kernel<T, false>;
#endif
}

attnd_status_t run_sm90(const attnd_plan_t *plan, const void *tensors,
                        const attnd_launch_t *launch) {
    mla_kernel_t kernel = plan->problem.mla.dtype == ATTND_FP16
                              ? choose_kernel<half>(launch->profile)
                              : choose_kernel<bfloat16>(launch->profile);
    return mla_launch(kernel, THREADS, sizeof(shared_t), plan, (const attnd_mla_tensors_t *)tensors,
                      launch);
}

} // namespace

const kernel_t mla_sm90 = {"sm90_mla", FAMILY_SM90, nullptr, plan_sm90, run_sm90};
