/* A case of paged attention: random tensors over shuffled pages, and the check of its result. */
#pragma once

#include "kernels/reference/pages.h"

typedef struct {
    /* The caller sets the parameters, kv_dtype, batch_size and page_size, and the next five. */
    attnd_paged_attention_problem_t problem;
    const int32_t *q_lens, *kv_lens;
    bool with_sinks;
    int32_t other_layers; /* whose rows lie between this layer's pages */
    float q_deviation;    /* default 1 */

    attnd_paged_attention_tensors_t tensors;
    page_table_t table;
    buffer_t q, k, v, sinks, o, lse;
} paged_case_t;

attnd_status_t paged_case_make(fixture_t *fixture, paged_case_t *c);

/* Compares up to `samples` rows (tokens times heads) of o and lse with the reference, for the
 * lengths that the case's problem holds now. */
attnd_status_t paged_case_check(paged_case_t *c, int64_t samples);
