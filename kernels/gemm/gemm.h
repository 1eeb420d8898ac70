/* The grouped GEMM's kernels, one for each family. `run` takes an attnd_grouped_gemm_tensors_t
 * whose scales are NULL exactly where the scaling is ATTND_SCALE_NONE. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

extern const kernel_t gemm_sm90, gemm_portable, gemm_cpu;

/* The side of a block under ATTND_SCALE_BLOCK. */
enum { GEMM_SCALE_BLOCK = 128 };

/* The values of k that share a scale in MXFP4. */
enum { GEMM_MXFP4_GROUP = 32 };

/* What n and k are multiples of, so that every row is a multiple of 16 bytes. */
static inline int gemm_side_multiple(attnd_dtype_t dtype) {
    return dtype == ATTND_FP8_E4M3 ? 16 : 8;
}

/* The most rows of x, and the largest n or k. It leaves room to round up in 32 bits. */
enum { GEMM_MAX_EXTENT = 1 << 30 };

/* The most elements of y. It keeps the number of tiles within 31 bits. */
#define GEMM_MAX_OUTPUTS ((int64_t)1 << 36)

END_C
