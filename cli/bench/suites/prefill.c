#include "kernels/reference/prefill.h"
#include "cli/bench/suite.h"
#include "core/random.h"
#include "kernels/attention/attention.h"

typedef struct {
    int batch_size, seq_len, causal;
    int num_heads, num_kv_heads, head_dim;
    attnd_dtype_t dtype;
    int page_size, window, uneven;
} shape_t;

static const flag_t flags[] = {
    INT_FLAG(shape_t, batch_size, 1, 1 << 20, "sequences"),
    INT_FLAG(shape_t, seq_len, 1, 1 << 20, "tokens in each"),
    SWITCH_FLAG(shape_t, causal, "each token sees none after it"),
    INT_FLAG(shape_t, num_heads, 1, 1024, "query heads"),
    INT_FLAG(shape_t, num_kv_heads, 1, 1024, "KV heads"),
    INT_FLAG(shape_t, head_dim, 32, 256, "head size; 192 has values of 128"),
    DTYPE_FLAG(shape_t, dtype, DT_HALF, "data type"),
    INT_FLAG(shape_t, page_size, 0, 256, "tokens in each shuffled page; 0 for dense KV"),
    INT_FLAG(shape_t, window, 0, 1 << 20, "keys that a token sees, its own included; 0 for all"),
    SWITCH_FLAG(shape_t, uneven, "lengths are uniform from 1 to twice seq-len"),
};

enum { TOKENS = 65536 };

static shape_t standard(int seq_len, int causal) {
    return (shape_t){TOKENS / seq_len, seq_len, causal, 32, 32, 128, ATTND_BF16, 0, 0, 0};
}

static void list_variants(shapes_t *shapes, int causal) {
    shape_t variants[7];
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        variants[i] = standard(4096, causal);
    variants[0].head_dim = 64;
    variants[1].head_dim = 192;
    variants[2].head_dim = 256;
    variants[3].num_kv_heads = 8;
    variants[4].page_size = 16;
    variants[5].page_size = 1;
    variants[6].uneven = 1;
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        shapes_add(shapes, &variants[i]);
}

static void list(shapes_t *shapes, bool on_gpu) {
    if (!on_gpu) {
        for (int causal = 0; causal < 2; causal++)
            shapes_add(shapes, &(shape_t){2, 512, causal, 4, 4, 128, ATTND_BF16, 0, 0, 0});
        return;
    }
    for (int causal = 0; causal < 2; causal++)
        for (int seq_len = 512; seq_len <= TOKENS; seq_len *= 2) {
            shape_t shape = standard(seq_len, causal);
            shapes_add(shapes, &shape);
        }
    list_variants(shapes, 0);
    list_variants(shapes, 1);
    shape_t windowed = standard(32768, 1);
    windowed.window = 1024;
    shapes_add(shapes, &windowed);
}

/* Pairs of a query and a key that it sees. By custom a causal square counts as half of the whole.
 */
static double count_pairs(const attnd_attention_t *attention, int32_t length) {
    double pairs = 0;
    for (int32_t position = 0; position < length; position++)
        pairs += keys_end(attention, position, length) - keys_begin(attention, position);
    return attention->causal ? pairs - length / 2.0 : pairs;
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    if ((int64_t)shape->batch_size * shape->seq_len > 1 << 24)
        return INVALID("batch-size x seq-len is %d x %d; use at most %d tokens", shape->batch_size,
                       shape->seq_len, 1 << 24);
    int32_t *lengths;
    TRY(FIXTURE_ARRAY(fixture, lengths, shape->batch_size));
    prefill_case_t *c = state;
    *c = (prefill_case_t){
        .attention =
            {
                .dtype = shape->dtype,
                .num_q_heads = shape->num_heads,
                .num_kv_heads = shape->num_kv_heads,
                .head_dim = shape->head_dim,
                .head_dim_v = shape->head_dim == 192 ? 128 : shape->head_dim,
                .causal = shape->causal,
                .window = shape->window,
            },
        .batch_size = shape->batch_size,
        .q_lens = lengths,
        .kv_lens = lengths,
        .page_size = shape->page_size,
    };
    double width = c->attention.head_dim + c->attention.head_dim_v;
    uint64_t rng = 1;
    for (int b = 0; b < shape->batch_size; b++) {
        lengths[b] = shape->uneven ? (int32_t)random_between(&rng, 1, 2 * shape->seq_len - 1)
                                   : shape->seq_len;
        cost->flop += 2 * count_pairs(&c->attention, lengths[b]) * shape->num_heads * width;
        cost->bytes += 2.0 * lengths[b] * (shape->num_heads + shape->num_kv_heads) * width;
    }
    return prefill_case_make(fixture, c);
}

static attnd_status_t plan(fixture_t *fixture, void *state) {
    return prefill_case_plan(fixture, state);
}

static attnd_status_t run(fixture_t *fixture, void *state) {
    return prefill_case_run(fixture, state);
}

static attnd_status_t check(fixture_t *fixture, void *state) {
    (void)fixture;
    const prefill_case_t *c = state;
    return prefill_case_check(c, max64(2, 16384 / c->kv_lens[0]));
}

SUITE(prefill, prefill_case_t, plan, "Attention of whole sequences, over dense or paged KV.");
