/* Preparing a chunk of 64 tokens: all that does not depend on the state.
 *
 * With G the sums of g from the chunk's start, and <x_i, k_j> = sum x_i k_j exp(G_i - G_j):
 *
 *     T = (I + A)^-1 diag(beta), where A_ij = beta_i <k_i, k_j> for j < i
 *     P_ij = <q_i, k_j> for j <= i
 *
 * A short chunk is padded with beta = g = 0, and a small head with channels of zeros. G counts
 * powers of two. `Products` is a family's way to multiply tiles; see scan.cuh. */
#pragma once

#include "kernels/delta/sequence.cuh"
#include "kernels/tile/epilogue.cuh"
#include "kernels/tile/mma.cuh"

constexpr int CHUNK = DELTA_CHUNK, TILE = DELTA_TILE;

/* A token that decays by more keeps nothing either, and would cost G its low bits. */
constexpr float LEAST_LOG2_DECAY = -48;

/* q, k or v. The three tokens before the chunk lie in rows -3 to -1 of tokens_of's view. */
using head_tile = panel_tile<8 + CHUNK, TILE>;
using square_tile = panel_tile<CHUNK, CHUNK>;

template <int ROWS, int COLUMNS>
__device__ __forceinline__ auto tokens_of(const panel_tile<ROWS, COLUMNS> &tile) {
    return shared_tile<ROWS, 2 * COLUMNS>{tile.view().base + (ROWS - CHUNK) * 128};
}

struct alignas(16) token_gates {
    float sums[CHUNK], beta[CHUNK];
    float from_start[CHUNK], to_end[CHUNK]; /* exp(G_i) and exp(G_63 - G_i) */
};

/* ---- Items and their chunks ---- */

struct chunk_span {
    int first, count;
    int page; /* of the first token, if that is to be logged; or -1 */
};

struct delta_item : head_span {
    int from, to;

    __device__ __forceinline__ bool has_outputs() const {
        return from >= DELTA_OWN;
    }

    __device__ __forceinline__ bool has_values() const {
        return from != DELTA_IDENTITY;
    }

    /* Whole warp. A chunk also ends before a page that is listed, whose checkpoint is then the
     * state between two chunks. There are no tokens in the chunk at `end`. */
    __device__ __forceinline__ chunk_span chunk_at(const delta_params_t &p, int token) const {
        int count = min(end - token, CHUNK - (int)((unsigned)(start_pos + token) % CHUNK));
        if (!p.paged || !has_outputs() || count == 0)
            return {token, count, -1};
        int offset = lane_index() * PAGE - row_in_page(token);
        int page = offset < count ? page_of(p, token + offset) : -1;
        unsigned later = __ballot_sync(ALL_LANES, page >= 0) & ~1u;
        return {token, later ? (__ffs(later) - 1) * PAGE - row_in_page(token) : count,
                uniform(page)};
    }

    __device__ __forceinline__ chunk_span after(const delta_params_t &p, chunk_span chunk) const {
        return chunk_at(p, chunk.first + chunk.count);
    }

    __device__ __forceinline__ int logged_tokens(chunk_span chunk) const {
        return chunk.page < 0 ? 0 : min(chunk.count, PAGE - row_in_page(chunk.first));
    }
};

/* Whole warp. Calls run(item) for each of this block's. */
template <typename Run>
__device__ __forceinline__ void for_each_item(const delta_params_t &p, const delta_pass_t &pass,
                                              Run run) {
    unsigned blocks = p.num_v_heads * pass.column_blocks;
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < pass.num_items; index += gridDim.x) {
        const int *words = (const int *)&pass.pieces[index / blocks];
        delta_piece_t piece;
#pragma unroll
        for (int i = 0; i < sizeof piece / sizeof(int); i++)
            ((int *)&piece)[i] = uniform(words[i]);
        if (piece.span.end == 0)
            break;
        int column = index % pass.column_blocks * pass.block_columns;
        int columns =
            min(pass.block_columns, (piece.from == DELTA_IDENTITY ? TILE : p.dv) - column);
        int head = index % blocks / pass.column_blocks;
        if (columns > 0)
            run(delta_item{{p, piece.span, head, column, columns}, piece.from, piece.to});
    }
}

/* ---- The convolution, on pairs of 16-bit values ---- */

