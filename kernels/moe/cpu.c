/* The mixture-of-experts layer on the CPU: sort the (token, expert) pairs by expert, run two
 * grouped GEMMs with FP32 between them, and sum each token's pairs in order. Tokens go through in
 * chunks, which bounds the workspace. A slice is a share of one chunk's GEMM. */
#include "kernels/gemm/cpu.h"
#include "kernels/device/threads.h"
#include "kernels/gemm/gemm.h"
#include "kernels/moe/moe.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/slices.h"

#include <math.h>
#include <string.h>

enum { CHUNK_BYTES = 32 << 20, GATE_UP = 0, DOWN, NUM_GEMMS };

/* The chunk's size, and where each of chunk_t's arrays lies in the workspace. */
typedef struct {
    int64_t chunk_tokens, shares[NUM_GEMMS];
    size_t indptr, token_of_row, row_of_pair, expert_of_row, quantized_x, gate_up, hidden;
} layout_t;

typedef struct {
    const attnd_moe_problem_t *problem;
    const attnd_moe_tensors_t *tensors;
    int64_t first_token, num_tokens;
    int32_t *indptr;                                     /* each expert's rows */
    int32_t *token_of_row, *row_of_pair, *expert_of_row; /* tokens count from the chunk's first */
    float *quantized_x;                                  /* [tokens, K], if asked for */
    float *gate_up; /* [rows, 2I]; later the experts' results, [rows, K] */
    float *hidden;  /* [rows, I] */
} chunk_t;

static cpu_gemm_t size_gemm(const attnd_moe_problem_t *p, int gemm, int64_t rows) {
    bool is_fp8 = p->weight_format == ATTND_WEIGHTS_FP8_BLOCK;
    return (cpu_gemm_t){
        .problem = {.dtype = is_fp8 ? ATTND_FP8_E4M3 : p->dtype,
                    .out_dtype = ATTND_FP32,
                    .m = (int32_t)rows,
                    .n = gemm == GATE_UP ? 2 * p->intermediate_size : p->hidden_size,
                    .k = gemm == GATE_UP ? p->hidden_size : p->intermediate_size,
                    .num_segments = p->num_experts,
                    .w_scaling = is_fp8 ? ATTND_SCALE_BLOCK : ATTND_SCALE_NONE},
        .x_dtype = gemm == GATE_UP && !p->quantize_activations ? p->dtype : ATTND_FP32,
        .w_scale_dtype = p->scale_dtype,
        .w_is_mxfp4 = p->weight_format == ATTND_WEIGHTS_MXFP4,
    };
}

static void plan_slices(attnd_plan_t *plan, layout_t *layout, int64_t chunks) {
    const attnd_moe_problem_t *p = &plan->problem.moe;
    for (int i = 0; i < NUM_GEMMS; i++) {
        cpu_gemm_t gemm = size_gemm(p, i, layout->chunk_tokens * p->top_k);
        cpu_plan_slices(plan, cpu_gemm_count_tasks(plan->device, &gemm),
                        cpu_gemm_cost(&gemm.problem));
        layout->shares[i] = min64(plan->info.num_slices, INT32_MAX / NUM_GEMMS / chunks);
    }
    int64_t slices = chunks * (layout->shares[GATE_UP] + layout->shares[DOWN]);
    plan->info.num_slices = plan->options.slice_us && slices > NUM_GEMMS ? (int32_t)slices : 1;
}

static attnd_status_t plan_moe(attnd_plan_t *plan) {
    const attnd_moe_problem_t *p = &plan->problem.moe;
    layout_t *layout = PLAN_STATE(plan, layout_t);
    size_t wide = (size_t)max64(2 * (int64_t)p->intermediate_size, p->hidden_size) * sizeof(float);
    size_t narrow = (size_t)p->intermediate_size * sizeof(float);
    int64_t fitting = max64(1, (int64_t)(CHUNK_BYTES / (wide + narrow)) / p->top_k);
    int64_t chunks = max64(1, ceil_div(p->num_tokens, fitting));
    layout->chunk_tokens = ceil_div(p->num_tokens, chunks);
    size_t rows = (size_t)(layout->chunk_tokens * p->top_k);
    size_t quantized = p->quantize_activations * (size_t)(layout->chunk_tokens * p->hidden_size);
    layout->indptr = plan_workspace_add(plan, ((size_t)p->num_experts + 2) * sizeof(int32_t));
    layout->token_of_row = plan_workspace_add(plan, rows * sizeof(int32_t));
    layout->row_of_pair = plan_workspace_add(plan, rows * sizeof(int32_t));
    layout->expert_of_row = plan_workspace_add(plan, rows * sizeof(int32_t));
    layout->quantized_x = plan_workspace_add(plan, quantized * sizeof(float));
    layout->gate_up = plan_workspace_add(plan, rows * wide);
    layout->hidden = plan_workspace_add(plan, rows * narrow);
    plan_slices(plan, layout, chunks);
    return ATTND_OK;
}

