#include "storage/checkpoint.h"

#include "core/alloc.h"
#include "core/log.h"
#include "json/scan.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHARD_SUFFIX ".safetensors"
#define INDEX_SUFFIX ".safetensors.index.json"

enum { MAX_INDEX_BYTES = 100 * MIB };

static bool ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

static attnd_status_t cannot_read(const char *path) {
    int error = errno;
    struct stat link;
    if (error == ENOENT && lstat(path, &link) == 0)
        return FAIL(ATTND_IO_ERROR,
                    "cannot read %s: it links to a file that is missing; of a Hugging "
                    "Face cache, mount or copy the blobs folder too",
                    path);
    return FAIL(ATTND_IO_ERROR, "cannot read %s: %s", path, strerror(error));
}

static attnd_status_t in_file(const char *path, attnd_status_t status) {
    return status == ATTND_OK ? status : FAIL(status, "%s: %s", path, attnd_last_error());
}

/* ---- One file ---- */

attnd_status_t shard_read(const shard_t *shard, size_t offset, void *to, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(shard->fd, (char *)to + done, bytes - done, (off_t)(offset + done));
        if (got == 0)
            return INVALID("%s is cut short at byte %zu", shard->path, offset + done);
        if (got < 0 && errno != EINTR)
            return cannot_read(shard->path);
        done += got > 0 ? (size_t)got : 0;
    }
    return ATTND_OK;
}

/* Close the file also after a failure. */
static attnd_status_t open_file(shard_t *file, const char *path, size_t *bytes) {
    *file = (shard_t){.fd = -1, .path = mem_alloc(strlen(path) + 1)};
    if (!file->path)
        return ATTND_OUT_OF_MEMORY;
    memcpy(file->path, path, strlen(path) + 1);
    struct stat facts;
    file->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0 || fstat(file->fd, &facts) != 0)
        return cannot_read(path);
    *bytes = (size_t)facts.st_size;
    return S_ISREG(facts.st_mode) ? ATTND_OK : INVALID("%s is not a regular file", path);
}

static void close_file(shard_t *file) {
    if (file->fd >= 0)
        close(file->fd);
    safetensors_free(&file->header);
    mem_free(file->path);
}

static attnd_status_t add_shard(checkpoint_t *checkpoint, const char *path) {
    TRY(RESERVE(checkpoint->shards, checkpoint->capacity, checkpoint->count + 1));
    shard_t *shard = &checkpoint->shards[checkpoint->count++];
    uint8_t prefix[SAFETENSORS_PREFIX_BYTES];
    size_t file_bytes = 0, json_bytes;
    TRY(open_file(shard, path, &file_bytes));
    TRY(shard_read(shard, 0, prefix, sizeof prefix));
    TRY(in_file(path, safetensors_json_bytes(prefix, &json_bytes)));
    shard->data_offset = sizeof prefix + json_bytes;

    char *json = mem_alloc(json_bytes);
    if (!json)
        return ATTND_OUT_OF_MEMORY;
    attnd_status_t status = shard_read(shard, sizeof prefix, json, json_bytes);
    if (status == ATTND_OK)
        status = in_file(path, safetensors_parse(&shard->header, json, json_bytes));
    mem_free(json);
    TRY(status);
    return in_file(path, safetensors_check_data(&shard->header, file_bytes - shard->data_offset));
}

/* ---- An index ---- */

/* Only the name is held to the folder. The file may be a link, as in a Hugging Face cache. */
static bool stays_in_folder(const char *file) {
    return file[0] != '/' && strncmp(file, "../", 3) != 0 && !strstr(file, "/../");
}

typedef struct {
    const char *file, *tensor;
    bool is_found;
} mapping_t;

typedef struct {
    const char *path;
    arena_t arena;
    mapping_t *mappings;
    size_t count, capacity;
} index_t;

static int by_file_and_tensor(const void *left, const void *right) {
    const mapping_t *a = left, *b = right;
    int order = strcmp(a->file, b->file);
    return order ? order : strcmp(a->tensor, b->tensor);
}

static attnd_status_t read_index(index_t *index, const char *json, size_t bytes) {
    scan_t scan;
    char key[NAME_MAX_LENGTH + 8], file[NAME_MAX];
    TRY(scan_open(&scan, index->path, json, bytes));
    scan_enter(&scan, SCAN_OBJECT);
    for (;; scan_skip(&scan)) {
        if (!scan_member(&scan, key, sizeof key))
            return INVALID("%s has no weight_map, so it is not an index of safetensors files",
                           index->path);
        if (strcmp(key, "weight_map") == 0 && scan_enter(&scan, SCAN_OBJECT))
            break;
    }
    while (scan_member(&scan, key, sizeof key)) {
        if (!scan_string(&scan, file, sizeof file))
            return in_file(index->path, scan_refuse(&scan, "a file's name", "weight_map.%s", key));
        if (!stays_in_folder(file))
            return INVALID("%s puts tensor %s in %s, which is outside its folder", index->path, key,
                           file);
        TRY(RESERVE(index->mappings, index->capacity, index->count + 1));
        mapping_t *mapping = &index->mappings[index->count++];
        *mapping = (mapping_t){.file = arena_copy(&index->arena, file, strlen(file)),
                               .tensor = arena_copy(&index->arena, key, strlen(key))};
        if (!mapping->file || !mapping->tensor)
            return ATTND_OUT_OF_MEMORY;
    }
    return ATTND_OK;
}

