#include "kernels/attention/sm90_prefill_kernel.cuh"

template prefill::entry prefill::entry_for<half, false>(int head_dim);
template prefill::entry prefill::entry_for<half, true>(int head_dim);
