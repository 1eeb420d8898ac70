/* One seeded batch of prefill, over dense or paged KV, for tests and benchmarks. */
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

    /* ---- Made ---- */
    int32_t *qo_indptr, *kv_indptr;
    page_table_t pages;
    buffer_t q, k, v, sinks, o, lse;
} prefill_case_t;

attnd_status_t prefill_case_make(fixture_t *fixture, prefill_case_t *c);
attnd_status_t prefill_case_plan(fixture_t *fixture, const prefill_case_t *c);
attnd_status_t prefill_case_run(fixture_t *fixture, const prefill_case_t *c);

/* Compares `samples` rows of one head, or all if there are no more, with the reference. */
attnd_status_t prefill_case_check(const prefill_case_t *c, int64_t samples);

END_C
