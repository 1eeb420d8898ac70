/* The indexer's exact top k on a GPU. A block takes one token's ranks.
 *
 * A candidate is a rank and then a position, so no two are equal. Histograms of one digit after
 * another find a bar that the k best pass, and few others. Those that pass go to shared memory,
 * where the same is done again, and the rest is a bitonic sort. So the ranks are usually read
 * twice, and the order in which threads gather candidates leaves no trace. */
#include "kernels/index/gpu.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/tile/tile.cuh"

#include <math.h>

namespace {

constexpr int THREADS = 1024, WARPS = THREADS / 32;
constexpr int DIGIT_BITS = 12, BINS = 1 << DIGIT_BITS, WORD_DIGITS = 3;
constexpr int OWN_RANKS = 16, OWN_CANDIDATES = INDEX_SHARED_TOPK / THREADS; /* at a time */
constexpr int WARP_SORTED = 64;
constexpr uint64_t NO_CANDIDATE = UINT64_MAX;
static_assert(BINS == 4 * THREADS && WARPS == 32);

struct shared_t {
    uint64_t candidates[INDEX_SHARED_TOPK];
    uint4 bins[THREADS];
    uint32_t warp_sums[WARPS];
    uint32_t digit, before, upto; /* the k-th best's bin, and the counts up to its two ends */
    uint32_t count;
};

__device__ __forceinline__ uint64_t candidate_of(uint32_t rank, uint32_t position) {
    return (uint64_t)rank << 32 | position;
}

/* ---- Sources. Each calls visit(ranks, position_of) from all threads, until all are visited. ----
 */

struct stored_ranks {
    const uint32_t *all;
    uint32_t count;

    template <typename Visit>
    __device__ __forceinline__ void operator()(Visit visit) const {
        for (uint32_t first = 0; first < count; first += THREADS * OWN_RANKS) {
            auto position_of = [&](int i) {
                return first + (i / 4 * THREADS + threadIdx.x) * 4 + i % 4;
            };
            uint32_t ranks[OWN_RANKS];
#pragma unroll
            for (int i = 0; i < OWN_RANKS; i += 4) {
                uint4 x = {NO_RANK, NO_RANK, NO_RANK, NO_RANK};
                if (position_of(i) < count)
                    x = __ldcg((const uint4 *)&all[position_of(i)]);
                ranks[i] = x.x, ranks[i + 1] = x.y, ranks[i + 2] = x.z, ranks[i + 3] = x.w;
            }
            visit(ranks, position_of);
        }
    }
};

struct held_candidates {
    uint32_t ranks[OWN_CANDIDATES], positions[OWN_CANDIDATES];

    __device__ __forceinline__ held_candidates(const uint64_t *all, uint32_t count) {
#pragma unroll
        for (int i = 0; i < OWN_CANDIDATES; i++) {
            uint32_t at = i * THREADS + threadIdx.x;
            uint64_t candidate = at < count ? all[at] : NO_CANDIDATE;
            ranks[i] = candidate >> 32, positions[i] = (uint32_t)candidate;
        }
    }

