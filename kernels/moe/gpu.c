/* The layer on a GPU: dispatch, the gated GEMM, the down GEMM and the weighted sum. The experts'
 * loads stay on the device, where the GEMMs read them as segments. */
#include "kernels/moe/moe.h"

#include "kernels/gemm/job.h"
#include "kernels/moe/routing.h"

#if ATTND_HAVE_CUDA

typedef struct {
    gemm_job_t gate_up, down;
    size_t expert_indptr_at, row_of_slot_at, rows_at, activations_at; /* in the workspace */
} layer_t;

static gemm_job_t expert_job(const attnd_plan_t *plan, int32_t n, int32_t k, bool gated) {
    const attnd_moe_problem_t *moe = &plan->problem.moe;
    return (gemm_job_t){.family = plan->device->family,
                        .problem = {.dtype = moe->dtype,
                                    .out_dtype = moe->dtype,
                                    .m = moe->num_tokens * moe->top_k,
                                    .n = n,
                                    .k = k,
                                    .num_segments = moe->num_experts,
                                    .num_weights = moe->num_experts},
                        .gated = gated};
}

static attnd_status_t plan_layer(attnd_plan_t *plan) {
    const attnd_moe_problem_t *moe = &plan->problem.moe;
    layer_t *layer = PLAN_STATE(plan, layer_t);
    size_t slots = (size_t)moe->num_tokens * (size_t)moe->top_k;
    layer->expert_indptr_at =
        plan_workspace_add(plan, ((size_t)moe->num_experts + 1) * sizeof(int32_t));
    layer->row_of_slot_at = plan_workspace_add(plan, slots * sizeof(int32_t));
    layer->rows_at = plan_workspace_add(plan, slots * (size_t)moe->hidden_size * sizeof(uint16_t));
    layer->activations_at =
        plan_workspace_add(plan, slots * (size_t)moe->intermediate_size * sizeof(uint16_t));
    layer->gate_up = expert_job(plan, 2 * moe->intermediate_size, moe->hidden_size, true);
    layer->down = expert_job(plan, moe->hidden_size, moe->intermediate_size, false);
    TRY(gemm_job_plan(plan, &layer->gate_up));
    return gemm_job_plan(plan, &layer->down);
}

static attnd_status_t run_layer(const attnd_plan_t *plan, const void *tensors,
                                const attnd_launch_t *launch) {
    const layer_t *layer = PLAN_STATE(plan, const layer_t);
    char *workspace = launch->workspace;
    moe_routing_t routing = {
        .problem = plan->problem.moe,
        .tensors = *(const attnd_moe_tensors_t *)tensors,
        .expert_indptr = (int32_t *)(workspace + layer->expert_indptr_at),
        .row_of_slot = (int32_t *)(workspace + layer->row_of_slot_at),
        .rows = workspace + layer->rows_at,
        .overlaps = plan->device->compute_capability >= 90,
    };
    attnd_grouped_gemm_tensors_t gate_up = {.x = routing.rows,
                                            .w = routing.tensors.w_gate_up,
                                            .seg_indptr = routing.expert_indptr,
                                            .y = workspace + layer->activations_at};
    attnd_grouped_gemm_tensors_t down = {.x = gate_up.y,
                                         .w = routing.tensors.w_down,
                                         .seg_indptr = routing.expert_indptr,
                                         .y = routing.rows};
    attnd_launch_t unprofiled = {launch->stream, launch->table, .workspace = workspace};
    TRY(moe_dispatch(&routing, launch->stream));
    TRY(gemm_job_launch(&layer->gate_up, &gate_up, &unprofiled));
    TRY(gemm_job_launch(&layer->down, &down, &unprofiled));
    return moe_combine(&routing, launch->stream);
}

const kernel_t moe_sm90 = {"sm90_moe", FAMILY_SM90, NULL, plan_layer, run_layer};
const kernel_t moe_portable = {"portable_moe", FAMILY_PORTABLE, NULL, plan_layer, run_layer};

#endif
