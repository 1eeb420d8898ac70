/* The gated delta rule as the recurrence itself, in FP32: for decode, drafts, and heads that the
 * chunked kernels do not take.
 *
 * Block   some value columns of one head of one sequence.
 * Warps   The first few prepare q, k, v and the gates, a token ahead. Each of the others keeps 16
 * keys of S in registers. A lane has neighbouring columns, so rows of S move whole. Shared  two
 * tokens, each warp's sums, and the log that is replayed.
 *
 * Replaying a log repeats the very operations that first made S, so no bit depends on how a
 * sequence is cut into runs of this kernel. */
#include "kernels/delta/sequence.cuh"

namespace {

constexpr int WARP_KEYS = 16;
enum part { Q, K, V, GATES, PARTS };
enum { TOKEN_BARRIER = 1, STATE_BARRIER };

template <int N>
struct alignas(4 * N) floats {
    float at[N];
};

/* A token or a row of the log, in which v is u and there is no q or beta. */
template <int COLUMNS>
struct shared_row {
    float *v, *k, *decay, *q, *beta;

    __device__ shared_row(float *at, int dk)
        : v(at), k(v + COLUMNS), decay(k + dk), q(decay + dk), beta(q + dk) {
    }
};

template <int COLUMNS>
struct shared_layout {
    int dk;

    __host__ __device__ int token_at(int token) const {
        return (token & 1) * (COLUMNS + 3 * dk + 4);
    }

    /* [warps, COLUMNS] for k, and again for q. */
    __host__ __device__ int sums_at(int which) const {
        return 2 * token_at(1) + which * (dk / WARP_KEYS) * COLUMNS;
    }

    __host__ __device__ int log_at(int row) const {
        return sums_at(2) + row * (COLUMNS + 2 * dk);
    }
};

/* Of four keys. A head's single g is the first. */
__device__ __forceinline__ floats<4> decays_of(const delta_params_t &p, const floats<4> &g) {
    float first = expf(g.at[0]);
    if (p.num_decays == 1)
        return {{first, first, first, first}};
    return {{first, expf(g.at[1]), expf(g.at[2]), expf(g.at[3])}};
}

/* ---- The warps that prepare tokens. A whole warp calls each function. ---- */

/* Convolves `width` channels of a token, and returns their sum of squares. */
template <typename T>
__device__ __forceinline__ float convolve(const delta_params_t &p, const head_span &h, int token,
                                          int channel, int width, float *to) {
    const uint16_t *own = h.input_row(p, token - DELTA_CONV_ROWS + lane_index() % TAPS),
                   *rows[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++)
        rows[tap] = (const uint16_t *)__shfl_sync(ALL_LANES, (uintptr_t)own, tap);
    float squares = 0;
#pragma unroll 1
    for (int i = 4 * lane_index(); i < width; i += 4 * 32) {
        const uint4 *weights =
            (const uint4 *)((const T *)p.tensors.conv_weight + (channel + i) * TAPS);
        const uint4 taps[2] = {weights[0], weights[1]};
        uint2 inputs[TAPS];
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
            inputs[tap] = rows[tap] ? *(const uint2 *)(rows[tap] + channel + i) : uint2{};
        if (token + 1 < h.end)
            prefetch_l1(h.row_of<T>(p.tensors.mixed_qkv, token + 1) + channel + i);
        floats<4> y;
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++)
                sum = fmaf(((const T *)taps)[c * TAPS + tap], ((const T *)&inputs[tap])[c], sum);
            y.at[c] = sum * sigmoid(sum);
            squares = fmaf(y.at[c], y.at[c], squares);
        }
        *(floats<4> *)(to + i) = y;
    }
    return squares;
}

