#include "kernels/reference/pages.h"

#include "core/random.h"
#include "kernels/common/check.h"

#include <string.h>

enum { SPARE_PAGES = 3 };

static void shuffle(int32_t *values, int32_t count, uint64_t *rng) {
    for (int32_t i = count - 1; i > 0; i--) {
        int64_t other = random_between(rng, 0, i);
        int32_t value = values[i];
        values[i] = values[other];
        values[other] = value;
    }
}

attnd_status_t page_table_make(fixture_t *fixture, page_table_t *table, const int32_t *lens,
                               int32_t batch_size, int32_t page_size, bool shuffled) {
    TRY(check_page_size(page_size));
    *table = (page_table_t){.batch_size = batch_size, .page_size = page_size, .lens = lens};
    TRY(FIXTURE_ARRAY(fixture, table->starts, (size_t)batch_size + 1));
    int64_t used = 0;
    for (int32_t b = 0; b < batch_size; b++) {
        used += ceil_div(lens[b], page_size);
        TRY(check_range("the number of pages", used, 0, INT32_MAX - SPARE_PAGES));
        table->starts[b + 1] = (int32_t)used;
    }
    table->num_pages = (int32_t)used + SPARE_PAGES;
    TRY(FIXTURE_ARRAY(fixture, table->pages, table->num_pages));
    for (int32_t i = 0; i < table->num_pages; i++)
        table->pages[i] = i;
    if (shuffled)
        shuffle(table->pages, table->num_pages, &fixture->rng);
    return buffer_from(fixture, &table->indices, ATTND_INT32, used, table->pages);
}

attnd_status_t page_table_share(page_table_t *table, const attnd_shared_prefix_t *prefix) {
    const int32_t **first_pages; /* of each group */
    TRY(FIXTURE_ARRAY(table->indices.fixture, first_pages, table->batch_size));
    for (int32_t b = 0; b < table->batch_size; b++) {
        int32_t *pages = table->pages + table->starts[b], group = prefix[b].group;
        if (group >= 0 && first_pages[group])
            memcpy(pages, first_pages[group],
                   (size_t)(prefix[b].length / table->page_size) * sizeof *pages);
        else if (group >= 0)
            first_pages[group] = pages;
    }
    return page_table_upload(table, 0, NULL);
}

attnd_status_t page_table_upload(page_table_t *table, int64_t stride, const int32_t *first_keys) {
    int64_t count = stride ? table->batch_size * stride : table->starts[table->batch_size];
    int32_t *entries;
    TRY(FIXTURE_ARRAY(table->indices.fixture, entries, count));
    for (int64_t i = 0; i < count; i++)
        entries[i] = i % 2 ? INT32_MAX : -1;
    for (int32_t b = 0; b < table->batch_size; b++) {
        int32_t start = table->starts[b], first = first_keys ? first_keys[b] / table->page_size : 0;
        for (int32_t i = first; i < table->starts[b + 1] - start; i++)
            entries[(stride ? b * stride : start) + i] = table->pages[start + i];
    }
    return buffer_from(table->indices.fixture, &table->indices, ATTND_INT32, count, entries);
}

static attnd_status_t upload(fixture_t *fixture, const int32_t **array, int64_t count) {
    buffer_t copy = {0};
    if (*array)
        TRY(buffer_from(fixture, &copy, ATTND_INT32, count, *array));
    *array = copy.data;
    return ATTND_OK;
}

attnd_status_t lengths_upload(fixture_t *fixture, attnd_lengths_t *lengths, int32_t batch_size) {
    TRY(upload(fixture, &lengths->qo_indptr, batch_size + 1));
    TRY(upload(fixture, &lengths->kv_starts, batch_size + !lengths->kv_lens));
    return upload(fixture, &lengths->kv_lens, batch_size);
}

attnd_status_t page_table_pool(const page_table_t *table, buffer_t *pool, attnd_dtype_t dtype,
                               int64_t width, float scale) {
    int64_t page_width = table->page_size * width;
    TRY(buffer_random(table->indices.fixture, pool, dtype, table->num_pages * page_width, scale));
    for (int32_t i = table->starts[table->batch_size]; i < table->num_pages; i++)
        TRY(buffer_poison(pool, table->pages[i] * page_width, page_width));
    for (int32_t b = 0; b < table->batch_size; b++) {
        int32_t len = table->lens[b];
        int64_t unused = round_up(len, table->page_size) - len;
        if (unused)
            TRY(buffer_poison(pool, page_table_slot(table, b, len) * width, unused * width));
    }
    return ATTND_OK;
}