/* Adds the file that these sorted mappings name, and checks that it has their tensors. */
static attnd_status_t add_mapped_shard(checkpoint_t *checkpoint, const char *index,
                                       mapping_t *mappings, size_t count) {
    const char *slash = strrchr(index, '/'), *file = mappings[0].file;
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - index) : 0, index, file);
    TRY(add_shard(checkpoint, path));
    const safetensors_t *header = &checkpoint->shards[checkpoint->count - 1].header;
    for (size_t i = 0; i < header->num_entries; i++) {
        mapping_t key = {.file = file, .tensor = header->entries[i].name};
        mapping_t *mapping = bsearch(&key, mappings, count, sizeof key, by_file_and_tensor);
        if (mapping)
            mapping->is_found = true;
    }
    for (size_t i = 0; i < count; i++)
        if (!mappings[i].is_found)
            return INVALID("%s puts tensor %s in %s, which does not have it", index,
                           mappings[i].tensor, file);
    return ATTND_OK;
}

static attnd_status_t add_mapped_shards(checkpoint_t *checkpoint, index_t *index) {
    if (!index->mappings)
        return INVALID("%s has an empty weight_map", index->path);
    mapping_t *next = index->mappings, *end = next + index->count;
    qsort(index->mappings, index->count, sizeof(mapping_t), by_file_and_tensor);
    while (next < end) {
        mapping_t *first = next, *last = next;
        for (; next < end && strcmp(next->file, first->file) == 0; next++)
            if (strcmp(next->tensor, last->tensor) != 0) /* a repeat is dropped */
                *++last = *next;
        TRY(add_mapped_shard(checkpoint, index->path, first, (size_t)(last + 1 - first)));
    }
    return ATTND_OK;
}

static attnd_status_t add_index(checkpoint_t *checkpoint, const char *path) {
    shard_t file;
    size_t bytes = 0;
    char *json = NULL;
    index_t index = {.path = path};
    attnd_status_t status = open_file(&file, path, &bytes);
    if (status == ATTND_OK && bytes > MAX_INDEX_BYTES)
        status = INVALID("%s has %zu bytes, too many for an index", path, bytes);
    if (status == ATTND_OK)
        status =
            (json = mem_alloc(bytes + 1)) ? shard_read(&file, 0, json, bytes) : ATTND_OUT_OF_MEMORY;
    if (status == ATTND_OK)
        status = read_index(&index, json, bytes);
    if (status == ATTND_OK)
        status = add_mapped_shards(checkpoint, &index);
    mem_free(index.mappings);
    arena_free(&index.arena);
    mem_free(json);
    close_file(&file);
    return status;
}

/* ---- A folder ---- */

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

/* Mistral publishes a model in its own format and in that of transformers, side by side. */
static void warn_of_two_copies(const char *folder, struct dirent *const *entries, int count,
                               const char *index) {
    const char *model = NULL, *consolidated = NULL;
    for (int i = count - 1; i >= 0; i--) {
        const char *name = entries[i]->d_name;
        if (ends_with(name, SHARD_SUFFIX) && strncmp(name, "model", strlen("model")) == 0)
            model = name;
        if (ends_with(name, SHARD_SUFFIX) &&
            strncmp(name, "consolidated", strlen("consolidated")) == 0)
            consolidated = name;
    }
    if (model && consolidated)
        log_warning("%s seems to hold a model twice, in %s and %s; loading %s%s. Give --weights "
                    "the file or index that you want",
                    folder, model, consolidated, index ? "only the files of " : "both",
                    index ? index : "");
}

static attnd_status_t add_listed(checkpoint_t *checkpoint, const char *folder,
                                 struct dirent *const *entries, int count) {
    const char *index = NULL, *hint = "";
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (index && ends_with(name, INDEX_SUFFIX))
            return INVALID("%s has both %s and %s; name the one to load", folder, index, name);
        index = ends_with(name, INDEX_SUFFIX) ? name : index;
        hint = strcmp(name, "snapshots") == 0 ? "; name one of the folders in its snapshots" : hint;
    }
    warn_of_two_copies(folder, entries, count, index);
    char path[PATH_MAX + NAME_MAX + 2];
    size_t first = checkpoint->count;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        snprintf(path, sizeof path, "%s%s%s", folder, ends_with(folder, "/") ? "" : "/", name);
        if (name == index)
            return add_index(checkpoint, path);
        if (!index && ends_with(name, SHARD_SUFFIX))
            TRY(add_shard(checkpoint, path));
    }
    return checkpoint->count > first ? ATTND_OK
                                     : INVALID("%s has no " SHARD_SUFFIX " file%s", folder, hint);
}

static attnd_status_t add_folder(checkpoint_t *checkpoint, const char *path) {
    struct dirent **entries;
    int count = scandir(path, &entries, is_visible, alphasort);
    if (count < 0)
        return cannot_read(path);
    attnd_status_t status = add_listed(checkpoint, path, entries, count);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return status;
}

attnd_status_t checkpoint_add(checkpoint_t *checkpoint, const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0)
        return cannot_read(path);
    if (S_ISDIR(facts.st_mode))
        return add_folder(checkpoint, path);
    return ends_with(path, ".json") ? add_index(checkpoint, path) : add_shard(checkpoint, path);
}

void checkpoint_close(checkpoint_t *checkpoint) {
    for (size_t i = 0; i < checkpoint->count; i++)
        close_file(&checkpoint->shards[i]);
    mem_free(checkpoint->shards);
    *checkpoint = (checkpoint_t){0};
}
