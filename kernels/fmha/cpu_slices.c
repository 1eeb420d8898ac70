#include "kernels/fmha/cpu_slices.h"

#include "kernels/simd/slices.h"

#include <math.h>

/* A share of a head is worth its start only with this many scores. */
enum { LEAST_SHARE_SCORES = 1 << 15, LEAST_TASKS_PER_THREAD = 2 };

/* Aligned as the table aligns what is added to it, so that the ranges form an array. */
typedef struct {
    _Alignas(16) int64_t first_task;
    int64_t end_task;
    int32_t first_slice, shares;
} range_t;

static double head_scores(const attnd_fmha_problem_t *p, int32_t sequence) {
    return pow(fmha_length(p, sequence), 2);
}

static attnd_status_t add_range(attnd_plan_t *plan, fmha_cpu_slices_t *slices, range_t range) {
    size_t at;
    TRY(plan_table_add(plan, sizeof range, &at));
    if (slices->num_ranges++ == 0)
        slices->ranges_at = at;
    range.first_slice = slices->num_slices;
    slices->num_slices += range.shares;
    *PLAN_TABLE(plan, range_t, at) = range;
    return ATTND_OK;
}

attnd_status_t fmha_cpu_plan_slices(attnd_plan_t *plan, int products, fmha_cpu_slices_t *slices) {
    const attnd_fmha_problem_t *p = &plan->problem.fmha;
    double total = 0, threads = plan->device->num_units;
    for (int32_t b = 0; b < p->batch_size; b++)
        total += head_scores(p, b) * p->num_heads;
    int32_t wanted = cpu_count_slices(plan, total * products * p->head_dim);
    *slices = (fmha_cpu_slices_t){.num_slices = wanted == 1};
    double budget = fmax(total / wanted, threads * LEAST_SHARE_SCORES), scores = 0, largest = 0;
    int64_t end = (int64_t)p->batch_size * p->num_heads;
    for (int64_t first = 0, task = 0; wanted > 1 && task < end;) {
        double each = head_scores(p, (int32_t)(task / p->num_heads));
        double needed = fmax(ceil((budget - scores) / fmax(each, 1)),
                             LEAST_TASKS_PER_THREAD * threads - (double)(task - first));
        int64_t left = p->num_heads - task % p->num_heads,
                taken = (int64_t)fmin(needed, (double)left);
        task += taken;
        scores += each * (double)taken;
        largest = fmax(largest, each);
        if ((double)taken < needed && task < end)
            continue;
        int32_t shares =
            (int32_t)fmax(1, round(fmin(fmax(scores, largest * threads) / budget, wanted)));
        TRY(add_range(plan, slices, (range_t){first, task, .shares = shares}));
        first = task;
        scores = largest = 0;
    }
    return ATTND_OK;
}

fmha_cpu_slice_t fmha_cpu_find_slice(const attnd_plan_t *plan, const fmha_cpu_slices_t *slices,
                                     int32_t number) {
    const attnd_fmha_problem_t *p = &plan->problem.fmha;
    if (number == 0 || slices->num_ranges == 0)
        return (fmha_cpu_slice_t){0, (int64_t)p->batch_size * p->num_heads, 0, 1};
    const range_t *range = PLAN_TABLE(plan, const range_t, slices->ranges_at);
    for (size_t count = slices->num_ranges; count > 1; count -= count / 2)
        if (range[count / 2].first_slice < number)
            range += count / 2;
    return (fmha_cpu_slice_t){range->first_task, range->end_task, number - 1 - range->first_slice,
                              range->shares};
}