    template <typename Visit>
    __device__ __forceinline__ void operator()(Visit visit) const {
        visit(ranks, [&](int i) { return positions[i]; });
    }
};

/* ---- Selecting. The whole block calls each function. ---- */

/* Finds the bin of the `wanted`-th entry, counting from 1, and clears the bins. */
__device__ __forceinline__ void find_bin(shared_t &shared, uint32_t wanted) {
    __syncthreads();
    uint4 own = shared.bins[threadIdx.x];
    shared.bins[threadIdx.x] = {};
    uint32_t sum = own.x + own.y + own.z + own.w, upto = warp_inclusive_sum(sum);
    if (lane_id() == 31)
        shared.warp_sums[threadIdx.x / 32] = upto;
    __syncthreads();
    uint32_t earlier = lane_id() < (int)threadIdx.x / 32 ? shared.warp_sums[lane_id()] : 0;
    uint32_t before = upto - sum + __reduce_add_sync(ALL_LANES, earlier), digit = 4 * threadIdx.x;
#pragma unroll
    for (uint32_t count : {own.x, own.y, own.z, own.w}) {
        if (before < wanted && wanted <= before + count)
            shared.digit = digit, shared.before = before, shared.upto = before + count;
        before += count, digit++;
    }
    __syncthreads();
}

/* Returns the worst candidate that passes, such that of `count`, the best k do and at most `most`.
 */
template <typename Source>
__device__ __forceinline__ uint64_t find_bar(shared_t &shared, const Source &source, uint32_t count,
                                             uint32_t k, uint32_t most) {
    uint32_t rank = NO_RANK - 1, position = UINT32_MAX, better = 0, low = 0;
#pragma unroll 1
    for (int pass = 0; count > most; pass++) {
        bool in_ties = pass >= WORD_DIGITS;
        int higher = 32 - pass % WORD_DIGITS * DIGIT_BITS, shift = max(higher - DIGIT_BITS, 0);
        uint32_t bins = 1 << (higher - shift);
        low = higher == 32 ? 0 : low;
        auto add = [&](bool counts, uint32_t value) {
            if (uint32_t digit = (value - low) >> shift; counts && digit < bins)
                atomicAdd((uint32_t *)shared.bins + digit, 1);
        };
        source([&](const auto &ranks, auto position_of) {
            constexpr int N = sizeof ranks / sizeof *ranks;
            if (in_ties) {
#pragma unroll
                for (int i = 0; i < N; i++)
                    add(ranks[i] == rank, position_of(i));
            } else {
#pragma unroll
                for (int i = 0; i < N; i++)
                    add(true, ranks[i]);
            }
        });
        find_bin(shared, k - better);
        low += shared.digit << shift;
        count = better + shared.upto;
        better += shared.before;
        uint32_t high = low + ((1u << shift) - 1);
        position = in_ties ? high : position;
        rank = in_ties ? rank : min(high, rank);
    }
    return candidate_of(rank, position);
}

/* Writes the candidates that pass to `to`, in any order, and returns their number. */
template <typename Source>
__device__ __forceinline__ uint32_t gather(shared_t &shared, const Source &source, uint64_t bar,
                                           uint64_t *to) {
    __syncthreads();
    if (threadIdx.x == 0)
        shared.count = 0;
    __syncthreads();
    source([&](const auto &ranks, auto position_of) {
        constexpr int N = sizeof ranks / sizeof *ranks;
        uint32_t passes = 0, first = 0;
#pragma unroll
        for (int i = 0; i < N; i++)
            passes |= candidate_of(ranks[i], position_of(i)) <= bar ? 1 << i : 0;
        uint32_t upto = warp_inclusive_sum(__popc(passes));
        if (lane_id() == 31)
            first = atomicAdd(&shared.count, upto);
        uint32_t at = __shfl_sync(ALL_LANES, first, 31) + upto;
#pragma unroll
        for (int i = 0; i < N; i++)
            if (passes >> i & 1)
                to[--at] = candidate_of(ranks[i], position_of(i));
    });
    __syncthreads();
    return shared.count;
}

/* ---- Sorting ---- */

/* Whole warp. The steps of a bitonic merge from STRIDE down; a lane has two neighbours. */
template <int STRIDE>
__device__ __forceinline__ void merge_in_warp(uint64_t (&own)[2], bool falls) {
#pragma unroll
    for (int lanes = STRIDE / 2; lanes > 0; lanes /= 2) {
        bool keeps_greater = falls != (bool)(threadIdx.x & lanes);
#pragma unroll
        for (uint64_t &x : own) {
            uint64_t other = __shfl_xor_sync(ALL_LANES, x, lanes);
            x = (other > x) == keeps_greater ? other : x;
        }
    }
    uint64_t first = own[0];
    if ((first > own[1]) != falls)
        own[0] = own[1], own[1] = first;
}

/* Whole block. `count` is a power of two, from WARP_SORTED on. */
__device__ __forceinline__ void sort(uint64_t *all, uint32_t count) {
#pragma unroll 1
    for (uint32_t size = WARP_SORTED; size <= count; size *= 2) {
#pragma unroll 1
        for (uint32_t stride = size / 2; stride >= WARP_SORTED; stride /= 2) {
            for (uint32_t i = threadIdx.x; i < count / 2; i += THREADS) {
                uint32_t at = 2 * i - (i & (stride - 1));
                uint64_t first = all[at], second = all[at + stride];
                if ((first > second) != (bool)(at & size))
                    all[at] = second, all[at + stride] = first;
            }
            __syncthreads();
        }
#pragma unroll 1
        for (uint32_t at = 2 * threadIdx.x; at < count; at += 2 * THREADS) {
            ulonglong2 both = *(const ulonglong2 *)&all[at];
            uint64_t own[2] = {both.x, both.y};
            if (size == WARP_SORTED) {
                merge_in_warp<1>(own, at & 2);
                merge_in_warp<2>(own, at & 4);
                merge_in_warp<4>(own, at & 8);
                merge_in_warp<8>(own, at & 16);
                merge_in_warp<16>(own, at & 32);
            }
            merge_in_warp<WARP_SORTED / 2>(own, at & size);
            *(ulonglong2 *)&all[at] = {own[0], own[1]};
        }
        __syncthreads();
    }
}

template <bool IN_SHARED>
__global__ void __launch_bounds__(THREADS)
    index_select_kernel(const __grid_constant__ index_params p) {
    auto &shared = dynamic_shared<shared_t>();
    shared.bins[threadIdx.x] = {};
    __syncthreads();
    follow_previous_kernel();
    int32_t visible = p.visible[blockIdx.x];
    if (visible == INDEX_PADDING)
        return;
    uint64_t *best = IN_SHARED ? shared.candidates : p.candidates + (int64_t)blockIdx.x * p.sorted;
    stored_ranks all = {p.ranks + (int64_t)blockIdx.x * p.most_keys, (uint32_t)visible};
    uint64_t bar = find_bar(shared, all, visible, p.topk, IN_SHARED ? INDEX_SHARED_TOPK : p.sorted);
    uint32_t count = gather(shared, all, bar, best);
    if (IN_SHARED && count > (uint32_t)p.sorted) {
        held_candidates held(best, count);
        count = gather(shared, held, find_bar(shared, held, count, p.topk, p.sorted), best);
    }

    uint32_t size = 1u << (32 - __clz(max(count, WARP_SORTED) - 1));
    for (uint32_t i = count + threadIdx.x; i < size; i += THREADS)
        best[i] = NO_CANDIDATE;
    __syncthreads();
    sort(best, size);

    int64_t first = ((int64_t)p.first_token + blockIdx.x) * p.topk;
    for (uint32_t i = threadIdx.x; i < (uint32_t)p.topk; i += THREADS) {
        uint64_t candidate = i < count ? best[i] : candidate_of(rank_of(-INFINITY), ~0u);
        p.topk_indices[first + i] = (int32_t)candidate;
        if (p.scores)
            p.scores[first + i] = score_of(candidate >> 32);
    }
}

} // namespace

attnd_status_t index_launch_selection(const index_params &p, bool dependent, void *stream) {
    launch_shape shape = {dim3(p.num_tokens), THREADS, sizeof(shared_t)};
    shape.dependent = dependent;
    return cuda_launch(p.sorted <= INDEX_SHARED_TOPK ? index_select_kernel<true>
                                                     : index_select_kernel<false>,
                       shape, stream, p);
}
