#include "kernels/attention/sm90_prefill_kernel.cuh"

template prefill::entry prefill::entry_for<half, false>(const attnd_attention_t &);
template prefill::entry prefill::entry_for<half, true>(const attnd_attention_t &);
