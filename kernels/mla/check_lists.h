/* Finding the bad entries of index lists, for a caller that refuses them. */
#pragma once

#include "kernels/device/device.h"

BEGIN_C

/* One token's list. */
typedef struct {
    const int32_t *entries;
    int32_t width, end;    /* a good entry is -1, or from 0 up to `end` */
    int32_t column, entry; /* of the first bad one; the column is `width` if there is none */
} mla_list_check_t;

HOST_DEVICE bool mla_entry_is_good(int32_t entry, int32_t end) {
    return entry >= -1 && entry < end;
}

/* Fills in the answers, in stream order. `lists` is pinned, and their entries are on the GPU. */
attnd_status_t mla_check_lists_on_gpu(mla_list_check_t *lists, int32_t count, void *stream);

END_C
