/* What MLA's GPU kernels share: their parameters, where rows lie, and the launch of a plan. */
#pragma once

#include "kernels/device/cuda.cuh"
#include "kernels/mla/plan.h"
#include "kernels/profile/record.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/math.cuh"

#include <float.h>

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
    int knob[4];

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

    /* The end of the keys that the item's row r sees. */
    __device__ int visible_end(const mla_item_t &item, int r) const {
        int later = causal ? token_of(item.first_row + r) - token_of(item.first_row) : 0;
        return min(item.key_end, item.last_visible + later + 1);
    }

    __device__ char *result_row(const mla_item_t &item, int r) const {
        return item.partial == MLA_NONE ? query_row(o, item.first_row + r)
                                        : (char *)partials[item.partial].o[r];
    }

    __device__ void write_log2_sum(const mla_item_t &item, int r, float log2_sum) const {
        if (r >= item.num_rows)
            return;
        if (item.partial != MLA_NONE)
            partials[item.partial].log2_sum[r] = log2_sum;
        else if (lse)
            lse[item.first_row + r] = log2_sum * LN_2;
    }
};

/* Every row of the item sees the keys before this one. */
__device__ __forceinline__ int unmasked_end(const mla_item_t &item) {
    return min(item.key_end, item.last_visible + 1);
}

/* From Hopper on, mla_launch lets a kernel start early. Call this before touching global memory. */
__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    wait_for_previous_kernel();
    allow_next_kernel();
#endif
}

using mla_kernel_t = void (*)(mla_params);

/* Launches `kernel` on each slice that `launch` asks for, and after it the merge. */
attnd_status_t mla_launch(mla_kernel_t kernel, int threads, size_t shared_bytes,
                          const attnd_plan_t *plan, const attnd_mla_tensors_t *tensors,
                          const attnd_launch_t *launch);
