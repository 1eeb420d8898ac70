/* Shareable GPU memory, through the driver's virtual memory calls. */
#include "kernels/device/shareable.h"

#include "kernels/device/cuda.cuh"
#include "kernels/device/driver.cuh"

#include <cuda.h>
#include <stdio.h>
#include <unistd.h>

namespace {

template <typename... Params, typename... Args>
CUresult call_driver(CUresult (*)(Params...), const char *name, Args... args) {
    auto function = (CUresult(*)(Params...))cuda_driver_function(name);
    return function ? function(args...) : CUDA_ERROR_NOT_SUPPORTED;
}
#define DRIVER(function, ...) call_driver((decltype(&function))nullptr, #function, __VA_ARGS__)

CUmemAllocationProp properties_for(int ordinal) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
    return properties;
}

CUresult map(CUmemGenericAllocationHandle handle, int ordinal, size_t bytes, CUdeviceptr *address) {
    CUresult result = DRIVER(cuMemAddressReserve, address, bytes, size_t{0}, CUdeviceptr{0}, 0ull);
    if (result != CUDA_SUCCESS)
        return result;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    result = DRIVER(cuMemMap, *address, bytes, size_t{0}, handle, 0ull);
    if (result == CUDA_SUCCESS)
        result = DRIVER(cuMemSetAccess, *address, bytes, &access, size_t{1});
    if (result != CUDA_SUCCESS)
        cuda_free_shareable((void *)*address, bytes);
    return result;
}

} // namespace

sharing_t cuda_sharing(int ordinal) {
    sharing_t sharing = {};
    cudaDeviceProp device;
    int has_descriptors = 0;
    DRIVER(cuDeviceGetAttribute, &has_descriptors,
           CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, ordinal);
    if (!has_descriptors || cudaGetDeviceProperties(&device, ordinal) != cudaSuccess)
        return sharing;
    CUmemAllocationProp properties = properties_for(ordinal);
    DRIVER(cuMemGetAllocationGranularity, &sharing.granularity, &properties,
           CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    char *at = sharing.uuid + sprintf(sharing.uuid, "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        at += sprintf(at, "%s%02x", starts_group ? "-" : "", (unsigned char)device.uuid.bytes[i]);
    }
    return sharing;
}

attnd_status_t cuda_alloc_shareable(int ordinal, size_t bytes, void **memory, int *fd) {
    CUmemAllocationProp properties = properties_for(ordinal);
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address = 0;
    *fd = -1;
    CUresult result = DRIVER(cuMemCreate, &handle, bytes, &properties, 0ull);
    if (result == CUDA_SUCCESS) {
        result = DRIVER(cuMemExportToShareableHandle, (void *)fd, handle,
                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ull);
        if (result == CUDA_SUCCESS)
            result = map(handle, ordinal, bytes, &address);
        DRIVER(cuMemRelease, handle); /* the mapping and the descriptor keep the memory */
    }
    *memory = (void *)address;
    if (result == CUDA_SUCCESS)
        return ATTND_OK;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    return FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? ATTND_OUT_OF_MEMORY : ATTND_DEVICE_ERROR,
                "allocating %zu bytes of shareable GPU memory: driver error %d", bytes,
                (int)result);
}

void cuda_free_shareable(void *memory, size_t bytes) {
    DRIVER(cuMemUnmap, (CUdeviceptr)memory, bytes);
    DRIVER(cuMemAddressFree, (CUdeviceptr)memory, bytes);
}

attnd_status_t device_copy_rows(void *to, size_t to_stride, const void *from, size_t from_stride,
                                size_t row_bytes, size_t count, void *stream) {
    return cuda_status(cudaMemcpy2DAsync(to, to_stride, from, from_stride, row_bytes, count,
                                         cudaMemcpyDefault, (cudaStream_t)stream),
                       "copying memory");
}
