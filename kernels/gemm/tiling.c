#include "kernels/gemm/tiling.h"

#include <math.h>

#define SM90_SHAPE(rows, tokens, cluster)                                                          \
    { "sm90_gemm_" #cluster "x" #rows "x" #tokens, rows, tokens, cluster }

/* Smallest first: of equally fast shapes, the one with the most stages wins. */
static const gemm_shape_t sm90_shapes[] = {
    SM90_SHAPE(128, 32, 1),  SM90_SHAPE(128, 64, 1),  SM90_SHAPE(128, 64, 2),
    SM90_SHAPE(128, 128, 1), SM90_SHAPE(128, 128, 2), SM90_SHAPE(128, 192, 2),
    SM90_SHAPE(128, 256, 1), SM90_SHAPE(128, 256, 2), SM90_SHAPE(64, 32, 1),
    SM90_SHAPE(64, 64, 1),   SM90_SHAPE(64, 64, 2),   SM90_SHAPE(64, 128, 2),
    SM90_SHAPE(64, 256, 2),
};

static const gemm_shape_t portable_shapes[] = {
    {"portable_gemm_64x64", 64, 64, 1},
    {"portable_gemm_128x128", 128, 128, 1},
};

size_t gemm_shapes(family_t family, const gemm_shape_t **shapes) {
    *shapes = family == FAMILY_SM90 ? sm90_shapes : portable_shapes;
    return family == FAMILY_SM90 ? COUNT_OF(sm90_shapes) : COUNT_OF(portable_shapes);
}

int32_t gemm_resident_teams(const attnd_device_t *device, family_t family,
                            const gemm_shape_t *shape) {
    if (family == FAMILY_SM90)
        return (int32_t)max64(device->num_units / shape->cluster, 1);
    return device->num_units * (device->shared_bytes >= 200 * KIB ? 2 : 1);
}

/* ---- The segments, as the model sees them ---- */

enum { MAX_SAMPLES = 64 };

/* Each sample stands for `weight` segments. */
typedef struct {
    int32_t count, pieces[MAX_SAMPLES];
    double weight;
} samples_t;

static void sample_segments(const attnd_grouped_gemm_problem_t *problem, samples_t *samples) {
    static const double deviations[] = {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
    const int32_t *indptr = problem->expected_indptr;
    int64_t segments = max64(problem->num_segments, 1);
    if (indptr && problem->m > 0) {
        samples->count = (int32_t)min64(segments, MAX_SAMPLES);
        for (int32_t i = 0; i < samples->count; i++) {
            int64_t at = i * segments / samples->count;
            samples->pieces[i] = (int32_t)ceil_div(indptr[at + 1] - indptr[at], GEMM_PIECE);
        }
    } else {
        segments = min64(segments, max64(problem->m, 1));
        double mean = (double)problem->m / (double)segments;
        double deviation = sqrt(mean * (1 - 1 / (double)segments));
        samples->count = COUNT_OF(deviations);
        for (int32_t i = 0; i < samples->count; i++)
            samples->pieces[i] =
                (int32_t)ceil(fmax(mean + deviations[i] * deviation, 1) / GEMM_PIECE);
    }
    samples->weight = (double)segments / samples->count;
}

gemm_tiling_t gemm_choose_tiling(const attnd_device_t *device, family_t family,
                                 const attnd_grouped_gemm_problem_t *problem) {
    samples_t samples;
    sample_segments(problem, &samples);
    int32_t most = 1;
    for (int32_t i = 0; i < samples.count; i++)
        most = (int32_t)max64(most, samples.pieces[i]);
    if (family != FAMILY_SM90) {
        int64_t tiles = ceil_div(problem->m, 128) * ceil_div(problem->n, 128);
        bool large =
            problem->dtype != ATTND_FP8_E4M3 && most > 2 && tiles * 3 >= device->num_units * 2;
        return (gemm_tiling_t){portable_shapes[large], 1, 1};
    }
    return (gemm_tiling_t){sm90_shapes[most <= 1   ? 0
                                       : most <= 2 ? 2
                                       : most <= 4 ? 4
                                                   : 7],
                           2, gemm_k_steps(problem) >= 16 && most <= 4 ? 4 : 1};
}
