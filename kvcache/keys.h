/* The keys of pages: BLAKE2b-256 of the key before and of the page's own tokens, or of the name
 * that an engine gave it. Disk tiers store them, so they never change. Any thread. */
#pragma once

#include "kvcache/kinds.h"

/* What stands before a prefix's first page. */
page_key_t key_of_salt(const char *salt);

page_key_t key_of_tokens(const page_key_t *before, const int32_t *tokens, int32_t count);
page_key_t key_of_name(const page_key_t *before, const char *name);

/* Covers all that gives a stored page its meaning: the layout, the scales and the metadata. */
page_key_t key_of_config(const cache_config_t *config);
