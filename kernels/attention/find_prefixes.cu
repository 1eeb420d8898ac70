/* Finds the sequences of a page table that begin with the same pages.
 *
 * The page lists form a tree, and each sequence joins the branching on its way that saves it the
 * most reads. One block works for one sequence, with a thread for each of the WINDOW sequences
 * around it. Lists are compared by bisection, as if they never met again once they had parted, so
 * the block then checks its whole prefix against that of the sequence that names the group. */
#include "kernels/attention/gpu.h"
#include "kernels/device/cuda.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/math.cuh"

namespace {

constexpr int WINDOW = 1024;

struct prefix_params {
    schedule_t schedule;
    const int32_t *kv_indices;
    int32_t page_size, min_pages; /* shorter prefixes are not worth their tiles */
    attnd_shared_prefix_t *prefixes;
};

/* The whole pages that all of a sequence's rows see. */
struct page_list {
    const int32_t *pages = nullptr;
    int count = 0;

    __device__ page_list(const prefix_params &p, int b) {
        if (b >= p.schedule.batch_size)
            return;
        segment_t sequence = sequence_segment(&p.schedule.lengths, b);
        pages = p.kv_indices + sequence.kv_start;
        if (sequence.q_len > 0 && sequence.q_len <= p.schedule.sharing_q_len)
            count = max(sequence.kv_len - sequence.q_len, 0) / p.page_size;
    }
};

__device__ int common_pages(const prefix_params &p, const page_list &a, const page_list &b) {
    int same = p.min_pages, most = min(a.count, b.count);
    if (most < same || a.pages[same - 1] != b.pages[same - 1])
        return 0;
    while (same < most) {
        int middle = same + (most - same + 1) / 2;
        if (a.pages[middle - 1] == b.pages[middle - 1])
            same = middle;
        else
            most = middle - 1;
    }
    return same;
}

/* All threads. The least of their values; `result` starts at INT32_MAX. */
__device__ int block_min(int *result, int value) {
    value = __reduce_min_sync(ALL_LANES, value);
    if (lane_id() == 0)
        atomicMin(result, value);
    __syncthreads();
    return *result;
}

__global__ void __launch_bounds__(WINDOW) find_prefixes(const __grid_constant__ prefix_params p) {
    __shared__ int common[WINDOW], least[4];
    follow_previous_kernel();
    int b = blockIdx.x, first = b / WINDOW * WINDOW, other = first + threadIdx.x;
    page_list own(p, b), others(p, other);
    int pages = common[threadIdx.x] = other == b ? 0 : common_pages(p, own, others);
    if (threadIdx.x < COUNT_OF(least))
        least[threadIdx.x] = INT32_MAX;
    attnd_shared_prefix_t *result = p.prefixes + b;
    if (!__syncthreads_or(pages)) {
        *result = {-1, 0};
        return;
    }

    /* Among n sequences, of which a tile holds up to its tokens, each saves 1 - 1 / n of them. */
    int members = 1;
    for (int i = 0; pages && i < (int)blockDim.x; i++)
        members += common[i] >= pages;
    int saved = pages - pages / min(members, p.schedule.shapes[PREFILL_KERNEL].tokens);
    int best = -block_min(&least[0], -saved);
    int length = block_min(&least[1], pages && saved == best ? pages : INT32_MAX);
    int leader = block_min(&least[2], pages >= length || other == b ? other : INT32_MAX);

    /* The first sequence that parts from the leader just there gives the group its number. */
    page_list leaders(p, leader);
    bool parts = other != leader && common_pages(p, leaders, others) == length;
    int group = block_min(&least[3], parts ? other : INT32_MAX);
    bool differs = group == INT32_MAX;
    page_list names(p, differs ? leader : group);
    for (int i = threadIdx.x; i < length; i += blockDim.x)
        differs |= own.pages[i] != names.pages[i];
    *result = {__syncthreads_or(differs) ? -1 : group, length * p.page_size};
}

} // namespace

attnd_status_t find_prefixes_launch(const attnd_device_t *device, const schedule_t *schedule,
                                    const int32_t *kv_indices, int32_t page_size,
                                    attnd_shared_prefix_t *prefixes, void *stream) {
    int32_t min_pages = blocks_of(schedule->shapes[PREFILL_KERNEL].keys, page_size);
    int threads = (int)round_up(min32(schedule->batch_size, WINDOW), 32);
    launch_shape shape = {dim3(schedule->batch_size), threads, 0, 1,
                          device->compute_capability >= 90};
    return cuda_launch(find_prefixes, shape, stream,
                       prefix_params{*schedule, kv_indices, page_size, min_pages, prefixes});
}
