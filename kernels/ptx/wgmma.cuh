/* Hopper's warpgroup matrix multiply: D[64, N] (+)= A[64, k] B[N, k]^T with FP32 sums, where k is
 * 32 bytes of half, __nv_bfloat16 or __nv_fp8_e4m3, and N is a multiple of 8 up to 256.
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

template <int SwizzleBytes = 128>
__device__ __forceinline__ uint64_t wgmma_k_major(const void *tile) {
    return wgmma_k_major<SwizzleBytes>((uint32_t)__cvta_generic_to_shared(tile));
}

/* An MN-major operand whose panels lie `panel_bytes` apart. The next k step is 16 rows on. */
template <int SwizzleBytes = 128>
__device__ __forceinline__ uint64_t wgmma_mn_major(uint32_t address, uint32_t panel_bytes) {
    return wgmma_descriptor<SwizzleBytes>(address, panel_bytes);
}

template <int SwizzleBytes = 128>
__device__ __forceinline__ uint64_t wgmma_mn_major(const void *tile, uint32_t panel_bytes) {
    return wgmma_mn_major<SwizzleBytes>((uint32_t)__cvta_generic_to_shared(tile), panel_bytes);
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

#define WGMMA_D8(FIRST, NEXT) FIRST(0, 1, 2, 3)
#define WGMMA_D16(FIRST, NEXT) WGMMA_D8(FIRST, NEXT) NEXT(4, 5, 6, 7)
#define WGMMA_D24(FIRST, NEXT) WGMMA_D16(FIRST, NEXT) NEXT(8, 9, 10, 11)
#define WGMMA_D32(FIRST, NEXT) WGMMA_D24(FIRST, NEXT) NEXT(12, 13, 14, 15)
#define WGMMA_D40(FIRST, NEXT) WGMMA_D32(FIRST, NEXT) NEXT(16, 17, 18, 19)
#define WGMMA_D48(FIRST, NEXT) WGMMA_D40(FIRST, NEXT) NEXT(20, 21, 22, 23)
#define WGMMA_D56(FIRST, NEXT) WGMMA_D48(FIRST, NEXT) NEXT(24, 25, 26, 27)
#define WGMMA_D64(FIRST, NEXT) WGMMA_D56(FIRST, NEXT) NEXT(28, 29, 30, 31)
#define WGMMA_D72(FIRST, NEXT) WGMMA_D64(FIRST, NEXT) NEXT(32, 33, 34, 35)
#define WGMMA_D80(FIRST, NEXT) WGMMA_D72(FIRST, NEXT) NEXT(36, 37, 38, 39)
#define WGMMA_D88(FIRST, NEXT) WGMMA_D80(FIRST, NEXT) NEXT(40, 41, 42, 43)
#define WGMMA_D96(FIRST, NEXT) WGMMA_D88(FIRST, NEXT) NEXT(44, 45, 46, 47)
#define WGMMA_D104(FIRST, NEXT) WGMMA_D96(FIRST, NEXT) NEXT(48, 49, 50, 51)
#define WGMMA_D112(FIRST, NEXT) WGMMA_D104(FIRST, NEXT) NEXT(52, 53, 54, 55)
#define WGMMA_D120(FIRST, NEXT) WGMMA_D112(FIRST, NEXT) NEXT(56, 57, 58, 59)
#define WGMMA_D128(FIRST, NEXT) WGMMA_D120(FIRST, NEXT) NEXT(60, 61, 62, 63)
#define WGMMA_D136(FIRST, NEXT) WGMMA_D128(FIRST, NEXT) NEXT(64, 65, 66, 67)
#define WGMMA_D144(FIRST, NEXT) WGMMA_D136(FIRST, NEXT) NEXT(68, 69, 70, 71)
#define WGMMA_D152(FIRST, NEXT) WGMMA_D144(FIRST, NEXT) NEXT(72, 73, 74, 75)
#define WGMMA_D160(FIRST, NEXT) WGMMA_D152(FIRST, NEXT) NEXT(76, 77, 78, 79)
#define WGMMA_D168(FIRST, NEXT) WGMMA_D160(FIRST, NEXT) NEXT(80, 81, 82, 83)
#define WGMMA_D176(FIRST, NEXT) WGMMA_D168(FIRST, NEXT) NEXT(84, 85, 86, 87)
#define WGMMA_D184(FIRST, NEXT) WGMMA_D176(FIRST, NEXT) NEXT(88, 89, 90, 91)
#define WGMMA_D192(FIRST, NEXT) WGMMA_D184(FIRST, NEXT) NEXT(92, 93, 94, 95)
#define WGMMA_D200(FIRST, NEXT) WGMMA_D192(FIRST, NEXT) NEXT(96, 97, 98, 99)
#define WGMMA_D208(FIRST, NEXT) WGMMA_D200(FIRST, NEXT) NEXT(100, 101, 102, 103)
#define WGMMA_D216(FIRST, NEXT) WGMMA_D208(FIRST, NEXT) NEXT(104, 105, 106, 107)
#define WGMMA_D224(FIRST, NEXT) WGMMA_D216(FIRST, NEXT) NEXT(108, 109, 110, 111)
#define WGMMA_D232(FIRST, NEXT) WGMMA_D224(FIRST, NEXT) NEXT(112, 113, 114, 115)
#define WGMMA_D240(FIRST, NEXT) WGMMA_D232(FIRST, NEXT) NEXT(116, 117, 118, 119)
#define WGMMA_D248(FIRST, NEXT) WGMMA_D240(FIRST, NEXT) NEXT(120, 121, 122, 123)
#define WGMMA_D256(FIRST, NEXT) WGMMA_D248(FIRST, NEXT) NEXT(124, 125, 126, 127)

WGMMA_SHAPE(8, 4, 5, 6, 7, 8, 9, 10)
WGMMA_SHAPE(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_SHAPE(24, 12, 13, 14, 15, 16, 17, 18)
WGMMA_SHAPE(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_SHAPE(40, 20, 21, 22, 23, 24, 25, 26)
WGMMA_SHAPE(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA_SHAPE(56, 28, 29, 30, 31, 32, 33, 34)
WGMMA_SHAPE(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_SHAPE(72, 36, 37, 38, 39, 40, 41, 42)
WGMMA_SHAPE(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA_SHAPE(88, 44, 45, 46, 47, 48, 49, 50)
WGMMA_SHAPE(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA_SHAPE(104, 52, 53, 54, 55, 56, 57, 58)
WGMMA_SHAPE(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA_SHAPE(120, 60, 61, 62, 63, 64, 65, 66)
WGMMA_SHAPE(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_SHAPE(136, 68, 69, 70, 71, 72, 73, 74)
WGMMA_SHAPE(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA_SHAPE(152, 76, 77, 78, 79, 80, 81, 82)
WGMMA_SHAPE(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA_SHAPE(168, 84, 85, 86, 87, 88, 89, 90)
WGMMA_SHAPE(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA_SHAPE(184, 92, 93, 94, 95, 96, 97, 98)
WGMMA_SHAPE(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_SHAPE(200, 100, 101, 102, 103, 104, 105, 106)
WGMMA_SHAPE(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA_SHAPE(216, 108, 109, 110, 111, 112, 113, 114)
WGMMA_SHAPE(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA_SHAPE(232, 116, 117, 118, 119, 120, 121, 122)
WGMMA_SHAPE(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA_SHAPE(248, 124, 125, 126, 127, 128, 129, 130)
WGMMA_SHAPE(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
