/* Pools of the 656- and 584-byte FP8 rows that attnd_mla_problem_t describes. */
#pragma once

#include "kernels/reference/pages.h"

BEGIN_C

/* Random rows of deviation about 1. kv[0] becomes the pool, and kv[1] its first pages, which a
 * large pool repeats. A small pool has NaN in every slot that holds no token. */
attnd_status_t engine_rows_make(const page_table_t *table, int32_t row_bytes, buffer_t kv[2],
                                attnd_pool_t *pool);

/* A slot's 576 or 512 values, either `rounded` to BF16 once scaled, or exact. */
void engine_rows_read(const page_table_t *table, int32_t row_bytes, const buffer_t kv[2],
                      int64_t slot, bool rounded, double *values);

END_C
