/* merge_states on the CPU: o = sum of exp(lse_part - lse) o_part. A task is a run of rows. */
#include "kernels/device/threads.h"
#include "kernels/merge/merge.h"
#include "kernels/simd/simd.h"

#include <math.h>
#include <string.h>

enum { TASK_ROWS = 256, CHUNK = 512 };

static float part_lse(const attnd_merge_states_t *m, int64_t part, int64_t row) {
    float lse = m->lse_parts[part * m->part_rows + row];
    return isinf(lse) ? -INFINITY : lse;
}

static void merge_row(const attnd_merge_states_t *m, int64_t row, const simd_t *simd) {
    float max = -INFINITY, sum = 0;
    for (int64_t part = 0; part < m->num_parts; part++)
        max = fmaxf(max, part_lse(m, part, row));
    for (int64_t first = 0; first < m->head_dim; first += CHUNK) {
        int64_t count = min64(CHUNK, m->head_dim - first), at = row * m->head_dim + first;
        float total[CHUNK], values[CHUNK];
        memset(total, 0, (size_t)count * sizeof *total);
        sum = 0;
        for (int64_t part = 0; part < m->num_parts; part++) {
            float lse = part_lse(m, part, row);
            if (lse == -INFINITY)
                continue;
            const uint16_t *o = (const uint16_t *)m->o_parts + part * m->part_rows * m->head_dim;
            float weight = expf(lse - max);
            simd->widen(values, m->dtype, o + at, 1, count);
            simd->blend(total, 1, values, weight, count);
            sum += weight;
        }
        simd->narrow((uint16_t *)m->o + at, m->dtype, total, sum == 0 ? 0 : 1 / sum, count);
    }
    if (m->lse)
        m->lse[row] = max + logf(sum);
}

static void merge_task(void *context, int64_t task, void *scratch) {
    (void)scratch;
    const attnd_merge_states_t *m = context;
    const simd_t *simd = simd_best();
    for (int64_t row = task * TASK_ROWS; row < min64((task + 1) * TASK_ROWS, m->num_rows); row++)
        merge_row(m, row, simd);
}

attnd_status_t merge_cpu(const attnd_device_t *device, const attnd_merge_states_t *merge) {
    parallel_for(device, ceil_div(merge->num_rows, TASK_ROWS), merge_task, (void *)merge);
    return ATTND_OK;
}
