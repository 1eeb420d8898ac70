/* The GPU families' rows of the grouped GEMM: one job, planned and launched. */
#include "kernels/gemm/job.h"

#include "core/dtype.h"
#include "kernels/device/l2.h"

attnd_status_t gemm_job_reserve(attnd_plan_t *plan, gemm_job_t *job) {
    const attnd_grouped_gemm_problem_t *problem = &job->problem;
    const gemm_tiling_t *tiling = &job->tiling;
    const gemm_shape_t *shape = &tiling->shape;
    /* However the segments turn out, only the last strip of each is short. */
    int64_t most_strips =
        min64(problem->m, problem->num_segments + (problem->m - 1) / shape->tokens);
    int64_t most_items =
        most_strips * gemm_columns(problem, shape) * tiling->token_splits * tiling->k_splits;
    job->num_clusters =
        (int32_t)min64(most_items, gemm_resident_clusters(plan->device, job->family, shape));
    double weights = (double)min64(min64(problem->num_segments, problem->num_weights), problem->m);
    double weight_bytes = weights * problem->n * problem->k * (double)dtype_size(problem->dtype);
    /* With few rows the mark also keeps x and y in L2, and so pays for longer. */
    bool has_few_rows = problem->m <= 128L * problem->num_segments;
    job->evict_first = has_few_rows ? weight_bytes <= 5.25 * (double)plan->device->l2_bytes
                                    : l2_evicts_stream_first(plan->device, weight_bytes);
    double outputs = (double)problem->m * problem->n;
    double us = gemm_rough_us(plan->device, outputs * problem->k, weight_bytes + 2 * outputs);
    plan->info.num_slices = job->num_slices =
        gemm_count_slices(plan, us, most_items / max64(job->num_clusters, 1));
    if (tiling->k_splits == 1)
        return ATTND_OK;
    size_t parts = (size_t)job->num_clusters * (size_t)(shape->cluster_size * gemm_groups(shape));
    size_t part_bytes = (size_t)shape->tokens * GEMM_GROUP_ROWS * sizeof(float);
    /* Nearly every cluster may have a head and a tail. */
    job->partials_at = plan_workspace_add(plan, 2 * parts * part_bytes);
    return plan_table_add(plan, parts * sizeof(uint32_t), &job->counters_at);
}

attnd_status_t gemm_job_plan(attnd_plan_t *plan, gemm_job_t *job) {
    job->tiling = gemm_choose_tiling(plan->device, job->family, &job->problem);
    return gemm_job_reserve(plan, job);
}

attnd_status_t gemm_force_tiling(attnd_plan_t *plan, const gemm_tiling_t *tiling) {
    gemm_job_t *job = PLAN_STATE(plan, gemm_job_t);
    if (tiling->k_splits > 1 && gemm_has_third_panel(&tiling->shape))
        return INVALID("%s cannot be cut along k", tiling->shape.name);
    job->tiling = *tiling;
    plan->info.table_bytes = plan->info.workspace_bytes = 0;
    TRY(gemm_job_reserve(plan, job));
    plan->info.table = plan->table.data;
    return ATTND_OK;
}

#if ATTND_HAVE_CUDA

static attnd_status_t plan_gemm(attnd_plan_t *plan) {
    gemm_job_t *job = PLAN_STATE(plan, gemm_job_t);
    job->family = plan->device->family;
    job->problem = plan->problem.gemm;
    TRY(gemm_job_plan(plan, job));
    plan->info.kernel = job->tiling.shape.name;
    return ATTND_OK;
}

static attnd_status_t run_gemm(const attnd_plan_t *plan, const void *tensors,
                               const attnd_launch_t *launch) {
    const gemm_job_t *job = PLAN_STATE(plan, const gemm_job_t);
#if ATTND_HAVE_SM90
    if (job->family == FAMILY_SM90)
        return gemm_sm90_launch(job, tensors, launch);
#endif
    return gemm_portable_launch(job, tensors, launch);
}

const kernel_t gemm_sm90 = {"sm90_gemm", FAMILY_SM90, NULL, plan_gemm, run_gemm};
const kernel_t gemm_portable = {"portable_gemm", FAMILY_PORTABLE, NULL, plan_gemm, run_gemm};

#endif
