/* Describes a tensor to TMA. Host code; it finds the driver at run time and links no libcuda. */
#pragma once

#include "kernels/device/cuda.cuh"

#include <cuda.h>
#include <initializer_list>

struct tensor_axis {
    int64_t extent; /* 0 counts as 1, so never copy from an empty tensor */
    int64_t stride; /* in elements, a multiple of 16 bytes; 1 for the innermost axis */
    int box;        /* what one copy moves, 1 to 256; innermost, at most the swizzle's width */
};

/* Up to five axes, innermost first. Elements are 1, 2 or 4 bytes, moved as they are. Loads outside
 * the extents give zeros. `swizzle_bytes` is 0, 32, 64 or 128.
 *
 *     TRY(tensor_map_encode(&map, w, 2, {{k, 1, 64}, {n, k, 128}})); */
attnd_status_t
tensor_map_encode(CUtensorMap *map, const void *data, int element_bytes,
                  std::initializer_list<tensor_axis> axes, int swizzle_bytes = 128,
                  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
