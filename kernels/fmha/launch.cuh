/* What the GPU kernels of training attention are told, and how their launchers work it out. */
#pragma once

#include "kernels/device/cuda.cuh"
#include "kernels/fmha/dropout.h"
#include "kernels/fmha/tiles.h"
#include "kernels/tile/softmax.cuh"

/* The places in a token of `qkv`. */
enum qkv_part { PART_Q, PART_K, PART_V, PARTS };

struct fmha_scalars {
    int num_heads;
    bool causal;
    float sm_scale, log2_scale; /* the second turns a score into a power of two */
    float inverse_log2_scale;
    float keep_rate, inverse_keep_rate;
    uint32_t thresholds; /* in both halves */
    uint64_t seed;

    explicit fmha_scalars(const attnd_fmha_problem_t &problem)
        : num_heads(problem.num_heads), causal(problem.causal), sm_scale(problem.sm_scale),
          log2_scale(problem.sm_scale * LOG2_E), inverse_log2_scale(1 / log2_scale),
          keep_rate(1 - problem.p_dropout), inverse_keep_rate(1 / keep_rate),
          thresholds(dropout_threshold(problem.p_dropout) * 0x10001), seed(problem.seed) {
    }

    __device__ row_scales scales() const {
        return {{log2_scale, log2_scale}};
    }

    /* Counts rows of head_dim values, in [T, H] and in [T, 3, H]. */
    __device__ int64_t row(int token, int head) const {
        return (int64_t)token * num_heads + head;
    }

    __device__ int64_t row(int token, int part, int head) const {
        return ((int64_t)token * PARTS + part) * num_heads + head;
    }
};

struct fmha_item : fmha_tile_t {
    int head;

    /* How many keys the tile's queries see. */
    __device__ int visible_keys(bool causal) const {
        return causal ? min(length, first + FMHA_TILE_ROWS) : length;
    }
};

/* The items of one launch; see tiles.h. */
struct fmha_items {
    const fmha_header_t *header;
    const int32_t *cu_seqlens;
    const fmha_tile_t *tiles;
    int batch_size;
    int begin = 0, planned_end; /* the end is negative if only the table knows it */

    fmha_items(const attnd_plan_t *plan, const attnd_launch_t *launch) {
        const fmha_tiles_t *state = PLAN_STATE(plan, const fmha_tiles_t);
        const char *table = (const char *)launch->table;
        header = (const fmha_header_t *)table;
        cu_seqlens = (const int32_t *)(table + state->cu_seqlens_offset);
        tiles = (const fmha_tile_t *)(table + state->tiles_offset);
        batch_size = plan->problem.fmha.batch_size;
        planned_end = state->num_items;
        if (plan->options.replayable) {
            planned_end = -1;
        } else if (launch->slice && plan->info.num_slices > 1) {
            const int32_t *ends = PLAN_TABLE(plan, const int32_t, state->slice_ends_offset);
            begin = launch->slice > 1 ? ends[launch->slice - 2] : 0;
            planned_end = ends[launch->slice - 1];
        }
    }

    /* A block for each item, or `otherwise` blocks if their number is not known. */
    unsigned blocks(int otherwise) const {
        return planned_end < 0 ? otherwise : planned_end - begin;
    }

    __device__ int end() const {
        return planned_end < 0 ? header->num_items : planned_end;
    }

    __device__ fmha_item at(int index, int num_heads) const {
        int4 tile = __ldg((const int4 *)tiles + index / num_heads);
        return {{tile.x, tile.y, tile.z, tile.w}, index % num_heads};
    }
};

/* Returns call(T(), std::integral_constant<int, D>()) for the problem's type and head size. */
template <typename Call>
attnd_status_t with_type_and_dim(const attnd_fmha_problem_t &problem, Call call) {
    auto with_dim = [&](auto type) {
        if (problem.head_dim == 32)
            return call(type, std::integral_constant<int, 32>());
        if (problem.head_dim == 64)
            return call(type, std::integral_constant<int, 64>());
        return call(type, std::integral_constant<int, 128>());
    };
    return problem.dtype == ATTND_FP16 ? with_dim(half()) : with_dim(bfloat16());
}

/* Writes the slice's part of `probs` from `lse`, if it is wanted. */
attnd_status_t fmha_write_probs(const attnd_plan_t *plan, const attnd_fmha_fwd_tensors_t *tensors,
                                const attnd_launch_t *launch);
