/* The chunked gated delta rule on Hopper, with one decay a head. chunk.cuh and scan.cuh have the
 * mathematics.
 *
 * Block   up to 128 value columns of one head of one piece. Three chunks are under way at a time.
 * Warps   0-7 scan, 64 columns to a warp group; 8-11 load and convolve q and k, and make the
 *         gates; 12-15 load v, and make T and P.
 * Shared  4 stages of q, k and gates; 2 of v, T and P; A.
 * Sync    `keys` fills when q and k are convolved, and `inverses` when the rest is there too. The
 *         scan empties both. */
#include "kernels/delta/scan.cuh"
#include "kernels/delta/sm90_products.cuh"
#include "kernels/device/tensor_map.cuh"
#include "kernels/profile/record.cuh"
#include "kernels/tile/ring.cuh"

namespace {

constexpr int SCAN_WARPS = 2 * GROUP_WARPS, THREADS = 4 * GROUP_THREADS;
constexpr int KEY_STAGES = 4, INVERSE_STAGES = 2;
constexpr int SCAN_REGISTERS = 176, CONVOLVE_REGISTERS = 88, INVERT_REGISTERS = 72;
static_assert(2 * SCAN_REGISTERS + CONVOLVE_REGISTERS + INVERT_REGISTERS <= 512);
enum { CONVOLVE_BARRIER = 1, INVERT_BARRIER, SCAN_BARRIERS };

struct shared_memory {
    head_tile q[KEY_STAGES], k[KEY_STAGES], v[INVERSE_STAGES];
    square_tile t[INVERSE_STAGES], p[INVERSE_STAGES], a;
    token_gates gates[KEY_STAGES];
    mbarrier_t keys_loaded[KEY_STAGES], values_loaded[INVERSE_STAGES];
    barrier_ring<KEY_STAGES> keys;
    barrier_ring<INVERSE_STAGES> inverses;
};

/* ---- Loading ---- */

constexpr int BOX_ROWS = DELTA_CONV_ROWS + CHUNK, LOADED_BYTES = BOX_ROWS * TILE * 2;

/* One thread. Channels beyond a small head are the next head's, and meet weights of zero. */
__device__ __forceinline__ void load_rows(const CUtensorMap &map, const delta_item &item,
                                          chunk_span chunk, int channel, head_tile &tile,
                                          mbarrier_t *barrier) {
#pragma unroll
    for (int panel = 0; panel < head_tile::PANELS; panel++)
        tma_load(&tile.panels[panel][head_tile::PANEL_BYTES - BOX_ROWS * 128], &map,
                 {channel + 64 * panel, item.first_row + chunk.first - DELTA_CONV_ROWS}, barrier);
}

__device__ __forceinline__ bool needs_mending(chunk_span chunk) {
    return chunk.first < DELTA_CONV_ROWS || chunk.count < CHUNK;
}

/* A warp group replaces the loaded rows that lie before the sequence or after the chunk. */
__device__ __forceinline__ void mend_rows(const delta_params_t &p, const delta_item &item,
                                          chunk_span chunk, int channel, int width,
                                          head_tile &tile) {
    int row = threadIdx.x % GROUP_THREADS / 16, part = threadIdx.x % 16;
    if (int token = chunk.first + row - DELTA_CONV_ROWS; token < 0)
        store_shared_16(tokens_of(tile).at(row - DELTA_CONV_ROWS, part),
                        8 * part < width ? read_input(p, item, token, channel + 8 * part)
                                         : uint4{});
#pragma unroll 1
    for (row += chunk.count; row < CHUNK; row += GROUP_THREADS / 16)
        store_shared_16(tokens_of(tile).at(row, part), {});
}

/* Brings the rows that `mend_rows` will read into L1, while the load is under way. */
__device__ __forceinline__ void prefetch_conv_state(const delta_params_t &p, const delta_item &item,
                                                    int channel, int width) {
    int row = threadIdx.x % GROUP_THREADS / 16, part = threadIdx.x % 16;
    if (item.begin == 0 && row < DELTA_CONV_ROWS && 8 * part < width)
        if (const uint16_t *before = item.input_row(p, row - DELTA_CONV_ROWS))
            prefetch_l1(before + channel + 8 * part);
}

/* ---- The roles. `n` counts the block's chunks, over all its items. ---- */

template <typename T, typename Trace>
__device__ __forceinline__ void convolve(const delta_params_t &p, const delta_pass_t &pass,
                                         const CUtensorMap &map, shared_memory &shared,
                                         Trace &trace) {
    int thread = threadIdx.x % GROUP_THREADS, warp = warp_index() & (GROUP_WARPS - 1);
    uint32_t n = 0;
    for_each_item(p, pass, [&](const delta_item &item) {
        auto load = [&](chunk_span chunk, ring_cursor<KEY_STAGES> at) {
            if (chunk.count == 0 || warp != 0)
                return;
            trace.begin(EVENT_WAIT_EMPTY);
            shared.keys.wait_empty(at);
            trace.end(EVENT_WAIT_EMPTY);
            if (mbarrier_t *loaded = &shared.keys_loaded[at.stage]; elect_one()) {
                mbarrier_arrive_expect(loaded, (1 + item.has_outputs()) * LOADED_BYTES);
                load_rows(map, item, chunk, item.k_channel(p), shared.k[at.stage], loaded);
                if (item.has_outputs())
                    load_rows(map, item, chunk, item.q_channel(p), shared.q[at.stage], loaded);
            }
        };
        chunk_span next = item.chunk_at(p, item.begin);
        load(next, n);
        prefetch_conv_state(p, item, item.q_channel(p), p.dk);
        prefetch_conv_state(p, item, item.k_channel(p), p.dk);
        key_convolution<T, GROUP_THREADS> convolution(p, item, thread);
#pragma unroll 1
        for (; next.count; n++) {
            ring_cursor<KEY_STAGES> at = n;
            chunk_span chunk = next;
            load(next = item.after(p, chunk), n + 1);
            gate_inputs<T> inputs;
            if (warp == 1)
                inputs.load(p, item, chunk);
            if (warp == 2)
                gate_inputs<T>::prefetch(p, item, next);
            trace.begin(EVENT_WAIT_FULL);
            mbarrier_wait(&shared.keys_loaded[at.stage], at.parity);
            if (warp == 1)
                inputs.finish(p, item, chunk, shared.gates[at.stage]);
            if (needs_mending(chunk)) {
#pragma unroll 1
                for (int is_q = 0; is_q <= item.has_outputs(); is_q++)
                    mend_rows(p, item, chunk, is_q ? item.q_channel(p) : item.k_channel(p), p.dk,
                              (is_q ? shared.q : shared.k)[at.stage]);
                named_barrier_sync(CONVOLVE_BARRIER, GROUP_THREADS);
            }
            trace.end(EVENT_WAIT_FULL);
            trace.begin(EVENT_CONVOLVE);
            convolution.run(p, shared.q[at.stage], shared.k[at.stage], CONVOLVE_BARRIER);
            fence_async_shared();
            warp_arrive(shared.keys.full_at(at));
            trace.end(EVENT_CONVOLVE);
        }
    });
}

template <typename T, typename Trace>
__device__ __forceinline__ void invert(const delta_params_t &p, const delta_pass_t &pass,
                                       const CUtensorMap &map, shared_memory &shared,
                                       Trace &trace) {
    using products = group_products<T>;
    int thread = threadIdx.x % GROUP_THREADS, warp = warp_index() & (GROUP_WARPS - 1);
    uint32_t n = 0;
    for_each_item(p, pass, [&](const delta_item &item) {
        prefetch_conv_state(p, item, item.v_channel(p), item.columns);
#pragma unroll 1
        for (chunk_span chunk = item.chunk_at(p, item.begin); chunk.count;
             chunk = item.after(p, chunk), n++) {
            ring_cursor<KEY_STAGES> keys_at = n;
            ring_cursor<INVERSE_STAGES> at = n;
            const head_tile &q = shared.q[keys_at.stage], &k = shared.k[keys_at.stage];
            const token_gates &gates = shared.gates[keys_at.stage];
            trace.begin(EVENT_WAIT_EMPTY);
            shared.inverses.wait_empty(at);
            trace.end(EVENT_WAIT_EMPTY);
            mbarrier_t *loaded = &shared.values_loaded[at.stage];
            if (warp == 0 && elect_one()) {
                mbarrier_arrive_expect(loaded, item.has_values() * LOADED_BYTES);
                if (item.has_values())
                    load_rows(map, item, chunk, item.v_channel(p), shared.v[at.stage], loaded);
            }
            trace.begin(EVENT_WAIT_PEER);
            shared.keys.wait_full(keys_at);
            named_barrier_sync(INVERT_BARRIER, GROUP_THREADS); /* A is free */
            trace.end(EVENT_WAIT_PEER);
            trace.begin(EVENT_GEMM_QK);
            float scores[CHUNK / 2];
            pair_decays decays;
            products::scores(scores, k, k, warp, [&] { decays.compute(gates, warp); });
            decays.write_a(scores, gates, shared.a, warp);
            if (item.has_outputs()) {
                products::scores(scores, q, k, warp, [&] { invert_diagonal(shared.a, warp); });
                decays.write_p<T>(scores, shared.p[at.stage], warp);
            } else {
                invert_diagonal(shared.a, warp);
            }
            trace.end(EVENT_GEMM_QK);
            trace.begin(EVENT_INVERT);
            write_inverse<T>(shared.a, gates.beta, shared.t[at.stage], warp, INVERT_BARRIER);
            log_keys<T, GROUP_THREADS>(p, item, chunk, k, thread);
            mbarrier_wait(loaded, at.parity);
            if (needs_mending(chunk) && item.has_values())
                mend_rows(p, item, chunk, item.v_channel(p), item.columns, shared.v[at.stage]);
            fence_async_shared();
            warp_arrive(shared.inverses.full_at(at));
            trace.end(EVENT_INVERT);
        }
        if (item.begin == 0 && !p.paged) {
            named_barrier_sync(INVERT_BARRIER, GROUP_THREADS);
            if (warp == 0)
                store_conv_state(p, item, pass.block_columns);
        }
    });
}

template <typename T, typename Trace>
__device__ __forceinline__ void scan(const delta_params_t &p, const delta_pass_t &pass,
                                     shared_memory &shared, Trace &trace) {
    using scan_t = state_scan<T, group_products<T>, false>;
    int warp = warp_index();
    uint32_t n = 0;
    for_each_item(p, pass, [&](const delta_item &item) {
        /* Loading S fills the SM's queues, so it waits in L2 until the first keys are convolved. */
        if (warp == 0 && item.from == DELTA_OWN && item.column == 0)
            if (const float *before = item.state_before(p); before && elect_one())
                bulk_prefetch(before, p.dk * p.dv * sizeof(float), L2_EVICT_NORMAL);
        shared.keys.wait_full(n);
        scan_t state(p, item, warp);
#pragma unroll 1
        for (chunk_span chunk = item.chunk_at(p, item.begin); chunk.count;
             chunk = item.after(p, chunk), n++) {
            ring_cursor<KEY_STAGES> keys_at = n;
            ring_cursor<INVERSE_STAGES> at = n;
            trace.begin(EVENT_WAIT_FULL);
            shared.inverses.wait_full(at);
            trace.end(EVENT_WAIT_FULL);
            trace.begin(EVENT_SCAN);
            const prepared_chunk<head_tile> prepared = {
                shared.q[keys_at.stage],     shared.k[keys_at.stage],
                shared.k[keys_at.stage],     shared.v[at.stage],
                shared.t[at.stage],          shared.p[at.stage],
                shared.gates[keys_at.stage], nullptr};
            if (scan_t::has_work(item, warp))
                state.run(chunk, prepared, SCAN_BARRIERS + warp / GROUP_WARPS);
            shared.inverses.release(at);
            shared.keys.release(keys_at);
            trace.end(EVENT_SCAN);
        }
        state.finish();
    });
}

template <typename T, bool PROFILE>
__global__ void __launch_bounds__(THREADS, 1)
    delta_sm90(const __grid_constant__ delta_params_t p, const __grid_constant__ delta_pass_t pass,
               const __grid_constant__ CUtensorMap map, const profile_buffer profile) {
    shared_memory &shared = dynamic_shared<shared_memory>();
    if (threadIdx.x == 0) {
        shared.keys.init(GROUP_WARPS, SCAN_WARPS);
        shared.inverses.init(GROUP_WARPS, SCAN_WARPS);
        for (mbarrier_t &barrier : shared.keys_loaded)
            mbarrier_init(&barrier, 1);
        for (mbarrier_t &barrier : shared.values_loaded)
            mbarrier_init(&barrier, 1);
        mbarrier_fence_init();
        tma_prefetch_map(&map);
    }
    __syncthreads();
    follow_previous_kernel();
    recorder<PROFILE> trace(profile);
    int warp = warp_index();
    if (warp < SCAN_WARPS) {
        warpgroup_grow_registers<SCAN_REGISTERS>();
        scan<T>(p, pass, shared, trace);
    } else if (warp < SCAN_WARPS + GROUP_WARPS) {
        warpgroup_shrink_registers<CONVOLVE_REGISTERS>();
        convolve<T>(p, pass, map, shared, trace);
    } else {
        warpgroup_shrink_registers<INVERT_REGISTERS>();
        invert<T>(p, pass, map, shared, trace);
    }
    trace.close();
}

template <typename T>
auto choose_kernel(bool profile) {
    return profile ? delta_sm90<T, true> : delta_sm90<T, false>;
}

} // namespace

attnd_status_t delta_launch_sm90(const attnd_device_t *, const delta_params_t *params,
                                 const delta_pass_t *pass, const attnd_launch_t *launch) {
    const attnd_strided_t &rows = params->tensors.mixed_qkv;
    CUtensorMap map;
    TRY(tensor_map_encode(&map, rows.data, 2,
                          {{params->channels, 1, 64}, {params->num_rows, rows.stride, BOX_ROWS}}));
    launch_shape shape = {(unsigned)pass->num_blocks, THREADS, sizeof(shared_memory)};
    shape.dependent = true;
    auto kernel = params->dtype == ATTND_FP16 ? choose_kernel<half>(launch->profile)
                                              : choose_kernel<bfloat16>(launch->profile);
    return cuda_launch(kernel, shape, launch->stream, *params, *pass, map,
                       profile_buffer{launch->profile, launch->profile_bytes});
}
