/* The mixture-of-experts layer's kernels, one for each family. `run` takes an attnd_moe_tensors_t
 * of at least one token. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

extern const kernel_t moe_sm90, moe_portable, moe_cpu;

END_C
