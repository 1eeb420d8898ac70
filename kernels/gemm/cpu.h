/* The CPU's grouped GEMM, with the two freedoms that moe needs. */
#pragma once

#include "kernels/common/plan.h"

typedef struct {
    attnd_grouped_gemm_problem_t problem;
    attnd_grouped_gemm_tensors_t tensors;
    attnd_dtype_t x_dtype;
    const int32_t *x_rows; /* optional [m]: the row of x behind each row of y */
} cpu_gemm_t;

void cpu_gemm(const attnd_device_t *device, const cpu_gemm_t *gemm);
