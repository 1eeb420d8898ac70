/* The routines on vectors of 4 floats, which the compiler maps to SSE2, NEON or scalars. */
#define TARGET
#define LANES 4
#ifdef __aarch64__
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#include "kernels/simd/routines.h"

static bool supported(void) {
    return true;
}

const simd_t simd_baseline = {.name = "baseline", .supported = supported, ROUTINES};
