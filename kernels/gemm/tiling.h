/* How the GPU families cut a grouped GEMM into tiles. cost.h chooses among the ways.
 *
 * A tile is some tokens (rows of x) of one segment times some rows of its weight. The host chooses
 * how large a tile may be; the kernel reads the segments and finds the tiles (schedule.cuh). */
#pragma once

#include "kernels/gemm/gemm.h"

BEGIN_C

enum {
    GEMM_STEP_BYTES = 128, /* of k, in one stage of the pipeline */
    GEMM_SUBTILE = 32,     /* a tile's tokens are loaded and multiplied in multiples of this */
    GEMM_GROUP_ROWS = 64,  /* weight rows of one multiplying warp group */
    GEMM_MAX_GROUPS = 2,
    GEMM_MAX_TOKENS = 256,
    /* A tile of more weight rows than the groups have has a third panel, of which each group takes
     * half the tokens. It costs as much as if it had at least this many. */
    GEMM_LEAST_SHARED_TOKENS = 128,
};

/* The Hopper kernel's shared memory, and the slabs of tokens that it multiplies under block scales.
 */
enum {
    GEMM_SHARED_BYTES = 227 << 10,
    GEMM_CONTROL_BYTES = 3 << 10,
    GEMM_ROUND_TOKENS = 64, /* of y, that a group rounds and stages at once */
    GEMM_STAGED_ROUNDS = 2,
    /* For one group and for two. With more weights in flight, DRAM is up to 10% slower. */
    GEMM_MAX_STAGES = 12,
    GEMM_MAX_WIDE_STAGES = 8,
    GEMM_SLAB = 64,
};

typedef struct {
    const char *name;
    int32_t weight_rows;  /* of one block */
    int32_t tokens;       /* at most */
    int32_t cluster_size; /* blocks in a cluster, which share tokens and take neighbouring rows */
} gemm_shape_t;

typedef struct {
    gemm_shape_t shape;
    /* Where the last wave leaves clusters idle, its tiles are cut into at most this many splits
     * along the tokens, and then along k; see gemm_split_last_wave. */
    int32_t token_splits, k_splits;
} gemm_tiling_t;

typedef struct {
    uint32_t of_tokens, of_k;
    uint32_t tail_steps; /* of the second split, if k has two */
} gemm_splits_t;

/* How the `tiles` of a last wave are cut, within a tiling's limits. Publishing a tail's sums takes
 * about as long as GEMM_PUBLISH_STEPS steps, and the tails should end before the heads. */
enum { GEMM_PUBLISH_STEPS = 6 };
HOST_DEVICE gemm_splits_t gemm_split_last_wave(uint32_t tiles, uint32_t clusters, uint32_t steps,
                                               uint32_t most_of_tokens, uint32_t most_of_k) {
    uint32_t room = clusters / tiles;
    gemm_splits_t splits = {1, 1, 0};
    if (room > 1)
        splits.of_tokens = room < most_of_tokens ? room : most_of_tokens;
    uint32_t slots = tiles * splits.of_tokens;
    room = clusters / slots;
    /* A cluster stops at an empty split of the tokens, so it may take only one tail of those. */
    bool has_tails =
        most_of_k > 1 && (room == 1 ? splits.of_tokens == 1 : most_of_k == 2 || room == 2);
    if (!has_tails) {
        splits.of_k = room < most_of_k ? room : most_of_k;
        return splits;
    }
    /* The most tails that an idle cluster takes. */
    uint32_t tails = slots < clusters ? (clusters - 1) / (clusters - slots) : steps;
    uint32_t publishing = tails * GEMM_PUBLISH_STEPS;
    splits.tail_steps = steps > publishing ? (steps - publishing) / (tails + 1) : 0;
    splits.of_k = splits.tail_steps > 2 ? 2 : 1;
    return splits;
}

static inline int32_t gemm_k_steps(const attnd_grouped_gemm_problem_t *problem) {
    int64_t element_bytes = problem->dtype == ATTND_FP8_E4M3 ? 1 : 2;
    return (int32_t)ceil_div(problem->k * element_bytes, GEMM_STEP_BYTES);
}

static inline bool gemm_has_block_scales(const attnd_grouped_gemm_problem_t *problem) {
    return problem->x_scaling == ATTND_SCALE_BLOCK || problem->w_scaling == ATTND_SCALE_BLOCK;
}

