#include "kernels/mla/check_lists.h"

#include "kernels/device/cuda.cuh"

namespace {

constexpr int THREADS = 256;

/* A block takes a list. */
__global__ void __launch_bounds__(THREADS) check_lists_kernel(mla_list_check_t *lists) {
    __shared__ mla_list_check_t list;
    if (threadIdx.x == 0) {
        list = lists[blockIdx.x];
        list.column = list.width;
    }
    __syncthreads();
    int32_t first = list.width;
#pragma unroll 8
    for (int32_t column = threadIdx.x; column < list.width; column += THREADS)
        first = mla_entry_is_good(list.entries[column], list.end) ? first : min(first, column);
    if (first < list.width)
        atomicMin(&list.column, first);
    __syncthreads();
    if (threadIdx.x == 0) {
        lists[blockIdx.x].column = list.column;
        if (list.column < list.width)
            lists[blockIdx.x].entry = list.entries[list.column];
    }
}

} // namespace

attnd_status_t mla_check_lists_on_gpu(mla_list_check_t *lists, int32_t count, void *stream) {
    return cuda_launch(check_lists_kernel, {dim3(count), THREADS}, stream, lists);
}
