#include "kernels/reference/index.h"

#include "core/random.h"
#include "kernels/common/lengths.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static attnd_status_t round_values(const index_case_t *c, buffer_t *buffer) {
    if (!c->whole_numbers)
        return ATTND_OK;
    TRY(buffer_fetch(buffer));
    for (int64_t i = 0; i < buffer->count; i++)
        dtype_store(buffer->dtype, buffer->host, i,
                    rintf(dtype_load(buffer->dtype, buffer->host, i)));
    return buffer_push(buffer);
}

/* Lays the keys out as an engine does, with a random scale for each. */
static attnd_status_t make_engine_pages(fixture_t *fixture, index_case_t *c) {
    int64_t size = c->table.page_size, codes = size * c->problem.head_dim;
    int64_t pages = c->table.num_pages, stride = round_up(size * c->problem.row_bytes, 16);
    float *scales = NULL;
    char *pool = NULL;
    TRY(FIXTURE_ARRAY(fixture, scales, pages * size));
    TRY(FIXTURE_ARRAY(fixture, pool, pages * stride));
    TRY(buffer_fetch(&c->k));
    for (int64_t slot = 0; slot < pages * size; slot++)
        scales[slot] = (float)random_between(&fixture->rng, -1, 4) / (c->whole_numbers ? 2.f : 3.f);
    for (int64_t page = 0; page < pages; page++) {
        memcpy(pool + page * stride, (char *)c->k.host + page * codes, (size_t)codes);
        memcpy(pool + page * stride + codes, scales + page * size, (size_t)size * sizeof *scales);
    }
    buffer_t uploaded;
    TRY(buffer_from(fixture, &uploaded, ATTND_UINT8, pages * stride, pool));
    c->tensors.k = (attnd_pool_t){.data = uploaded.data, .page_stride = stride};
    c->tensors.k_scale = 1;
    return buffer_from(fixture, &c->key_scales, ATTND_FP32, pages * size, scales);
}

static attnd_status_t make_tensors(fixture_t *fixture, index_case_t *c, int64_t tokens) {
    const attnd_mla_index_problem_t *p = &c->problem;
    attnd_dtype_t kv_dtype = p->row_bytes ? ATTND_FP8_E4M3 : p->kv_dtype ? p->kv_dtype : p->dtype;
    buffer_t kv_last = {0};
    TRY(buffer_random(fixture, &c->q, p->dtype, tokens * p->num_heads * p->head_dim, 1));
    TRY(buffer_random(fixture, &c->weights, ATTND_FP32, tokens * p->num_heads, 1));
    TRY(page_table_pool(&c->table, &c->k, kv_dtype, p->head_dim, 1));
    TRY(round_values(c, &c->q));
    TRY(round_values(c, &c->weights));
    TRY(round_values(c, &c->k));
    TRY(buffer_poisoned(fixture, &c->topk_indices, ATTND_INT32, tokens * p->topk));
    TRY(buffer_poisoned(fixture, &c->scores, ATTND_FP32, tokens * p->topk));
    if (c->kv_last)
        TRY(buffer_from(fixture, &kv_last, ATTND_INT32, tokens, c->kv_last));
    c->tensors = (attnd_mla_index_tensors_t){
        .q.data = c->q.data,
        .weights = c->weights.data,
        .k.data = c->k.data,
        .num_pages = c->table.num_pages,
        .kv_indices = c->table.indices.data,
        .kv_last = kv_last.data,
        .topk_indices = c->topk_indices.data,
        .scores = c->scores.data,
        .k_scale = kv_dtype == ATTND_FP8_E4M3 ? 0.5f : 1,
    };
    return p->row_bytes ? make_engine_pages(fixture, c) : ATTND_OK;
}

attnd_status_t index_case_make(fixture_t *fixture, index_case_t *c) {
    attnd_paged_batch_t *batch = &c->problem.batch;
    int32_t *qo_indptr = NULL;
    TRY(fixture_indptr(fixture, c->q_lens, batch->batch_size, &qo_indptr));
    TRY(page_table_make(fixture, &c->table, batch->kv_lens, batch->batch_size, batch->page_size,
                        true));
    batch->qo_indptr = qo_indptr;
    batch->kv_starts = c->table.starts;
    c->lengths = lengths_of_batch(batch);
    TRY(make_tensors(fixture, c,
                     lengths_num_rows(c->problem.bounds, qo_indptr, batch->batch_size)));
    if (!lengths_on_device(c->problem.bounds))
        return ATTND_OK;
    batch->qo_indptr = batch->kv_starts = batch->kv_lens = NULL;
    c->tensors.lengths = c->lengths;
    return lengths_upload(fixture, &c->tensors.lengths, batch->batch_size);
}

