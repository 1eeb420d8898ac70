/* A ring of buffers in shared memory, which loading warps fill and computing warps empty:
 *
 *     loader   ring.wait_empty(at); copy, signalling ring.full_at(at); at.advance();
 *     reader   ring.wait_full(at);  read;  ring.release(at);           at.advance(); */
#pragma once

#include "kernels/ptx/barrier.cuh"

/* Whole warp: one arrival, after what all its lanes have done. */
__device__ __forceinline__ void warp_arrive(mbarrier_t *barrier) {
    __syncwarp();
    if (elect_one())
        mbarrier_arrive(barrier);
}

/* A place in a ring. */
template <int Stages>
struct ring_cursor {
    uint32_t stage = 0, parity = 0;

    ring_cursor() = default;

    /* The place of the ring's use number `n`. */
    __device__ __forceinline__ ring_cursor(uint32_t n) : stage(n % Stages), parity(n / Stages % 2) {
    }

    __device__ __forceinline__ void advance() {
        if (++stage == Stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    __device__ __forceinline__ ring_cursor next() const {
        ring_cursor copy = *this;
        copy.advance();
        return copy;
    }
};

template <int Stages>
struct barrier_ring {
    using cursor = ring_cursor<Stages>;
    mbarrier_t full[Stages], empty[Stages];

    /* One thread. Takes the arrivals that fill a stage, and those that empty it. */
    __device__ __forceinline__ void init(int fillers, int readers) {
        for (int i = 0; i < Stages; i++) {
            mbarrier_init(&full[i], fillers);
            mbarrier_init(&empty[i], readers);
        }
    }

    __device__ __forceinline__ mbarrier_t *full_at(cursor at) {
        return &full[at.stage];
    }

    __device__ __forceinline__ void wait_full(cursor at) {
        mbarrier_wait(&full[at.stage], at.parity);
    }

    /* Passes at once on the first round. */
    __device__ __forceinline__ void wait_empty(cursor at) {
        mbarrier_wait(&empty[at.stage], at.parity ^ 1);
    }

    /* Whole warp: one reader's arrival. */
    __device__ __forceinline__ void release(cursor at) {
        warp_arrive(&empty[at.stage]);
    }

    /* The same in block `rank` of the cluster, from the lane that `arrives`, without a branch. */
    __device__ __forceinline__ void release_to(cursor at, uint32_t rank, bool arrives) {
        mbarrier_arrive_remote_if(arrives, &empty[at.stage], rank);
    }
};