/* Scales what `convolve` has left, and logs it unless `log` is null. */
__device__ __forceinline__ void scale_row(float *row, int width, float factor, float *log) {
#pragma unroll 1
    for (int i = 4 * lane_index(); i < width; i += 4 * 32) {
        float4 x = *(float4 *)(row + i);
        *(float4 *)(row + i) = x = {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
        if (log)
            *(float4 *)(log + i) = x;
    }
}

/* `log` may be null. */
template <typename T>
__device__ __forceinline__ void compute_gates(const delta_params_t &p, const head_span &h,
                                              int token, float *decay, float *beta, float *log) {
    const attnd_gated_delta_tensors_t &t = p.tensors;
    const T *a = h.row_of<T>(t.a, token) + h.head * p.num_decays;
    const float *bias = t.dt_bias + h.head * p.num_decays;
    int next = min(token + 1, h.end - 1);
    prefetch_l1(h.row_of<T>(t.b, next) + h.head);
    prefetch_l1(h.row_of<T>(t.a, next) + h.head * p.num_decays +
                min(8 * lane_index(), p.num_decays - 1));
#pragma unroll 1
    for (int i = 4 * lane_index(); i < p.dk; i += 4 * 32) {
        T b = h.row_of<T>(t.b, token)[h.head];
        float a_log = t.a_log[h.head];
        floats<4> g;
#pragma unroll
        for (int c = 0; c < 4; c++) {
            int own = p.num_decays == 1 ? 0 : i + c;
            g.at[c] = (float)a[own] + bias[own];
        }
        to_log_decays(p, g.at, expf(a_log));
        if (log && p.num_decays == 1)
            *log = g.at[0];
        else if (log)
            *(floats<4> *)(log + i) = g;
        *(floats<4> *)(decay + i) = decays_of(p, g);
        *beta = sigmoid(b);
    }
}

template <typename T, int COLUMNS>
__device__ __forceinline__ void prepare_part(const delta_params_t &p, const head_span &h,
                                             shared_row<COLUMNS> to, int token, int page,
                                             int part) {
    int row = h.row_in_page(token);
    if (part == GATES) {
        compute_gates<T>(p, h, token, to.decay, to.beta,
                         page >= 0 && h.column == 0 ? h.log_g(p, page, row) : nullptr);
        return;
    }
    int channel = part == V ? h.v_channel(p) : part == Q ? h.q_channel(p) : h.k_channel(p);
    float *values = part == V ? to.v : part == Q ? to.q : to.k;
    float squares = convolve<T>(p, h, token, channel, part == V ? h.columns : p.dk, values);
    if (part == V)
        return;
    squares = lanes_sum<1, 16>(squares) + DELTA_NORM_EPSILON;
    scale_row(values, p.dk, fast_rsqrt(squares * (part == Q ? p.dk : 1)),
              part == K && page >= 0 && h.leads(p) ? h.log_k(p, page, row) : nullptr);
}

template <typename T, int COLUMNS, int WARPS>
__device__ __forceinline__ void prepare_tokens(const delta_params_t &p, const head_span &h,
                                               float *shared, int warp) {
#pragma unroll 1
    for (int token = h.begin; token < h.end; token++) {
        shared_row<COLUMNS> to(shared + shared_layout<COLUMNS>{p.dk}.token_at(token), p.dk);
        int page = h.page_of(p, token);
#pragma unroll 1
        for (int part = warp; part < PARTS; part += WARPS)
            prepare_part<T>(p, h, to, token, page, part);
        named_barrier_sync(TOKEN_BARRIER, blockDim.x);
        if (page >= 0)
            log_inputs(p, h, page, token, 1, threadIdx.x, 32 * WARPS);
    }
    if (warp == 0 && h.begin == 0 && !p.paged)
        store_conv_state(p, h, COLUMNS);
}

/* ---- The warps that keep S ---- */

template <typename T, int N>
struct state_share {
    static constexpr int COLUMNS = 32 * N;
    const delta_params_t &p;
    const head_span &h;
    float *shared;
    int warp, warps = (unsigned)p.dk / WARP_KEYS, column = lane_index() * N;
    shared_layout<COLUMNS> layout = {p.dk};
    floats<N> rows[WARP_KEYS] = {};

    __device__ __forceinline__ void run() {
        visit(h.state_before(p), [](floats<N> &row, floats<N> &stored) { row = stored; });
        if (int count = h.replayed_rows(p))
            replay(count);
        auto store = [](floats<N> &row, floats<N> &stored) { stored = row; };
#pragma unroll 1
        for (int token = h.begin; token < h.end; token++) {
            int page = h.page_of(p, token);
            if (page >= 0 && h.row_in_page(token) == 0)
                visit(h.part_of(p, entry_at<float>(p.tensors.pages.state, page)), store);
            run_token(token, page);
        }
        visit(h.state_after(p), store);
    }

    /* Calls apply(row, its place) for this thread's share of `part`, unless that is null. */
    template <typename Apply>
    __device__ __forceinline__ void visit(float *part, Apply apply) {
        if (!part || column >= h.columns)
            return;
        part += warp * WARP_KEYS * p.dv + column;
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i++)
            apply(rows[i], *(floats<N> *)(part + i * p.dv));
    }

    /* Calls apply(element of S, its key's entry in `by_key`, its place among the columns). */
    template <typename Apply>
    __device__ __forceinline__ void for_each(const float *by_key, Apply apply) {
#pragma unroll
        for (int first = 0; first < WARP_KEYS; first += 4) {
            floats<4> x = *(const floats<4> *)(by_key + warp * WARP_KEYS + first);
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                apply(rows[first + i / N].at[i % N], x.at[i / N], i % N);
        }
    }

    __device__ __forceinline__ void decay(const float *factors) {
        for_each(factors, [](float &s, float factor, int) { s = __fmul_rn(s, factor); });
    }

    __device__ __forceinline__ void add_outer(const float *k, floats<N> u) {
        for_each(k, [&](float &s, float x, int c) { s = fmaf(x, u.at[c], s); });
    }

    /* Leaves this warp's part of S^T x in the sums, and waits for the other warps'. */
    __device__ __forceinline__ void start_dot(const float *x, int which) {
        floats<N> sum = {};
        for_each(x, [&](float &s, float y, int c) { sum.at[c] = fmaf(s, y, sum.at[c]); });
        *(floats<N> *)(shared + layout.sums_at(which) + warp * COLUMNS + column) = sum;
        named_barrier_sync(STATE_BARRIER, 32 * warps);
    }

    __device__ __forceinline__ floats<N> finish_dot(int which) const {
        floats<N> sum = {};
#pragma unroll(8 / N)
        for (int w = 0; w < warps; w++) {
            floats<N> part = *(floats<N> *)(shared + layout.sums_at(which) + w * COLUMNS + column);
#pragma unroll
            for (int c = 0; c < N; c++)
                sum.at[c] += part.at[c];
        }
        return sum;
    }

    __device__ __forceinline__ void run_token(int token, int page) {
        shared_row<COLUMNS> own(shared + layout.token_at(token), p.dk);
        named_barrier_sync(TOKEN_BARRIER, blockDim.x);
        decay(own.decay);
        start_dot(own.k, 0);
        floats<N> u = finish_dot(0);
#pragma unroll
        for (int c = 0; c < N; c++)
            u.at[c] = *own.beta * (own.v[column + c] - u.at[c]);
        if (page >= 0 && warp == warps - 1 && column < h.columns)
            *(floats<N> *)(h.log_u(p, page, h.row_in_page(token)) + column) = u;
        add_outer(own.k, u);
        start_dot(own.q, 1);
        if (warp == 0 && column < h.columns) {
            floats<N> o = finish_dot(1);
#pragma unroll
            for (int c = 0; c < N; c += 2)
                *(uint32_t *)(h.output<T>(p, token) + column + c) =
                    pack_pair<T>(o.at[c], o.at[c + 1]);
        }
    }

    /* Each warp copies some rows of the log, and turns their g into decays. */
    __device__ __forceinline__ void replay(int count) {
        auto for_own_keys = [&](auto apply) {
#pragma unroll 1
            for (int row = warp; row < count; row += warps)
#pragma unroll 1
                for (int i = 4 * lane_index(); i < max(p.dk, COLUMNS); i += 4 * 32)
                    apply(shared_row<COLUMNS>(shared + layout.log_at(row), p.dk), row, i);
        };
        for_own_keys([&](shared_row<COLUMNS> to, int row, int i) {
            if (i < h.columns)
                cp_async_16(shared_address(to.v + i), h.log_u(p, h.origin, row) + i);
            if (i >= p.dk)
                return;
            cp_async_16(shared_address(to.k + i), h.log_k(p, h.origin, row) + i);
            if (p.num_decays > 1)
                cp_async_16(shared_address(to.decay + i), h.log_g(p, h.origin, row) + i);
            else
                cp_async_4(shared_address(to.decay + i), h.log_g(p, h.origin, row));
        });
        cp_async_commit();
        cp_async_wait<0>();
        for_own_keys([&](shared_row<COLUMNS> to, int, int i) {
            if (floats<4> &g = *(floats<4> *)(to.decay + i); i < p.dk)
                g = decays_of(p, g);
        });
        named_barrier_sync(STATE_BARRIER, 32 * warps);
#pragma unroll 1
        for (int row = 0; row < count; row++) {
            shared_row<COLUMNS> logged(shared + layout.log_at(row), p.dk);
            decay(logged.decay);
            add_outer(logged.k, *(floats<N> *)(logged.v + column));
        }
    }
};

