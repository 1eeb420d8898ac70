#include "kernels/reference/merge.h"

#include <math.h>

double reference_merge(const attnd_merge_states_t *merge, const buffer_t *o_parts,
                       const buffer_t *lse_parts, int64_t row, double *o) {
    double lse = -INFINITY;
    for (int32_t i = 0; i < merge->head_dim; i++)
        o[i] = 0;
    for (int64_t at = row; at < merge->num_parts * merge->num_rows; at += merge->num_rows) {
        double part = buffer_at(lse_parts, at);
        if (isinf(part))
            continue;
        double both = fmax(lse, part) + log1p(exp(-fabs(lse - part)));
        for (int32_t i = 0; i < merge->head_dim; i++)
            o[i] = o[i] * exp(lse - both) +
                   buffer_at(o_parts, at * merge->head_dim + i) * exp(part - both);
        lse = both;
    }
    return lse;
}
