/* What both GPU families do to a sum before storing it: FP8 scales, and rounding. */
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/ptx/math.cuh"

/* The scales of x or w. Those that vary along k apply to each step's sum, the rest to the total.
 * Rows past the end read the last one's, since what they multiply is never stored. */
struct operand_scales {
    const float *values;
    attnd_scaling_t scaling;
    int rows, k_blocks;

    __device__ float of_total(int weight, int row) const {
        if (scaling == ATTND_SCALE_ROW)
            return values[(int64_t)weight * rows + min(row, rows - 1)];
        return scaling == ATTND_SCALE_TENSOR ? values[weight] : 1;
    }

    /* A block spans `BlockRows` rows: one of x, or GEMM_SCALE_BLOCK of w. */
    template <int BlockRows>
    __device__ const float *of_block(int weight, int row, int step) const {
        int blocks = (rows + BlockRows - 1) / BlockRows;
        return values + ((int64_t)weight * blocks + min(row, rows - 1) / BlockRows) * k_blocks +
               step;
    }

    template <int BlockRows>
    __device__ float of_step(int weight, int row, int step) const {
        return scaling == ATTND_SCALE_BLOCK ? *of_block<BlockRows>(weight, row, step) : 1;
    }
};

struct gemm_scales {
    operand_scales x, w;
    bool apply_to_totals; /* of_total may be other than 1 */

    gemm_scales() = default;
    gemm_scales(const attnd_grouped_gemm_problem_t &problem,
                const attnd_grouped_gemm_tensors_t &tensors) {
        int k_blocks = (int)ceil_div(problem.k, GEMM_SCALE_BLOCK);
        x = {tensors.x_scale, problem.x_scaling, problem.m, k_blocks};
        w = {tensors.w_scale, problem.w_scaling, problem.n, k_blocks};
        auto of_totals = [](attnd_scaling_t s) {
            return s == ATTND_SCALE_TENSOR || s == ATTND_SCALE_ROW;
        };
        apply_to_totals = of_totals(x.scaling) || of_totals(w.scaling);
    }
};

/* Two values of a 16-bit output whose type is known at run time. */
__device__ __forceinline__ uint32_t pack_output(attnd_dtype_t dtype, float first, float second) {
    return dtype == ATTND_FP16 ? pack_pair<half>(first, second)
                               : pack_pair<bfloat16>(first, second);
}
