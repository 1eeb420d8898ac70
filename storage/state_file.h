/* The caches of a store as one versioned, checksummed file, which docs/formats.md describes.
 * For use while no job runs. Messages do not name the file. */
#pragma once

#include "kvcache/store.h"

#include <stdio.h>

/* Holds all the memory that a save needs, so that a save cannot fail for want of it. */
typedef struct state_codec state_codec_t;

/* `state_codec_destroy` accepts NULL, and what a failed `state_codec_create` leaves. */
attnd_status_t state_codec_create(store_t *store, state_codec_t **codec);
void state_codec_destroy(state_codec_t *codec);

attnd_status_t state_file_write(state_codec_t *codec, FILE *file);

/* The store must have no caches. After a failure it has some part of the file, and must not be
 * used. */
attnd_status_t state_file_read(state_codec_t *codec, FILE *file);
