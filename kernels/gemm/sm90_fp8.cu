/* The FP8 instances of the Hopper grouped GEMM. */
#include "kernels/gemm/sm90.cuh"

namespace gemm90 {

kernel_function fp8_instance(summing mode, bool profile) {
    using fp8 = __nv_fp8_e4m3;
    return mode == summing::direct     ? instance<variant<fp8, summing::direct>>(profile)
           : mode == summing::promoted ? instance<variant<fp8, summing::promoted>>(profile)
                                       : instance<variant<fp8, summing::scaled>>(profile);
}

} // namespace gemm90
