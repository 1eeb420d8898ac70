#include "kernels/gemm/tiling.h"

#include <math.h>

#define SM90_SHAPE(rows, tokens, cluster)                                                          \
    { "sm90_gemm_" #cluster "x" #rows "x" #tokens, rows, tokens, cluster }

/* Multicast pays only on the widest tile: on narrower ones a block runs faster alone. */
static const gemm_shape_t sm90_shapes[] = {
    SM90_SHAPE(128, 32, 1),  SM90_SHAPE(128, 64, 1),  SM90_SHAPE(128, 96, 1),
    SM90_SHAPE(128, 128, 1), SM90_SHAPE(128, 160, 1), SM90_SHAPE(128, 256, 2),
    SM90_SHAPE(128, 256, 1), SM90_SHAPE(64, 32, 1),   SM90_SHAPE(64, 64, 1),
    SM90_SHAPE(64, 128, 1),
};

static const gemm_shape_t portable_shapes[] = {
    {"portable_gemm_64x64", 64, 64, 1},
    {"portable_gemm_128x128", 128, 128, 1},
};

size_t gemm_shapes(family_t family, const gemm_shape_t **shapes) {
    *shapes = family == FAMILY_SM90 ? sm90_shapes : portable_shapes;
    return family == FAMILY_SM90 ? COUNT_OF(sm90_shapes) : COUNT_OF(portable_shapes);
}

bool gemm_shape_suits(family_t family, const attnd_grouped_gemm_problem_t *problem,
                      const gemm_shape_t *shape) {
    if (family != FAMILY_SM90)
        return problem->dtype != ATTND_FP8_E4M3 || shape->tokens == 64;
    /* Under block scales, every group needs room for whole slabs. */
    int32_t groups = shape->weight_rows / GEMM_GROUP_ROWS;
    return !gemm_has_block_scales(problem) || shape->tokens % (groups * GEMM_SLAB) == 0;
}

int32_t gemm_resident_clusters(const attnd_device_t *device, family_t family,
                               const gemm_shape_t *shape) {
    if (family == FAMILY_SM90)
        return (int32_t)max64(device->num_units / shape->cluster_size, 1);
    return device->num_units * (device->shared_bytes >= 200 * KIB ? 2 : 1);
}

/* ---- The segments, counted by their number of subtiles ---- */

enum { LONG_SEGMENT = 64 }; /* in subtiles; those this long are taken to be all alike */

typedef struct {
    double counts[LONG_SEGMENT + 1], long_subtiles, total;
} histogram_t;

static void histogram_add(histogram_t *histogram, int64_t rows, double count) {
    int64_t subtiles = ceil_div(rows, GEMM_SUBTILE);
    histogram->counts[min64(subtiles, LONG_SEGMENT)] += count;
    histogram->long_subtiles += subtiles >= LONG_SEGMENT ? (double)subtiles * count : 0;
    histogram->total += subtiles > 0 ? count : 0;
}

static histogram_t count_segments(const attnd_grouped_gemm_problem_t *problem) {
    static const double normal_eighths[] = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
    histogram_t histogram = {0};
    const int32_t *indptr = problem->expected_indptr;
    if (indptr) {
        for (int32_t i = 0; i < problem->num_segments; i++)
            histogram_add(&histogram, indptr[i + 1] - indptr[i], 1);
        return histogram;
    }
    double m = problem->m, all = problem->num_segments;
    double occupied = all * (1 - pow(1 - 1 / all, m));
    double mean = m / occupied, deviation = sqrt(m / all * (1 - 1 / all));
    for (size_t i = 0; i < COUNT_OF(normal_eighths); i++)
        histogram_add(&histogram, llround(fmax(mean + normal_eighths[i] * deviation, 1)),
                      occupied / 8);
    return histogram;
}

/* What a shape cuts the segments into. */
typedef struct {
    int64_t tiles; /* of clusters */
    double mean_subtiles, most_subtiles;
} tiles_t;

static tiles_t count_tiles(const attnd_grouped_gemm_problem_t *problem,
                           const histogram_t *histogram, const gemm_shape_t *shape) {
    double strips = 0, subtiles = 0, most = 0;
    for (int i = 1; i <= LONG_SEGMENT; i++) {
        double count = histogram->counts[i];
        if (count == 0)
            continue;
        double length = i < LONG_SEGMENT ? i : histogram->long_subtiles / count;
        double cuts = ceil(length * GEMM_SUBTILE / shape->tokens);
        strips += count * cuts;
        subtiles += count * length;
        most = fmax(most, ceil(length / cuts));
    }
    return (tiles_t){llround(strips) * gemm_columns(problem, shape), subtiles / strips, most};
}

/* ---- The cost model for Hopper, in microseconds ----
 *
 * Its constants are fitted to cold timings on an H100: every tiling of 100 problems. */

static const double SUBTILE_US = 0.0327;    /* a group's products of one subtile and step */
static const double PROMOTE_US = 0.081;     /* what a promoting group adds to them */
static const double LOAD_ROW_US = 0.00080;  /* one row of a stage, from L2 */
static const double MULTICAST_STEPS = 0.99; /* it saves power, which buys clock speed */
static const double LATENCY_US = 1.44;      /* from freeing a stage to its being full again */
static const double TILE_US = 0.46, STORE_SUBTILE_US = 0.32;
static const double SPLIT_US = 2.8, SPLIT_SUBTILE_US = 0.12;
static const double SECOND_GROUP_US = 0.64, SECOND_BLOCK_US = 0.6; /* longer starts and ends */
static const double DRAM_BYTES_PER_US = 2.8e6;

/* The time of things that overlap, but less well the more alike their times are. */
static double overlapped(double a, double b, double c) {
    return sqrt(sqrt(a * a * a * a + b * b * b * b + c * c * c * c));
}

static double tile_us(const attnd_grouped_gemm_problem_t *problem, const gemm_shape_t *shape,
                      double subtiles, double steps) {
    int groups = shape->weight_rows / GEMM_GROUP_ROWS;
    double own = subtiles,
           all = groups * subtiles; /* what the busiest group multiplies, and all do */
    if (gemm_has_block_scales(problem)) {
        double slabs = ceil(subtiles * GEMM_SUBTILE / GEMM_SLAB),
               each = groups * (GEMM_SLAB / (double)GEMM_SUBTILE);
        own = ceil(slabs / groups) * each;
        all = slabs * each;
    }
    bool promotes = problem->dtype == ATTND_FP8_E4M3 && !problem->fast_accum;
    double multiplying = fmax(SUBTILE_US * all, SUBTILE_US * own + promotes * PROMOTE_US);
    double loading = LOAD_ROW_US * (shape->weight_rows + subtiles * GEMM_SUBTILE);
    double waiting = LATENCY_US / gemm_sm90_stages(shape);
    double step =
        overlapped(multiplying, loading, waiting) * (shape->cluster_size > 1 ? MULTICAST_STEPS : 1);
    return steps * step + TILE_US + subtiles * STORE_SUBTILE_US;
}

static double dram_us(const attnd_grouped_gemm_problem_t *problem, const histogram_t *histogram) {
    double m = problem->m, n = problem->n,
           row_bytes = (double)gemm_k_steps(problem) * GEMM_STEP_BYTES;
    return ((histogram->total * n + m) * row_bytes + 2 * m * n) / DRAM_BYTES_PER_US;
}

/* Less the time that all tilings share. */
static double launch_us(const attnd_grouped_gemm_problem_t *problem, const gemm_tiling_t *tiling,
                        tiles_t tiles, int64_t clusters, double memory_us) {
    const gemm_shape_t *shape = &tiling->shape;
    double steps = gemm_k_steps(problem),
           whole = tile_us(problem, shape, tiles.mean_subtiles, steps);
    double split_subtiles = fmax(tiles.mean_subtiles / tiling->token_splits, 1);
    int64_t waves = tiles.tiles / clusters;
    double busy =
        (double)waves * whole + (tile_us(problem, shape, tiles.most_subtiles, steps) - whole) / 2;
    if (tiles.tiles % clusters)
        busy += tile_us(problem, shape, split_subtiles, steps / tiling->k_splits);
    int groups = shape->weight_rows / GEMM_GROUP_ROWS;
    double us = overlapped(busy, memory_us, 0) + (groups - 1) * SECOND_GROUP_US +
                (shape->cluster_size - 1) * SECOND_BLOCK_US;
    if (tiling->k_splits > 1)
        us += SPLIT_US + SPLIT_SUBTILE_US * tiling->k_splits * split_subtiles * groups;
    return us;
}

static gemm_tiling_t choose_for_sm90(const attnd_device_t *device,
                                     const attnd_grouped_gemm_problem_t *problem,
                                     const histogram_t *histogram) {
    static const int32_t cuts[][2] = {{1, 1}, {2, 1}, {1, 2}, {1, 4}, {1, 8}, {1, 16}};
    gemm_tiling_t best = {0};
    double best_us = INFINITY, memory_us = dram_us(problem, histogram);
    for (size_t i = 0; i < COUNT_OF(sm90_shapes); i++) {
        const gemm_shape_t *shape = &sm90_shapes[i];
        if (!gemm_shape_suits(FAMILY_SM90, problem, shape))
            continue;
        tiles_t tiles = count_tiles(problem, histogram, shape);
        int64_t clusters = gemm_resident_clusters(device, FAMILY_SM90, shape),
                last_wave = tiles.tiles % clusters;
        int64_t room = last_wave ? clusters / last_wave : 1;
        for (size_t j = 0; j < COUNT_OF(cuts); j++) {
            gemm_tiling_t tiling = {*shape, cuts[j][0], cuts[j][1]};
            if (tiling.token_splits * tiling.k_splits > room ||
                tiling.k_splits > gemm_k_steps(problem))
                break;
            double us = launch_us(problem, &tiling, tiles, clusters, memory_us);
            if (us < best_us) {
                best = tiling;
                best_us = us;
            }
        }
    }
    return best;
}

/* The large tile multiplies half as fast again, if it is more than half full and gives most SMs
 * work. */
static gemm_tiling_t choose_for_portable(const attnd_device_t *device,
                                         const attnd_grouped_gemm_problem_t *problem,
                                         const histogram_t *histogram) {
    const gemm_shape_t *large = &portable_shapes[1];
    tiles_t tiles = count_tiles(problem, histogram, large);
    bool pays = gemm_shape_suits(FAMILY_PORTABLE, problem, large) &&
                tiles.mean_subtiles * GEMM_SUBTILE > 0.6 * large->tokens &&
                3 * tiles.tiles >= 2 * (int64_t)device->num_units;
    return (gemm_tiling_t){portable_shapes[pays], 1, 1};
}

gemm_tiling_t gemm_choose_tiling(const attnd_device_t *device, family_t family,
                                 const attnd_grouped_gemm_problem_t *problem) {
    if (problem->m == 0)
        return (gemm_tiling_t){family == FAMILY_SM90 ? sm90_shapes[0] : portable_shapes[0], 1, 1};
    histogram_t histogram = count_segments(problem);
    return family == FAMILY_SM90 ? choose_for_sm90(device, problem, &histogram)
                                 : choose_for_portable(device, problem, &histogram);
}
