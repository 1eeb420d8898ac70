/* Launches the Hopper grouped GEMM of sm90.cuh. */
#include "kernels/gemm/sm90.cuh"

#include "core/dtype.h"
#include "kernels/device/tensor_map.cuh"

using namespace gemm90;

constexpr uint32_t SHARED_BYTES = 227 * KIB;

static summing summing_of(const attnd_grouped_gemm_problem_t &problem) {
    if (gemm_has_block_scales(&problem))
        return summing::scaled;
    return problem.dtype == ATTND_FP8_E4M3 && !problem.fast_accum ? summing::promoted
                                                                  : summing::direct;
}

template <typename T>
static kernel_function half_instance(bool w_is_kn, bool profile) {
    return w_is_kn ? instance<variant<T, summing::direct, major::mn>>(profile)
                   : instance<variant<T, summing::direct>>(profile);
}

static kernel_function choose_instance(const attnd_grouped_gemm_problem_t &problem, bool profile) {
    if (problem.dtype == ATTND_FP8_E4M3)
        return fp8_instance(summing_of(problem), profile);
    return problem.dtype == ATTND_FP16 ? half_instance<half>(problem.w_is_kn, profile)
                                       : half_instance<bfloat16>(problem.w_is_kn, profile);
}

/* [G, N, K] weights are seen as pairs of eight rows: neighbours, or gate rows and their up rows. */
static attnd_status_t map_weights(CUtensorMap *map, const gemm_job_t &job, const void *w) {
    int bytes = (int)dtype_size(job.problem.dtype), step = GEMM_STEP_BYTES / bytes;
    int64_t n = job.problem.n, k = job.problem.k;
    tensor_axis weights = {job.problem.num_weights, n * k, 1};
    if (job.problem.w_is_kn)
        return tensor_map_encode(map, w, bytes, {{n, 1, GEMM_GROUP_ROWS}, {k, n, step}, weights});
    tensor_axis in_pair = {2, (job.gated ? n / 2 : 8) * k, 2};
    tensor_axis pairs = {n / 16, (job.gated ? 8 : 16) * k, job.tiling.shape.weight_rows / 16};
    return tensor_map_encode(map, w, bytes, {{k, 1, step}, {8, k, 8}, in_pair, pairs, weights}, 128,
                             gemm_knobs[3] ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                           : CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

/* TMA clips only at the edge of an axis, and a segment's last piece must spare the next segment.
 * So the map starts a piece before y and has two axes of rows: a store of `count` rows starts
 * `count` from the edge of the first axis, and the second one says where those rows end. */
static attnd_status_t map_output(CUtensorMap *map, const gemm_job_t &job, void *y) {
    int64_t width = job.problem.n / (job.gated ? 2 : 1);
    int box = GEMM_GROUP_ROWS / (job.gated ? 2 : 1);
    void *start = (void *)((uintptr_t)y - GEMM_PIECE * width * 2);
    return tensor_map_encode(
        map, start, 2,
        {{width, 1, box}, {GEMM_PIECE, width, GEMM_PIECE}, {job.problem.m + 1, width, 1}}, box * 2);
}

static attnd_status_t map_tensors(params &p, const gemm_job_t &job,
                                  const attnd_grouped_gemm_tensors_t &tensors) {
    const attnd_grouped_gemm_problem_t &problem = job.problem;
    int bytes = (int)dtype_size(problem.dtype);
    TRY(map_weights(&p.w, job, tensors.w));
    TRY(tensor_map_encode(
        &p.x, tensors.x, bytes,
        {{problem.k, 1, GEMM_STEP_BYTES / bytes}, {problem.m, problem.k, GEMM_PIECE}}, 128,
        gemm_knobs[3] ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B));
    return map_output(&p.y, job, tensors.y);
}

/* Returns the bytes in use. */
static uint32_t lay_out_shared(params &p, int tokens, summing mode) {
    int pieces = tokens / GEMM_PIECE;
    uint32_t scale_bytes = mode == summing::scaled ? tokens * sizeof(float) : 0;
    p.staging_bytes = min(pieces, staged_pieces(mode)) * PIECE_BYTES;
    p.stages_at = sizeof(control) + p.groups * p.staging_bytes;
    p.stage_bytes = p.groups * GROUP_BYTES + pieces * PIECE_BYTES;
    p.stages = min((int)((SHARED_BYTES - p.stages_at) / (p.stage_bytes + scale_bytes)), MAX_STAGES);
    if (gemm_knobs[4])
        p.stages = min(p.stages, gemm_knobs[4]);
    p.block_scales_at = p.stages_at + p.stages * p.stage_bytes;
    return p.block_scales_at + p.stages * scale_bytes;
}

attnd_status_t gemm_sm90_launch(const gemm_job_t *job, const attnd_grouped_gemm_tensors_t *tensors,
                                const attnd_launch_t *launch) {
    const attnd_grouped_gemm_problem_t &problem = job->problem;
    const gemm_shape_t &shape = job->tiling.shape;
    params p = {};
    TRY(map_tensors(p, *job, *tensors));
    p.schedule = tile_schedule(*job, *tensors);
    p.groups = shape.weight_rows / GEMM_GROUP_ROWS;
    p.cluster = shape.cluster;
    p.out_dtype = problem.out_dtype;
    p.gated = job->gated;
    p.n = problem.n;
    p.y_fp32 = (float *)tensors->y;
    p.scales = gemm_scales(problem, *tensors);
    if (job->tiling.k_parts > 1) {
        p.counters = (uint32_t *)((char *)launch->table + job->counters_at);
        p.partials = (float4 *)((char *)launch->workspace + job->partials_at);
    }
    p.profile = {launch->profile, launch->profile_bytes};
    memcpy(p.knobs, gemm_knobs, sizeof p.knobs);
    launch_shape grid = {.grid = dim3(job->num_teams * shape.cluster),
                         .threads = THREADS,
                         .shared_bytes = lay_out_shared(p, shape.tokens, summing_of(problem)),
                         .cluster = shape.cluster,
                         .dependent = !gemm_knobs[5]};
    kernel_function kernel = choose_instance(problem, launch->profile);
    TRY(cuda_allow_shared((const void *)kernel, SHARED_BYTES));
    return cuda_launch(kernel, grid, launch->stream, p);
}
