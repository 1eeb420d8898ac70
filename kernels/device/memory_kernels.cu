/* Kernels that only move or make bytes: scattered copies, random fill and a bandwidth probe. */
#include "kernels/device/cuda.cuh"

#include "core/dtype.h"
#include "core/random.h"
#include "kernels/device/backend.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <string.h>
#include <type_traits>

namespace {

constexpr int THREADS = 256;
constexpr int UNROLL = 4; // loads in flight for each thread; a source may be across PCIe
constexpr size_t BLOCK_BYTES = THREADS * UNROLL * sizeof(uint4);

// The threads of blockIdx.y's blocks copy `count` words together.
template <typename Word>
__device__ void copy_words(void *to, const void *from, size_t count) {
    for (size_t base = blockIdx.y * (size_t)THREADS * UNROLL + threadIdx.x; base < count;
         base += gridDim.y * (size_t)THREADS * UNROLL) {
        Word words[UNROLL];
#pragma unroll
        for (int i = 0; i < UNROLL; i++)
            if (base + i * THREADS < count)
                words[i] = ((const Word *)from)[base + i * THREADS];
#pragma unroll
        for (int i = 0; i < UNROLL; i++)
            if (base + i * THREADS < count)
                ((Word *)to)[base + i * THREADS] = words[i];
    }
}

// Copies 16-byte words to an aligned `to` from a `from` that is not: each is cut out of the two
// aligned words around it, so up to 15 bytes on either side of the source are read as well.
__device__ void copy_shifted(uint4 *to, const char *from, size_t count) {
    int skew = (uintptr_t)from % 16, bits = skew % 4 * 8;
    const uint4 *aligned = (const uint4 *)(from - skew);
#pragma unroll UNROLL
    for (size_t i = blockIdx.y * (size_t)THREADS + threadIdx.x; i < count;
         i += gridDim.y * (size_t)THREADS) {
        uint4 low = aligned[i], high = aligned[i + 1];
        uint32_t w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        if (skew & 8)
            for (int j = 0; j < 6; j++)
                w[j] = w[j + 2];
        if (skew & 4)
            for (int j = 0; j < 5; j++)
                w[j] = w[j + 1];
        to[i] = {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
                 __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits)};
    }
}

__device__ void copy_span(span_t span) {
    char *to = (char *)span.to;
    const char *from = (const char *)span.from;
    size_t head = min(span.bytes, (size_t)(-(uintptr_t)to % 16));
    size_t words = (span.bytes - head) / 16;
    if ((uintptr_t)(from + head) % 16 == 0) {
        copy_words<uint4>(to + head, from + head, words);
    } else if (words > 2) {
        // The first and last words go bytewise, which keeps the wider reads inside the span.
        head += 16;
        words -= 2;
        copy_shifted((uint4 *)(to + head), from + head, words);
    } else {
        words = 0;
    }
    size_t tail = head + 16 * words;
    copy_words<char>(to, from, head);
    copy_words<char>(to + tail, from + tail, span.bytes - tail);
}

__global__ void __launch_bounds__(THREADS) copy_spans(const span_t *spans) {
    copy_span(spans[blockIdx.x]);
}

// A few spans are passed as kernel arguments, which saves the kernel one round trip over PCIe.
struct few_spans {
    span_t spans[32];
};

__global__ void __launch_bounds__(THREADS) copy_few_spans(const __grid_constant__ few_spans few) {
    copy_span(few.spans[blockIdx.x]);
}

template <typename T>
__global__ void fill_normal(T *values, int64_t count, uint64_t seed, float scale) {
    for (int64_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
        values[i] = T(scale * random_normal_at(seed, i));
}

__device__ uint32_t read_sink;

constexpr int READ_WORDS = 8; /* of each thread */

/* Many short blocks, so that the SMs nearer to memory take more of them. */
__global__ void __launch_bounds__(THREADS) stream_read(const uint4 *words, size_t count) {
    size_t at = (size_t)blockIdx.x * READ_WORDS * THREADS + threadIdx.x;
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < READ_WORDS; i++, at += THREADS) {
        uint4 word = at < count ? words[at] : uint4{};
        sum ^= word.x ^ word.y ^ word.z ^ word.w;
    }
    if (sum == 0x5EED5EED) // rare, but the compiler must keep the loads
        read_sink = sum;
}

launch_shape filling(const attnd_device_t *device) {
    return {dim3(4 * device->num_units), THREADS};
}

} // namespace

attnd_status_t cuda_copy_spans(const span_t *spans, size_t count, size_t longest_bytes,
                               void *stream) {
    int64_t blocks_each =
        min64(ceil_div(max64(longest_bytes, 1), BLOCK_BYTES), ceil_div(4096, count));
    launch_shape shape = {dim3(count, blocks_each), THREADS};
    few_spans few = {};
    if (count > COUNT_OF(few.spans))
        return cuda_launch(copy_spans, shape, stream, spans);
    memcpy(few.spans, spans, count * sizeof *spans);
    return cuda_launch(copy_few_spans, shape, stream, few);
}

attnd_status_t cuda_fill_normal(const attnd_device_t *device, void *memory, attnd_dtype_t dtype,
                                int64_t count, uint64_t seed, float scale, void *stream) {
    auto fill = [&](auto *values) {
        auto kernel = fill_normal<std::remove_pointer_t<decltype(values)>>;
        return cuda_launch(kernel, filling(device), stream, values, count, seed, scale);
    };
    return dtype == ATTND_FP16   ? fill((__half *)memory)
           : dtype == ATTND_BF16 ? fill((__nv_bfloat16 *)memory)
           : dtype == ATTND_FP32 ? fill((float *)memory)
                                 : fill((__nv_fp8_e4m3 *)memory);
}

attnd_status_t cuda_stream_read(const attnd_device_t *, const void *memory, size_t bytes,
                                void *stream) {
    launch_shape shape = {dim3(ceil_div(max64(bytes / 16, 1), READ_WORDS * THREADS)), THREADS};
    return cuda_launch(stream_read, shape, stream, (const uint4 *)memory, bytes / 16);
}

attnd_status_t cuda_probe_kernels(void) {
    cudaFuncAttributes attributes;
    return cuda_status(cudaFuncGetAttributes(&attributes, copy_spans), "loading a kernel");
}
