/* Copying one half of a tile of FP8 keys into a stage of sm90.cu's kernel, and widening it there.
 *
 * A thread has four rows, and 16 values in each of the half's two pairs of panels. It widens what
 * it copied itself, so it waits for no other warp. The scorer makes the proxy fence, which here
 * would wait for the next tile's copies. */
#pragma once

#include "kernels/mla/sm90.cuh"

/* threadIdx.x, read anew. Otherwise the compiler computes addresses once for all tiles, and spills
 * them; and a load from local memory returns only after the copies that came before it. */
__device__ __forceinline__ uint32_t fresh_thread_index() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

template <typename T, keys_by BY>
struct fp8_tile {
    using rows = loader<T, BY>;
    static constexpr key_format F = format_of(BY);
    static constexpr int THREAD_ROWS = rows::THREAD_ROWS, PAIR_BYTES = 2 * PANEL_BYTES;

    stage_t &stage;
    const int half;
    const uint32_t thread = fresh_thread_index() % GROUP_THREADS;

    __device__ __forceinline__ uint32_t first_row() const {
        return thread / 32 * WARP_ROWS + thread % 32 / 8;
    }

    /* As loader::address. */
    __device__ __forceinline__ uint32_t address(const void *tile, uint32_t offset, int i) const {
        return ((shared_address(tile) + first_row() * 128 + offset) ^
                (first_row() % 4 * 16 + i % 2 * 64)) +
               i * 4 * 128;
    }

    /* Sixteen values fill two chunks. Four lanes start with the even chunks of one panel, and four
     * with the odd ones of the next, which avoids bank conflicts. */
    __device__ __forceinline__ bool is_odd() const {
        return thread / 4 % 2;
    }

    __device__ __forceinline__ uint32_t offset() const {
        return thread % 4 * 32 + is_odd() * (PANEL_BYTES + 16);
    }

    /* A row's values land in the first panel of their pair, since a copy that spreads 128 bytes
     * over two panels is much slower. This swizzle is for reads of 8 bytes. */
    __device__ __forceinline__ uint32_t codes_address(int i, uint32_t flip = 0) const {
        uint32_t first = shared_address(&stage.latent[half]) + first_row() * 128;
        return ((first + thread % 8 * 16) ^ (thread / 8 % 2 * 64 + flip)) + i * 4 * 128;
    }

    /* Rows of 584 bytes end in a panel of BF16. */
    __device__ __forceinline__ bool has_codes(int pair) const {
        return F != key_format::mixed || !half || pair == 0 || !is_odd();
    }

    /* Each of a row's lanes keeps one word of scales, where nothing lies until it widens: lane
     * i for row i and the first pair of panels, and lane 4 + i for the second. */
    __device__ __forceinline__ uint32_t scales_address() const {
        return shared_address(&stage.latent[half]) + PANEL_BYTES + thread / 32 * WARP_ROWS * 128 +
               thread % 32 * 4;
    }

