#include "kernels/attention/sm90_prefill_kernel.cuh"

template prefill::entry prefill::entry_for<__nv_fp8_e4m3, false>(const attnd_attention_t &);
