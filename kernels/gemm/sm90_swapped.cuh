/* The multiplier of sm90.cuh for all but block scales: y^T[rows, tokens] = w[rows, k] x[tokens,
 * k]^T.
 *
 * With the operands swapped, weight rows are wgmma's fixed M and tokens its N. So a tile costs what
 * its tokens need, in subtiles of 32, however ragged the segments are. Each group takes 64 weight
 * rows and all the tokens, and transposes its result on the way out. */
#pragma once

#include "kernels/gemm/sm90.cuh"

namespace gemm90 {

constexpr int SUBTILE_SUMS = GEMM_SUBTILE / 2; /* in each thread */
constexpr int ROUND_SUBTILES = GEMM_STAGED_TOKENS / GEMM_SUBTILE,
              ROUND_SUMS = ROUND_SUBTILES * SUBTILE_SUMS;

/* A subtile of 16-bit output, which stmatrix transposes into [32 tokens][64 columns] with the
 * 128-byte swizzle. */
template <typename T>
struct output_subtile {
    uint32_t pairs[8];

    __device__ void pack(const float *sums) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            pairs[i] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
    }
    __device__ void stage(uint32_t to) const {
        uint32_t lane = lane_id(), chunk = group_thread() / 32 * 2 + lane / 8 % 2;
        to += swizzle_128b(lane / 16 * 8 + lane % 8, chunk, GEMM_SUBTILE);
        stmatrix_x4_trans(to, pairs);
        stmatrix_x4_trans(to + SUBTILE_BYTES / 2, pairs + 4);
    }
};

/* A thread's share of the FP8 scales of a tile, which are fetched while the tile is multiplied. */
struct tile_scales {
    float of_row[2], of_token[GEMM_MAX_TOKENS / GROUP_THREADS];

    __device__ void fetch(const params &p, const gemm_tile &tile, int first_row) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            of_row[i] = p.scales.w.of_total(tile.weight, first_row + row_in_group() + 8 * i);
            of_token[i] =
                p.scales.x.of_total(0, tile.first_token + i * GROUP_THREADS + group_thread());
        }
    }

    /* Lays the tokens' scales out so that a thread finds its four of every 16 side by side. */
    __device__ void share(int group) const {
        uint32_t token = group_thread(), slot = (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
        group_sync(group);
#pragma unroll
        for (int i = 0; i < 2; i++)
            dynamic_shared<control>().token_scales[group][i * GROUP_THREADS + slot] = of_token[i];
        group_sync(group);
    }

    __device__ void apply_to_round(int group, int first_token, float *sums) const {
        const float4 *fours =
            (const float4 *)&dynamic_shared<control>().token_scales[group][first_token];
#pragma unroll
        for (int i = 0; i < ROUND_SUMS; i += 8) {
            float4 four = fours[i / 2 + group_thread() % 4];
            float scales[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 8; j++)
                sums[i + j] *= scales[j] * of_row[j / 2 % 2];
        }
    }
};

/* The tensor cores keep only about 14 bits of an FP8 sum. If `Promoted`, each step's sum starts
 * afresh and is added to an FP32 total. */
template <typename T, major Weights = major::k, bool Promoted = false>
class swapped_multiplier {
  public:
    using type = T;
    static constexpr major weights = Weights;

    __device__ static void prefetch(const params &, const gemm_tile &) {
    }

    __device__ swapped_multiplier(const params &p, int group, const gemm_tile &tile)
        : p(p), tile(tile), group(group),
          first_row(first_weight_row(p, tile) + group * GEMM_GROUP_ROWS) {
        if constexpr (is_fp8)
            scales.fetch(p, tile, first_row);
    }

    __device__ int num_sums() const {
        return tile.subtiles() * SUBTILE_SUMS;
    }

    /* Runs the loop whose N fits the tile. Each has sums of its own, since the assembler serialises
     * wgmma of different widths that share them. */
    template <int Subtiles = MAX_SUBTILES>
    __device__ __forceinline__ void multiply(cursor &at, sums_t &sums) const {
        if constexpr (Subtiles > 1)
            if (tile.subtiles() < Subtiles)
                return multiply<Subtiles - 1>(at, sums);
        constexpr int N = Subtiles * GEMM_SUBTILE;
        float totals[N / 2] = {};
        if constexpr (Promoted)
            sum_promoting<N>(at, totals);
        else
            sum_directly<N>(at, totals);
#pragma unroll
        for (int i = 0; i < MAX_SUBTILES * SUBTILE_SUMS; i++)
            sums[i] = i < N / 2 ? totals[i] : 0;
    }