/* A counting sort. Expert e's cursor is indptr[e + 1], which so ends up where e's rows end. */
static void route(const chunk_t *chunk) {
    const attnd_moe_problem_t *p = chunk->problem;
    const int32_t *ids = chunk->tensors->topk_ids + chunk->first_token * p->top_k;
    int64_t pairs = chunk->num_tokens * p->top_k;
    memset(chunk->indptr, 0, ((size_t)p->num_experts + 2) * sizeof *chunk->indptr);
    for (int64_t pair = 0; pair < pairs; pair++) {
        int32_t expert = moe_local_expert(p, ids[pair]);
        chunk->indptr[expert + 2] += expert >= 0;
    }
    for (int32_t e = 2; e <= p->num_experts; e++)
        chunk->indptr[e] += chunk->indptr[e - 1];
    for (int64_t pair = 0; pair < pairs; pair++) {
        int32_t expert = moe_local_expert(p, ids[pair]);
        int32_t row = expert < 0 ? -1 : chunk->indptr[expert + 1]++;
        chunk->row_of_pair[pair] = row;
        if (row >= 0) {
            chunk->token_of_row[row] = (int32_t)(pair / p->top_k);
            chunk->expert_of_row[row] = expert;
        }
    }
}

/* Rounds each block of a row to FP8 under its own scale. */
static void quantize_row(float *row, int64_t width) {
    for (int64_t first = 0; first < width; first += GEMM_SCALE_BLOCK) {
        int64_t count = min64(GEMM_SCALE_BLOCK, width - first);
        uint8_t codes[GEMM_SCALE_BLOCK];
        float largest = 0;
        for (int64_t i = first; i < first + count; i++)
            largest = fmaxf(largest, fabsf(row[i]));
        float scale = moe_activation_scale(largest);
        simd_best()->narrow(codes, ATTND_FP8_E4M3, row + first, 1 / scale, count);
        simd_best()->widen(row + first, ATTND_FP8_E4M3, codes, scale, count);
    }
}

static const uint16_t *x_row(const chunk_t *chunk, int64_t token) {
    const uint16_t *x = chunk->tensors->x;
    return x + (chunk->first_token + token) * chunk->problem->hidden_size;
}

static void quantize_token(void *context, int64_t token, void *scratch) {
    (void)scratch;
    const chunk_t *chunk = context;
    int64_t width = chunk->problem->hidden_size;
    float *row = chunk->quantized_x + token * width;
    simd_best()->widen(row, chunk->problem->dtype, x_row(chunk, token), 1, width);
    quantize_row(row, width);
}

/* Adds the expert's bias, if there is one, to a row of a GEMM's result. */
static void add_bias(const chunk_t *chunk, const void *biases, int64_t row, int64_t width) {
    float *values = chunk->gate_up + row * width;
    for (int64_t i = 0; biases && i < width; i++)
        values[i] +=
            dtype_load(chunk->problem->bias_dtype, biases, chunk->expert_of_row[row] * width + i);
}

/* g sigmoid(alpha g) u is swiglu(alpha g, u / alpha). */
static void activate_row(void *context, int64_t row, void *scratch) {
    (void)scratch;
    enum { BLOCK = 16 * SIMD_WIDTH };
    const chunk_t *chunk = context;
    const attnd_moe_problem_t *p = chunk->problem;
    int64_t width = p->intermediate_size, stride = p->gate_interleaved ? 2 : 1;
    add_bias(chunk, chunk->tensors->b_gate_up, row, 2 * width);
    const float *gates = chunk->gate_up + row * 2 * width;
    const float *ups = gates + (p->gate_interleaved ? 1 : width);
    float limit = p->activation_limit, gate[BLOCK] = {0}, up[BLOCK] = {0}, results[BLOCK];
    for (int64_t first = 0; first < width; first += BLOCK) {
        int64_t count = min64(BLOCK, width - first);
        for (int64_t i = 0; i < count; i++) {
            float g = gates[(first + i) * stride], u = ups[(first + i) * stride];
            u = u > limit ? limit : u < -limit ? -limit : u;
            gate[i] = (g > limit ? limit : g) * p->activation_alpha;
            up[i] = (u + p->activation_offset) / p->activation_alpha;
        }
        simd_best()->swiglu(results, gate, up, round_up(count, SIMD_WIDTH));
        memcpy(chunk->hidden + row * width + first, results, (size_t)count * sizeof *results);
    }
    if (p->quantize_activations)
        quantize_row(chunk->hidden + row * width, width);
}

