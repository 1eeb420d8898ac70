/* Prefixes by content: publishing a sequence's pages under their keys, and finding them again.
 *
 * A page's key covers its own tokens and all before them, so a list of keys names a prefix. */
#pragma once

#include "kvcache/pages/kv.h"

typedef enum { TIER_DEVICE, TIER_HOST, TIER_DISK, NUM_TIERS } tier_t;

typedef struct {
    kv_t *kv;
    page_pool_t *pools[NUM_TIERS]; /* NULL for a tier that the cache lacks */
    const page_key_t *keys;
    int32_t num_keys;
} prefix_t;

/* The key of the page before page `first` of the sequence, if the sequence has published or matched
 * that page and still knows its key. `first` is above 0. */
attnd_status_t prefix_key_before(const kv_t *kv, int64_t id, int32_t first, page_key_t *key);

/* Publishes the whole pages that the sequence has from page `first` on, as far as the keys go, and
 * gives the length that can now be found. A page that is published already replaces the sequence's
 * own. Pages that no lower tier has become dirty. No job may be running on the sequence. */
attnd_status_t prefix_publish(const prefix_t *prefix, int64_t id, int64_t epoch, int32_t first,
                              int32_t *length);

/* A match needs the pages from `first` to `end`. The first is 0 unless the cache has keep_tokens.
 */
typedef struct {
    int32_t first, end;
} page_range_t;

/* The longest match over all tiers, whose pages now count as reused. */
page_range_t prefix_match(const prefix_t *prefix);

/* Where a page of a draft comes from. */
typedef struct {
    tier_t tier;
    int32_t page;
} page_source_t;

/* Makes a draft of a match that is not empty, and fills in a source for each page of the range. A
 * page of a lower tier is then held there, and the caller copies it to the draft's new page. */
attnd_status_t prefix_draft(const prefix_t *prefix, page_range_t range, page_source_t *sources,
                            sequence_t **draft);

/* Publishes a draft's first `num_pages`, which have arrived, and cuts the rest. */
void prefix_arrived(const prefix_t *prefix, sequence_t *draft, int32_t num_pages);

/* Lets go of the sources in lower tiers. */
void prefix_release(const prefix_t *prefix, page_range_t range, const page_source_t *sources);
