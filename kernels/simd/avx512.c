/* The routines on 32 registers of 16 floats. */
#include "kernels/simd/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define LANES 16
#define TILE_VECTORS 4
#define GREATER _mm512_max_ps
#define LESSER _mm512_min_ps
#define EXTEND_16(codes) _mm512_cvtepu16_epi32((__m256i)(codes))
#define EXTEND_8(from) _mm512_cvtepu8_epi32(_mm_loadu_si128(from))
#define WIDEN_FP16(codes) _mm512_cvtph_ps((__m256i)(codes))
#define NARROW_FP16(x) _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)
#include "kernels/simd/routines.h"

static bool supported(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

const simd_t simd_avx512 = {.name = "avx512", .supported = supported, ROUTINES};
#endif