    /* In rounds of as many tokens as the staging holds. */
    __device__ __forceinline__ void store(sums_t &sums) const {
        bool scaled = is_fp8 && p.scales.apply_to_totals;
        if (scaled)
            scales.share(group);
#pragma unroll
        for (int token = 0; token < GEMM_MAX_TOKENS; token += GEMM_STAGED_TOKENS) {
            if (token >= tile.tokens)
                break;
            float *round = sums + token / 2;
            if (scaled)
                scales.apply_to_round(group, token, round);
            if (p.out_dtype == ATTND_BF16)
                store_round<bfloat16>(token, round);
            else if (p.out_dtype == ATTND_FP16)
                store_round<half>(token, round);
            else
                store_fp32_round(token, round);
            __syncwarp();
        }
    }

  private:
    static constexpr bool is_fp8 = sizeof(T) == 1;

    const params &p;
    const gemm_tile &tile;
    int group, first_row;
    tile_scales scales = {};

    /* Starts a stage's products with N tokens from `first_token` on. */
    template <int N>
    __device__ __forceinline__ void issue(uint32_t stage, int first_token, float *sums,
                                          bool accumulate) const {
        constexpr int W_SLICE_BYTES = Weights == major::k ? 32 : 16 * GEMM_STEP_BYTES;
        uint32_t rows = stage + group * GROUP_BYTES;
        uint64_t w = Weights == major::k ? wgmma_k_major(rows) : wgmma_mn_major(rows, GROUP_BYTES);
        uint64_t x = wgmma_k_major(stage + p.groups * GROUP_BYTES);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < SLICES; i++)
            wgmma<T, N, Weights>(sums, wgmma_advance(w, i * W_SLICE_BYTES),
                                 wgmma_advance(x, first_token * GEMM_STEP_BYTES + i * 32),
                                 accumulate || i > 0);
        wgmma_commit();
    }

    template <int N>
    __device__ __forceinline__ void sum_directly(cursor &at, float (&totals)[N / 2]) const {
        wgmma_pin(totals);
        mbarrier_t *previous = at.empty();
        int step = 0;
#pragma unroll 1
        do {
            at.wait_full();
            issue<N>(at.address, 0, totals, true);
            wgmma_wait<1>();
            if (step > 0)
                release(p, previous);
            previous = at.empty();
            at.advance();
        } while (++step < tile.steps);
        wgmma_wait<0>();
        wgmma_pin(totals);
        release(p, previous);
    }

    /* One group adds while the other multiplies, which keeps the tensor cores busy only if little
     * else comes between a wait and the next issue. Wide tiles go in halves, for want of registers.
     */
    template <int N>
    __device__ __forceinline__ void sum_promoting(cursor &at, float (&totals)[N / 2]) const {
        constexpr int PASSES = N > 128 ? 2 : 1, WIDTH = N / PASSES;
        bool arrived = true;
#pragma unroll 1
        for (int step = 0; step < tile.steps; step++) {
            if (!arrived)
                at.wait_full();
            mbarrier_t *empty = at.empty();
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                float fresh[WIDTH / 2], *total = totals + pass * WIDTH / 2;
                issue<WIDTH>(at.address, pass * WIDTH, fresh, false);
                if (pass == PASSES - 1) {
                    at.advance();
                    arrived = at.is_full();
                }
                wgmma_wait<0>();
                wgmma_pin(fresh);
                if (pass == PASSES - 1)
                    release(p, empty);
#pragma unroll
                for (int i = 0; i < WIDTH / 2; i++)
                    total[i] += fresh[i];
                pin<WIDTH / 2>(total);
            }
        }
    }

    /* Packs first, while TMA may still be reading the round before. */
    template <typename Output>
    __device__ __forceinline__ void store_round(int token, const float *sums) const {
        output_subtile<Output> subtiles[ROUND_SUBTILES];
#pragma unroll
        for (int i = 0; i < ROUND_SUBTILES; i++) {
            subtiles[i].pack(sums + i * SUBTILE_SUMS);
            wgmma_pin(subtiles[i].pairs);
        }
        auto stage = [&](uint32_t to) {
#pragma unroll
            for (int i = 0; i < ROUND_SUBTILES; i++)
                if (token + i * GEMM_SUBTILE < tile.tokens)
                    subtiles[i].stage(to + i * SUBTILE_BYTES);
        };
        through_staging(p, group, stage,
                        [&](const char *box) { store_box(p, tile, token, first_row, box); });
    }

    /* Straight from the registers: a warp's store fills whole sectors. */
    __device__ __forceinline__ void store_fp32_round(int token, const float *sums) const {
        int row = first_row + row_in_group();
        int upper = row < p.n ? tile.tokens : 0, lower = row + 8 < p.n ? tile.tokens : 0;
        token += group_thread() % 4 * 2;
        float *y = p.y_fp32 + (int64_t)(tile.first_token + token) * p.n + row;
#pragma unroll
        for (int i = 0; i < ROUND_SUMS; i += 4, token += 8, y += 8 * (int64_t)p.n) {
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (token + j % 2 < (j < 2 ? upper : lower))
                    y[j % 2 * (int64_t)p.n + j / 2 * 8] = sums[i + j];
        }
    }
};

} // namespace gemm90
