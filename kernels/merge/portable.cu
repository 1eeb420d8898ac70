/* lse = log sum exp(lse_i) and o = sum exp(lse_i - lse) o_i, over the parts whose lse is not
 * infinite. A thread owns eight values of one row, and adds the parts in order in FP32. */
#include "kernels/merge/merge.h"

#include "kernels/device/cuda.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/tile/merge.cuh"

namespace {

constexpr int THREADS = 256, CHUNK = 8;

template <typename T>
__global__ void __launch_bounds__(THREADS) merge_parts(const attnd_merge_states_t m) {
    int64_t element = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * CHUNK;
    int64_t row = element / m.head_dim;
    if (row >= m.num_rows)
        return;

    float largest = -INFINITY;
    for (int part = 0; part < m.num_parts; part++) {
        float lse = m.lse_parts[part * m.part_rows + row];
        largest = isinf(lse) ? largest : fmaxf(largest, lse);
    }

    partial<CHUNK> merged = {.top = 0}; /* relative to `largest`, which is subtracted exactly */
#pragma unroll 4
    for (int part = 0; part < m.num_parts; part++) {
        float lse = m.lse_parts[part * m.part_rows + row];
        uint4 values =
            load_global_16((const T *)m.o_parts + part * m.part_rows * m.head_dim + element);
        if (!isinf(lse))
            merged.add(rounded_partial<T>{values, (lse - largest) * LOG2_E});
    }

    float scale = merged.sum == 0 ? 0 : 1 / merged.sum;
    auto packed = [&](int i) { return merged.pair<T>(2 * i, scale); };
    store_global_16((T *)m.o + element, {packed(0), packed(1), packed(2), packed(3)});
    if (m.lse && element == row * m.head_dim)
        m.lse[row] = largest + logf(merged.sum);
}

} // namespace

attnd_status_t merge_portable(const attnd_merge_states_t *m, void *stream) {
    int64_t chunks = m->num_rows * (m->head_dim / CHUNK);
    auto kernel = m->dtype == ATTND_FP16 ? merge_parts<half> : merge_parts<bfloat16>;
    return cuda_launch(kernel, {(unsigned)ceil_div(chunks, THREADS), THREADS}, stream, *m);
}
