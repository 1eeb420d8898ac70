/* Grouped GEMM on the CPU. A task is a tile of y: up to 256 rows of one segment by 384 columns.
 *
 * It computes y^T = W x^T, so that the weights, which are the larger operand, are widened to FP32
 * as they lie in either layout, and only x and y are transposed. Scales are applied in widening.
 * A tile of a few rows would fill few lanes that way, so it takes dot products along k instead. */
#include "kernels/gemm/cpu.h"

#include "kernels/gemm/gemm.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/slices.h"

#include <assert.h>
#include <math.h>
#include <string.h>

enum {
    TILE_ROWS = 256,
    STRIP_COLUMNS = 48, /* of y; these rows of W are widened together */
    TILE_COLUMNS = 8 * STRIP_COLUMNS,
    DEPTH = 2 * GEMM_SCALE_BLOCK,
    PADDING = SIMD_WIDTH, /* keeps strides off powers of two, which would share cache sets */
    TASKS_PER_THREAD = 4,
    FEW_ROWS = 6,
    FEW_ROWS_DEPTH = 8 * GEMM_SCALE_BLOCK,
};

typedef struct {
    float rows[SIMD_WIDTH * TILE_COLUMNS]; /* of x or y, beside their transposition */
    float x_transposed[DEPTH * (TILE_ROWS + PADDING)];
    float w[STRIP_COLUMNS * (DEPTH + PADDING)];
    float y_transposed[TILE_COLUMNS * (TILE_ROWS + PADDING)];
} scratch_t;
static_assert(sizeof(scratch_t) <= THREAD_SCRATCH_BYTES, "a tile must fit a thread's scratch");
static_assert(DEPTH <= TILE_COLUMNS, "scratch_t.rows holds rows of x too");

/* Segment b's row tiles take the slots from first_slot(b) on. The slots that are left over, one a
 * segment at most, are tasks with nothing to do; in return no table is needed. */
typedef struct {
    const cpu_gemm_t *gemm;
    const simd_t *simd;
    int64_t tile_columns, tasks_per_slot, num_tasks, first_task;
} tiling_t;

typedef struct {
    const cpu_gemm_t *gemm;
    const simd_t *simd;
    scratch_t *scratch;
    int64_t weight, first_row, first_column;
    int rows, columns;
    int width, stride; /* of both transposed matrices */
} tile_t;

static int64_t first_slot(const cpu_gemm_t *gemm, int64_t segment) {
    return gemm->tensors.seg_indptr[segment] / TILE_ROWS + segment;
}

static tiling_t choose_tiling(const attnd_device_t *device, const cpu_gemm_t *gemm) {
    const attnd_grouped_gemm_problem_t *p = &gemm->problem;
    int64_t slots = p->m / TILE_ROWS + p->num_segments, least_tiles = ceil_div(p->m, TILE_ROWS);
    int64_t cuts = ceil_div((int64_t)TASKS_PER_THREAD * device->num_units, max64(least_tiles, 1));
    int64_t columns = min64(round_up(ceil_div(p->n, cuts), STRIP_COLUMNS), TILE_COLUMNS);
    return (tiling_t){
        gemm, simd_best(), columns, ceil_div(p->n, columns), slots * ceil_div(p->n, columns), 0};
}

static float x_scale(const cpu_gemm_t *gemm, int64_t row, int64_t k) {
    const float *scales = gemm->tensors.x_scale;
    if (gemm->problem.x_scaling == ATTND_SCALE_BLOCK)
        return scales[row * ceil_div(gemm->problem.k, GEMM_SCALE_BLOCK) + k / GEMM_SCALE_BLOCK];
    return scales ? scales[gemm->problem.x_scaling == ATTND_SCALE_ROW ? row : 0] : 1;
}

