/* The chunked gated delta rule without roles, for either kind of decay. chunk.cuh and scan.cuh have
 * the mathematics.
 *
 * Block   up to 128 value columns of one head of one piece; 8 warps, which all take each step of a
 *         chunk in turn, while the next chunk's rows come into L2.
 * Shared  one chunk: q, k and v, and A, T and P. */
#pragma once

#include "kernels/delta/channel_decays.cuh"
#include "kernels/delta/scan.cuh"

enum { BLOCK_BARRIER = 1, GROUP_BARRIERS };

struct one_chunk {
    head_tile q, k;
    union {
        channel_sums sums;
        struct {
            head_tile v;
            panel_tile<CHUNK, TILE> k_to_end;
        } later;
    };
    square_tile a, t, p;
    token_gates gates;
    float channel_decays[TILE];
};
static_assert(sizeof(one_chunk) <= 99 * KIB);

/* Starts to copy `width` channels of the chunk's rows, and of the three before. */
__device__ __forceinline__ void load_rows(const delta_params_t &p, const delta_item &item,
                                          chunk_span chunk, int channel, int width,
                                          head_tile &tile) {
    constexpr int STEP = BLOCK_THREADS / 16;
    int row = threadIdx.x / 16, part = threadIdx.x % 16, count = 8 * part < width ? chunk.count : 0;
    const uint16_t *from =
        item.row_of<uint16_t>(p.tensors.mixed_qkv, chunk.first) + channel + 8 * part;
#pragma unroll
    for (int i = 0; i < CHUNK; i += STEP)
        cp_async_16(tokens_of(tile).at(row, part) + i * 128,
                    from + (int64_t)(row + i) * (int)p.tensors.mixed_qkv.stride, row + i < count);
    if (row < DELTA_CONV_ROWS) {
        const uint16_t *before = item.input_row(p, chunk.first + row - DELTA_CONV_ROWS);
        cp_async_16(tokens_of(tile).at(row - DELTA_CONV_ROWS, part),
                    before ? before + channel + 8 * part : from, before && count);
    }
}

/* Four threads take a token's q, k, v and gates. */
__device__ __forceinline__ void prefetch_chunk(const delta_params_t &p, const delta_item &item,
                                               chunk_span chunk) {
    int token = threadIdx.x / 4, part = threadIdx.x % 4;
    bool is_read = part == 0 ? item.has_outputs() : part != 2 || item.has_values();
    if (token >= chunk.count || !is_read)
        return;
    if (part == 1)
        prefetch_l2(item.row_of<uint16_t>(p.tensors.b, chunk.first + token) + item.head);
    const uint16_t *from =
        part == 3
            ? item.row_of<uint16_t>(p.tensors.a, chunk.first + token) + item.head * p.num_decays
            : item.row_of<uint16_t>(p.tensors.mixed_qkv, chunk.first + token) +
                  (part == 0   ? item.q_channel(p)
                   : part == 1 ? item.k_channel(p)
                               : item.v_channel(p));
    int width = part == 3 ? p.num_decays : part == 2 ? item.columns : p.dk;
    for (int i = 0; i < width; i += 32)
        prefetch_l2(from + i);
}