static void sum_token(void *context, int64_t index, void *scratch) {
    const chunk_t *chunk = context;
    const attnd_moe_problem_t *p = chunk->problem;
    const simd_t *simd = simd_best();
    const int32_t *rows = chunk->row_of_pair + index * p->top_k;
    int64_t token = chunk->first_token + index, most = THREAD_SCRATCH_BYTES / sizeof(float);
    for (int64_t j = 0; j < p->top_k; j++)
        if (rows[j] >= 0)
            add_bias(chunk, chunk->tensors->b_down, rows[j], p->hidden_size);
    for (int64_t first = 0; first < p->hidden_size; first += most) {
        int64_t count = min64(most, p->hidden_size - first);
        memset(scratch, 0, (size_t)count * sizeof(float));
        for (int64_t j = 0; j < p->top_k; j++)
            if (rows[j] >= 0)
                simd->blend(scratch, 1, chunk->gate_up + (int64_t)rows[j] * p->hidden_size + first,
                            chunk->tensors->topk_weights[token * p->top_k + j], count);
        simd->narrow((uint16_t *)chunk->tensors->y + token * p->hidden_size + first, p->dtype,
                     scratch, 1, count);
    }
}

static void run_gate_up(const attnd_device_t *device, chunk_t *chunk, int64_t share,
                        int64_t shares) {
    const attnd_moe_problem_t *p = chunk->problem;
    if (share == 0) {
        route(chunk);
        if (p->quantize_activations)
            parallel_for(device, chunk->num_tokens, quantize_token, chunk);
    }
    cpu_gemm_t gemm = size_gemm(p, GATE_UP, chunk->indptr[p->num_experts]);
    gemm.x_rows = chunk->token_of_row;
    gemm.tensors = (attnd_grouped_gemm_tensors_t){
        .x = p->quantize_activations ? (const void *)chunk->quantized_x : x_row(chunk, 0),
        .w = chunk->tensors->w_gate_up,
        .w_scale = chunk->tensors->w_gate_up_scale,
        .seg_indptr = chunk->indptr,
        .y = chunk->gate_up};
    cpu_gemm(device, &gemm, share, shares);
    if (share == shares - 1)
        parallel_for(device, gemm.problem.m, activate_row, chunk);
}

static void run_down(const attnd_device_t *device, chunk_t *chunk, int64_t share, int64_t shares) {
    cpu_gemm_t gemm = size_gemm(chunk->problem, DOWN, chunk->indptr[chunk->problem->num_experts]);
    gemm.tensors = (attnd_grouped_gemm_tensors_t){.x = chunk->hidden,
                                                  .w = chunk->tensors->w_down,
                                                  .w_scale = chunk->tensors->w_down_scale,
                                                  .seg_indptr = chunk->indptr,
                                                  .y = chunk->gate_up};
    cpu_gemm(device, &gemm, share, shares);
    if (share == shares - 1)
        parallel_for(device, chunk->num_tokens, sum_token, chunk);
}

static chunk_t find_chunk(const attnd_plan_t *plan, const void *tensors, char *workspace,
                          int64_t index) {
    const layout_t *layout = PLAN_STATE(plan, const layout_t);
    int64_t first = min64(index * layout->chunk_tokens, plan->problem.moe.num_tokens);
    return (chunk_t){.problem = &plan->problem.moe,
                     .tensors = tensors,
                     .first_token = first,
                     .num_tokens =
                         min64(layout->chunk_tokens, plan->problem.moe.num_tokens - first),
                     .indptr = (int32_t *)(workspace + layout->indptr),
                     .token_of_row = (int32_t *)(workspace + layout->token_of_row),
                     .row_of_pair = (int32_t *)(workspace + layout->row_of_pair),
                     .expert_of_row = (int32_t *)(workspace + layout->expert_of_row),
                     .quantized_x = (float *)(workspace + layout->quantized_x),
                     .gate_up = (float *)(workspace + layout->gate_up),
                     .hidden = (float *)(workspace + layout->hidden)};
}

static attnd_status_t run_moe(const attnd_plan_t *plan, const void *tensors,
                              const attnd_launch_t *launch) {
    const layout_t *layout = PLAN_STATE(plan, const layout_t);
    if (launch->slice == 0 || plan->info.num_slices == 1) {
        for (int64_t i = 0; i * layout->chunk_tokens < plan->problem.moe.num_tokens; i++) {
            chunk_t chunk = find_chunk(plan, tensors, launch->workspace, i);
            run_gate_up(plan->device, &chunk, 0, 1);
            run_down(plan->device, &chunk, 0, 1);
        }
        return ATTND_OK;
    }
    int64_t each = layout->shares[GATE_UP] + layout->shares[DOWN],
            share = (launch->slice - 1) % each;
    chunk_t chunk = find_chunk(plan, tensors, launch->workspace, (launch->slice - 1) / each);
    if (share < layout->shares[GATE_UP])
        run_gate_up(plan->device, &chunk, share, layout->shares[GATE_UP]);
    else
        run_down(plan->device, &chunk, share - layout->shares[GATE_UP], layout->shares[DOWN]);
    return ATTND_OK;
}

const kernel_t moe_cpu = {
    .name = "cpu_moe", .family = FAMILY_CPU, .plan = plan_moe, .run = run_moe};