static float w_scale(const cpu_gemm_t *gemm, int64_t weight, int64_t column, int64_t k) {
    const attnd_grouped_gemm_problem_t *p = &gemm->problem;
    const float *scales = gemm->tensors.w_scale;
    if (p->w_scaling == ATTND_SCALE_BLOCK) {
        int64_t block_row = weight * ceil_div(p->n, GEMM_SCALE_BLOCK) + column / GEMM_SCALE_BLOCK;
        return dtype_load(gemm->w_scale_dtype, scales,
                          block_row * ceil_div(p->k, GEMM_SCALE_BLOCK) + k / GEMM_SCALE_BLOCK);
    }
    return scales ? scales[p->w_scaling == ATTND_SCALE_ROW ? weight * p->n + column : weight] : 1;
}

/* How many of `depth` values share a scale. */
static int64_t scale_span(attnd_scaling_t scaling, int64_t depth) {
    return scaling == ATTND_SCALE_BLOCK ? min64(depth, GEMM_SCALE_BLOCK) : depth;
}

static void load_x_row(const tile_t *tile, float *to, int64_t row, int64_t k, int64_t depth) {
    const cpu_gemm_t *gemm = tile->gemm;
    int64_t size = (int64_t)dtype_size(gemm->x_dtype);
    const char *from = gemm->tensors.x;
    from += (gemm->x_rows ? gemm->x_rows[row] : row) * gemm->problem.k * size;
    for (int64_t end = k + depth, span; k < end; k += span, to += span) {
        span = scale_span(gemm->problem.x_scaling, end - k);
        tile->simd->widen(to, gemm->x_dtype, from + k * size, x_scale(gemm, row, k), span);
    }
}

/* `first` counts values from the start of all the weights. */
static void widen_mxfp4(const cpu_gemm_t *gemm, float *to, int64_t first, int64_t count) {
    static const float values[] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                   -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const uint8_t *codes = (const uint8_t *)gemm->tensors.w + first / 2;
    const uint8_t *exponent = (const uint8_t *)gemm->tensors.w_scale + first / GEMM_MXFP4_GROUP;
    for (const float *end = to + count; to < end; exponent++) {
        float scale = ldexpf(1, *exponent - 127);
        for (int i = 0; i < GEMM_MXFP4_GROUP / 2; i++, codes++) {
            *to++ = values[*codes & 15] * scale;
            *to++ = values[*codes >> 4] * scale;
        }
    }
}

/* Also starts loading as much again from `ahead` elements on. */
static void load_w_row(const tile_t *tile, float *to, int64_t column, int64_t k, int64_t depth,
                       int64_t ahead) {
    const cpu_gemm_t *gemm = tile->gemm;
    const attnd_grouped_gemm_problem_t *p = &gemm->problem;
    if (gemm->w_is_mxfp4) {
        widen_mxfp4(gemm, to, (tile->weight * p->n + column) * p->k + k, depth);
        return;
    }
    int64_t size = (int64_t)dtype_size(p->dtype);
    const char *from = (const char *)gemm->tensors.w + (tile->weight * p->n + column) * p->k * size;
    simd_prefetch(from + (k + ahead) * size, depth * size);
    for (int64_t end = k + depth, span; k < end; k += span, to += span) {
        span = scale_span(p->w_scaling, end - k);
        tile->simd->widen(to, p->dtype, from + k * size, w_scale(gemm, tile->weight, column, k),
                          span);
    }
}

static void store_y_row(const tile_t *tile, const float *from, int64_t row) {
    const attnd_grouped_gemm_problem_t *p = &tile->gemm->problem;
    size_t at = (size_t)(row * p->n + tile->first_column) * dtype_size(p->out_dtype);
    tile->simd->narrow((char *)tile->gemm->tensors.y + at, p->out_dtype, from, 1, tile->columns);
}

static void load_x(const tile_t *tile, int64_t k, int depth) {
    float *rows = tile->scratch->rows;
    for (int first = 0; first < tile->rows; first += SIMD_WIDTH) {
        int64_t count = min64(SIMD_WIDTH, tile->rows - first);
        for (int64_t i = 0; i < count; i++)
            load_x_row(tile, rows + i * depth, tile->first_row + first + i, k, depth);
        memset(rows + count * depth, 0, (size_t)((SIMD_WIDTH - count) * depth) * sizeof *rows);
        tile->simd->transpose(tile->scratch->x_transposed + first, tile->stride, rows, depth,
                              SIMD_WIDTH, depth);
    }
}

