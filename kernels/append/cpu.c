/* kv_append on the CPU. A task is a run of tokens. */
#include "kernels/append/append.h"
#include "kernels/device/threads.h"
#include "kernels/simd/simd.h"

#include <string.h>

enum { TASK_TOKENS = 64 };

static void append_rows(const attnd_kv_append_t *a, int64_t token, const attnd_rows_t *rows,
                        const attnd_pool_t *pool, int dim, float scale, float *scratch) {
    int64_t slot = a->slots[token];
    int64_t to = slot / a->page_size * pool->page_stride + slot % a->page_size * pool->token_stride;
    const uint16_t *from = (const uint16_t *)rows->data + token * rows->token_stride;
    const simd_t *simd = simd_best();
    for (int h = 0; h < a->num_heads; h++, to += pool->head_stride, from += rows->head_stride) {
        if (a->kv_dtype == a->dtype) {
            memcpy((uint16_t *)pool->data + to, from, (size_t)dim * sizeof *from);
            continue;
        }
        simd->widen(scratch, a->dtype, from, 1, dim);
        for (int i = 0; i < dim; i++)
            scratch[i] /= scale; /* a product with 1 / scale would round some ties the other way */
        simd->narrow((uint8_t *)pool->data + to, a->kv_dtype, scratch, 1, dim);
    }
}

static void append_task(void *context, int64_t task, void *scratch) {
    const attnd_kv_append_t *a = context;
    int64_t end = min64((task + 1) * TASK_TOKENS, a->num_tokens);
    for (int64_t token = task * TASK_TOKENS; token < end; token++) {
        if (a->slots[token] < 0)
            continue;
        append_rows(a, token, &a->k, &a->k_pool, a->k_dim, a->k_scale, scratch);
        if (a->v_dim)
            append_rows(a, token, &a->v, &a->v_pool, a->v_dim, a->v_scale, scratch);
    }
}

attnd_status_t append_cpu(const attnd_device_t *device, const attnd_kv_append_t *append) {
    parallel_for(device, ceil_div(append->num_tokens, TASK_TOKENS), append_task, (void *)append);
    return ATTND_OK;
}
