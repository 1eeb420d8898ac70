#include "cli/bench/suite.h"
#include "core/random.h"
#include "kernels/reference/prefill.h"

typedef struct {
    int batch_size, seq_len, q_len;
    int num_q_heads, num_kv_heads, head_dim, page_size;
    attnd_dtype_t kv_dtype;
    int ragged, batch_invariant;
} shape_t;

static const flag_t flags[] = {
    INT_FLAG(shape_t, batch_size, 1, 1 << 20, "sequences"),
    INT_FLAG(shape_t, seq_len, 1, 1 << 24, "keys of each sequence"),
    INT_FLAG(shape_t, q_len, 1, 1 << 16, "query tokens of each sequence, masked causally"),
    INT_FLAG(shape_t, num_q_heads, 1, 1024, "query heads"),
    INT_FLAG(shape_t, num_kv_heads, 1, 1024, "KV heads"),
    INT_FLAG(shape_t, head_dim, 8, 512, "head size"),
    INT_FLAG(shape_t, page_size, 1, 4096, "tokens in a page; pages are shuffled"),
    DTYPE_FLAG(shape_t, kv_dtype, DT_HALF | DT(FP8_E4M3), "of the pools; FP8 has BF16 queries"),
    SWITCH_FLAG(shape_t, ragged, "lengths are log-uniform from 16 to --seq-len"),
    SWITCH_FLAG(shape_t, batch_invariant, "plan with batch_invariant"),
};

static void list(shapes_t *shapes, bool on_gpu) {
    static const int gpu_sizes[][2] = {{1, 32768}, {16, 4096}, {64, 1024}, {128, 4096}, {1, 1024}};
    static const int cpu_sizes[][2] = {{1, 4096}, {16, 512}};
    size_t count = on_gpu ? COUNT_OF(gpu_sizes) : COUNT_OF(cpu_sizes);
    for (int variant = 0; variant < (on_gpu ? 3 : 2); variant++)
        for (size_t i = 0; i < count; i++) {
            const int *size = on_gpu ? gpu_sizes[i] : cpu_sizes[i];
            attnd_dtype_t kv_dtype = variant == 1 ? ATTND_FP8_E4M3 : ATTND_BF16;
            shapes_add(shapes, &(shape_t){size[0], size[1], 1, 32, 8, 128, 16, kv_dtype, false,
                                          variant == 2});
        }
    if (on_gpu)
        shapes_add(shapes, &(shape_t){64, 32768, 1, 32, 8, 128, 16, ATTND_BF16, true, false});
}

static int32_t log_uniform(uint64_t *rng, int32_t most) {
    double share = (double)random_between(rng, 0, 1 << 20) / (1 << 20);
    return (int32_t)fmin(most, 16 * pow(most / 16.0, share));
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    int32_t *q_lens, *kv_lens;
    TRY(FIXTURE_ARRAY(fixture, q_lens, shape->batch_size));
    TRY(FIXTURE_ARRAY(fixture, kv_lens, shape->batch_size));
    uint64_t rng = 1;
    for (int b = 0; b < shape->batch_size; b++) {
        q_lens[b] = shape->q_len;
        kv_lens[b] = shape->ragged ? log_uniform(&rng, shape->seq_len) : shape->seq_len;
        double keys = kv_lens[b], tokens = (double)min64(shape->q_len, kv_lens[b]);
        cost->flop +=
            4.0 * shape->num_q_heads * shape->head_dim * tokens * (keys - (tokens - 1) / 2);
        cost->bytes += 2.0 * shape->head_dim *
                       (keys * shape->num_kv_heads * (double)dtype_size(shape->kv_dtype) +
                        2.0 * shape->q_len * shape->num_q_heads);
    }
    prefill_case_t *c = state;
    *c = (prefill_case_t){
        .absolute_error = 1e-7,
        .attention = {.dtype = shape->kv_dtype == ATTND_FP16 ? ATTND_FP16 : ATTND_BF16,
                      .num_q_heads = shape->num_q_heads,
                      .num_kv_heads = shape->num_kv_heads,
                      .head_dim = shape->head_dim,
                      .head_dim_v = shape->head_dim,
                      .causal = true},
        .batch_size = shape->batch_size,
        .page_size = shape->page_size,
        .fp8 = shape->kv_dtype == ATTND_FP8_E4M3,
        .with_lse = true,
        .q_lens = q_lens,
        .kv_lens = kv_lens,
    };
    attnd_plan_configure(fixture->plan,
                         &(attnd_plan_options_t){.batch_invariant = shape->batch_invariant});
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
    int64_t keys = c->pages.num_pages / c->pages.batch_size * (int64_t)c->pages.page_size;
    return prefill_case_check(state, max64(2, 16384 / max64(keys, 512)));
}

SUITE(decode, prefill_case_t, plan,
      "Paged grouped-query attention for a few new tokens of each sequence.");
