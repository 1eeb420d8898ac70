#include "kernels/reference/mla.h"
#include "cli/bench/suite.h"

#include <math.h>

typedef struct {
    int batch_size, seq_len, num_heads, page_size;
    attnd_dtype_t dtype;
    int q_len, shuffled, ragged, batch_invariant;
    int fp8, narrow, device_lengths, topk, row_bytes;
} shape_t;

static const flag_t flags[] = {
    INT_FLAG(shape_t, batch_size, 1, 1 << 20, "sequences"),
    INT_FLAG(shape_t, seq_len, 1, 1 << 24, "tokens of KV in each"),
    INT_FLAG(shape_t, num_heads, 1, ATTND_MLA_MAX_HEADS, "query heads"),
    INT_FLAG(shape_t, page_size, 1, ATTND_MAX_PAGE_SIZE, "tokens in a page"),
    DTYPE_FLAG(shape_t, dtype, DT_HALF, "data type"),
    INT_FLAG(shape_t, q_len, 1, 1 << 16, "query tokens in each sequence, causal"),
    SWITCH_FLAG(shape_t, shuffled, "pages lie in random order"),
    SWITCH_FLAG(shape_t, ragged, "lengths are log-uniform from 16 to seq_len"),
    SWITCH_FLAG(shape_t, batch_invariant, "plan so that bits do not depend on the batch"),
    SWITCH_FLAG(shape_t, fp8, "the cache is FP8_E4M3"),
    SWITCH_FLAG(shape_t, narrow, "the latent is 256 wide, not 512"),
    SWITCH_FLAG(shape_t, device_lengths, "a kernel plans each run, from lengths on the device"),
    INT_FLAG(shape_t, topk, 0, ATTND_MLA_MAX_TOPK, "length of each token's random index list"),
    INT_FLAG(shape_t, row_bytes, 0, 656, "656 or 584 for an engine's FP8 rows; BF16"),
};

static void list(shapes_t *shapes, bool on_gpu) {
    static const int rows[][3] = {{64, 1024, 128}, {128, 4096, 128}, {128, 8192, 128},
                                  {128, 4096, 64}, {128, 4096, 16},  {1, 32768, 128},
                                  {16, 16384, 16}};
    if (!on_gpu) {
        shapes_add(shapes, &(shape_t){4, 1024, 128, 1, ATTND_FP16, 1, .shuffled = true});
        shapes_add(shapes, &(shape_t){16, 1024, 16, 64, ATTND_BF16, 1, .shuffled = true});
        return;
    }
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        for (int page_size = 1; page_size <= 64; page_size *= 64) {
            shape_t shape = {rows[i][0], rows[i][1], rows[i][2], page_size, .q_len = 1};
            for (int variant = 0; variant < 3; variant++) {
                shape.dtype = variant == 1 ? ATTND_BF16 : ATTND_FP16;
                shape.shuffled = variant < 2;
                shapes_add(shapes, &shape);
            }
        }
    }
    for (int heads = 16; heads <= 128; heads *= 8) {
        shapes_add(shapes, &(shape_t){128, 32768, heads, 64, ATTND_BF16, 1, .shuffled = true,
                                      .ragged = true});
        for (int q_len = 2; q_len <= 4; q_len *= 2)
            shapes_add(shapes,
                       &(shape_t){128, 4096, heads, 64, ATTND_BF16, q_len, .shuffled = true});
    }
}

/* Steps of the golden ratio spread the lengths evenly over their range, in no order. */
static int32_t ragged_length(const shape_t *shape, int b) {
    double shortest = fmin(16, shape->seq_len), share = fmod((b + 1) * (sqrt(5) - 1) / 2, 1);
    return (int32_t)(shortest * pow(shape->seq_len / shortest, share));
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    int32_t latent = shape->narrow ? 256 : 512,
            key_dim = latent + (shape->row_bytes == 584 ? 0 : ATTND_MLA_ROPE_DIM);
    int32_t key_bytes = shape->row_bytes ? shape->row_bytes : key_dim * (shape->fp8 ? 1 : 2);
    int32_t *q_lens = NULL, *kv_lens = NULL;
    TRY(FIXTURE_ARRAY(fixture, q_lens, shape->batch_size));
    TRY(FIXTURE_ARRAY(fixture, kv_lens, shape->batch_size));
    for (int b = 0; b < shape->batch_size; b++) {
        q_lens[b] = shape->q_len;
        kv_lens[b] = shape->ragged ? ragged_length(shape, b) : shape->seq_len;
        double seeing = fmin(q_lens[b], kv_lens[b]), width = key_dim + latent;
        double pairs = shape->topk ? (double)q_lens[b] * shape->topk
                                   : seeing * (kv_lens[b] - (seeing - 1) / 2);
        cost->flop += 2 * width * shape->num_heads * pairs;
        cost->bytes +=
            fmin(kv_lens[b], pairs) * key_bytes + 2 * width * shape->num_heads * q_lens[b];
    }
    mla_case_t *c = state;
    c->problem = (attnd_mla_problem_t){
        .dtype = shape->dtype,
        .num_heads = shape->num_heads,
        .sm_scale = 1 / sqrtf(192), /* DeepSeek's: its heads are 128 + 64 wide before absorption */
        .causal = !shape->topk,
        .batch = {shape->batch_size, shape->page_size, .kv_lens = kv_lens},
        .kv_dtype = shape->fp8 || shape->row_bytes ? ATTND_FP8_E4M3 : shape->dtype,
        .latent_dim = latent,
        .no_rope = key_dim == latent,
        .row_bytes = shape->row_bytes,
        .topk = shape->topk,
    };
    if (shape->device_lengths)
        c->problem.bounds = (attnd_bounds_t){
            (int32_t)min64((int64_t)shape->batch_size * shape->q_len, INT32_MAX), shape->seq_len};
    c->strided = c->full_lists = true;
    c->q_lens = q_lens;
    c->shuffled = shape->shuffled;
    attnd_plan_configure(fixture->plan,
                         &(attnd_plan_options_t){.batch_invariant = shape->batch_invariant});
    return mla_case_make(fixture, c);
}

static attnd_status_t plan(fixture_t *fixture, void *state) {
    const mla_case_t *c = state;
    return attnd_mla_plan(fixture->plan, &c->problem);
}

static attnd_status_t run(fixture_t *fixture, void *state) {
    const mla_case_t *c = state;
    return attnd_mla_run(fixture->plan, &c->tensors, &fixture->launch);
}

static attnd_status_t check(fixture_t *fixture, void *state) {
    (void)fixture;
    const mla_case_t *c = state;
    return mla_case_check(c, 3, 3);
}

SUITE(mla, mla_case_t, plan, "Multi-head latent attention over a paged cache of 576-wide rows.");
