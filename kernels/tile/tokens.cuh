/* Finding a query row's sequence, for kernels whose work is a token and not a planned item. */
#pragma once

#include "kernels/common/lengths.h"

struct token_place {
    int32_t first_row, end_row; /* of its sequence */
    int32_t kv_start, kv_len;

    /* Padding belongs to no sequence. */
    __device__ __forceinline__ bool has(int32_t row) const {
        return first_row <= row && row < end_row;
    }

    /* How many of its sequence's first keys a row sees. */
    __device__ __forceinline__ int32_t visible(int32_t row, bool causal) const {
        return max(kv_len - (causal ? end_row - 1 - row : 0), 0);
    }
};

/* Tries the sequence that would hold the row if all had `usual_rows`, which takes one trip to
 * memory, and searches only if that fails. */
__device__ __forceinline__ token_place place_token(const attnd_lengths_t &lengths,
                                                   int32_t batch_size, int32_t usual_rows,
                                                   int32_t row) {
    if (batch_size == 0)
        return {};
    auto read = [&](int32_t b) {
        return token_place{lengths.qo_indptr[b], lengths.qo_indptr[b + 1],
                           lengths_kv_start(&lengths, b), lengths.kv_lens[b]};
    };
    token_place place = read(min(row / usual_rows, batch_size - 1));
    return place.has(row) ? place : read(lengths_sequence_of(&lengths, batch_size, row));
}
