#include "api/ops/paged.h"

#include <inttypes.h>

/* Splits the rows among the sequences, as qo_indptr or its default says. */
static attnd_status_t split_rows(call_t *call, int rows, int sequences_slot) {
    int32_t tokens = SIZE(call, TOKENS), count = SIZE(call, SEQUENCES);
    if (count > MAX_BATCH_SIZE)
        return refuse_shape(call, sequences_slot, "use a batch of at most %d", MAX_BATCH_SIZE);
    if (call_has(call, QO_INDPTR))
        return check_split(call, QO_INDPTR, rows);
    if (tokens != count && count != 1)
        return INVALID("%s has %d rows for the %d sequences of %s; say how they are split with "
                       "qo_indptr",
                       slot_name(call, rows), tokens, count, slot_name(call, sequences_slot));
    return default_indices(call, QO_INDPTR, count + 1, count == 1 ? tokens : 1);
}

/* ---- A daemon's cache ---- */

static attnd_status_t check_fits_cache(const call_t *call, int rows, int new_k) {
    const cache_t *cache = call->cache;
    const cache_config_t *config = &cache->config;
    const char *name = cache->named.name;
    if (call->job->access.layer >= config->num_layers)
        return INVALID("layer is %d; use 0 to %" PRId64 " with the cache %s",
                       call->job->access.layer, config->num_layers - 1, name);
    if (config->dtype != call->dtype && config->dtype != ATTND_FP8_E4M3)
        return INVALID("%s is %s; use %s with the cache %s", slot_name(call, rows),
                       attnd_dtype_name(call->dtype), attnd_dtype_name(config->dtype), name);
    if (!config->kind->has_heads)
        return ATTND_OK;
    if (SIZE(call, HEAD_DIM) != config->head_dim)
        return refuse_shape(call, rows, "the cache %s has head_dim %" PRId64, name,
                            config->head_dim);
    if (call_has(call, new_k) && SIZE(call, KV_HEADS) != config->num_kv_heads)
        return refuse_shape(call, new_k, "the cache %s has num_kv_heads %" PRId64, name,
                            config->num_kv_heads);
    return ATTND_OK;
}

static attnd_status_t check_write_inputs(const call_t *call, int new_k) {
    const char *k = slot_name(call, new_k), *v = slot_name(call, new_k + 1);
    bool writes = call_has(call, new_k);
    if (writes != call_has(call, new_k + 1))
        return INVALID("%s is given without %s; give both", writes ? k : v, writes ? v : k);
    if (writes && !call_has(call, START_POS))
        return INVALID("%s and %s need start_pos: the position of each sequence's first new row", k,
                       v);
    for (int slot = START_POS; slot <= EPOCHS && !writes; slot++)
        if (call_has(call, slot))
            return INVALID("%s is for new rows; give %s and %s, or leave it out to only read",
                           slot_name(call, slot), k, v);
    TRY(check_indices(call, START_POS, 0, INT64_MAX));
    TRY(check_indices(call, EPOCHS, 0, KV_MAX_ID));
    return check_indices(call, STEPS, 0, KV_MAX_ID);
}

static attnd_status_t list_entries(call_t *call) {
    job_t *job = call->job;
    const argument_t *args = call->args;
    int32_t count = SIZE(call, SEQUENCES);
    TRY(job_add_sequences(job, call->cache, count, call->arena));
    for (int32_t b = 0; b < count; b++)
        job->access.entries[b] = (kv_entry_t){
            .id = args[SEQ_IDS].wide[b],
            .num_rows = args[QO_INDPTR].indices[b + 1] - args[QO_INDPTR].indices[b],
            .start_pos = call_has(call, START_POS) ? args[START_POS].wide[b] : 0,
            .step = call_has(call, STEPS) ? args[STEPS].wide[b] : -1,
            .epoch = call_has(call, EPOCHS) ? args[EPOCHS].wide[b] : 0,
        };
    return ATTND_OK;
}

attnd_status_t check_cache_access(call_t *call, int rows, int new_k) {
    job_t *job = call->job;
    job->access.layer = (int32_t)call->parameters[LAYER].integer;
    job->access.writes = call_has(call, new_k);
    job->new_rows[PART_K] = new_k;
    job->new_rows[PART_V] = new_k + 1;
    job->new_rows_dtype = call->dtype;
    call->may_merge = true;

    if (!call_has(call, SEQ_IDS))
        return INVALID("a request on a cache needs the input seq_ids");
    TRY(check_write_inputs(call, new_k));
    TRY(check_fits_cache(call, rows, new_k));
    TRY(check_indices(call, SEQ_IDS, 0, KV_MAX_ID));
    TRY(split_rows(call, rows, SEQ_IDS));
    return list_entries(call);
}

