/* The CPU's grouped GEMM, with the freedoms that moe needs. */
#pragma once

#include "kernels/common/plan.h"

typedef struct {
    attnd_grouped_gemm_problem_t problem;
    attnd_grouped_gemm_tensors_t tensors;
    attnd_dtype_t x_dtype;
    const int32_t *x_rows; /* optional [m]: the row of x behind each row of y */
    attnd_dtype_t w_scale_dtype;
    bool w_is_mxfp4; /* w and w_scale are as in ATTND_WEIGHTS_MXFP4 */
} cpu_gemm_t;

int64_t cpu_gemm_count_tasks(const attnd_device_t *device, const cpu_gemm_t *gemm);

/* In multiply-adds, for cpu_plan_slices. */
double cpu_gemm_cost(const attnd_grouped_gemm_problem_t *problem);

/* Runs share `share`, from 0, of `shares` near-equal shares of the tasks. */
void cpu_gemm(const attnd_device_t *device, const cpu_gemm_t *gemm, int64_t share, int64_t shares);
