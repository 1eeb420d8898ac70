/* Slices for the CPU passes whose task is a whole head of one sequence, numbered sequence by
 * sequence. The tasks are cut into ranges, and a range of long heads into shares of each head. */
#pragma once

#include "kernels/fmha/fmha.h"

typedef struct {
    int64_t first_task, end_task, share, shares;
} fmha_cpu_slice_t;

/* Adds the ranges to the plan's table, for a pass of `products` matrix products. */
typedef struct {
    size_t ranges_at, num_ranges;
    int32_t num_slices;
} fmha_cpu_slices_t;
attnd_status_t fmha_cpu_plan_slices(attnd_plan_t *plan, int products, fmha_cpu_slices_t *slices);

/* Slice `number` from 1, or with 0 the whole pass. */
fmha_cpu_slice_t fmha_cpu_find_slice(const attnd_plan_t *plan, const fmha_cpu_slices_t *slices,
                                     int32_t number);
