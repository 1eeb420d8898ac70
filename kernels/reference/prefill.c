#include "kernels/reference/prefill.h"

#include "kernels/reference/attention.h"
#include "kernels/reference/compare.h"

/* FP8 pools use more of their range, and odd scales bring them back to about 1. */
static const float FP8_DEVIATION = 16, K_SCALE = 0.07f, V_SCALE = 0.05f;

static attnd_status_t make_keys(fixture_t *fixture, prefill_case_t *c, buffer_t *keys,
                                int32_t dim) {
    int64_t width = (int64_t)c->attention.num_kv_heads * (dim + c->padding);
    if (c->fp8)
        return page_table_pool(&c->pages, keys, ATTND_FP8_E4M3, width, FP8_DEVIATION);
    if (c->page_size)
        return page_table_pool(&c->pages, keys, c->attention.dtype, width, 1);
    return buffer_random(fixture, keys, c->attention.dtype, c->kv_indptr[c->batch_size] * width, 1);
}

static attnd_status_t make_pages(fixture_t *fixture, prefill_case_t *c) {
    TRY(page_table_make(fixture, &c->pages, c->kv_lens, c->batch_size, c->page_size, true));
    if (c->shared_prefix)
        TRY(page_table_share(&c->pages, c->shared_prefix));
    int32_t *first_keys;
    TRY(FIXTURE_ARRAY(fixture, first_keys, c->batch_size));
    for (int32_t b = 0; c->wild_indices && c->attention.window && b < c->batch_size; b++)
        first_keys[b] =
            (int32_t)max64(0, (int64_t)c->kv_lens[b] - c->q_lens[b] - c->attention.window + 1);
    if (c->bounds.max_rows && c->strided)
        c->lengths.table_stride = c->bounds.max_kv_len / c->page_size + 1;
    return page_table_upload(&c->pages, c->lengths.table_stride, first_keys);
}

static attnd_status_t make_lengths(fixture_t *fixture, prefill_case_t *c) {
    c->lengths.qo_indptr = c->qo_indptr;
    c->lengths.kv_starts = !c->page_size ? c->kv_indptr : c->strided ? NULL : c->pages.starts;
    c->lengths.kv_lens = c->page_size || c->strided ? c->kv_lens : NULL;
    return lengths_upload(fixture, &c->lengths, c->batch_size);
}

attnd_status_t prefill_case_make(fixture_t *fixture, prefill_case_t *c) {
    const attnd_attention_t *a = &c->attention;
    TRY(fixture_indptr(fixture, c->q_lens, c->batch_size, &c->qo_indptr));
    TRY(fixture_indptr(fixture, c->kv_lens, c->batch_size, &c->kv_indptr));
    if (c->page_size)
        TRY(make_pages(fixture, c));
    if (c->bounds.max_rows)
        TRY(make_lengths(fixture, c));
    int64_t tokens = max64(c->qo_indptr[c->batch_size], c->bounds.max_rows);
    int64_t rows = tokens * a->num_q_heads;
    if (c->kv_first)
        TRY(buffer_from(fixture, &c->first, ATTND_INT32, tokens, c->kv_first));
    if (c->kv_last)
        TRY(buffer_from(fixture, &c->last, ATTND_INT32, tokens, c->kv_last));
    TRY(buffer_random(fixture, &c->q, a->dtype, rows * (a->head_dim + c->padding),
                      c->q_deviation ? c->q_deviation : 1));
    TRY(make_keys(fixture, c, &c->k, a->head_dim));
    TRY(make_keys(fixture, c, &c->v, a->head_dim_v));
    if (c->with_sinks)
        TRY(buffer_random(fixture, &c->sinks, ATTND_FP32, a->num_q_heads, 4));
    if (c->with_lse)
        TRY(buffer_poisoned(fixture, &c->lse, ATTND_FP32, rows));
    return buffer_poisoned(fixture, &c->o, a->dtype, rows * (a->head_dim_v + c->padding));
}

/* ---- The library ---- */

attnd_status_t prefill_case_plan(fixture_t *fixture, const prefill_case_t *c) {
    bool on_host = !c->bounds.max_rows, ranges = c->kv_first || c->kv_last;
    if (!c->page_size)
        return attnd_prefill_plan(
            fixture->plan, &(attnd_prefill_problem_t){
                               c->attention, c->batch_size, on_host ? c->qo_indptr : NULL,
                               on_host ? c->kv_indptr : NULL, c->bounds, .kv_ranges = ranges});
    attnd_paged_attention_problem_t problem = {
        .attention = c->attention,
        .kv_dtype = c->k.dtype,
        .batch = {.batch_size = c->batch_size, .page_size = c->page_size},
        .bounds = c->bounds,
        .shared_prefix = on_host ? c->shared_prefix : NULL,
        .find_shared_prefix = !on_host && c->shared_prefix,
        .kv_ranges = ranges,
    };
    if (on_host)
        problem.batch = (attnd_paged_batch_t){c->batch_size, c->page_size, c->qo_indptr,
                                              c->pages.starts, c->kv_lens};
    return attnd_paged_attention_plan(fixture->plan, &problem);
}

