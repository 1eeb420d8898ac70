/* Hopper's warpgroup matrix multiply: D[64, N] (+)= A[64, k] B[N, k]^T with FP32 sums, where k is
 * 32 bytes of half, __nv_bfloat16 or __nv_fp8_e4m3, and N is 8 or a multiple of 16 up to 256.
 *
 * All 128 threads of a warpgroup call everything here together, in this order:
 *
 *     wgmma_pin(d); wgmma_fence(); wgmma<T, N>(d, a, b, ...)...; wgmma_commit();
 *     wgmma_wait<0>(); wgmma_pin(d);
 *
 * D, A's registers and the shared operands must stay untouched from the fence to the wait.
 * Register i of lane l in warp w holds row 16w + l/4 + 8(i/2 % 2), column 8(i/4) + 2(l%4) + i%2. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>
#include <type_traits>

/* ---- Shared operands ----
 *
 * A tile is stored as panels whose rows are as long as the swizzle (128, 64 or 32 bytes), as a TMA
 * box with that swizzle leaves them. Panels are aligned to eight such rows. */

/* Which index runs along a panel's rows: k, or the index of D. MN needs a 16-bit type. */
enum class major { k, mn };

template <int SwizzleBytes>
__device__ __forceinline__ uint64_t wgmma_descriptor(uint32_t address, uint32_t leading_bytes) {
    static_assert(SwizzleBytes == 128 || SwizzleBytes == 64 || SwizzleBytes == 32);
    constexpr uint64_t mode = SwizzleBytes == 128 ? 1 : SwizzleBytes == 64 ? 2 : 3;
    constexpr uint64_t eight_rows = 8 * SwizzleBytes >> 4;
    return mode << 62 | eight_rows << 32 | (leading_bytes >> 4 << 16 | (address & 0x3FFFF) >> 4);
}

/* A K-major operand at a shared address. The next k step is 32 bytes on, until the row ends. */
template <int SwizzleBytes = 128>
__device__ __forceinline__ uint64_t wgmma_k_major(uint32_t address) {
    return wgmma_descriptor<SwizzleBytes>(address, 16);
}

/* An MN-major operand whose panels lie `panel_bytes` apart. The next k step is 16 rows on. */
template <int SwizzleBytes = 128>
__device__ __forceinline__ uint64_t wgmma_mn_major(uint32_t address, uint32_t panel_bytes) {
    return wgmma_descriptor<SwizzleBytes>(address, panel_bytes);
}

/* The same layout `bytes` further on. Adds to the low word alone, which cannot carry. */
__device__ __forceinline__ uint64_t wgmma_advance(uint64_t descriptor, uint32_t bytes) {
    return (descriptor & ~0xFFFFFFFFull) | ((uint32_t)descriptor + (bytes >> 4));
}

/* ---- Ordering ---- */

