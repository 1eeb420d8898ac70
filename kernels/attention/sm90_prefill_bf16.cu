#include "kernels/attention/sm90_prefill_kernel.cuh"

template prefill::entry prefill::entry_for<bfloat16, false>(int head_dim);
template prefill::entry prefill::entry_for<bfloat16, true>(int head_dim);
