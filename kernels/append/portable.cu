/* Scatters new K and V rows into their pages. A thread moves eight values; a token's threads cover
 * its K heads and then its V heads. */
#include "kernels/append/append.h"

#include "kernels/device/cuda.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/math.cuh"

namespace {

constexpr int THREADS = 256, CHUNK = 8;

/* Divides, since multiplying by the reciprocal would round differently from the other families. */
template <typename T>
__device__ uint32_t quantize(uint32_t first_pair, uint32_t second_pair, float scale) {
    float2 a = unpack_pair<T>(first_pair), b = unpack_pair<T>(second_pair);
    return pack_fp8x4(a.x / scale, a.y / scale, b.x / scale, b.y / scale);
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
    append_rows(const __grid_constant__ attnd_kv_append_t a) {
    allow_next_kernel(); /* attention usually follows, and can find its pages meanwhile */
    int k_chunks = a.num_heads * (a.k_dim / CHUNK), v_chunks = a.num_heads * (a.v_dim / CHUNK);
    int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    int64_t token = index / (k_chunks + v_chunks);
    if (token >= a.num_tokens)
        return;
    int chunk = (int)(index - token * (k_chunks + v_chunks));
    bool is_k = chunk < k_chunks;
    const attnd_rows_t &rows = is_k ? a.k : a.v;
    const attnd_pool_t &pool = is_k ? a.k_pool : a.v_pool;
    int dim = is_k ? a.k_dim : a.v_dim, element = (is_k ? chunk : chunk - k_chunks) * CHUNK;
    int head = element / dim, column = element % dim;

    uint4 values = *(const uint4 *)((T *)rows.data + token * rows.token_stride +
                                    head * rows.head_stride + column);
    int64_t slot = a.slots[token];
    if (slot < 0)
        return;
    int64_t page = slot / a.page_size;
    int64_t to = page * pool.page_stride + (slot - page * a.page_size) * pool.token_stride +
                 head * pool.head_stride + column;
    if (a.kv_dtype == ATTND_FP8_E4M3) {
        float scale = is_k ? a.k_scale : a.v_scale;
        *(uint2 *)((uint8_t *)pool.data + to) = {quantize<T>(values.x, values.y, scale),
                                                 quantize<T>(values.z, values.w, scale)};
    } else {
        store_global_16((T *)pool.data + to, values);
    }
}

} // namespace

attnd_status_t append_portable(const attnd_kv_append_t *a, void *stream) {
    int64_t chunks = (int64_t)a->num_tokens * a->num_heads * ((a->k_dim + a->v_dim) / CHUNK);
    auto kernel = a->dtype == ATTND_FP16 ? append_rows<half> : append_rows<bfloat16>;
    return cuda_launch(kernel, {(unsigned)ceil_div(chunks, THREADS), THREADS}, stream, *a);
}