template <typename T>
using pair_of = std::conditional_t<is_half<T>, half2, __nv_bfloat162>;

template <typename T>
__device__ __forceinline__ pair_of<T> as_pair(uint32_t bits) {
    return (pair_of<T> &)bits;
}

/* The weights of a pair, halved: silu(2 h) = h + h tanh(h). */
template <typename T>
struct pair_taps {
    pair_of<T> at[TAPS];

    /* From each half's four weights. */
    __device__ __forceinline__ void set(uint2 low, uint2 high) {
#pragma unroll
        for (int i = 0; i < TAPS; i++) {
            uint32_t both = __byte_perm(i < 2 ? low.x : low.y, i < 2 ? high.x : high.y,
                                        i % 2 ? 0x7632 : 0x5410);
            at[i] = as_pair<T>(multiply_pairs<T>(both, pack_pair<T>(0.5f, 0.5f)));
        }
    }

    __device__ __forceinline__ uint32_t apply(uint32_t oldest, uint32_t older, uint32_t old,
                                              uint32_t x) const {
        pair_of<T> h = __hmul2(at[0], as_pair<T>(oldest));
        h = __hfma2(at[1], as_pair<T>(older), h);
        h = __hfma2(at[2], as_pair<T>(old), h);
        h = __hfma2(at[3], as_pair<T>(x), h);
        h = __hfma2(h, as_pair<T>(coarse_tanh<T>((uint32_t &)h)), h);
        return (uint32_t &)h;
    }
};

/* Turns the rows of k, and of q if the item has outputs, into unit vectors in place. Sixteen of the
 * THREADS threads share a batch of tokens, and each has 8 channels. */
template <typename T, int THREADS>
struct key_convolution {
    /* So many tokens share one round of shuffles. */
    static constexpr int BATCH = CHUNK * 16 / THREADS;
    pair_taps<T> taps[4];
    int first, tokens; /* of a round: this thread's first, and those of all threads */
    bool is_q;