typedef struct {
    double value, allowance;
    bool is_listed;
} score_t;

/* Rounding errors add up as a random walk, and the allowance is several times its usual reach. */
static score_t score_key(const index_case_t *c, const double *q, const double *weights,
                         int64_t slot) {
    int dim = c->problem.head_dim;
    double key[ATTND_INDEX_MAX_HEAD_DIM], value = 0, size = 0;
    double scale = c->problem.row_bytes ? buffer_at(&c->key_scales, slot) : c->tensors.k_scale;
    buffer_read(&c->k, slot * dim, dim, key);
    for (int h = 0; h < c->problem.num_heads; h++, q += dim) {
        double product = 0, terms = 0;
        for (int i = 0; i < dim; i++) {
            product += q[i] * key[i];
            terms += fabs(q[i] * key[i]);
        }
        value += weights[h] * fmax(0, product * scale);
        size += fabs(weights[h]) * terms * fabs(scale);
    }
    return (score_t){value, c->whole_numbers ? 0 : 8 * FLT_EPSILON * size, false};
}

static bool comes_before(double score, int64_t position, double other_score, int64_t other) {
    return score > other_score || (score == other_score && position < other);
}

#define WRONG(format, ...)                                                                         \
    FAIL(ATTND_DEVICE_ERROR, "token %" PRId64 ": " format, token, __VA_ARGS__)

static attnd_status_t check_list(const index_case_t *c, int64_t token, score_t *want,
                                 int32_t visible) {
    int32_t topk = c->problem.topk;
    const int32_t *list = (const int32_t *)c->topk_indices.host + token * topk;
    const float *got = (const float *)c->scores.host + token * topk;
    for (int32_t i = 0; i < topk; i++) {
        int32_t at = list[i];
        if (i >= visible ? at != -1 || got[i] != -INFINITY
                         : at < 0 || at >= visible || want[at].is_listed)
            return WRONG("entry %d is %d, among %d keys", i, at, visible);
        if (at < 0)
            continue;
        want[at].is_listed = true;
        if (!(fabs(got[i] - want[at].value) <= want[at].allowance))
            return WRONG("key %d scores %g, not %g", at, got[i], want[at].value);
        if (i > 0 && !comes_before(got[i - 1], list[i - 1], got[i], at))
            return WRONG("entry %d is out of order", i);
    }
    for (int32_t at = 0; at < visible; at++)
        if (!want[at].is_listed &&
            comes_before(want[at].value - want[at].allowance, at, got[topk - 1], list[topk - 1]))
            return WRONG("key %d, which scores %g, is left out", at, want[at].value);
    return ATTND_OK;
}

static attnd_status_t check_token(const index_case_t *c, int32_t b, int64_t token) {
    int64_t heads = c->problem.num_heads, q_size = heads * c->problem.head_dim;
    int64_t later_tokens = c->lengths.qo_indptr[b + 1] - 1 - token;
    int64_t visible = c->lengths.kv_lens[b] - (c->problem.causal ? later_tokens : 0);
    visible = max64(0, c->kv_last ? min64(visible, (int64_t)c->kv_last[token] + 1) : visible);
    double *q = NULL, weights[ATTND_INDEX_MAX_HEADS];
    score_t *want = NULL;
    TRY(FIXTURE_ARRAY(c->q.fixture, q, q_size));
    TRY(FIXTURE_ARRAY(c->q.fixture, want, visible));
    buffer_read(&c->q, token * q_size, q_size, q);
    buffer_read(&c->weights, token * heads, heads, weights);
    for (int32_t at = 0; at < visible; at++)
        want[at] = score_key(c, q, weights, page_table_slot(&c->table, b, at));
    return check_list(c, token, want, (int32_t)visible);
}

attnd_status_t index_case_check(index_case_t *c, int64_t num_tokens) {
    TRY(buffer_fetch(&c->topk_indices));
    TRY(buffer_fetch(&c->scores));
    int64_t all_tokens = c->lengths.qo_indptr[c->problem.batch.batch_size];
    int32_t b = 0;
    for (int64_t i = 0; i < min64(num_tokens, all_tokens); i++) {
        int64_t token = sample_row(i, num_tokens, all_tokens);
        while (token >= c->lengths.qo_indptr[b + 1])
            b++;
        TRY(check_token(c, b, token));
    }
    return ATTND_OK;
}