/* With heads of 128, an SM holds three blocks of the first shape, or two of the second. */
struct narrow_block {
    static constexpr int LANE_COLUMNS = 2, PREPARING_WARPS = 4, REGISTERS = 56;
};

struct wide_block {
    static constexpr int LANE_COLUMNS = 4, PREPARING_WARPS = 2, REGISTERS = 96;
};

template <typename T, typename Block>
__global__ void __maxnreg__(Block::REGISTERS)
    delta_recurrent(const __grid_constant__ delta_params_t p) {
    constexpr int COLUMNS = 32 * Block::LANE_COLUMNS, WARPS = Block::PREPARING_WARPS;
    extern __shared__ __align__(16) float shared[];
    int column = blockIdx.x * COLUMNS, warp = warp_index();
    follow_previous_kernel();
    const head_span h(p, delta_span(&p.tensors.lengths, p.paged, &p.range, blockIdx.z), blockIdx.y,
                      column, min(COLUMNS, p.dv - column));
    if (h.num_tokens > p.max_recurrent ||
        (h.num_tokens == 0 && !p.tensors.final.state.data && !p.tensors.final.conv_state.data))
        return;
    if (warp < WARPS)
        prepare_tokens<T, COLUMNS, WARPS>(p, h, shared, warp);
    else
        state_share<T, Block::LANE_COLUMNS>{p, h, shared, warp - WARPS}.run();
}

