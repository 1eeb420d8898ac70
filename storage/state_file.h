/* The caches of a store as one versioned, checksummed file, which docs/formats.md describes.
 * For use while no job runs. Messages do not name the file. */
#pragma once

#include "kvcache/store.h"

#include <stdio.h>

attnd_status_t state_file_write(FILE *file, store_t *store);

/* The store must have no caches. After a failure it has some part of the file, and must not be
 * used. */
attnd_status_t state_file_read(FILE *file, store_t *store);