/* Orders ordinary accesses to D and to A's registers before the multiplies that follow. */
__device__ __forceinline__ void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Closes a group of the multiplies issued since the last commit. */
__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Returns once all but the newest `Pending` groups are complete. */
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/* Keeps the compiler from moving arithmetic on these registers past a fence or a wait. */
__device__ __forceinline__ void wgmma_pin(float &value) {
    asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void wgmma_pin(uint32_t &value) {
    asm volatile("" : "+r"(value)::"memory");
}

template <typename T, int Count>
__device__ __forceinline__ void wgmma_pin(T (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i++)
        wgmma_pin(values[i]);
}

/* Moves registers between warpgroups: a multiple of 8 from 24 to 256 for each thread. Growing
 * waits until other warpgroups have shrunk by as much. */
template <int Registers>
__device__ __forceinline__ void warpgroup_shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void warpgroup_grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/* ---- Multiplying ---- */

template <int N>
struct wgmma_shape;

/* d[0 .. N/2) = A B^T, plus their old values if `accumulate`. Both operands are descriptors. */
template <typename T, int N, major A = major::k, major B = major::k>
__device__ __forceinline__ void wgmma(float *d, uint64_t a, uint64_t b, bool accumulate = true) {
    static_assert(sizeof(T) == 2 || (A == major::k && B == major::k));
    wgmma_shape<N>::template from_shared<T, (int)A, (int)B>(d, a, b, accumulate);
}

/* The same with A in a[0 .. 4), laid out in each warp as for mma.sync. */
template <typename T, int N, major B = major::k>
__device__ __forceinline__ void wgmma(float *d, const uint32_t *a, uint64_t b,
                                      bool accumulate = true) {
    static_assert(sizeof(T) == 2 || B == major::k);
    wgmma_shape<N>::template from_registers<T, (int)B>(d, a, b, accumulate);
}

/* The instruction names each register of D, so the rest of this file spells out every N. */
// clang-format off
#define WGMMA_FIRST_NAMES(a, b, c, e) "%" #a ", %" #b ", %" #c ", %" #e
#define WGMMA_NAMES(a, b, c, e) ", " WGMMA_FIRST_NAMES(a, b, c, e)
#define WGMMA_FIRST_VALUES(a, b, c, e) "+f"(d[a]), "+f"(d[b]), "+f"(d[c]), "+f"(d[e])
#define WGMMA_VALUES(a, b, c, e) , WGMMA_FIRST_VALUES(a, b, c, e)

#define WGMMA_ASM(n, types, operands, flag, transposes, ...)                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0;\n"                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #n types                                      \
                 " {" WGMMA_D##n(WGMMA_FIRST_NAMES, WGMMA_NAMES) "}, "                             \
                 operands ", p, 1, 1" transposes "; }"                                             \
                 : WGMMA_D##n(WGMMA_FIRST_VALUES, WGMMA_VALUES) : __VA_ARGS__)

#define WGMMA_BY_TYPE(n, operands, flag, transposes, ...)                                          \
    if constexpr (std::is_same_v<T, half>)                                                         \
        WGMMA_ASM(n, "k16.f32.f16.f16", operands, flag, transposes, __VA_ARGS__);                  \
    else if constexpr (std::is_same_v<T, __nv_bfloat16>)                                           \
        WGMMA_ASM(n, "k16.f32.bf16.bf16", operands, flag, transposes, __VA_ARGS__);                \
    else if constexpr (std::is_same_v<T, __nv_fp8_e4m3>)                                           \
        WGMMA_ASM(n, "k32.f32.e4m3.e4m3", operands, flag, "", __VA_ARGS__);                        \
    else                                                                                           \
        static_assert(sizeof(T) == 0, "wgmma has no such type")

/* i0 to i6 are the numbers of the operands that follow D. */
#define WGMMA_SHAPE(n, i0, i1, i2, i3, i4, i5, i6)                                                 \
    template <>                                                                                    \
    struct wgmma_shape<n> {                                                                        \
        template <typename T, int TransposeA, int TransposeB>                                      \
        static __device__ __forceinline__ void from_shared(float *d, uint64_t a, uint64_t b,       \
                                                           int accumulate) {                       \
            WGMMA_BY_TYPE(n, "%" #i0 ", %" #i1, i2, ", %" #i3 ", %" #i4,                           \
                          "l"(a), "l"(b), "r"(accumulate), "n"(TransposeA), "n"(TransposeB));      \
        }                                                                                          \
        template <typename T, int TransposeB>                                                      \
        static __device__ __forceinline__ void from_registers(float *d, const uint32_t *a,         \
                                                              uint64_t b, int accumulate) {        \
            WGMMA_BY_TYPE(n, "{" WGMMA_FIRST_NAMES(i0, i1, i2, i3) "}, %" #i4, i5, ", %" #i6,      \
                          "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate),     \
                          "n"(TransposeB));                                                        \
        }                                                                                          \
    };

/* F spells the first four registers, and N four more. */
#define WGMMA_D8(F, N) F(0, 1, 2, 3)
#define WGMMA_D16(F, N) WGMMA_D8(F, N) N(4, 5, 6, 7)
#define WGMMA_D32(F, N) WGMMA_D16(F, N) N(8, 9, 10, 11) N(12, 13, 14, 15)
#define WGMMA_D48(F, N) WGMMA_D32(F, N) N(16, 17, 18, 19) N(20, 21, 22, 23)
#define WGMMA_D64(F, N) WGMMA_D48(F, N) N(24, 25, 26, 27) N(28, 29, 30, 31)
#define WGMMA_D80(F, N) WGMMA_D64(F, N) N(32, 33, 34, 35) N(36, 37, 38, 39)
#define WGMMA_D96(F, N) WGMMA_D80(F, N) N(40, 41, 42, 43) N(44, 45, 46, 47)
#define WGMMA_D112(F, N) WGMMA_D96(F, N) N(48, 49, 50, 51) N(52, 53, 54, 55)
#define WGMMA_D128(F, N) WGMMA_D112(F, N) N(56, 57, 58, 59) N(60, 61, 62, 63)
#define WGMMA_D144(F, N) WGMMA_D128(F, N) N(64, 65, 66, 67) N(68, 69, 70, 71)
#define WGMMA_D160(F, N) WGMMA_D144(F, N) N(72, 73, 74, 75) N(76, 77, 78, 79)
#define WGMMA_D176(F, N) WGMMA_D160(F, N) N(80, 81, 82, 83) N(84, 85, 86, 87)
#define WGMMA_D192(F, N) WGMMA_D176(F, N) N(88, 89, 90, 91) N(92, 93, 94, 95)
#define WGMMA_D208(F, N) WGMMA_D192(F, N) N(96, 97, 98, 99) N(100, 101, 102, 103)
#define WGMMA_D224(F, N) WGMMA_D208(F, N) N(104, 105, 106, 107) N(108, 109, 110, 111)
#define WGMMA_D240(F, N) WGMMA_D224(F, N) N(112, 113, 114, 115) N(116, 117, 118, 119)
#define WGMMA_D256(F, N) WGMMA_D240(F, N) N(120, 121, 122, 123) N(124, 125, 126, 127)

WGMMA_SHAPE(8, 4, 5, 6, 7, 8, 9, 10)
WGMMA_SHAPE(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_SHAPE(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_SHAPE(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA_SHAPE(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_SHAPE(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA_SHAPE(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA_SHAPE(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA_SHAPE(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_SHAPE(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA_SHAPE(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA_SHAPE(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA_SHAPE(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_SHAPE(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA_SHAPE(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA_SHAPE(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA_SHAPE(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
