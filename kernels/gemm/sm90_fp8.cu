/* The FP8 instances of the Hopper grouped GEMM. */
#include "kernels/gemm/sm90_swapped.cuh"

namespace gemm90 {

kernel_function fp8_instance(bool fast_accum, bool profile) {
    return fast_accum ? instance<swapped_multiplier<__nv_fp8_e4m3, major::k, false>>(profile)
                      : instance<swapped_multiplier<__nv_fp8_e4m3, major::k, true>>(profile);
}

} // namespace gemm90