/* How many clusters it takes to cover n. */
static inline int32_t gemm_columns(const attnd_grouped_gemm_problem_t *problem,
                                   const gemm_shape_t *shape) {
    return (int32_t)ceil_div(problem->n, (int64_t)shape->weight_rows * shape->cluster_size);
}

static inline int32_t gemm_groups(const gemm_shape_t *shape) {
    return shape->weight_rows > GEMM_GROUP_ROWS ? GEMM_MAX_GROUPS : 1;
}

static inline bool gemm_has_third_panel(const gemm_shape_t *shape) {
    return shape->weight_rows > GEMM_MAX_GROUPS * GEMM_GROUP_ROWS;
}

/* Of each group. Room for a second round would cost the tallest tile one of its few stages. */
static inline int32_t gemm_sm90_staged_rows(const gemm_shape_t *shape) {
    int32_t rounds = gemm_has_third_panel(shape) ? 1 : GEMM_STAGED_ROUNDS;
    return (int32_t)min64(shape->tokens, (int64_t)rounds * GEMM_ROUND_TOKENS);
}

/* Where no tile needs the shape's last subtile, the Hopper kernel leaves it out of its stages.
 * Under block scales it cannot, since the tensor cores read whole slabs. */
static inline int32_t gemm_sm90_stage_rows(const attnd_grouped_gemm_problem_t *problem,
                                           const gemm_shape_t *shape, bool is_narrow) {
    bool spares = is_narrow && !gemm_has_block_scales(problem);
    return shape->weight_rows + shape->tokens - (spares ? GEMM_SUBTILE : 0);
}

static inline int32_t gemm_sm90_stages(const gemm_shape_t *shape, int32_t stage_rows) {
    int32_t free_rows = (GEMM_SHARED_BYTES - GEMM_CONTROL_BYTES) / GEMM_STEP_BYTES -
                        gemm_groups(shape) * gemm_sm90_staged_rows(shape);
    return (int32_t)min64(free_rows / stage_rows,
                          gemm_groups(shape) == 1 ? GEMM_MAX_STAGES : GEMM_MAX_WIDE_STAGES);
}

/* Every shape that the planner can choose on this family. Returns their number. */
size_t gemm_shapes(family_t family, const gemm_shape_t **shapes);

/* Whether the family's kernel for this problem has this shape. */
bool gemm_shape_suits(family_t family, const attnd_grouped_gemm_problem_t *problem,
                      const gemm_shape_t *shape);

/* How many clusters the device runs at once. */
int32_t gemm_resident_clusters(const attnd_device_t *device, family_t family,
                               const gemm_shape_t *shape);

/* A histogram of the segments' lengths, in subtiles. The last bin takes all longer segments. */
enum { GEMM_LONG_SEGMENT = 64 };
typedef struct {
    double counts[GEMM_LONG_SEGMENT + 1];
    double long_subtiles; /* the total length of those in the last bin */
    double num_occupied;
} gemm_segments_t;

/* Without expected_indptr, each row is taken to have chosen its segment at random. */
gemm_segments_t gemm_expected_segments(const attnd_grouped_gemm_problem_t *problem);

/* The same if all segments are equally long. */
gemm_segments_t gemm_equal_segments(const attnd_grouped_gemm_problem_t *problem);

/* What a shape cuts the segments into. A cluster's blocks count as one tile. */
typedef struct {
    int64_t count;
    double mean_subtiles, most_subtiles;
} gemm_tiles_t;

gemm_tiles_t gemm_count_tiles(const attnd_grouped_gemm_problem_t *problem,
                              const gemm_segments_t *segments, const gemm_shape_t *shape);

typedef struct {
    gemm_tiling_t tiling;
    gemm_tiles_t tiles;
    int32_t tail_steps; /* see gemm_splits_t */
} gemm_candidate_t;

/* What the kernel makes of a tiling if the segments turn out so: it splits only as far as the last
 * wave has room. */
gemm_candidate_t gemm_sm90_apply(const attnd_device_t *device,
                                 const attnd_grouped_gemm_problem_t *problem,
                                 const gemm_segments_t *segments, gemm_tiling_t tiling);

/* Lists every tiling that is worth considering on Hopper, and returns their number. */
enum { GEMM_MAX_CANDIDATES = 90 };
size_t gemm_sm90_candidates(const attnd_device_t *device,
                            const attnd_grouped_gemm_problem_t *problem,
                            const gemm_segments_t *segments,
                            gemm_candidate_t candidates[GEMM_MAX_CANDIDATES]);

END_C