template <typename T, typename Products, bool PER_CHANNEL>
__device__ __forceinline__ void
prepare(const delta_params_t &p, const delta_item &item, chunk_span chunk,
        const key_convolution<T, BLOCK_THREADS> &convolution, one_chunk &shared) {
    int thread = threadIdx.x, warp = warp_index();
    auto load_values = [&] {
        if (item.has_values())
            load_rows(p, item, chunk, item.v_channel(p), item.columns, shared.later.v);
    };
    load_rows(p, item, chunk, item.k_channel(p), p.dk, shared.k);
    if (item.has_outputs())
        load_rows(p, item, chunk, item.q_channel(p), p.dk, shared.q);
    cp_async_commit();
    if constexpr (!PER_CHANNEL)
        load_values();
    cp_async_commit();
    std::conditional_t<PER_CHANNEL, channel_gate_inputs<T>, gate_inputs<T>> inputs;
    if (PER_CHANNEL || warp == 0)
        inputs.load(p, item, chunk);
    prefetch_chunk(p, item, item.after(p, chunk));
    cp_async_wait<1>();
    __syncthreads();
    convolution.run(p, shared.q, shared.k, BLOCK_BARRIER);
    if constexpr (PER_CHANNEL)
        inputs.finish(p, item, chunk, shared.sums, shared.gates.beta);
    else if (warp == 0)
        inputs.finish(p, item, chunk, shared.gates);
    __syncthreads();
    log_keys<T, BLOCK_THREADS>(p, item, chunk, shared.k, thread);

    if constexpr (PER_CHANNEL) {
        write_channel_scores<T>(shared.q, shared.k, shared.sums, shared.gates.beta, shared.a,
                                shared.p);
        __syncthreads();
        apply_channel_decays<T>(shared.q, shared.k, shared.sums, shared.later.k_to_end,
                                shared.channel_decays);
        load_values();
        cp_async_commit();
    } else if (bool makes_a = warp < GROUP_WARPS; makes_a || item.has_outputs()) {
        int own = warp % GROUP_WARPS;
        float scores[CHUNK / 2];
        pair_decays decays;
        Products::scores(scores, makes_a ? shared.k : shared.q, shared.k, own,
                         [&] { decays.compute(shared.gates, own); });
        if (makes_a)
            decays.write_a(scores, shared.gates, shared.a, own);
        else
            decays.write_p<T>(scores, shared.p, own);
    }
    if (warp < GROUP_WARPS) {
        invert_diagonal(shared.a, warp);
        write_inverse<T>(shared.a, shared.gates.beta, shared.t, warp, GROUP_BARRIERS);
    }
    cp_async_wait<0>();
    Products::publish();
    __syncthreads();
}

template <typename T, typename Products, bool PER_CHANNEL>
__global__ void __launch_bounds__(BLOCK_THREADS)
    delta_in_turn(const __grid_constant__ delta_params_t p,
                  const __grid_constant__ delta_pass_t pass) {
    using scan_t = state_scan<T, Products, PER_CHANNEL>;
    one_chunk &shared = dynamic_shared<one_chunk>();
    int warp = warp_index();
    for (int i = threadIdx.x; PER_CHANNEL && i < sizeof shared.p / sizeof(uint4); i += blockDim.x)
        ((uint4 *)&shared.p)[i] = {};
    auto &k_to_end = [&]() -> auto & {
        if constexpr (PER_CHANNEL)
            return shared.later.k_to_end;
        else
            return shared.k;
    }
    ();
    const prepared_chunk<std::decay_t<decltype(k_to_end)>> prepared = {
        shared.q, shared.k, k_to_end,     shared.later.v,
        shared.t, shared.p, shared.gates, shared.channel_decays};
    follow_previous_kernel();
    for_each_item(p, pass, [&](const delta_item &item) {
        key_convolution<T, BLOCK_THREADS> convolution(p, item, threadIdx.x);
        scan_t scan(p, item, warp);
#pragma unroll 1
        for (chunk_span chunk = item.chunk_at(p, item.begin); chunk.count;
             chunk = item.after(p, chunk)) {
            prepare<T, Products, PER_CHANNEL>(p, item, chunk, convolution, shared);
            if (scan_t::has_work(item, warp))
                scan.run(chunk, prepared, GROUP_BARRIERS + warp / GROUP_WARPS);
            __syncthreads();
        }
        scan.finish();
        if (item.begin == 0 && !p.paged && warp == 0)
            store_conv_state(p, item, pass.block_columns);
    });
}

template <template <typename> typename Products, bool PER_CHANNEL>
attnd_status_t launch_in_turn(const attnd_device_t *device, const delta_params_t &p,
                              const delta_pass_t &pass, void *stream) {
    launch_shape shape = {(unsigned)pass.num_blocks, BLOCK_THREADS, sizeof(one_chunk)};
    shape.dependent = device->compute_capability >= 90;
    auto kernel = p.dtype == ATTND_FP16 ? delta_in_turn<half, Products<half>, PER_CHANNEL>
                                        : delta_in_turn<bfloat16, Products<bfloat16>, PER_CHANNEL>;
    return cuda_launch(kernel, shape, stream, p, pass);
}
