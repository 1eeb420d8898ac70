#include "kernels/reference/gemm.h"
#include "cli/bench/suite.h"

enum { EVEN, ZIPF };

typedef struct {
    attnd_dtype_t dtype;
    int groups, rows, k, n, segments;
    attnd_scaling_t scales;
    int fast_accum, w_is_kn;
} shape_t;

static const flag_t flags[] = {
    DTYPE_FLAG(shape_t, dtype, DT_HALF | DT(FP8_E4M3), "type of x and w; y is BF16 for FP8"),
    INT_FLAG(shape_t, groups, 1, 1 << 14, "segments, each with its own weight"),
    INT_FLAG(shape_t, rows, 1, 1 << 16, "rows of a segment, in the mean"),
    INT_FLAG(shape_t, k, 8, 1 << 20, "width of x"),
    INT_FLAG(shape_t, n, 8, 1 << 20, "width of y"),
    CHOICE_FLAG(shape_t, segments, "even|zipf", "how the rows are shared among the segments"),
    CHOICE_FLAG(shape_t, scales, "none|tensor|row|block", "scales of FP8 operands"),
    SWITCH_FLAG(shape_t, fast_accum, "leave FP8 sums in the tensor cores"),
    SWITCH_FLAG(shape_t, w_is_kn, "16-bit weights are [G, K, N]"),
};

static void add(shapes_t *shapes, attnd_dtype_t dtype, int groups, int rows, int k, int n,
                int segments) {
    shapes_add(shapes, &(shape_t){dtype, groups, rows, k, n, segments, .scales = ATTND_SCALE_ROW});
}

static void list_workloads(shapes_t *shapes, attnd_dtype_t dtype) {
    static const int groups[] = {1, 3, 8, 16};
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        for (int k = 4096; k <= 8192; k *= 2)
            for (int n = 4096; n <= 8192; n *= 2)
                for (int rows = 32; rows <= 512; rows *= 2)
                    add(shapes, dtype, groups[i], rows, k, n, EVEN);
    for (int rows = 32; rows <= 512; rows *= 4)
        add(shapes, dtype, 16, rows, 4096, 4096, ZIPF);
}

static void list(shapes_t *shapes, bool on_gpu) {
    static const attnd_dtype_t dtypes[] = {ATTND_BF16, ATTND_FP8_E4M3};
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        if (on_gpu) {
            list_workloads(shapes, dtypes[i]);
            continue;
        }
        add(shapes, dtypes[i], 3, 32, 1024, 1024, EVEN);
        add(shapes, dtypes[i], 1, 512, 1024, 1024, EVEN);
        add(shapes, dtypes[i], 8, 32, 1024, 512, ZIPF);
    }
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    gemm_case_t *c = state;
    int32_t *lengths;
    TRY(FIXTURE_ARRAY(fixture, lengths, shape->groups));
    for (int i = 0; i < shape->groups; i++)
        lengths[i] = shape->rows;
    if (shape->segments == ZIPF)
        zipf_lengths(&fixture->rng, shape->groups * shape->rows, shape->groups, lengths);
    bool is_fp8 = shape->dtype == ATTND_FP8_E4M3;
    c->lengths = lengths;
    c->problem = (attnd_grouped_gemm_problem_t){
        .dtype = shape->dtype,
        .out_dtype = is_fp8 ? ATTND_BF16 : shape->dtype,
        .n = shape->n,
        .k = shape->k,
        .num_segments = shape->groups,
        .num_weights = shape->groups,
        .w_is_kn = shape->w_is_kn,
        .fast_accum = shape->fast_accum,
        .x_scaling = is_fp8 ? shape->scales : ATTND_SCALE_NONE,
        .w_scaling = is_fp8 ? shape->scales : ATTND_SCALE_NONE,
    };
    double m = (double)shape->groups * shape->rows, operand_rows = m;
    for (int i = 0; i < shape->groups; i++)
        operand_rows += lengths[i] ? shape->n : 0;
    cost->flop = 2 * m * shape->n * shape->k;
    cost->bytes = operand_rows * shape->k * (double)dtype_size(shape->dtype) + m * shape->n * 2;
    return gemm_case_make(fixture, c);
}

static attnd_status_t plan(fixture_t *fixture, void *state) {
    const gemm_case_t *c = state;
    return attnd_grouped_gemm_plan(fixture->plan, &c->problem);
}

static attnd_status_t run(fixture_t *fixture, void *state) {
    const gemm_case_t *c = state;
    return attnd_grouped_gemm_run(fixture->plan, &c->tensors, &fixture->launch);
}

static attnd_status_t check(fixture_t *fixture, void *state) {
    (void)fixture;
    return gemm_case_check(state, 6, 1);
}

SUITE(gemm, gemm_case_t, plan, "Multiplies segments of rows by their own weights.");