    __device__ __forceinline__ key_convolution(const delta_params_t &p, const delta_item &item,
                                               int thread) {
        tokens = item.has_outputs() ? CHUNK / 2 : CHUNK;
        is_q = thread / 16 * BATCH >= tokens;
        first = thread / 16 * BATCH - is_q * tokens;
        int channel = 8 * (thread % 16), base = is_q ? item.q_channel(p) : item.k_channel(p);
        const uint4 *weights = (const uint4 *)p.tensors.conv_weight + (base + channel) / 2;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint4 both = channel < p.dk ? weights[i] : uint4{};
            taps[i].set({both.x, both.y}, {both.z, both.w});
        }
    }

    /* Starts and ends without a barrier. */
    __device__ __forceinline__ void run(const delta_params_t &p, head_tile &q, head_tile &k,
                                        int barrier) const {
        auto tile = tokens_of(is_q ? q : k);
        /* The later tokens go first, since they need the earlier ones' rows as they were loaded. */
#pragma unroll 1
        for (int token = CHUNK - tokens; token >= 0; token -= tokens) {
            uint32_t at = tile.at(first + token, lane_index() % 16);
            uint32_t before = tile.at(first + token - BATCH, lane_index() % 16);
            uint4 x[DELTA_CONV_ROWS + BATCH];
#pragma unroll
            for (int i = -DELTA_CONV_ROWS; i < BATCH; i++)
                x[DELTA_CONV_ROWS + i] =
                    load_shared_16(i < 0 ? row_after(before, BATCH + i) : row_after(at, i));
            uint32_t y[BATCH][4];
            float squares[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
#pragma unroll
                for (int c = 0; c < 4; c++) {
                    auto input = [&](int tap) { return ((const uint32_t *)&x[i + tap])[c]; };
                    y[i][c] = taps[c].apply(input(0), input(1), input(2), input(3));
                }
                squares[i] = sum_squares(y[i]);
            }
            float sum = sum_over_lanes(squares) + DELTA_NORM_EPSILON;
            uint32_t own = encode(fast_rsqrt(sum * (is_q ? p.dk : 1))), factors[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                factors[i] = __shfl_sync(ALL_LANES, own, i, 16);
            named_barrier_sync(barrier, THREADS); /* other threads have read this one's rows */
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                auto unit = [&](int c) { return scale(y[i][c], factors[i]); };
                store_shared_16(row_after(at, i), {unit(0), unit(1), unit(2), unit(3)});
            }
        }
    }

  private:
    /* The same chunk `rows` rows on, from a row that is a multiple of BATCH. */
    static __device__ __forceinline__ uint32_t row_after(uint32_t at, int rows) {
        return (at ^ 16 * rows) + 128 * rows;
    }

    /* BF16 has the range for squares, and the roundings of a token's 32 sums average out. */
    static __device__ __forceinline__ float sum_squares(const uint32_t (&y)[4]) {
        float2 sums = {};
        pair_of<T> packed = {};
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float2 x = unpack_pair<T>(y[c]);
            sums = {fmaf(x.x, x.x, sums.x), fmaf(x.y, x.y, sums.y)};
            packed = __hfma2(as_pair<T>(y[c]), as_pair<T>(y[c]), packed);
        }
        sums = is_half<T> ? sums : unpack_pair<T>((uint32_t &)packed);
        return sums.x + sums.y;
    }

    /* Lane l gets the sum of x[l % BATCH] over its 16 lanes. Each round halves the values. */
    static __device__ __forceinline__ float sum_over_lanes(float (&x)[BATCH]) {
#pragma unroll
        for (int bit = 1; bit < BATCH; bit *= 2) {
            bool is_high = lane_index() & bit;
#pragma unroll
            for (int i = 0; i < BATCH; i += 2 * bit)
                x[i] = (is_high ? x[i + bit] : x[i]) +
                       __shfl_xor_sync(ALL_LANES, is_high ? x[i] : x[i + bit], bit);
        }
        return lanes_sum<BATCH, 8>(x[0]);
    }

    /* For BF16 a factor is the sum of a pair, so that `scale` rounds once in packed arithmetic. */
    static __device__ __forceinline__ uint32_t encode(float factor) {
        float leading = __uint_as_float(__float_as_uint(factor) & 0xFFFF0000);
        return is_half<T> ? __float_as_uint(factor) : pack_pair<T>(factor - leading, leading);
    }

    static __device__ __forceinline__ uint32_t scale(uint32_t pair, uint32_t factor) {
        if constexpr (is_half<T>) {
            float2 x = unpack_pair<T>(pair);
            return pack_pair<T>(x.x * __uint_as_float(factor), x.y * __uint_as_float(factor));
        } else {
            pair_of<T> x = as_pair<T>(pair), parts = as_pair<T>(factor);
            x = __hfma2(x, __high2bfloat162(parts), __hmul2(x, __low2bfloat162(parts)));
            return (uint32_t &)x;
        }
    }
};

/* THREADS threads log the chunk's rows of mixed_qkv, and k as the convolution has left it. */
template <typename T, int THREADS>
__device__ __forceinline__ void log_keys(const delta_params_t &p, const delta_item &item,
                                         chunk_span chunk, const head_tile &k, int thread) {
    int count = item.logged_tokens(chunk), key = 2 * (thread % 64);
    if (count == 0)
        return;
    log_inputs(p, item, chunk.page, chunk.first, count, thread, THREADS);
#pragma unroll 1
    for (int i = thread / 64; item.leads(p) && key < p.dk && i < count; i += THREADS / 64)
        *(float2 *)(item.log_k(p, chunk.page, item.row_in_page(chunk.first) + i) + key) =
            unpack_pair<T>(load_shared_4(tokens_of(k).at(i, key / 8) + key % 8 * 2));
}

/* ---- One decay a head ---- */

__device__ __forceinline__ float clamped_log2(float g) {
    return g < LEAST_LOG2_DECAY * LN_2 ? LEAST_LOG2_DECAY : g * LOG2_E; /* a NaN stays one */
}

/* One warp makes a chunk's gates, and a lane those of two tokens. */
template <typename T>
struct gate_inputs {
    T a[2] = {}, b[2] = {};

    static __device__ __forceinline__ void prefetch(const delta_params_t &p, const delta_item &item,
                                                    chunk_span chunk) {
#pragma unroll 1
        for (int token = lane_index(); token < chunk.count; token += 32) {
            prefetch_l2(item.row_of<T>(p.tensors.a, chunk.first + token) + item.head);
            prefetch_l2(item.row_of<T>(p.tensors.b, chunk.first + token) + item.head);
        }
    }

