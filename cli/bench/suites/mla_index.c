#include "cli/bench/suite.h"
#include "kernels/reference/index.h"

#include <math.h>

typedef struct {
    int batch_size, seq_len, q_len, num_heads, head_dim, topk, page_size;
    attnd_dtype_t dtype;
    int scaled;
} shape_t;

static const flag_t flags[] = {
    INT_FLAG(shape_t, batch_size, 1, 1 << 20, "sequences"),
    INT_FLAG(shape_t, seq_len, 1, 1 << 24, "keys in each"),
    INT_FLAG(shape_t, q_len, 1, 1 << 16, "query tokens in each sequence, causal"),
    INT_FLAG(shape_t, num_heads, 1, ATTND_INDEX_MAX_HEADS, "query heads"),
    INT_FLAG(shape_t, head_dim, 16, ATTND_INDEX_MAX_HEAD_DIM, "size of a head and of a key"),
    INT_FLAG(shape_t, topk, 1, ATTND_MLA_MAX_TOPK, "keys chosen for each token"),
    INT_FLAG(shape_t, page_size, 1, ATTND_MAX_PAGE_SIZE, "tokens in a page"),
    DTYPE_FLAG(shape_t, dtype, DT_HALF | DT(FP8_E4M3), "data type"),
    SWITCH_FLAG(shape_t, scaled, "keys are FP8 with a scale for each, as engines keep them"),
};

static void list(shapes_t *shapes, bool on_gpu) {
    if (on_gpu) {
        static const int rows[][3] = {
            {64, 65536, 1}, {1, 131072, 1}, {256, 4096, 1}, {1, 65536, 4096}};
        for (size_t i = 0; i < COUNT_OF(rows); i++)
            shapes_add(shapes, &(shape_t){rows[i][0], rows[i][1], rows[i][2], 64, 128, 2048, 64,
                                          ATTND_FP8_E4M3, .scaled = true});
        return;
    }
    shapes_add(shapes, &(shape_t){4, 16384, 1, 64, 128, 2048, 64, ATTND_FP8_E4M3, .scaled = true});
    shapes_add(shapes, &(shape_t){1, 4096, 32, 32, 128, 2048, 64, ATTND_BF16, .scaled = false});
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    int32_t *q_lens = NULL, *kv_lens = NULL, row_bytes = shape->scaled ? shape->head_dim + 4 : 0;
    TRY(FIXTURE_ARRAY(fixture, q_lens, shape->batch_size));
    TRY(FIXTURE_ARRAY(fixture, kv_lens, shape->batch_size));
    for (int b = 0; b < shape->batch_size; b++) {
        q_lens[b] = shape->q_len;
        kv_lens[b] = shape->seq_len;
    }
    double seeing = fmin(shape->q_len, shape->seq_len), count = shape->batch_size;
    double head_bytes = (double)shape->head_dim * (double)dtype_size(shape->dtype);
    cost->flop = 2 * count * seeing * (shape->seq_len - (seeing - 1) / 2) * shape->num_heads *
                 shape->head_dim;
    cost->bytes = count * shape->seq_len * (row_bytes ? row_bytes : head_bytes) +
                  count * shape->q_len * (shape->num_heads * (head_bytes + 4) + 8.0 * shape->topk);
    index_case_t *c = state;
    c->problem = (attnd_mla_index_problem_t){
        .dtype = shape->dtype,
        .num_heads = shape->num_heads,
        .head_dim = shape->head_dim,
        .topk = shape->topk,
        .row_bytes = row_bytes,
        .batch = {shape->batch_size, shape->page_size, .kv_lens = kv_lens},
        .causal = true,
    };
    c->q_lens = q_lens;
    return index_case_make(fixture, c);
}

static attnd_status_t plan(fixture_t *fixture, void *state) {
    const index_case_t *c = state;
    return attnd_mla_index_plan(fixture->plan, &c->problem);
}

static attnd_status_t run(fixture_t *fixture, void *state) {
    const index_case_t *c = state;
    return attnd_mla_index_run(fixture->plan, &c->tensors, &fixture->launch);
}

static attnd_status_t check(fixture_t *fixture, void *state) {
    (void)fixture;
    return index_case_check(state, 2);
}

SUITE(mla_index, index_case_t, plan, "Sparse MLA's indexer: scores and their top k.");
