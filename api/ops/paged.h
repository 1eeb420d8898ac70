/* Where paged KV comes from, for mla, mla_index, paged_attention and kv_append: a daemon's cache,
 * or the caller's pages. These ops, and gated_delta, number the tensors and parameters that they
 * share alike. */
#pragma once

#include "api/ops/indices.h"

/* Slots 0 and 1 are the op's own, and so is every slot after those that it uses. */
enum { NEW_K = 2, NEW_V, QO_INDPTR, SEQ_IDS, START_POS, STEPS, EPOCHS, CACHE_SLOTS_END };
enum { POOL_K = CACHE_SLOTS_END, POOL_V, KV_INDPTR, KV_INDICES, KV_LENS, PAGED_SLOTS_END };
enum { CACHE, LAYER, CACHE_PARAMETERS_END };

#define DT_POOL (DT_HALF | DT(FP8_E4M3))

/* clang-format off */
#define CACHE_INPUTS(need)                                                                         \
    [QO_INDPTR] = {"qo_indptr", DT_INDEX, {ANY}, INDICES | OPTIONAL},                              \
    [SEQ_IDS] = {"seq_ids", DT_INDEX, {SEQUENCES}, INDICES | WIDE | (need)},                       \
    [START_POS] = {"start_pos", DT_INDEX, {SEQUENCES}, INDICES | WIDE | (need)},                   \
    [STEPS] = {"steps", DT_INDEX, {SEQUENCES}, INDICES | WIDE | OPTIONAL},                         \
    [EPOCHS] = {"epochs", DT_INDEX, {SEQUENCES}, INDICES | WIDE | OPTIONAL}

#define PAGE_TABLE_INPUTS                                                                          \
    [KV_INDPTR] = {"kv_indptr", DT_INDEX, {ANY}, INDICES | OPTIONAL},                              \
    [KV_INDICES] = {"kv_indices", DT_INDEX, {ANY}, INDICES | OPTIONAL},                            \
    [KV_LENS] = {"kv_lens", DT_INDEX, {SEQUENCES}, INDICES | OPTIONAL}

#define CACHE_PARAMETERS(required)                                                                 \
    [CACHE] = {"cache", IS_CACHE, .is_required = (required)},                                       \
    [LAYER] = {"layer", IS_INTEGER, .low = 0, .high = KV_MAX_LAYERS - 1}
/* clang-format on */

/* ---- In `check` ---- */

/* Splits the rows of slot `rows` among the sequences, as qo_indptr or its default says. */
attnd_status_t split_rows(call_t *call, int rows, int sequences_slot);

/* For a call without a cache: refuses `layer`, and the inputs for one from `first_slot` on. */
attnd_status_t check_no_cache_inputs(const call_t *call, int first_slot);

attnd_status_t check_cache_kind(const call_t *call, const cache_kind_t *kind);

/* Checks the layer, type and sequences of a call on any cache, and lists them in the job's access.
 * Slot `rows` has a row for each token. */
attnd_status_t check_cache_sequences(call_t *call, int rows);

/* The same for a KV cache, with any new rows, which are in `new_k` and the slot after it. */
attnd_status_t check_cache_access(call_t *call, int rows, int new_k);

/* Checks either source for the queries in slot 0, and whether the call may merge. The job's window
 * must be set. The functions below follow it. */
attnd_status_t check_paged_source(call_t *call, const cache_kind_t *kind,
                                  const parameter_t *causal);

/* Sets the job's cost from the work for one query token and one KV token. */
void count_paged_work(call_t *call, double pair_flops);

/* The type of the cache or of the caller's pools. */
attnd_status_t read_pool_type(const call_t *call, attnd_dtype_t *dtype);

/* A parameter that scales the caller's FP8 pools; 0 if it is not given. */
attnd_status_t read_pool_scale(const call_t *call, int parameter, float *scale);

/* ---- On a worker. These describe the caller's pages in `batch` as it describes a cache. ---- */

attnd_status_t plan_callers_pages(batch_t *batch);
void locate_callers_pages(batch_t *batch);
