/* MLA as its definition reads, in double precision, and random cases to check against it. */
#pragma once

#include "kernels/reference/compare.h"
#include "kernels/reference/pages.h"

BEGIN_C

enum { MLA_KEY_DIM = ATTND_MLA_LATENT_DIM + ATTND_MLA_ROPE_DIM };

typedef struct {
    /* The caller sets these, but for the batch's qo_indptr and kv_starts. With bounds, making the
     * case moves the batch's arrays to `lengths` and, copied, to the tensors. */
    attnd_mla_problem_t problem;
    const int32_t *q_lens;
    bool shuffled; /* pages */
    bool apart;    /* latent and rotary parts are separate tensors, not 576-wide rows */
    bool with_sinks;
    bool full_lists; /* with a topk: no entry is to be skipped */
    bool strided;    /* with the problem's bounds: the page table is 2-D */

    attnd_lengths_t lengths; /* in host memory, if the problem has bounds */
    page_table_t table;
    buffer_t q[2], kv[2]; /* the second of each only if `apart` */
    /* With the problem's topk. */
    page_table_t extra_table; /* of one sequence, whose slots the extra lists name */
    int32_t extra_keys;
    buffer_t lists[2], extra_kv[2];
    buffer_t sinks, o, lse;
    attnd_mla_tensors_t tensors;
} mla_case_t;

/* Makes the inputs, with NaN in unused slots, and poisoned outputs. */
attnd_status_t mla_case_make(fixture_t *fixture, mla_case_t *c);

/* Compares the outputs on up to `num_tokens` query tokens, and `num_heads` heads of each. */
attnd_status_t mla_case_check(const mla_case_t *c, int64_t num_tokens, int num_heads);

END_C