/* Each of the two fills in operand A of `product`, whose m and k say how much to load. */
static void load_w_nk(const tile_t *tile, int64_t column, int64_t first_k, simd_matmul_t *product) {
    product->a_row_stride = DEPTH + PADDING;
    product->a_column_stride = 1;
    for (int64_t i = 0; i < product->m; i++)
        load_w_row(tile, tile->scratch->w + i * product->a_row_stride, column + i, first_k,
                   product->k, DEPTH);
}

static void load_w_kn(const tile_t *tile, int64_t column, int64_t first_k, simd_matmul_t *product) {
    const attnd_grouped_gemm_problem_t *p = &tile->gemm->problem;
    const uint16_t *from = tile->gemm->tensors.w;
    from += (tile->weight * p->k + first_k) * p->n + column;
    product->a_row_stride = 1;
    product->a_column_stride = STRIP_COLUMNS;
    for (int64_t k = 0; k < product->k; k++)
        tile->simd->widen(tile->scratch->w + k * STRIP_COLUMNS, p->dtype, from + k * p->n, 1,
                          product->m);
}

static void store_y(const tile_t *tile) {
    scratch_t *s = tile->scratch;
    for (int first = 0; first < tile->rows; first += SIMD_WIDTH) {
        tile->simd->transpose(s->rows, tile->columns, s->y_transposed + first, tile->stride,
                              tile->columns, SIMD_WIDTH);
        for (int64_t i = 0; i < min64(SIMD_WIDTH, tile->rows - first); i++)
            store_y_row(tile, s->rows + i * tile->columns, tile->first_row + first + i);
    }
}

static void multiply_few_rows(const tile_t *tile) {
    float *x = tile->scratch->x_transposed, *w = tile->scratch->w, *y = tile->scratch->rows;
    int64_t k_end = tile->gemm->problem.k;
    memset(y, 0, (size_t)tile->rows * TILE_COLUMNS * sizeof *y);
    for (int64_t k = 0; k < k_end; k += FEW_ROWS_DEPTH) {
        int64_t depth = min64(FEW_ROWS_DEPTH, k_end - k), width = round_up(depth, SIMD_WIDTH);
        size_t padding_bytes = (size_t)(width - depth) * sizeof(float);
        memset(w + depth, 0, padding_bytes);
        for (int64_t i = 0; i < tile->rows; i++) {
            load_x_row(tile, x + i * width, tile->first_row + i, k, depth);
            memset(x + i * width + depth, 0, padding_bytes);
        }
        for (int64_t j = 0; j < tile->columns; j++) {
            load_w_row(tile, w, tile->first_column + j, k, depth, 2 * k_end);
            for (int64_t i = 0; i < tile->rows; i++)
                y[i * TILE_COLUMNS + j] += tile->simd->dot(x + i * width, w, width);
        }
    }
    for (int64_t i = 0; i < tile->rows; i++)
        store_y_row(tile, y + i * TILE_COLUMNS, tile->first_row + i);
}

static void multiply(const tile_t *tile) {
    const attnd_grouped_gemm_problem_t *p = &tile->gemm->problem;
    for (int64_t k = 0; k < p->k; k += DEPTH) {
        int depth = (int)min64(DEPTH, p->k - k);
        load_x(tile, k, depth);
        for (int64_t column = 0; column < tile->columns; column += STRIP_COLUMNS) {
            simd_matmul_t product = {.m = (int)min64(STRIP_COLUMNS, tile->columns - column),
                                     .n = tile->width,
                                     .k = depth,
                                     .a = tile->scratch->w,
                                     .b = tile->scratch->x_transposed,
                                     .b_stride = tile->stride,
                                     .c = tile->scratch->y_transposed + column * tile->stride,
                                     .c_stride = tile->stride,
                                     .accumulate = k > 0};
            (p->w_is_kn ? load_w_kn : load_w_nk)(tile, tile->first_column + column, k, &product);
            tile->simd->matmul(&product);
        }
    }
    store_y(tile);
}