    __device__ __forceinline__ void load(const delta_params_t &p, const delta_item &item,
                                         chunk_span chunk) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (int token = 2 * lane_index() + i; token < chunk.count) {
                a[i] = item.row_of<T>(p.tensors.a, chunk.first + token)[item.head];
                b[i] = item.row_of<T>(p.tensors.b, chunk.first + token)[item.head];
            }
    }

    __device__ __forceinline__ void finish(const delta_params_t &p, const delta_item &item,
                                           chunk_span chunk, token_gates &gates) const {
        float rate = __expf(p.tensors.a_log[item.head]), bias = p.tensors.dt_bias[item.head];
        float g[2] = {(float)a[0] + bias, (float)a[1] + bias}, steps[2];
        to_log_decays(p, g, rate);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int token = 2 * lane_index() + i;
            steps[i] = token < chunk.count ? clamped_log2(g[i]) : 0;
            gates.beta[token] = token < chunk.count ? sigmoid(b[i]) : 0;
            if (token < item.logged_tokens(chunk) && item.column == 0)
                *item.log_g(p, chunk.page, item.row_in_page(chunk.first) + token) = g[i];
        }
        float sum = steps[0] + steps[1];
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            float before = __shfl_up_sync(ALL_LANES, sum, distance);
            sum += lane_index() >= distance ? before : 0;
        }
        float total = __shfl_sync(ALL_LANES, sum, 31);
#pragma unroll
        for (int i = 1; i >= 0; sum -= steps[i--]) {
            gates.sums[2 * lane_index() + i] = sum;
            gates.from_start[2 * lane_index() + i] = fast_exp2(sum);
            gates.to_end[2 * lane_index() + i] = fast_exp2(total - sum);
        }
    }
};

/* A warp's rows of exp(G_i - G_j), as FP16 A operands. What lies above the diagonal is not used. */
struct pair_decays {
    uint32_t pairs[CHUNK / 16][4];

    __device__ __forceinline__ void compute(const token_gates &gates, int warp) {
        int row = warp * WARP_ROWS + lane_index() / 4;
        float own[2] = {gates.sums[row], gates.sums[row + 8]};
#pragma unroll
        for (int step = 0; step < CHUNK / 16; step++) {
            memset(pairs[step], 0, sizeof pairs[step]);
            if (step <= warp)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float2 other =
                        ((const float2 *)gates.sums)[8 * step + i / 2 * 4 + lane_index() % 4];
                    pairs[step][i] = pack_pair<half>(fast_exp2(own[i % 2] - other.x),
                                                     fast_exp2(own[i % 2] - other.y));
                }
        }
    }

    /* From K K^T. The inverse reads only what lies below the diagonal. */
    __device__ __forceinline__ void write_a(float (&scores)[CHUNK / 2], const token_gates &gates,
                                            square_tile &a, int warp) const {
        int row = warp * WARP_ROWS + lane_index() / 4;
        scale_rows(scores, {gates.beta[row], gates.beta[row + 8]});
#pragma unroll
        for (int step = 0; step < CHUNK / 16; step++) {
            uint32_t block[4];
            pack_operand<half>(block, scores, step);
#pragma unroll
            for (int i = 0; i < 4; i++)
                block[i] = multiply_pairs<half>(block[i], pairs[step][i]);
            stmatrix_x4(a.view().down_first(warp * WARP_ROWS, 2 * step), block);
        }
    }

    /* From Q K^T. */
    template <typename T>
    __device__ __forceinline__ void write_p(const float (&scores)[CHUNK / 2], square_tile &p,
                                            int warp) const {
        int row = lane_index() / 4, column = lane_index() % 4 * 2;
        uint32_t seen = (column <= row ? 0xFFFF : 0) | (column < row ? 0xFFFF0000 : 0);
#pragma unroll
        for (int step = 0; step < CHUNK / 16; step++) {
            uint32_t block[4] = {};
            if (step <= warp)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float2 decays = unpack_pair<half>(pairs[step][i]);
                    block[i] = pack_pair<T>(scores[8 * step + 2 * i] * decays.x,
                                            scores[8 * step + 2 * i + 1] * decays.y);
                }
            if (step == warp)
                block[0] &= seen, block[2] = 0, block[3] &= seen;
            stmatrix_x4(p.view().down_first(warp * WARP_ROWS, 2 * step), block);
        }
    }
};

