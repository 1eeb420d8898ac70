/* The routines on 16 registers of 8 floats. */
#include "kernels/simd/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_VECTORS 2
#define GREATER _mm256_max_ps
#define LESSER _mm256_min_ps
#define EXTEND_16(codes) _mm256_cvtepu16_epi32((__m128i)(codes))
#define EXTEND_8(from) _mm256_cvtepu8_epi32(_mm_loadl_epi64(from))
#define WIDEN_FP16(codes) _mm256_cvtph_ps((__m128i)(codes))
#define NARROW_FP16(x) _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)
#include "kernels/simd/routines.h"

/* F16C is older than both. */
static bool supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const simd_t simd_avx2 = {.name = "avx2", .supported = supported, ROUTINES};
#endif
