#include "kernels/attention/sm90_prefill_kernel.cuh"

template prefill::entry prefill::entry_for<bfloat16, false>(const attnd_attention_t &);
template prefill::entry prefill::entry_for<bfloat16, true>(const attnd_attention_t &);
