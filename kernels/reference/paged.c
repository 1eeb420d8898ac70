#include "kernels/reference/paged.h"

#include "kernels/reference/attention.h"
#include "kernels/reference/compare.h"

/* FP8 pools use more of their range, and odd scales bring them back to about 1. */
static const float FP8_DEVIATION = 16, K_SCALE = 0.07f, V_SCALE = 0.05f;

static attnd_status_t make_pool(paged_case_t *c, buffer_t *buffer, attnd_pool_t *pool) {
    const attnd_attention_t *a = &c->problem.attention;
    attnd_dtype_t dtype = c->problem.kv_dtype ? c->problem.kv_dtype : a->dtype;
    int64_t width = (int64_t)a->num_kv_heads * a->head_dim,
            token_stride = width * (1 + c->other_layers);
    TRY(page_table_pool(&c->table, buffer, dtype, token_stride,
                        dtype == ATTND_FP8_E4M3 ? FP8_DEVIATION : 1));
    *pool =
        (attnd_pool_t){buffer->data, token_stride * c->table.page_size, token_stride, a->head_dim};
    return ATTND_OK;
}

attnd_status_t paged_case_make(fixture_t *fixture, paged_case_t *c) {
    const attnd_attention_t *a = &c->problem.attention;
    attnd_paged_batch_t *batch = &c->problem.batch;
    int32_t *qo_indptr;
    TRY(fixture_indptr(fixture, c->q_lens, batch->batch_size, &qo_indptr));
    TRY(page_table_make(fixture, &c->table, c->kv_lens, batch->batch_size, batch->page_size, true));
    batch->qo_indptr = qo_indptr;
    batch->kv_starts = c->table.starts;
    batch->kv_lens = c->kv_lens;

    int64_t rows = (int64_t)qo_indptr[batch->batch_size] * a->num_q_heads;
    TRY(buffer_random(fixture, &c->q, a->dtype, rows * a->head_dim,
                      c->q_deviation ? c->q_deviation : 1));
    TRY(buffer_poisoned(fixture, &c->o, a->dtype, rows * a->head_dim));
    TRY(buffer_poisoned(fixture, &c->lse, ATTND_FP32, rows));
    if (c->with_sinks) /* wide enough that some outweigh thousands of keys */
        TRY(buffer_random(fixture, &c->sinks, ATTND_FP32, a->num_q_heads, 4));
    bool fp8 = c->problem.kv_dtype == ATTND_FP8_E4M3;
    c->tensors = (attnd_paged_attention_tensors_t){
        .q.data = c->q.data,
        .num_pages = c->table.num_pages,
        .kv_indices = c->table.indices.data,
        .k_scale = fp8 ? K_SCALE : 1,
        .v_scale = fp8 ? V_SCALE : 1,
        .sinks = c->with_sinks ? c->sinks.data : NULL,
        .o.data = c->o.data,
        .lse = c->lse.data,
    };
    TRY(make_pool(c, &c->k, &c->tensors.k));
    return make_pool(c, &c->v, &c->tensors.v);
}

typedef struct {
    const paged_case_t *c;
    int32_t sequence, kv_head;
} head_t;

static void read_scaled(const buffer_t *buffer, int64_t first, int32_t count, float scale,
                        float *to) {
    double values[REFERENCE_MAX_HEAD_DIM];
    buffer_read(buffer, first, count, values);
    for (int32_t i = 0; i < count; i++)
        to[i] = (float)values[i] * scale;
}

static void read_key(const void *context, int32_t key, float *k, float *v) {
    const head_t *head = context;
    const paged_case_t *c = head->c;
    int32_t dim = c->problem.attention.head_dim;
    int64_t first = page_table_slot(&c->table, head->sequence, key) * c->tensors.k.token_stride +
                    (int64_t)head->kv_head * dim;
    read_scaled(&c->k, first, dim, c->tensors.k_scale, k);
    read_scaled(&c->v, first, dim, c->tensors.v_scale, v);
}

attnd_status_t paged_case_check(paged_case_t *c, int64_t samples) {
    const attnd_attention_t *a = &c->problem.attention;
    const attnd_paged_batch_t *batch = &c->problem.batch;
    int64_t rows = (int64_t)batch->qo_indptr[batch->batch_size] * a->num_q_heads;
    comparison_t o = compare_rows("o", ATTENTION_ROUNDINGS * unit_roundoff(a->dtype), 1e-7);
    comparison_t lse = compare_lse();
    head_t head = {c, 0, 0};
    for (int64_t i = 0; i < min64(samples, rows); i++) {
        int64_t row = sample_row(i, samples, rows);
        int32_t token = (int32_t)(row / a->num_q_heads), q_head = (int32_t)(row % a->num_q_heads);
        while (batch->qo_indptr[head.sequence + 1] <= token)
            head.sequence++;
        head.kv_head = q_head / (a->num_q_heads / a->num_kv_heads);
        int32_t b = head.sequence, kv_len = batch->kv_lens[b];

        float q[REFERENCE_MAX_HEAD_DIM],
            sink = c->with_sinks ? (float)buffer_at(&c->sinks, q_head) : 0;
        read_scaled(&c->q, row * a->head_dim, a->head_dim, 1, q);
        reference_query_t query = {.q = q,
                                   .position = token - batch->qo_indptr[b + 1] + kv_len,
                                   .kv_len = kv_len,
                                   .sink = c->with_sinks ? &sink : NULL,
                                   .read_key = read_key,
                                   .context = &head};
        double want[REFERENCE_MAX_HEAD_DIM], want_lse = reference_attention(a, &query, want);
        compare_row(&o, &c->o, row * a->head_dim, want, a->head_dim,
                    "sequence %d of %d keys, position %d, head %d", b, kv_len, query.position,
                    q_head);
        compare_row(&lse, &c->lse, row, &want_lse, 1, "token %d, head %d", token, q_head);
    }
    if (rows == 0)
        return ATTND_OK;
    TRY(compare_verdict(&o));
    return compare_verdict(&lse);
}