template <typename Block>
attnd_status_t launch(const attnd_device_t *device, delta_params_t p, void *stream) {
    constexpr int MAX_GRID_Z = 65535, COLUMNS = 32 * Block::LANE_COLUMNS;
    auto kernel =
        p.dtype == ATTND_FP16 ? delta_recurrent<half, Block> : delta_recurrent<bfloat16, Block>;
    size_t shared_bytes = shared_layout<COLUMNS>{p.dk}.log_at(p.paged ? PAGE : 0) * sizeof(float);
    for (int left = p.range.num_sequences; left > 0; left -= MAX_GRID_Z) {
        dim3 grid(ceil_div(p.dv, COLUMNS), p.num_v_heads, min64(left, MAX_GRID_Z));
        launch_shape shape = {grid, (Block::PREPARING_WARPS + p.dk / WARP_KEYS) * 32, shared_bytes};
        shape.dependent = device->compute_capability >= 90;
        TRY(cuda_launch(kernel, shape, stream, p));
        p.range.first_sequence += (int)grid.z;
    }
    return ATTND_OK;
}

} // namespace

attnd_status_t delta_launch_recurrent(const attnd_device_t *device, const delta_params_t *params,
                                      void *stream) {
    /* Replaying logs is bound by instructions, of which wider blocks need fewer. */
    int64_t heads = (int64_t)params->range.num_sequences * params->num_v_heads;
    if (params->paged && params->dv > 64 && heads >= 4 * device->num_units)
        return launch<wide_block>(device, *params, stream);
    return launch<narrow_block>(device, *params, stream);
}
