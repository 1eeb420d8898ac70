/* The planner of schedule.h as a kernel, for lengths that only the device has. */
#include "kernels/attention/gpu.h"
#include "kernels/device/cuda.cuh"
#include "kernels/ptx/barrier.cuh"

namespace {

constexpr int THREADS = 1024;
constexpr size_t MAX_SHARED_BYTES = 47 * KIB;

/* The code for prefixes is left out where there are none, since it would be fetched cold. */
template <bool InShared, bool Prefixes>
__global__ void __launch_bounds__(THREADS, 1)
    plan_tiles(const __grid_constant__ schedule_t schedule, schedule_scratch_t *scratch) {
    extern __shared__ __align__(16) char shared[];
    follow_previous_kernel();
    const attnd_lengths_t &lengths = schedule.lengths;
    for (const int32_t *array : {lengths.qo_indptr, lengths.kv_starts, lengths.kv_lens})
        if (array && (int)threadIdx.x < schedule.batch_size)
            prefetch_l1(array + threadIdx.x);
    schedule_tiles(&schedule, InShared ? (schedule_scratch_t *)shared : scratch,
                   Prefixes && schedule.prefixes);
}

} // namespace

attnd_status_t schedule_launch(const attnd_device_t *device, const schedule_t *schedule,
                               void *scratch, void *stream) {
    size_t bytes = schedule_scratch_bytes(schedule->batch_size, schedule->prefixes);
    bool in_shared = bytes <= MAX_SHARED_BYTES;
    auto kernel = !in_shared           ? plan_tiles<false, true>
                  : schedule->prefixes ? plan_tiles<true, true>
                                       : plan_tiles<true, false>;
    launch_shape shape = {1, THREADS, in_shared ? bytes : 0, 1, device->compute_capability >= 90};
    return cuda_launch(kernel, shape, stream, *schedule, (schedule_scratch_t *)scratch);
}
