/* What MLA's GPU kernels share: their parameters, where rows lie, and the launch of a plan. */
#pragma once

#include "kernels/device/cuda.cuh"
#include "kernels/mla/plan.h"
#include "kernels/profile/record.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/tile/softmax.cuh"

constexpr int LATENT = ATTND_MLA_LATENT_DIM, ROPE = ATTND_MLA_ROPE_DIM;

/* Rows of 16-bit values under two indices: token and head, or page and slot. */
struct mla_view {
    char *data;
    int64_t outer_bytes, inner_bytes;

    __device__ char *row(uint32_t outer, uint32_t inner) const {
        return data + outer * outer_bytes + inner * inner_bytes;
    }
};

struct mla_params {
    const mla_slice_t *slice;
    const int32_t *kv_indices;
    mla_view q_nope, q_pe, ckv, kpe, o;
    float *lse;
    mla_partial_t *partials;
    float scale; /* turns a product into a power of two */
    uint32_t num_heads;
    uint32_t heads_reciprocal, heads_shift; /* see token_of */
    uint32_t page_shift, slot_mask;
    bool causal;
    profile_buffer profile;

    /* row / num_heads, for rows below 2^31. */
    __device__ uint32_t token_of(uint32_t row) const {
        return (__umulhi(row, heads_reciprocal) + row) >> heads_shift;
    }

    __device__ char *query_row(const mla_view &view, uint32_t row) const {
        uint32_t token = token_of(row);
        return view.row(token, row - token * num_heads);
    }

    __device__ int32_t page_of(int32_t kv_start, int key) const {
        return kv_indices[(uint32_t)kv_start + ((uint32_t)key >> page_shift)];
    }

    /* `scores` holds the item's rows r and r + 8, against the keys from `key` on. */
    template <int N>
    __device__ void mask_scores(const mla_item_t &item, int r, int key, float (&scores)[N]) const {
        auto end = [&](int row) {
            int later = causal ? token_of(item.first_row + row) - token_of(item.first_row) : 0;
            return max(min(item.key_end, item.last_visible + later + 1), 0) - key;
        };
        mask_scores_from(scores, {end(r), end(r + 8)});
    }

    __device__ char *result_row(const mla_item_t &item, int r) const {
        return item.partial == MLA_NONE ? query_row(o, item.first_row + r)
                                        : (char *)partials[item.partial].o[r];
    }

    __device__ void write_lse(const mla_item_t &item, int r, float value) const {
        if (r >= item.num_rows)
            return;
        if (item.partial != MLA_NONE)
            partials[item.partial].lse[r] = value;
        else if (lse)
            lse[item.first_row + r] = value;
    }
};

/* Every row of the item sees the keys before this one. */
__device__ __forceinline__ int unmasked_end(const mla_item_t &item) {
    return min(item.key_end, item.last_visible + 1);
}

/* All but `slice`. */
mla_params mla_make_params(const attnd_plan_t *plan, const attnd_mla_tensors_t &tensors,
                           const attnd_launch_t &launch);

/* `slice` is the host's copy of p.slice. Launches nothing where there can be nothing to merge. */
attnd_status_t mla_launch_merge(const attnd_plan_t *plan, const mla_slice_t &slice,
                                const mla_params &p, void *stream);

/* Launches kernel(params, extras...) on each slice that `launch` asks for, and then its merge. */
template <typename... Extras>
attnd_status_t mla_launch(void (*kernel)(mla_params, Extras...), int threads, size_t shared_bytes,
                          const attnd_plan_t *plan, const attnd_mla_tensors_t *tensors,
                          const attnd_launch_t *launch, const Extras &...extras) {
    mla_params p = mla_make_params(plan, *tensors, *launch);
    auto *slice = (const mla_slice_t *)plan->info.table;
    for (int i = 1; i <= plan->info.num_slices; i++, slice = mla_next_slice(slice)) {
        if ((launch->slice && launch->slice != i) || slice->num_blocks == 0)
            continue;
        size_t offset = (const char *)slice - (const char *)plan->info.table;
        p.slice = (const mla_slice_t *)((char *)launch->table + offset);
        launch_shape shape = {dim3(slice->num_blocks), threads, shared_bytes};
        shape.dependent = plan->device->compute_capability >= 90;
        /* Blocks of a cluster are neighbours, and so share their keys in the same half of L2. */
        if (plan->kernel->family == FAMILY_SM90 && slice->group_blocks % 2 == 0 &&
            slice->num_blocks % 2 == 0)
            shape.cluster = 2;
        TRY(cuda_launch(kernel, shape, launch->stream, p, extras...));
        TRY(mla_launch_merge(plan, *slice, p, launch->stream));
    }
    return ATTND_OK;
}
