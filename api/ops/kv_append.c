/* kv_append: new rows into a cache. The scheduler writes any op's new rows, so this one has only to
 * report the lengths. */
#include "api/ops/paged.h"

#include <string.h>

enum { CKV, KPE, LENGTHS = CACHE_SLOTS_END };

static attnd_status_t check(call_t *call) {
    const cache_t *cache = call->cache;
    if (cache->config.kind == CACHE_DELTA)
        return INVALID("the cache %s is of kind delta, which only gated_delta writes",
                       cache->named.name);
    int rows = cache->parts[PART_K].type.has_heads ? NEW_K : CKV;
    bool has_two = cache->num_parts > 1;
    for (int slot = CKV; slot <= NEW_V; slot++)
        if (call_has(call, slot)
                ? slot != rows && (slot != rows + 1 || cache->config.kind == CACHE_INDEX)
                : slot == rows || (slot == rows + 1 && has_two))
            return INVALID("the input %s is %s; the cache %s takes %s%s%s", slot_name(call, slot),
                           call_has(call, slot) ? "out of place" : "missing", cache->named.name,
                           slot_name(call, rows), has_two ? " and " : "",
                           has_two ? slot_name(call, rows + 1) : "");
    *(attnd_dtype_t *)call->settings = call->dtype;
    call->job->access.window = 1; /* it reads no earlier rows */
    return check_cache_access(call, rows, rows);
}

static attnd_status_t plan(batch_t *batch) {
    size_t bytes = (size_t)batch->paged.batch_size * sizeof(int32_t);
    void *lengths = batch_stage(batch, LENGTHS, bytes);
    if (!lengths)
        return ATTND_OUT_OF_MEMORY;
    memcpy(lengths, batch->paged.kv_lens, bytes);
    batch->kernel = device_is_gpu(batch->device) ? "portable_kv_append" : "cpu_kv_append";
    return ATTND_OK;
}

/* clang-format off */
const op_t op_kv_append = {
    .name = "kv_append",
    .tensors = {
        [CKV] = {"ckv", DT_HALF, {TOKENS, LATENT_DIM}, MAIN_TYPE | OPTIONAL},
        [KPE] = {"kpe", DT_HALF, {TOKENS, ROPE_DIM}, MAIN_TYPE | OPTIONAL},
        [NEW_K] = {"k", DT_HALF, {TOKENS, KV_HEADS, HEAD_DIM}, MAIN_TYPE | OPTIONAL},
        [NEW_V] = {"v", DT_HALF, {TOKENS, KV_HEADS, VALUE_DIM}, MAIN_TYPE | OPTIONAL},
        CACHE_INPUTS(0),
        [LENGTHS] = {"kv_lens", DT(INT32), {SEQUENCES}, OUTPUT},
    },
    .parameters = {CACHE_PARAMETERS(true)},
    .settings_bytes = sizeof(attnd_dtype_t),
    .check = check,
    .runner = {.plan = plan},
};
/* clang-format on */