attnd_paged_attention_tensors_t prefill_case_paged_tensors(const prefill_case_t *c) {
    int64_t stride = c->attention.head_dim + c->padding,
            stride_v = c->attention.head_dim_v + c->padding;
    return (attnd_paged_attention_tensors_t){
        .q = {c->q.data, .head_stride = stride},
        .k = {c->k.data, .head_stride = stride},
        .v = {c->v.data, .head_stride = stride_v},
        .num_pages = c->pages.num_pages,
        .kv_indices = c->pages.indices.data,
        .k_scale = c->fp8 ? K_SCALE : 1,
        .v_scale = c->fp8 ? V_SCALE : 1,
        .sinks = c->sinks.data,
        .o = {c->o.data, .head_stride = stride_v},
        .lse = c->lse.data,
        .lengths = c->lengths,
        .kv_first = c->first.data,
        .kv_last = c->last.data,
    };
}

attnd_status_t prefill_case_run(fixture_t *fixture, const prefill_case_t *c) {
    attnd_paged_attention_tensors_t t = prefill_case_paged_tensors(c);
    if (c->page_size)
        return attnd_paged_attention_run(fixture->plan, &t, &fixture->launch);
    attnd_rows_t k = {t.k.data, .head_stride = t.k.head_stride};
    attnd_rows_t v = {t.v.data, .head_stride = t.v.head_stride};
    attnd_prefill_tensors_t dense = {t.q,   k,         v,          t.sinks,  t.o,
                                     t.lse, t.lengths, t.kv_first, t.kv_last};
    return attnd_prefill_run(fixture->plan, &dense, &fixture->launch);
}

/* ---- The reference ---- */

typedef struct {
    const prefill_case_t *c;
    int32_t sequence, kv_head;
} source_t;

static void read_row(const prefill_case_t *c, const buffer_t *buffer, int64_t row, int32_t dim,
                     float scale, float *values) {
    double wide[REFERENCE_MAX_HEAD_DIM];
    buffer_read(buffer, row * (dim + c->padding), dim, wide);
    for (int32_t d = 0; d < dim; d++)
        values[d] = (float)wide[d] * scale;
}

static void read_key(const void *context, int32_t key, float *k, float *v) {
    const source_t *source = context;
    const prefill_case_t *c = source->c;
    int64_t token = c->page_size ? page_table_slot(&c->pages, source->sequence, key)
                                 : c->kv_indptr[source->sequence] + key;
    int64_t row = token * c->attention.num_kv_heads + source->kv_head;
    read_row(c, &c->k, row, c->attention.head_dim, c->fp8 ? K_SCALE : 1, k);
    read_row(c, &c->v, row, c->attention.head_dim_v, c->fp8 ? V_SCALE : 1, v);
}

attnd_status_t prefill_case_check(const prefill_case_t *c, int64_t samples) {
    const attnd_attention_t *a = &c->attention;
    comparison_t o = compare_rows("o", ATTENTION_ROUNDINGS * unit_roundoff(a->dtype),
                                  c->absolute_error ? c->absolute_error : 1e-6);
    comparison_t lse = compare_lse();
    int64_t rows = (int64_t)c->qo_indptr[c->batch_size] * a->num_q_heads;
    int32_t b = 0;
    for (int64_t i = 0; i < min64(samples, rows); i++) {
        int64_t row = sample_row(i, samples, rows);
        int32_t token = (int32_t)(row / a->num_q_heads), head = (int32_t)(row % a->num_q_heads);
        while (c->qo_indptr[b + 1] <= token)
            b++;
        float q[REFERENCE_MAX_HEAD_DIM],
            sink = c->with_sinks ? (float)buffer_at(&c->sinks, head) : 0;
        read_row(c, &c->q, row, a->head_dim, 1, q);
        source_t source = {c, b, head / (a->num_q_heads / a->num_kv_heads)};
        reference_query_t query = {
            .q = q,
            .position = token - c->qo_indptr[b + 1] + c->kv_lens[b],
            .kv_len = c->kv_lens[b],
            .sink = c->with_sinks ? &sink : NULL,
            .read_key = read_key,
            .context = &source,
            .kv_first = c->kv_first ? &c->kv_first[token] : NULL,
            .kv_last = c->kv_last ? &c->kv_last[token] : NULL,
        };
        double want[REFERENCE_MAX_HEAD_DIM], want_lse = reference_attention(a, &query, want);
        token -= c->qo_indptr[b];
        compare_row(&o, &c->o, row * (a->head_dim_v + c->padding), want, a->head_dim_v,
                    "sequence %d (%d x %d), token %d, head %d", b, c->q_lens[b], c->kv_lens[b],
                    token, head);
        if (c->with_lse)
            compare_row(&lse, &c->lse, row, &want_lse, 1, "sequence %d, token %d, head %d", b,
                        token, head);
    }
    if (rows == 0)
        return ATTND_OK;
    TRY(compare_verdict(&o));
    return c->with_lse ? compare_verdict(&lse) : ATTND_OK;
}
