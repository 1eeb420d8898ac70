#include "kernels/reference/mla.h"

#include "core/alloc.h"
#include "kernels/common/lengths.h"

#include <math.h>

enum { MOST_LATENT = ATTND_MLA_LATENT_DIM };

/* FP8 pools use more of their range, and an odd scale brings them back to about 1. */
static const float FP8_DEVIATION = 16, K_SCALE = 0.07f;

static int latent_of(const mla_case_t *c) {
    return c->problem.latent_dim ? c->problem.latent_dim : ATTND_MLA_LATENT_DIM;
}

static int rope_of(const mla_case_t *c) {
    return c->problem.no_rope ? 0 : ATTND_MLA_ROPE_DIM;
}

static attnd_lengths_t host_lengths(const mla_case_t *c) {
    return c->problem.bounds.max_rows ? c->lengths : lengths_of_batch(&c->problem.batch);
}

static attnd_status_t make_inputs(fixture_t *fixture, mla_case_t *c, int64_t num_rows) {
    attnd_dtype_t dtype = c->problem.dtype;
    bool fp8 = c->problem.kv_dtype == ATTND_FP8_E4M3;
    int64_t latent = latent_of(c), rope = rope_of(c);
    const int64_t widths[2] = {c->apart ? latent : latent + rope, c->apart ? rope : latent + rope};
    for (int part = 0; part < (c->apart && rope ? 2 : 1); part++) {
        TRY(buffer_random(fixture, &c->q[part], dtype, num_rows * widths[part], 1));
        TRY(page_table_pool(&c->table, &c->kv[part], fp8 ? ATTND_FP8_E4M3 : dtype, widths[part],
                            fp8 ? FP8_DEVIATION : 1));
    }
    if (c->with_sinks)
        TRY(buffer_random(fixture, &c->sinks, ATTND_FP32, c->problem.num_heads, 4));
    void *q_pe = c->apart || !rope ? c->q[1].data : buffer_address(&c->q[0], latent);
    void *kpe = c->apart || !rope ? c->kv[1].data : buffer_address(&c->kv[0], latent);
    c->tensors = (attnd_mla_tensors_t){
        .q_nope = {.data = c->q[0].data, .head_stride = widths[0]},
        .q_pe = {.data = q_pe, .head_stride = widths[1]},
        .ckv = {.data = c->kv[0].data, .token_stride = widths[0]},
        .kpe = {.data = kpe, .token_stride = widths[1]},
        .num_pages = c->table.num_pages,
        .kv_indices = c->table.indices.data,
        .sinks = c->sinks.data,
        .k_scale = fp8 ? K_SCALE : 1,
    };
    return ATTND_OK;
}

static attnd_status_t move_lengths_to_device(fixture_t *fixture, mla_case_t *c) {
    attnd_paged_batch_t *batch = &c->problem.batch;
    c->tensors.lengths = c->lengths = lengths_of_batch(batch);
    batch->qo_indptr = batch->kv_starts = batch->kv_lens = NULL;
    if (c->strided) {
        c->tensors.lengths.kv_starts = NULL;
        c->tensors.lengths.table_stride = c->problem.bounds.max_kv_len / batch->page_size + 1;
        TRY(page_table_upload(&c->table, c->tensors.lengths.table_stride, NULL));
        c->tensors.kv_indices = c->table.indices.data;
    }
    return lengths_upload(fixture, &c->tensors.lengths, batch->batch_size);
}

attnd_status_t mla_case_make(fixture_t *fixture, mla_case_t *c) {
    attnd_paged_batch_t *batch = &c->problem.batch;
    int32_t *qo_indptr = NULL;
    TRY(fixture_indptr(fixture, c->q_lens, batch->batch_size, &qo_indptr));
    TRY(page_table_make(fixture, &c->table, batch->kv_lens, batch->batch_size, batch->page_size,
                        c->shuffled));
    batch->qo_indptr = qo_indptr;
    batch->kv_starts = c->table.starts;

    int64_t num_rows =
        lengths_num_rows(c->problem.bounds, qo_indptr, batch->batch_size) * c->problem.num_heads;
    TRY(make_inputs(fixture, c, num_rows));
    TRY(buffer_poisoned(fixture, &c->o, c->problem.dtype, num_rows * latent_of(c)));
    TRY(buffer_poisoned(fixture, &c->lse, ATTND_FP32, num_rows));
    c->tensors.o.data = c->o.data;
    c->tensors.lse = c->lse.data;
    return c->problem.bounds.max_rows ? move_lengths_to_device(fixture, c) : ATTND_OK;
}

