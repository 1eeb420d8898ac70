/* What prefill and paged attention share: the check of their parameters, and which keys a query
 * sees. */
#pragma once

#include "kernels/common/lengths.h"
#include "kernels/common/plan.h"

BEGIN_C

enum { ATTENTION_MAX_HEADS = 1 << 16 };

/* Checks the parameters and fills in their defaults. */
attnd_status_t check_attention(attnd_attention_t *attention);

/* `planned` is the problem's kv_ranges. */
attnd_status_t check_kv_ranges(bool planned, const int32_t *kv_first, const int32_t *kv_last);

/* The query at `position` sees the keys from keys_begin up to keys_end, which may be none. */
HOST_DEVICE int32_t keys_begin(const attnd_attention_t *attention, int32_t position) {
    return attention->window && position >= attention->window ? position - attention->window + 1
                                                              : 0;
}

HOST_DEVICE int32_t keys_end(const attnd_attention_t *attention, int32_t position, int32_t kv_len) {
    if (!attention->causal || position >= kv_len)
        return kv_len;
    return position < 0 ? 0 : position + 1;
}

END_C
