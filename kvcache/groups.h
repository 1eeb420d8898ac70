/* Finds the sequences of a launch that begin with the same pages. */
#pragma once

#include "core/arena.h"

#include <attnd/attention.h>

/* The leading pages that a sequence may share: full ones, which all its query rows see. */
typedef struct {
    const int32_t *pages;
    int32_t count;
} page_list_t;

/* Fills in `prefix` for each list, and sets `*saved_pages` to the page reads that the groups save.
 * Where prefixes nest, such as tasks under one system prompt, it takes the level that saves more.
 * The time is linear in the lists' total length. */
attnd_status_t groups_find(const page_list_t *lists, int32_t count, int32_t page_size,
                           arena_t *scratch, attnd_shared_prefix_t *prefix, int64_t *saved_pages);
