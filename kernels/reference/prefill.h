/* One seeded batch of attention, over dense or paged KV and with any option, for tests and
 * benchmarks. */
#pragma once

#include "kernels/reference/pages.h"

BEGIN_C

typedef struct {
    /* ---- Given ---- */
    attnd_attention_t attention; /* with head_dim_v */
    int32_t batch_size;
    const int32_t *q_lens, *kv_lens;
    int32_t page_size; /* 0 goes through attnd_prefill, others through attnd_paged_attention */
    int32_t padding;   /* unused elements after each head's row; a multiple of 8 */
    bool with_sinks, with_lse;
    float q_deviation;                 /* default 1 */
    double absolute_error;             /* that o may have on top of its rounding; default 1e-6 */
    const int32_t *kv_first, *kv_last; /* each optional, with a value for every row */
    attnd_bounds_t bounds;             /* if set, the lengths are on the device */
    /* Paged KV only. */
    bool fp8;
    bool wild_indices; /* entries behind the window point outside the pool */
    const attnd_shared_prefix_t *shared_prefix; /* optional; with bounds, it is left to be found */
    bool strided; /* with bounds: the page table is 2-D, or dense KV is given kv_lens too */

    /* ---- Made ---- */
    int32_t *qo_indptr, *kv_indptr;
    page_table_t pages;
    buffer_t q, k, v, sinks, o, lse, first, last;
    attnd_lengths_t lengths; /* with bounds */
} prefill_case_t;

attnd_status_t prefill_case_make(fixture_t *fixture, prefill_case_t *c);
attnd_status_t prefill_case_plan(fixture_t *fixture, const prefill_case_t *c);
attnd_status_t prefill_case_run(fixture_t *fixture, const prefill_case_t *c);

/* What prefill_case_run passes for paged KV. */
attnd_paged_attention_tensors_t prefill_case_paged_tensors(const prefill_case_t *c);

/* Compares `samples` rows of one head, or all if there are no more, with the reference. */
attnd_status_t prefill_case_check(const prefill_case_t *c, int64_t samples);

END_C
