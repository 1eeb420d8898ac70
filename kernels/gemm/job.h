/* The launch of a grouped GEMM on the GPU. */
#pragma once

#include "kernels/gemm/cost.h"

BEGIN_C

typedef struct {
    family_t family;
    attnd_grouped_gemm_problem_t problem;

    /* Filled in by planning. */
    gemm_tiling_t tiling;
    int32_t num_clusters, num_slices;
    bool evict_first;                /* the weights, from L2 */
    size_t counters_at, partials_at; /* in the table and the workspace, if k may be cut */
} gemm_job_t;

/* Chooses the tiling that should be fastest, then calls gemm_job_reserve. */
attnd_status_t gemm_job_plan(attnd_plan_t *plan, gemm_job_t *job);

/* Sizes the launch for job->tiling, and adds what it needs to the table and the workspace. */
attnd_status_t gemm_job_reserve(attnd_plan_t *plan, gemm_job_t *job);

/* For tests and measurements: replaces the tiling in a GPU's plan of a grouped GEMM. */
attnd_status_t gemm_force_tiling(attnd_plan_t *plan, const gemm_tiling_t *tiling);

typedef attnd_status_t gemm_launcher_t(const gemm_job_t *job,
                                       const attnd_grouped_gemm_tensors_t *tensors,
                                       const attnd_launch_t *launch);
gemm_launcher_t gemm_sm90_launch, gemm_portable_launch;

END_C