static int64_t segment_of_slot(const cpu_gemm_t *gemm, int64_t slot) {
    int64_t low = 0, high = gemm->problem.num_segments;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        *(first_slot(gemm, middle) <= slot ? &low : &high) = middle;
    }
    return low;
}

static void tile_task(void *context, int64_t task, void *scratch) {
    const tiling_t *tiling = context;
    const cpu_gemm_t *gemm = tiling->gemm;
    task += tiling->first_task;
    const attnd_grouped_gemm_tensors_t *t = &gemm->tensors;
    int64_t slot = task / tiling->tasks_per_slot, segment = segment_of_slot(gemm, slot);
    tile_t tile = {.gemm = gemm,
                   .simd = tiling->simd,
                   .scratch = scratch,
                   .weight = t->weight_indices ? t->weight_indices[segment] : segment,
                   .first_row =
                       t->seg_indptr[segment] + (slot - first_slot(gemm, segment)) * TILE_ROWS,
                   .first_column = task % tiling->tasks_per_slot * tiling->tile_columns};
    tile.rows = (int)min64(TILE_ROWS, t->seg_indptr[segment + 1] - tile.first_row);
    if (tile.rows <= 0)
        return;
    tile.columns = (int)min64(tiling->tile_columns, gemm->problem.n - tile.first_column);
    tile.width = (int)round_up(tile.rows, SIMD_WIDTH);
    tile.stride = tile.width | PADDING;
    (tile.rows <= FEW_ROWS && !gemm->problem.w_is_kn ? multiply_few_rows : multiply)(&tile);
}

int64_t cpu_gemm_count_tasks(const attnd_device_t *device, const cpu_gemm_t *gemm) {
    return choose_tiling(device, gemm).num_tasks;
}

void cpu_gemm(const attnd_device_t *device, const cpu_gemm_t *gemm, int64_t share, int64_t shares) {
    tiling_t tiling = choose_tiling(device, gemm);
    int64_t each = ceil_div(tiling.num_tasks, shares);
    tiling.first_task = min64(share * each, tiling.num_tasks);
    parallel_for(device, min64(each, tiling.num_tasks - tiling.first_task), tile_task, &tiling);
}

double cpu_gemm_cost(const attnd_grouped_gemm_problem_t *p) {
    enum { WIDENING = 8 }; /* what loading a weight costs */
    return ((double)p->m + WIDENING * (double)min64(p->m, p->num_segments)) * p->n * p->k;
}

static attnd_status_t plan_gemm(attnd_plan_t *plan) {
    const attnd_grouped_gemm_problem_t *p = &plan->problem.gemm;
    tiling_t tiling = choose_tiling(plan->device, &(cpu_gemm_t){.problem = *p});
    cpu_plan_slices(plan, tiling.num_tasks, cpu_gemm_cost(p));
    return ATTND_OK;
}

static attnd_status_t run_gemm(const attnd_plan_t *plan, const void *tensors,
                               const attnd_launch_t *launch) {
    cpu_gemm_t gemm = {.problem = plan->problem.gemm,
                       .tensors = *(const attnd_grouped_gemm_tensors_t *)tensors,
                       .x_dtype = plan->problem.gemm.dtype,
                       .w_scale_dtype = ATTND_FP32};
    tiling_t tiling = choose_tiling(plan->device, &gemm);
    cpu_run_slice(plan, launch, tiling.num_tasks, tile_task, &tiling);
    return ATTND_OK;
}

const kernel_t gemm_cpu = {
    .name = "cpu_gemm", .family = FAMILY_CPU, .plan = plan_gemm, .run = run_gemm};
