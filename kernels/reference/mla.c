#include "kernels/reference/mla.h"

#include "core/alloc.h"
#include "core/random.h"
#include "kernels/common/lengths.h"
#include "kernels/reference/engine_rows.h"

#include <math.h>
#include <string.h>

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

static int64_t part_width(const mla_case_t *c, int part) {
    return !c->apart ? latent_of(c) + rope_of(c) : part ? rope_of(c) : latent_of(c);
}

static int count_parts(const mla_case_t *c) {
    return c->apart && rope_of(c) ? 2 : 1;
}

static void *rope_data(const mla_case_t *c, const buffer_t parts[2]) {
    return c->apart || !rope_of(c) ? parts[1].data : buffer_address(&parts[0], latent_of(c));
}

static attnd_status_t make_pools(const mla_case_t *c, const page_table_t *table, buffer_t kv[2],
                                 attnd_pool_t *ckv, attnd_pool_t *kpe) {
    if (c->problem.row_bytes)
        return engine_rows_make(table, c->problem.row_bytes, kv, ckv);
    bool fp8 = c->problem.kv_dtype == ATTND_FP8_E4M3;
    for (int part = 0; part < count_parts(c); part++)
        TRY(page_table_pool(table, &kv[part], fp8 ? ATTND_FP8_E4M3 : c->problem.dtype,
                            part_width(c, part), fp8 ? FP8_DEVIATION : 1));
    *ckv = (attnd_pool_t){.data = kv[0].data, .token_stride = part_width(c, 0)};
    *kpe = (attnd_pool_t){.data = rope_data(c, kv), .token_stride = part_width(c, 1)};
    return ATTND_OK;
}

static attnd_status_t make_inputs(fixture_t *fixture, mla_case_t *c, int64_t num_rows) {
    for (int part = 0; part < count_parts(c); part++)
        TRY(buffer_random(fixture, &c->q[part], c->problem.dtype, num_rows * part_width(c, part),
                          1));
    if (c->with_sinks)
        TRY(buffer_random(fixture, &c->sinks, ATTND_FP32, c->problem.num_heads, 4));
    c->tensors = (attnd_mla_tensors_t){
        .q_nope = {.data = c->q[0].data, .head_stride = part_width(c, 0)},
        .q_pe = {.data = rope_data(c, c->q), .head_stride = part_width(c, 1)},
        .num_pages = c->table.num_pages,
        .kv_indices = c->table.indices.data,
        .sinks = c->sinks.data,
        .k_scale = c->problem.kv_dtype == ATTND_FP8_E4M3 && !c->problem.row_bytes ? K_SCALE : 1,
    };
    return make_pools(c, &c->table, c->kv, &c->tensors.ckv, &c->tensors.kpe);
}

/* Token by token, few, many or all entries are to be skipped. */
static attnd_status_t make_list(fixture_t *fixture, mla_case_t *c, bool extra, int64_t tokens) {
    const attnd_paged_batch_t *batch = &c->problem.batch;
    int32_t width = extra ? c->problem.extra_topk : c->problem.topk, *list = NULL;
    TRY(FIXTURE_ARRAY(fixture, list, tokens * width));
    for (int32_t b = 0; b < batch->batch_size; b++) {
        int32_t keys = extra ? c->extra_keys : batch->kv_lens[b];
        for (int64_t token = batch->qo_indptr[b]; token < batch->qo_indptr[b + 1]; token++) {
            int64_t skipped = c->full_lists ? 0 : random_between(&fixture->rng, 0, 8);
            for (int32_t *entry = list + token * width; entry < list + (token + 1) * width;
                 entry++) {
                int32_t key = (int32_t)random_between(&fixture->rng, 0, max64(keys - 1, 0));
                if (skipped && random_between(&fixture->rng, 1, 8) <= skipped)
                    *entry = key % 4 ? -1 : extra ? INT32_MAX : keys;
                else
                    *entry = extra ? (int32_t)page_table_slot(&c->extra_table, 0, key) : key;
            }
        }
    }
    TRY(buffer_from(fixture, &c->lists[extra], ATTND_INT32, tokens * width, list));
    *(extra ? &c->tensors.extra_indices : &c->tensors.topk_indices) = c->lists[extra].data;
    return buffer_fetch(&c->lists[extra]);
}

static attnd_status_t make_lists(fixture_t *fixture, mla_case_t *c, int64_t tokens) {
    TRY(make_list(fixture, c, false, tokens));
    if (!c->problem.extra_topk)
        return ATTND_OK;
    c->extra_keys = 2 * c->problem.extra_topk + 1;
    TRY(page_table_make(fixture, &c->extra_table, &c->extra_keys, 1, c->problem.extra_page_size,
                        true));
    c->tensors.extra_num_pages = c->extra_table.num_pages;
    TRY(make_pools(c, &c->extra_table, c->extra_kv, &c->tensors.extra_ckv, &c->tensors.extra_kpe));
    return make_list(fixture, c, true, tokens);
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
    if (c->problem.topk)
        TRY(make_lists(fixture, c, num_rows / c->problem.num_heads));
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

/* One kernel applies an engine's scales to its sums instead. */
static bool rounds_scaled_values(const mla_case_t *c) {
    const char *kernel = attnd_plan_info(c->o.fixture->plan)->kernel;
    return !kernel || strcmp(kernel, "sm90_mla_few_heads") != 0;
}

static void attend_slot(const mla_case_t *c, bool extra, int64_t slot, head_t *heads, int count) {
    const buffer_t *kv = extra ? c->extra_kv : c->kv;
    double key[MLA_KEY_DIM] = {0};
    if (c->problem.row_bytes)
        engine_rows_read(extra ? &c->extra_table : &c->table, c->problem.row_bytes, kv, slot,
                         rounds_scaled_values(c), key);
    else
        read_row(c, kv, slot, key);
    for (int h = 0; h < count; h++)
        attend(&heads[h], key, c->problem.sm_scale);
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
    const int32_t *positions = c->lists[0].host, *slots = c->lists[1].host;
    for (int64_t j = 0; j < (problem->topk ? problem->topk : visible); j++) {
        int64_t position = problem->topk ? positions[token * problem->topk + j] : j;
        if (position >= 0 && position < visible)
            attend_slot(c, false, page_table_slot(&c->table, b, (int32_t)position), heads, count);
    }
    for (int64_t j = 0; j < problem->extra_topk; j++) {
        int64_t slot = slots[token * problem->extra_topk + j];
        if (slot >= 0 && slot < c->tensors.extra_num_pages * problem->extra_page_size)
            attend_slot(c, true, slot, heads, count);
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