/* ---- The inverse, in FP16 ----
 *
 * Two inverted blocks on the diagonal merge as X - X A X, with A the block below the first. Unlike
 * the powers of a Neumann series, nothing here grows when keys repeat. */

/* d += diag(upper, lower) [first; second], for 8 x 8 blocks. The last two are transposed. */
__device__ __forceinline__ void multiply_blocks(float (&d)[4], uint32_t upper, uint32_t lower,
                                                uint32_t first, uint32_t second) {
    const uint32_t a[4] = {upper, 0, 0, lower};
    mma_16x8x16<half>(d, a, first, second);
}

/* Whole warp, which can see its own rows of A. Replaces its block on the diagonal by the inverse
 * of I plus that block. */
__device__ __forceinline__ void invert_diagonal(square_tile &tile, int warp) {
    uint32_t at = tile.view().down_first(16 * warp, 2 * warp);
    __syncwarp();
    int row = lane_index() / 4, column = lane_index() % 4 * 2;
    uint32_t a[4], turned[4];
    ldmatrix_x4(a, at);
    ldmatrix_x4_trans(turned, at);
    float x[4];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        x[2 * i] = row == column + 1 ? -unpack_pair<half>(a[3 * i]).x : row == column;
        x[2 * i + 1] = row == column + 1;
    }
    uint32_t upper = pack_pair<half>(x[0], x[1]), lower = pack_pair<half>(x[2], x[3]);
#pragma unroll
    for (int size = 2; size <= 4; size *= 2) {
        bool is_below = column / size % 2 && column / size == row / size + 1; /* transposed */
        float y[4] = {};
        multiply_blocks(y, upper, lower, is_below ? turned[0] : 0, is_below ? turned[3] : 0);
        multiply_blocks(x, pack_pair<half>(-y[0], -y[1]), pack_pair<half>(-y[2], -y[3]),
                        movmatrix_trans(upper), movmatrix_trans(lower));
        upper = pack_pair<half>(x[0], x[1]), lower = pack_pair<half>(x[2], x[3]);
    }
    float y[4] = {}, corner[4] = {};
    multiply_blocks(y, lower, 0, turned[1], 0);
    multiply_blocks(corner, pack_pair<half>(-y[0], -y[1]), 0, movmatrix_trans(upper), 0);
    const uint32_t inverse[4] = {upper, pack_pair<half>(corner[0], corner[1]), 0, lower};
    stmatrix_x4(at, inverse);
}

/* A warp group writes T, once each of its warps has called invert_diagonal. */
template <typename T>
__device__ __forceinline__ void write_inverse(const square_tile &a, const float *beta,
                                              square_tile &to, int warp, int barrier) {
    constexpr int BLOCKS = CHUNK / 16;
    uint32_t diagonal[4], x[BLOCKS][4];
    named_barrier_sync(barrier, GROUP_THREADS);
    ldmatrix_x4(diagonal, a.view().down_first(16 * warp, 2 * warp));
    auto add_product = [&](float(&d)[8], const uint32_t *left, int row, int column) {
        uint32_t right[4];
        ldmatrix_x4_trans(right, a.view().down_first(16 * row, 2 * column));
        mma_16x8x16<half>(d, left, right[0], right[1]);
        mma_16x8x16<half>(d + 4, left, right[2], right[3]);
    };
    /* From X (I + A) = I, a warp's blocks follow from those to their right. */
#pragma unroll
    for (int column = BLOCKS - 1; column >= 0; column--) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[column][i] = column == warp ? diagonal[i] : 0;
        if (column < warp) {
            float sum[8] = {}, block[8] = {};
#pragma unroll
            for (int right = BLOCKS - 1; right > column; right--)
                if (right <= warp)
                    add_product(sum, x[right], right, column);
            uint32_t negated[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                negated[i] = pack_pair<half>(-sum[2 * i], -sum[2 * i + 1]);
            add_product(block, negated, column, column);
            pack_operand<half>(x[column], block, 0);
        }
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 pair = unpack_pair<half>(x[column][i]);
            float2 factors = ((const float2 *)beta)[8 * column + i / 2 * 4 + lane_index() % 4];
            pairs[i] = pack_pair<T>(pair.x * factors.x, pair.y * factors.y);
        }
        stmatrix_x4(to.view().down_first(16 * warp, 2 * column), pairs);
    }
}
