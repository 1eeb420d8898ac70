/* Warp-wide tensor-core instructions and the moves that feed them. All 32 lanes call each one.
 *
 * With g = lane / 4 and c = 2 (lane % 4), a register holds two neighbours, the first in its low
 * half:
 *
 *   A, 16 x 16   a[0] = (g, c)   a[1] = (g + 8, c)   a[2] = (g, c + 8)   a[3] = (g + 8, c + 8)
 *   B, 16 x 8    b0 = (c, g)     b1 = (c + 8, g)     with neighbours down a column
 *   D, 16 x 8    d[0], d[1] = (g, c), (g, c + 1)     d[2], d[3] likewise in row g + 8 */
#pragma once

#include "kernels/ptx/math.cuh"

/* D += A B, for T = half or bfloat16. `d` points to four floats and `a` to four registers. */
template <typename T>
__device__ __forceinline__ void mma_16x8x16(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    if constexpr (is_half<T>)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    else
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Loads four 8 x 8 matrices of 16-bit values. Lane l gives the shared address of row l % 8 of
 * matrix l / 8, and r[i] receives (g, c) of matrix i. */
__device__ __forceinline__ void ldmatrix_x4(uint32_t *r, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

/* The same, transposing each matrix: r[i] receives (c, g) and (c + 1, g). */
__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t *r, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

/* Transposes an 8 x 8 matrix that the warp holds in one register. */
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t r) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(r));
    return r;
}

/* The inverse of ldmatrix_x4. One instruction from sm_90 on; shuffles and stores before that. */
__device__ __forceinline__ void stmatrix_x4(uint32_t address, const uint32_t *r) {
#if __CUDA_ARCH__ >= 900
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
#else
    int lane = lane_id();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t row = __shfl_sync(ALL_LANES, address, 8 * i + lane / 4);
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(row + lane % 4 * 4), "r"(r[i]) : "memory");
    }
#endif
}

/* The inverse of ldmatrix_x4_trans. */
__device__ __forceinline__ void stmatrix_x4_trans(uint32_t address, const uint32_t *r) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
        : "memory");
#else
    uint32_t turned[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        turned[i] = movmatrix_trans(r[i]);
    stmatrix_x4(address, turned);
#endif
}
