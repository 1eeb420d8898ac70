#include "api/ops/paged.h"

#include <inttypes.h>

attnd_status_t split_rows(call_t *call, int rows, int sequences_slot) {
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
    const char *name = cache->named.name;
    bool has_heads = cache->parts[PART_K].type.has_heads;
    int32_t k_dim = cache->parts[PART_K].type.dim, v_dim = cache->parts[PART_V].type.dim;
    if (SIZE(call, has_heads ? HEAD_DIM : LATENT_DIM) != k_dim)
        return refuse_shape(call, rows, "the cache %s has %s %d", name,
                            has_heads ? "head_dim" : "latent_dim", k_dim);
    if (call_has(call, new_k + 1) && SIZE(call, has_heads ? VALUE_DIM : ROPE_DIM) != v_dim)
        return refuse_shape(call, new_k + 1, "the cache %s has %s %d", name,
                            has_heads ? "head_dim_v" : "rope_dim", v_dim);
    int32_t heads = cache->parts[PART_K].type.heads;
    if (has_heads && call_has(call, new_k) && SIZE(call, KV_HEADS) != heads)
        return refuse_shape(call, new_k, "the cache %s has num_kv_heads %d", name, heads);
    return ATTND_OK;
}

static attnd_status_t check_write_inputs(const call_t *call, int new_k) {
    const char *k = slot_name(call, new_k), *v = slot_name(call, new_k + 1);
    bool writes = call_has(call, new_k);
    if (call_has(call, new_k + 1) ? !writes : writes && call->cache->num_parts > 1)
        return INVALID("%s is given without %s; give both", writes ? k : v, writes ? v : k);
    bool has_two = call->cache->num_parts > 1;
    const char *joint = has_two ? " and " : "", *second = has_two ? v : "";
    if (writes && !call_has(call, START_POS))
        return INVALID("%s%s%s need%s start_pos: the position of each sequence's first new row", k,
                       joint, second, has_two ? "" : "s");
    for (int slot = START_POS; slot <= EPOCHS && !writes; slot++)
        if (call_has(call, slot))
            return INVALID("%s is for new rows; give %s%s%s, or leave it out to only read",
                           slot_name(call, slot), k, joint, second);
    return ATTND_OK;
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

attnd_status_t check_cache_kind(const call_t *call, const cache_kind_t *kind) {
    const cache_t *cache = call->cache;
    if (cache->config.kind == kind)
        return ATTND_OK;
    return INVALID("the cache %s is of kind %s; %s needs one of kind %s", cache->named.name,
                   cache->config.kind->name, call->op->name, kind->name);
}

attnd_status_t check_cache_sequences(call_t *call, int rows) {
    const cache_config_t *config = &call->cache->config;
    const char *name = call->cache->named.name;
    int32_t layer = call->job->access.layer = (int32_t)call->parameters[LAYER].integer;
    if (!call_has(call, SEQ_IDS))
        return INVALID("a request on a cache needs the input seq_ids");
    if (layer >= config->num_layers)
        return INVALID("layer is %d; use 0 to %" PRId64 " with the cache %s", layer,
                       config->num_layers - 1, name);
    if (config->dtype != call->dtype && config->dtype != ATTND_FP8_E4M3)
        return INVALID("%s is %s; use %s with the cache %s", slot_name(call, rows),
                       attnd_dtype_name(call->dtype), attnd_dtype_name(config->dtype), name);
    TRY(check_indices(call, START_POS, 0, INT64_MAX));
    TRY(check_indices(call, EPOCHS, 0, KV_MAX_ID));
    TRY(check_indices(call, STEPS, 0, KV_MAX_ID));
    TRY(check_indices(call, SEQ_IDS, 0, KV_MAX_ID));
    TRY(split_rows(call, rows, SEQ_IDS));
    return list_entries(call);
}

attnd_status_t check_cache_access(call_t *call, int rows, int new_k) {
    job_t *job = call->job;
    job->access.writes = call_has(call, new_k);
    job->new_rows[PART_K] = new_k;
    job->new_rows[PART_V] = new_k + 1;
    job->new_rows_dtype = call->dtype;
    call->may_merge = true;
    TRY(check_cache_sequences(call, rows));
    TRY(check_write_inputs(call, new_k));
    return check_fits_cache(call, rows, new_k);
}

static attnd_status_t check_cached(call_t *call, const cache_kind_t *kind,
                                   const parameter_t *causal) {
    for (int slot = POOL_K; slot < PAGED_SLOTS_END; slot++)
        if (call_has(call, slot))
            return INVALID(
                "%s is for the caller's pages; leave out either it or the parameter cache",
                slot_name(call, slot));
    TRY(check_cache_kind(call, kind));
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

attnd_status_t check_no_cache_inputs(const call_t *call, int first_slot) {
    for (int slot = first_slot; slot < CACHE_SLOTS_END; slot++)
        if (slot != QO_INDPTR && call_has(call, slot))
            return INVALID("%s needs the parameter cache", slot_name(call, slot));
    if (call->parameters[LAYER].is_given)
        return INVALID("layer needs the parameter cache");
    return ATTND_OK;
}

static attnd_status_t check_pool_inputs(const call_t *call, const cache_kind_t *kind) {
    TRY(check_no_cache_inputs(call, NEW_K));
    bool has_one_pool = kind == CACHE_INDEX || (kind == CACHE_MLA && SIZE(call, ROPE_DIM) == 0);
    for (int slot = POOL_K; slot < PAGED_SLOTS_END; slot++)
        if (!call_has(call, slot) && !(slot == POOL_V && has_one_pool))
            return INVALID(
                "%s is missing; %s needs the parameter cache, or else %s%s%s, kv_indptr, "
                "kv_indices and kv_lens",
                slot_name(call, slot), call->op->name, slot_name(call, POOL_K),
                has_one_pool ? "" : ", ", has_one_pool ? "" : slot_name(call, POOL_V));
    if (SIZE(call, PAGE_SLOTS) < 1 || SIZE(call, PAGE_SLOTS) > ATTND_MAX_PAGE_SIZE)
        return refuse_shape(call, POOL_K, "use a page_size from 1 to %d", ATTND_MAX_PAGE_SIZE);
    return ATTND_OK;
}

/* Checks the entries of kv_indices that sequence b reads. The others may hold anything, and become
 * 0, so that no unchecked number reaches the device. */
static attnd_status_t check_page_list(call_t *call, int32_t b) {
    const int32_t *rows = call->args[QO_INDPTR].indices, *starts = call->args[KV_INDPTR].indices;
    int64_t length = call->args[KV_LENS].indices[b], page_size = SIZE(call, PAGE_SLOTS);
    int64_t count = starts[b + 1] - starts[b], num_rows = rows[b + 1] - rows[b];
    if (length > count * page_size)
        return INVALID("kv_lens[%d] is %" PRId64 ", but the pages that kv_indptr gives that "
                       "sequence hold %" PRId64 " tokens",
                       b, length, count * page_size);
    int64_t window = call->job->access.window, end = num_rows ? ceil_div(length, page_size) : 0;
    int64_t begin = window ? max64(0, length - num_rows - window + 1) / page_size : 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t *page = &call->args[KV_INDICES].indices[starts[b] + i];
        if (i < begin || i >= end)
            *page = 0;
        else if (*page < 0 || *page >= SIZE(call, PAGES))
            return INVALID("kv_indices[%" PRId64 "] is %d; use 0 to %d", starts[b] + i, *page,
                           SIZE(call, PAGES) - 1);
    }
    return ATTND_OK;
}

static attnd_status_t check_callers_pages(call_t *call, const cache_kind_t *kind) {
    TRY(check_pool_inputs(call, kind));
    TRY(split_rows(call, 0, KV_LENS));
    TRY(check_split(call, KV_INDPTR, KV_INDICES));
    TRY(check_indices(call, KV_LENS, 0, KV_MAX_LENGTH));
    for (int32_t b = 0; b < SIZE(call, SEQUENCES); b++)
        TRY(check_page_list(call, b));
    call->may_merge = call->args[POOL_K].carrier == RESIDENT &&
                      (call->args[POOL_V].carrier == RESIDENT || !call_has(call, POOL_V));
    return ATTND_OK;
}

/* ---- Either source ---- */

attnd_status_t check_paged_source(call_t *call, const cache_kind_t *kind,
                                  const parameter_t *causal) {
    return call->cache ? check_cached(call, kind, causal) : check_callers_pages(call, kind);
}

void count_paged_work(call_t *call, double pair_flops) {
    const int32_t *rows = call->args[QO_INDPTR].indices, *lengths = call->args[KV_LENS].indices;
    if (call->cache)
        call->job->flops_per_pair = pair_flops;
    for (int32_t b = 0; !call->cache && b < SIZE(call, SEQUENCES); b++)
        call->job->flops +=
            pair_flops * job_count_pairs(call->job, rows[b + 1] - rows[b], lengths[b]);
}

attnd_status_t read_pool_type(const call_t *call, attnd_dtype_t *dtype) {
    *dtype = call->cache ? call->cache->config.dtype : call->args[POOL_K].type.dtype;
    if (call_has(call, POOL_V) && call->args[POOL_V].type.dtype != *dtype)
        return INVALID("%s is %s; use %s, as %s does", slot_name(call, POOL_V),
                       attnd_dtype_name(call->args[POOL_V].type.dtype), attnd_dtype_name(*dtype),
                       slot_name(call, POOL_K));
    if (*dtype != call->dtype && *dtype != ATTND_FP8_E4M3)
        return INVALID("%s is %s; use FP8_E4M3, or %s as %s does", slot_name(call, POOL_K),
                       attnd_dtype_name(*dtype), attnd_dtype_name(call->dtype), slot_name(call, 0));
    return ATTND_OK;
}

attnd_status_t read_pool_scale(const call_t *call, int parameter, float *scale) {
    const char *name = call->op->parameters[parameter].name;
    attnd_dtype_t dtype = call->args[POOL_K].type.dtype;
    *scale = call->parameters[parameter].real;
    if (!call->parameters[parameter].is_given)
        return ATTND_OK;
    if (call->cache)
        return INVALID("%s is a parameter only with the caller's pools; a cache has its own", name);
    if (dtype != ATTND_FP8_E4M3)
        return INVALID("%s is given, but %s is %s; only FP8_E4M3 pools are scaled", name,
                       slot_name(call, POOL_K), attnd_dtype_name(dtype));
    return ATTND_OK;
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
