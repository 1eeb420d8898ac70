/* The mixture-of-experts layer on the CPU: sort the (token, expert) pairs by expert, run two
 * grouped GEMMs with FP32 between them, and sum each token's pairs in order. Tokens go through in
 * chunks, which bounds the workspace; a chunk is also a slice. */
#include "kernels/gemm/cpu.h"
#include "kernels/device/threads.h"
#include "kernels/moe/moe.h"
#include "kernels/simd/simd.h"

#include <string.h>

enum { CHUNK_BYTES = 32 << 20 };

/* The chunk's size, and where each of chunk_t's arrays lies in the workspace. */
typedef struct {
    int64_t chunk_tokens;
    size_t indptr, token_of_row, row_of_pair, gate_up, hidden;
} layout_t;

typedef struct {
    const attnd_moe_problem_t *problem;
    const attnd_moe_tensors_t *tensors;
    int64_t first_token, num_tokens;
    int32_t *indptr; /* each expert's rows */
    int32_t *token_of_row, *row_of_pair;
    float *gate_up; /* [rows, 2I]; later the experts' results, [rows, K] */
    float *hidden;  /* [rows, I] */
} chunk_t;

static attnd_status_t plan_moe(attnd_plan_t *plan) {
    const attnd_moe_problem_t *p = &plan->problem.moe;
    layout_t *layout = PLAN_STATE(plan, layout_t);
    size_t wide = (size_t)max64(2 * (int64_t)p->intermediate_size, p->hidden_size) * sizeof(float);
    size_t narrow = (size_t)p->intermediate_size * sizeof(float);
    int64_t fitting = max64(1, (int64_t)(CHUNK_BYTES / (wide + narrow)) / p->top_k);
    int64_t chunks = max64(1, ceil_div(p->num_tokens, fitting));
    layout->chunk_tokens = ceil_div(p->num_tokens, chunks);
    size_t rows = (size_t)(layout->chunk_tokens * p->top_k);
    layout->indptr = plan_workspace_add(plan, ((size_t)p->num_experts + 2) * sizeof(int32_t));
    layout->token_of_row = plan_workspace_add(plan, rows * sizeof(int32_t));
    layout->row_of_pair = plan_workspace_add(plan, rows * sizeof(int32_t));
    layout->gate_up = plan_workspace_add(plan, rows * wide);
    layout->hidden = plan_workspace_add(plan, rows * narrow);
    if (plan->options.slice_us)
        plan->info.num_slices = (int32_t)chunks;
    return ATTND_OK;
}

/* A counting sort. Expert e's cursor is indptr[e + 1], which so ends up where e's rows end. */
static void route(const chunk_t *chunk) {
    const attnd_moe_problem_t *p = chunk->problem;
    const int32_t *ids = chunk->tensors->topk_ids + chunk->first_token * p->top_k;
    int64_t pairs = chunk->num_tokens * p->top_k;
    memset(chunk->indptr, 0, ((size_t)p->num_experts + 2) * sizeof *chunk->indptr);
    for (int64_t pair = 0; pair < pairs; pair++)
        if (ids[pair] >= 0)
            chunk->indptr[ids[pair] + 2]++;
    for (int32_t e = 2; e <= p->num_experts; e++)
        chunk->indptr[e] += chunk->indptr[e - 1];
    for (int64_t pair = 0; pair < pairs; pair++) {
        int32_t row = ids[pair] < 0 ? -1 : chunk->indptr[ids[pair] + 1]++;
        chunk->row_of_pair[pair] = row;
        if (row >= 0)
            chunk->token_of_row[row] = (int32_t)(chunk->first_token + pair / p->top_k);
    }
}

static void activate_row(void *context, int64_t row, void *scratch) {
    (void)scratch;
    const chunk_t *chunk = context;
    int64_t width = chunk->problem->intermediate_size;
    const float *gate = chunk->gate_up + row * 2 * width;
    simd_best()->swiglu(chunk->hidden + row * width, gate, gate + width, width);
}

static void sum_token(void *context, int64_t index, void *scratch) {
    const chunk_t *chunk = context;
    const attnd_moe_problem_t *p = chunk->problem;
    const simd_t *simd = simd_best();
    int64_t token = chunk->first_token + index, most = THREAD_SCRATCH_BYTES / sizeof(float);
    for (int64_t first = 0; first < p->hidden_size; first += most) {
        int64_t count = min64(most, p->hidden_size - first);
        memset(scratch, 0, (size_t)count * sizeof(float));
        for (int64_t j = 0; j < p->top_k; j++) {
            int64_t row = chunk->row_of_pair[index * p->top_k + j];
            if (row >= 0)
                simd->blend(scratch, 1, chunk->gate_up + row * p->hidden_size + first,
                            chunk->tensors->topk_weights[token * p->top_k + j], count);
        }
        simd->narrow((uint16_t *)chunk->tensors->y + token * p->hidden_size + first, p->dtype,
                     scratch, 1, count);
    }
}

static void run_chunk(const attnd_device_t *device, chunk_t *chunk) {
    const attnd_moe_problem_t *p = chunk->problem;
    route(chunk);
    cpu_gemm_t up = {
        .problem = {.dtype = p->dtype,
                    .out_dtype = ATTND_FP32,
                    .m = chunk->indptr[p->num_experts],
                    .n = 2 * p->intermediate_size,
                    .k = p->hidden_size,
                    .num_segments = p->num_experts},
        .tensors = {.x = chunk->tensors->x,
                    .w = chunk->tensors->w_gate_up,
                    .seg_indptr = chunk->indptr,
                    .y = chunk->gate_up},
        .x_dtype = p->dtype,
        .x_rows = chunk->token_of_row,
    };
    cpu_gemm(device, &up);
    parallel_for(device, up.problem.m, activate_row, chunk);

    cpu_gemm_t down = {.problem = up.problem, .tensors = up.tensors, .x_dtype = ATTND_FP32};
    down.problem.n = p->hidden_size;
    down.problem.k = p->intermediate_size;
    down.tensors.x = chunk->hidden;
    down.tensors.w = chunk->tensors->w_down;
    cpu_gemm(device, &down);
    parallel_for(device, chunk->num_tokens, sum_token, chunk);
}

static attnd_status_t run_moe(const attnd_plan_t *plan, const void *tensors,
                              const attnd_launch_t *launch) {
    const layout_t *layout = PLAN_STATE(plan, const layout_t);
    char *workspace = launch->workspace;
    chunk_t chunk = {.problem = &plan->problem.moe,
                     .tensors = tensors,
                     .indptr = (int32_t *)(workspace + layout->indptr),
                     .token_of_row = (int32_t *)(workspace + layout->token_of_row),
                     .row_of_pair = (int32_t *)(workspace + layout->row_of_pair),
                     .gate_up = (float *)(workspace + layout->gate_up),
                     .hidden = (float *)(workspace + layout->hidden)};
    int64_t end = chunk.problem->num_tokens;
    if (launch->slice && plan->info.num_slices > 1) {
        chunk.first_token = (launch->slice - 1) * layout->chunk_tokens;
        end = min64(end, chunk.first_token + layout->chunk_tokens);
    }
    for (; chunk.first_token < end; chunk.first_token += layout->chunk_tokens) {
        chunk.num_tokens = min64(layout->chunk_tokens, end - chunk.first_token);
        run_chunk(plan->device, &chunk);
    }
    return ATTND_OK;
}

const kernel_t moe_cpu = {
    .name = "cpu_moe", .family = FAMILY_CPU, .plan = plan_moe, .run = run_moe};
