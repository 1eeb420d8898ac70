/* The open safetensors files of one or more checkpoints on disk. */
#pragma once

#include "storage/safetensors.h"

typedef struct {
    char *path;
    int fd;
    size_t data_offset;
    safetensors_t header;
} shard_t;

/* All zeros is an empty set. */
typedef struct {
    shard_t *shards;
    size_t count, capacity;
} checkpoint_t;

/* Adds a file, the files that an index names, or those of a folder: its index's, if it has one.
 * Every header is checked against its file. */
attnd_status_t checkpoint_add(checkpoint_t *checkpoint, const char *path);
void checkpoint_close(checkpoint_t *checkpoint);

/* `offset` counts from the start of the file. */
attnd_status_t shard_read(const shard_t *shard, size_t offset, void *to, size_t bytes);
