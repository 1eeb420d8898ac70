/* One softmax that several warps take in turn, a tile of 16 rows x 16 keys each. Such a scorer
 * leaves the tile's weights for the warps that accumulate O, and its state for the next scorer. */
#pragma once

#include "kernels/mla/work.cuh"
#include "kernels/tile/ring.cuh"

/* In shared memory, beside a ring of keys: a tile lasts until its stage is released. Whole warps
 * call all but `init`. */
template <int Stages>
struct scored_tiles {
    using cursor = ring_cursor<Stages>;

    struct {
        uint4 weights[32];
        online_softmax softmax[32];
        float2 factors[32];
    } tiles[Stages];
    mbarrier_t scored[Stages];

    __device__ __forceinline__ void init(int stage) {
        mbarrier_init(&scored[stage], 32);
    }

    __device__ __forceinline__ void wait(cursor at) {
        mbarrier_wait(&scored[at.stage], at.parity);
    }

    __device__ __forceinline__ online_softmax softmax_after(cursor at) const {
        return tiles[at.stage].softmax[lane_id()];
    }

    /* Waits for the tile before, and goes on with its softmax. */
    template <typename T>
    __device__ __forceinline__ void add(const mla_params &p, int tile, float (&scores)[8]) {
        cursor at(tile), before(tile - 1);
        online_softmax softmax;
        float factors[2] = {1, 1};
        if (tile > 0) {
            wait(before);
            softmax = softmax_after(before);
        }
        if (tile == 0 || softmax.lags(scores, p.scales(), p.max_lag))
            softmax.raise_max(scores, p.scales(), factors, {true, true}, p.max_lag);
        softmax.exponentiate(scores, p.scales());
        uint32_t weights[4];
        pack_fragment<T>(weights, scores);
        auto &to = tiles[at.stage];
        to.weights[lane_id()] = {weights[0], weights[1], weights[2], weights[3]};
        to.softmax[lane_id()] = softmax;
        to.factors[lane_id()] = {factors[0], factors[1]};
        mbarrier_arrive(&scored[at.stage]);
    }

    /* After `wait`. Gives the A operand of P V, and rescales `o`, if it has begun, to match. */
    template <int N>
    __device__ __forceinline__ void take(cursor at, bool has_begun, uint32_t (&weights)[4],
                                         float (&o)[N]) const {
        uint4 four = tiles[at.stage].weights[lane_id()];
        float2 factors = tiles[at.stage].factors[lane_id()];
        if (has_begun && __any_sync(ALL_LANES, factors.x != 1 || factors.y != 1))
            scale_rows(o, {factors.x, factors.y});
        weights[0] = four.x, weights[1] = four.y, weights[2] = four.z, weights[3] = four.w;
    }
};