static attnd_status_t check_cached(call_t *call, const cache_kind_t *kind,
                                   const parameter_t *causal) {
    const cache_t *cache = call->cache;
    for (int slot = POOL_K; slot < PAGED_SLOTS_END; slot++)
        if (call_has(call, slot))
            return INVALID(
                "%s is for the caller's pages; leave out either it or the parameter cache",
                slot_name(call, slot));
    if (cache->config.kind != kind)
        return INVALID("the cache %s is of kind %s; %s needs one of kind %s", cache->named.name,
                       cache->config.kind->name, call->op->name, kind->name);
    TRY(check_cache_access(call, 0, NEW_K));
    const kv_access_t *access = &call->job->access;
    for (int32_t b = 0; b < access->num_entries && access->writes && !causal->is_given; b++)
        if (access->entries[b].num_rows > 1)
            return INVALID("sequence %" PRId64 " brings %d new rows, so causal must be given; a "
                           "prompt usually wants true",
                           access->entries[b].id, access->entries[b].num_rows);
    return ATTND_OK;
}

/* ---- The caller's pages ---- */

static attnd_status_t check_pool_inputs(const call_t *call) {
    for (int slot = NEW_K; slot < CACHE_SLOTS_END; slot++)
        if (slot != QO_INDPTR && call_has(call, slot))
            return INVALID("%s needs the parameter cache", slot_name(call, slot));
    if (call->parameters[LAYER].is_given)
        return INVALID("layer needs the parameter cache");
    for (int slot = POOL_K; slot < PAGED_SLOTS_END; slot++)
        if (!call_has(call, slot))
            return INVALID(
                "%s is missing; %s needs the parameter cache, or else %s, %s, kv_indptr, "
                "kv_indices and kv_lens",
                slot_name(call, slot), call->op->name, slot_name(call, POOL_K),
                slot_name(call, POOL_V));
    if (!is_power_of_two(SIZE(call, PAGE_SLOTS)) || SIZE(call, PAGE_SLOTS) > 256)
        return refuse_shape(call, POOL_K, "use a page_size that is a power of two from 1 to 256");
    return ATTND_OK;
}

static attnd_status_t check_callers_pages(call_t *call, double pair_flops) {
    TRY(check_pool_inputs(call));
    TRY(split_rows(call, 0, KV_LENS));
    TRY(check_split(call, KV_INDPTR, KV_INDICES));
    TRY(check_indices(call, KV_INDICES, 0, SIZE(call, PAGES) - 1));
    TRY(check_indices(call, KV_LENS, 0, KV_MAX_LENGTH));
    const int32_t *rows = call->args[QO_INDPTR].indices, *pages = call->args[KV_INDPTR].indices;
    for (int32_t b = 0; b < SIZE(call, SEQUENCES); b++) {
        int32_t length = call->args[KV_LENS].indices[b];
        int64_t room = (int64_t)(pages[b + 1] - pages[b]) * SIZE(call, PAGE_SLOTS);
        if (length > room)
            return INVALID(
                "kv_lens[%d] is %d, but the pages that kv_indptr gives that sequence hold "
                "%" PRId64 " tokens",
                b, length, room);
        call->job->flops += pair_flops * job_count_pairs(call->job, rows[b + 1] - rows[b], length);
    }
    call->may_merge =
        call->args[POOL_K].carrier == RESIDENT && call->args[POOL_V].carrier == RESIDENT;
    return ATTND_OK;
}

attnd_status_t check_paged_source(call_t *call, const cache_kind_t *kind, const parameter_t *causal,
                                  double pair_flops) {
    if (!call->cache)
        return check_callers_pages(call, pair_flops);
    call->job->flops_per_pair = pair_flops;
    return check_cached(call, kind, causal);
}

attnd_status_t plan_callers_pages(batch_t *batch) {
    const job_t *first = batch->jobs[0];
    if (first->cache)
        return ATTND_OK;
    attnd_paged_batch_t *paged = &batch->paged;
    batch->num_pages = SIZE(first, PAGES);
    paged->page_size = SIZE(first, PAGE_SLOTS);
    paged->batch_size = batch_total(batch, SEQUENCES);
    TRY(join_indices(batch, QO_INDPTR, AS_INDPTR, &paged->qo_indptr));
    TRY(join_indices(batch, KV_INDPTR, AS_INDPTR, &paged->kv_starts));
    TRY(join_indices(batch, KV_LENS, 0, &paged->kv_lens));
    return join_indices(batch, KV_INDICES, FOR_DEVICE, NULL);
}

void locate_callers_pages(batch_t *batch) {
    if (batch->jobs[0]->cache)
        return;
    batch->pools[PART_K] = (attnd_pool_t){.data = batch->data[POOL_K]};
    batch->pools[PART_V] = (attnd_pool_t){.data = batch->data[POOL_V]};
    batch->kv_indices = batch->data[KV_INDICES];
}
