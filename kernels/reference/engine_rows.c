#include "kernels/reference/engine_rows.h"

#include "core/random.h"

#include <math.h>
#include <string.h>

enum { DISTINCT_BYTES = 3 << 20 };

/* Where a row's fields lie, in bytes from the start of the pool. */
typedef struct {
    int64_t codes, scales, bf16;
    int num_codes, scale_columns;
} row_t;

static int64_t page_bytes(const page_table_t *table, int32_t row_bytes) {
    return round_up((int64_t)table->page_size * row_bytes, 16);
}

static row_t row_at(const page_table_t *table, int32_t row_bytes, int64_t slot) {
    int64_t page = slot / table->page_size * page_bytes(table, row_bytes),
            i = slot % table->page_size;
    if (row_bytes == 656)
        return (row_t){page + 656 * i, page + 656 * i + 512, page + 656 * i + 528, 512, 128};
    return (row_t){page + 576 * i, page + 576L * table->page_size + 8 * i, page + 576 * i + 448,
                   448, 64};
}

static void fill_row(uint8_t *pool, row_t row, uint64_t *rng) {
    uint64_t seed = (uint64_t)random_between(rng, 0, INT32_MAX);
    for (int i = 0; i < row.num_codes; i++)
        pool[row.codes + i] = float_to_fp8(16 * random_normal_at(seed, (uint64_t)i));
    for (int i = 0; i < 64; i++)
        dtype_store(ATTND_BF16, pool + row.bf16, i, random_normal_at(seed + 1, (uint64_t)i));
    for (int i = 0; i < row.num_codes / row.scale_columns; i++) {
        if (row.scale_columns == 128)
            dtype_store(ATTND_FP32, pool + row.scales, i,
                        (float)random_between(rng, 20, 90) / 1000);
        else
            pool[row.scales + i] = (uint8_t)random_between(rng, 127 - 6, 127 - 4);
    }
}

attnd_status_t engine_rows_make(const page_table_t *table, int32_t row_bytes, buffer_t kv[2],
                                attnd_pool_t *pool) {
    if (row_bytes != 656 && row_bytes != 584)
        return INVALID("row_bytes is %d; use 656, 584 or 0", row_bytes);
    fixture_t *fixture = table->indices.fixture;
    int64_t stride = page_bytes(table, row_bytes), bytes = table->num_pages * stride;
    int64_t pages = min64(table->num_pages, DISTINCT_BYTES / stride);
    TRY(buffer_poisoned(fixture, &kv[0], ATTND_UINT8, bytes));
    TRY(buffer_poisoned(fixture, &kv[1], ATTND_UINT8, pages * stride));
    TRY(buffer_fetch(&kv[1]));
    for (int64_t slot = 0; pages < table->num_pages && slot < pages * table->page_size; slot++)
        fill_row(kv[1].host, row_at(table, row_bytes, slot), &fixture->rng);
    for (int32_t b = 0; pages == table->num_pages && b < table->batch_size; b++)
        for (int32_t key = 0; key < table->lens[b]; key++)
            fill_row(kv[1].host, row_at(table, row_bytes, page_table_slot(table, b, key)),
                     &fixture->rng);
    TRY(buffer_push(&kv[1]));
    for (int64_t at = 0; at < bytes; at += kv[1].count)
        TRY(attnd_copy(fixture->device, buffer_address(&kv[0], at), kv[1].data,
                       (size_t)min64(kv[1].count, bytes - at), fixture->launch.stream));
    *pool = (attnd_pool_t){.data = kv[0].data, .page_stride = stride};
    return ATTND_OK;
}

void engine_rows_read(const page_table_t *table, int32_t row_bytes, const buffer_t kv[2],
                      int64_t slot, bool rounded, double *values) {
    const uint8_t *pool = kv[1].host;
    int64_t distinct = kv[1].count / page_bytes(table, row_bytes) * table->page_size;
    row_t row = row_at(table, row_bytes, slot % distinct);
    for (int i = 0; i < row.num_codes; i++) {
        double scale = row.scale_columns == 128 ? dtype_load(ATTND_FP32, pool + row.scales, i / 128)
                                                : ldexp(1, pool[row.scales + i / 64] - 127);
        double exact = fp8_to_float(pool[row.codes + i]) * scale;
        values[i] = rounded ? bf16_to_float(float_to_bf16((float)exact)) : exact;
    }
    for (int i = 0; i < 64; i++)
        values[row.num_codes + i] = dtype_load(ATTND_BF16, pool + row.bf16, i);
}
