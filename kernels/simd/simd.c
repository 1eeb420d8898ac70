#include "kernels/simd/simd.h"

extern const simd_t simd_avx512, simd_avx2, simd_baseline;

const simd_t *const simd_sets[] = {
#ifdef __x86_64__
    &simd_avx512,
    &simd_avx2,
#endif
    &simd_baseline,
    NULL,
};

const simd_t *simd_best(void) {
    const simd_t *const *set = simd_sets;
    while (set[1] && !set[0]->supported())
        set++;
    return *set;
}
