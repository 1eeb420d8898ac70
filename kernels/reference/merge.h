/* merge_states for one row, as its definition reads, in double precision. */
#pragma once

#include "kernels/reference/fixture.h"

/* `o_parts` is [num_parts, num_rows, head_dim]. Writes head_dim values to `o`; returns the lse. */
double reference_merge(const attnd_merge_states_t *merge, const buffer_t *o_parts,
                       const buffer_t *lse_parts, int64_t row, double *o);
