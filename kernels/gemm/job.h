/* One grouped GEMM launch on the GPU. attnd_grouped_gemm is one job, and attnd_moe has two. */
#pragma once

#include "kernels/gemm/cost.h"

BEGIN_C

typedef struct {
    family_t family;
    attnd_grouped_gemm_problem_t problem;
    /* A weight is n/2 gate rows, then n/2 up rows, and y [m, n/2] is silu(gate) * up. For 16-bit
     * [G, N, K] weights and output. */
    bool gated;

    /* Filled in by planning. */
    gemm_tiling_t tiling;
    int32_t num_clusters;
    bool evict_first;                /* the weights, from L2 */
    size_t counters_at, partials_at; /* in the table and the workspace, if k may be cut */
} gemm_job_t;

/* Chooses the tiling that should be fastest, then calls gemm_job_reserve. */
attnd_status_t gemm_job_plan(attnd_plan_t *plan, gemm_job_t *job);

/* Sizes the launch for job->tiling, and adds what it needs to the table and the workspace. */
attnd_status_t gemm_job_reserve(attnd_plan_t *plan, gemm_job_t *job);

/* For tests and measurements: replaces the tiling in a GPU's plan of a grouped GEMM. */
attnd_status_t gemm_force_tiling(attnd_plan_t *plan, const gemm_tiling_t *tiling);

/* seg_indptr may end before m; the rows of y beyond its end are then undefined. */
typedef attnd_status_t gemm_launcher_t(const gemm_job_t *job,
                                       const attnd_grouped_gemm_tensors_t *tensors,
                                       const attnd_launch_t *launch);
gemm_launcher_t gemm_job_launch, gemm_sm90_launch, gemm_portable_launch;

END_C