/* The latent and then the rotary values of a query or a key. */
static void read_row(const mla_case_t *c, const buffer_t parts[2], int64_t row, double *values) {
    int64_t latent = latent_of(c), rope = rope_of(c);
    if (c->apart && rope) {
        buffer_read(&parts[0], row * latent, latent, values);
        buffer_read(&parts[1], row * rope, rope, values + latent);
    } else {
        buffer_read(&parts[0], row * (latent + rope), latent + rope, values);
    }
    for (int i = 0; parts[0].dtype == ATTND_FP8_E4M3 && i < latent + rope; i++)
        values[i] *= c->tensors.k_scale;
}

/* One head of a query token, over the keys so far: o = sum / total, lse = greatest + log(total).
 * Values past the case's own sizes are 0. */
typedef struct {
    int64_t row;
    double q[MLA_KEY_DIM];
    double greatest, total, sum[MOST_LATENT];
} head_t;

static void attend(head_t *head, const double *key, double sm_scale) {
    double score = 0;
    for (int i = 0; i < MLA_KEY_DIM; i++)
        score += head->q[i] * key[i];
    score *= sm_scale;
    double greatest = fmax(head->greatest, score);
    double earlier = exp(head->greatest - greatest), weight = exp(score - greatest);
    head->greatest = greatest;
    head->total = head->total * earlier + weight;
    for (int i = 0; i < MOST_LATENT; i++)
        head->sum[i] = head->sum[i] * earlier + weight * key[i];
}

static void attend_token(const mla_case_t *c, int32_t b, int64_t token, head_t *heads, int count) {
    const attnd_mla_problem_t *problem = &c->problem;
    for (int h = 0; h < count; h++) {
        heads[h] = (head_t){.greatest = -INFINITY};
        heads[h].row = token * problem->num_heads + sample_row(h, count, problem->num_heads);
        read_row(c, c->q, heads[h].row, heads[h].q);
        if (c->with_sinks) {
            heads[h].greatest = buffer_at(&c->sinks, heads[h].row % problem->num_heads);
            heads[h].total = 1;
        }
    }
    attnd_lengths_t lengths = host_lengths(c);
    int64_t later_tokens = lengths.qo_indptr[b + 1] - 1 - token;
    int64_t visible = lengths.kv_lens[b] - (problem->causal ? later_tokens : 0);
    for (int32_t j = 0; j < visible; j++) {
        double key[MLA_KEY_DIM] = {0};
        read_row(c, c->kv, page_table_slot(&c->table, b, j), key);
        for (int h = 0; h < count; h++)
            attend(&heads[h], key, problem->sm_scale);
    }
}

static void compare_head(const mla_case_t *c, int32_t b, head_t *head, comparison_t *o,
                         comparison_t *lse) {
    for (int i = 0; i < MOST_LATENT && head->total > 0; i++)
        head->sum[i] /= head->total;
    double want_lse = head->greatest + log(head->total);
    compare_row(o, &c->o, head->row * latent_of(c), head->sum, latent_of(c),
                "sequence %d, row %lld", b, (long long)head->row);
    if (c->tensors.lse)
        compare_row(lse, &c->lse, head->row, &want_lse, 1, "sequence %d, row %lld", b,
                    (long long)head->row);
}

attnd_status_t mla_case_check(const mla_case_t *c, int64_t num_tokens, int num_heads) {
    const int32_t *qo_indptr = host_lengths(c).qo_indptr;
    int count = (int)min64(num_heads, c->problem.num_heads);
    head_t *heads = mem_zalloc((size_t)count, sizeof *heads);
    if (!heads)
        return ATTND_OUT_OF_MEMORY;
    comparison_t o = compare_rows("o", ATTENTION_ROUNDINGS * unit_roundoff(c->problem.dtype), 0);
    comparison_t lse = compare_lse();
    int64_t all_tokens = qo_indptr[c->problem.batch.batch_size];
    int32_t b = 0;
    for (int64_t i = 0; i < min64(num_tokens, all_tokens); i++) {
        int64_t token = sample_row(i, num_tokens, all_tokens);
        while (token >= qo_indptr[b + 1])
            b++;
        attend_token(c, b, token, heads, count);
        for (int h = 0; h < count; h++)
            compare_head(c, b, &heads[h], &o, &lse);
    }
    mem_free(heads);
    if (all_tokens == 0)
        return ATTND_OK;
    TRY(compare_verdict(&o));
    return c->tensors.lse ? compare_verdict(&lse) : ATTND_OK;
}
