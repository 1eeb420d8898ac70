#include "kernels/device/tensor_map.cuh"

#include "kernels/device/driver.cuh"

#include <cassert>
#include <cudaTypedefs.h>

constexpr size_t MAX_RANK = 5;

static CUtensorMapDataType raw_type(int element_bytes) {
    return element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
           : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

static CUtensorMapSwizzle swizzle_mode(int bytes) {
    return bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
           : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
           : bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                         : CU_TENSOR_MAP_SWIZZLE_NONE;
}

attnd_status_t tensor_map_encode(CUtensorMap *map, const void *data, int element_bytes,
                                 std::initializer_list<tensor_axis> axes, int swizzle_bytes,
                                 CUtensorMapL2promotion promotion) {
    static const auto encode =
        (PFN_cuTensorMapEncodeTiled_v12000)cuda_driver_function("cuTensorMapEncodeTiled");
    if (!encode)
        return FAIL(ATTND_DEVICE_ERROR,
                    "the driver has no tensor maps; use one for CUDA 12 or later");
    assert(axes.size() <= MAX_RANK && axes.begin()->stride == 1);

    cuuint64_t extents[MAX_RANK], stride_bytes[MAX_RANK];
    cuuint32_t box[MAX_RANK], steps[MAX_RANK], rank = 0;
    for (const tensor_axis &axis : axes) {
        extents[rank] = (cuuint64_t)max64(axis.extent, 1);
        stride_bytes[rank] = (cuuint64_t)(axis.stride * element_bytes);
        box[rank] = (cuuint32_t)axis.box;
        steps[rank++] = 1;
    }
    CUresult result =
        encode(map, raw_type(element_bytes), rank, (void *)data, extents, stride_bytes + 1, box,
               steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(swizzle_bytes), promotion,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        return INVALID("the driver cannot map a tensor of rank %u (error %d); use strides that are "
                       "multiples of 16 bytes, below 2^40",
                       rank, (int)result);
    return ATTND_OK;
}