    /* `sources` is as for loader::source. Rows from `num_rows` on become zeros. */
    __device__ __forceinline__ void copy(const mla_params &p, const char *sources, int num_rows,
                                         l2_policy policy) const {
        int latent_rows = has_scales(F) || half < p.latent_halves ? num_rows : 0;
        uint32_t chunk = thread % 8 * 16;
        if (has_scales(F)) {
            int word = F == key_format::mixed ? half : 2 * half + is_odd();
            cp_async_4(scales_address(), rows::source(sources, true, thread % 4) + 4 * word,
                       (int)(first_row() + thread % 4 * 4) < num_rows ? 4 : 0);
        }
        const char *from[THREAD_ROWS];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            from[i] = rows::source(sources, false, i) + (half * HALF_COLUMNS + chunk);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
            for (int pair = 0; pair < 2; pair++)
                if (has_codes(pair))
                    cp_async_16(codes_address(i) + pair * PAIR_BYTES, from[i] + pair * 128,
                                rows::has_row(i, latent_rows), policy);
        if (!half)
            return;
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            uint32_t rope = address(&stage.rope, chunk, i);
            if (F == key_format::mixed) {
                cp_async_16(rope - PANEL_BYTES, from[i] + (MLA_MIXED_FP8_COLUMNS - HALF_COLUMNS),
                            rows::has_row(i, num_rows));
                cp_async_16(rope, from[i], false);
            } else if (F == key_format::scaled) {
                cp_async_16(rope, from[i] + (HALF_COLUMNS + MLA_SCALED_ROPE_AT),
                            rows::has_row(i, num_rows));
            } else {
                cp_async_8(rope, rows::source(sources, true, i) + chunk / 2,
                           rows::has_row(i, p.has_rope ? num_rows : 0));
            }
        }
    }

    /* A step widens half a chunk: first the half that goes to its neighbour. */
    template <bool LARGE>
    __device__ __forceinline__ void widen_latent(uint32_t word) const {
        using widener = key_widener<T, F>;
        constexpr int STEPS = 4 * THREAD_ROWS, AHEAD = 2, UNROLLED = LARGE ? 1 : STEPS;
        auto row_of = [](int n) { return n / 8 + n / 4 % 2 * 2; };
        auto chunk = [&](int n, uint32_t flip) {
            uint32_t first = address(&stage.latent[half], offset(), n / 8) ^ flip;
            return first + n / 4 % 2 * 8 * 128 + n / 2 % 2 * PAIR_BYTES;
        };
        auto read = [&](int n) {
            return load_shared_8(codes_address(row_of(n), n % 2 == is_odd() ? 8 : 0) +
                                 n / 2 % 2 * PAIR_BYTES);
        };
        widener own(scale_in<F>(word, 0), LARGE), widen;
        uint2 ahead[AHEAD];
#pragma unroll
        for (int n = 0; n < AHEAD; n++)
            ahead[n] = read(n);
#pragma unroll UNROLLED
        for (int n = 0; n < STEPS; n++) {
            uint2 bytes = ahead[0];
#pragma unroll
            for (int i = 1; i < AHEAD; i++)
                ahead[i - 1] = ahead[i];
            if (n + AHEAD < STEPS)
                ahead[AHEAD - 1] = read(n + AHEAD);
            int pair = n / 2 % 2;
            if (F == key_format::scaled && n % 2 == 0) {
                widen = own;
                widen.parts = __shfl_sync(ALL_LANES, own.parts, row_of(n) + 4 * pair, 8);
            } else if (F == key_format::mixed && n % 2 == 0) {
                uint32_t exponents = __shfl_sync(ALL_LANES, word, row_of(n), 8);
                widen = widener(scale_in<F>(exponents, 2 * pair + is_odd()), true);
            }
            uint4 values = widen(bytes.x, bytes.y);
            if (n % 2 == 0)
                __syncwarp(); /* the row's lanes have read what this overwrites */
            if (has_codes(pair))
                store_shared_16(chunk(n, n % 2 ? 0 : 16), values);
        }
    }

    __device__ __forceinline__ void widen() const {
        uint32_t word = has_scales(F) ? load_shared_4(scales_address()) : 0;
        if (F == key_format::scaled &&
            __any_sync(ALL_LANES, key_widener<T, F>::needs_two_steps(scale_in<F>(word, 0))))
            widen_latent<true>(word);
        else
            widen_latent<false>(word);
        if (F == key_format::fp8 && half)
            widen_rope();
    }

    __device__ __forceinline__ void widen_rope() const {
        uint2 rope[THREAD_ROWS];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            rope[i] = load_shared_8(address(&stage.rope, thread % 8 * 16, i));
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            store_shared_16(address(&stage.rope, thread % 8 * 16, i),
                            widen_fp8x8<T>(rope[i].x, rope[i].y));
    }
};
