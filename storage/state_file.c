/* One set of functions walks the format in both directions: each `pass` call writes its value or
 * reads into it. A checksum follows every group of values, and nothing read is acted on before its
 * checksum has passed. Pages are renumbered in order of first mention, so free ones take no room
 * and shared ones stay shared. */
#include "storage/state_file.h"

#include "core/alloc.h"
#include "core/crc32c.h"
#include "core/dtype.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define MAGIC "attnd-kv"
enum { VERSION = 1, CHUNK_BYTES = TRANSFER_CHUNK_BYTES };

/* A fuzzer cannot forge checksums, and must reach the checks behind them. */
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
enum { CHECKS_SUMS = 0 };
#else
enum { CHECKS_SUMS = 1 };
#endif

typedef struct {
    FILE *file;
    bool writes;
    uint32_t crc; /* of all but the checksums so far */
    size_t position;
    transfer_t transfer;
    char *chunk;

    /* For the cache at hand. */
    cache_config_t config;
    kv_layer_t layers[KV_MAX_LAYERS];
    int64_t *ids;
    int32_t *list;      /* one sequence's pages, as the file numbers them */
    int32_t *number_of; /* by page: 1 + its number in the file, or 0 */
    int32_t *page_of;   /* by number */
    int32_t num_used;
} walk_t;

/* ---- Values ---- */

static attnd_status_t pass_unsummed(walk_t *walk, void *data, size_t bytes) {
    size_t done =
        walk->writes ? fwrite(data, 1, bytes, walk->file) : fread(data, 1, bytes, walk->file);
    walk->position += done;
    if (done == bytes)
        return ATTND_OK;
    if (walk->writes || ferror(walk->file))
        return FAIL(ATTND_IO_ERROR, "%s", strerror(errno));
    return INVALID("it is damaged: it ends early, after %zu bytes", walk->position);
}

static attnd_status_t pass(walk_t *walk, void *data, size_t bytes) {
    TRY(pass_unsummed(walk, data, bytes));
    walk->crc = crc32c(walk->crc, data, bytes);
    return ATTND_OK;
}

static attnd_status_t pass_checksum(walk_t *walk) {
    uint32_t stored = walk->crc;
    TRY(pass_unsummed(walk, &stored, sizeof stored));
    if (stored != walk->crc && CHECKS_SUMS)
        return INVALID("it is damaged: the checksum that ends at byte %zu is wrong",
                       walk->position);
    return ATTND_OK;
}

static attnd_status_t pass_count(walk_t *walk, const char *what, int64_t *count, int64_t most) {
    TRY(pass(walk, count, sizeof *count));
    if (*count < 0 || *count > most)
        return INVALID("it is damaged: %s is %" PRId64 " at byte %zu", what, *count,
                       walk->position - sizeof *count);
    return ATTND_OK;
}

static attnd_status_t pass_name(walk_t *walk, char name[NAME_MAX_LENGTH + 1]) {
    int64_t length = walk->writes ? (int64_t)strlen(name) : 0;
    TRY(pass_count(walk, "the length of a name", &length, NAME_MAX_LENGTH));
    name[length] = '\0';
    return pass(walk, name, (size_t)length);
}

/* ---- Groups ---- */

static attnd_status_t pass_preamble(walk_t *walk, int64_t *num_caches) {
    char magic[] = MAGIC;
    int64_t version = VERSION;
    TRY(pass(walk, magic, strlen(MAGIC)));
    if (strcmp(magic, MAGIC) != 0)
        return INVALID("it is damaged, or not a state that attnd saved");
    TRY(pass(walk, &version, sizeof version));
    TRY(pass_checksum(walk));
    if (version != VERSION)
        return INVALID("it has format version %" PRId64
                       ", and this attnd reads version %d; use the "
                       "newer attnd that saved it",
                       version, VERSION);
    TRY(pass_count(walk, "the number of caches", num_caches, INT32_MAX));
    return pass_checksum(walk);
}

static attnd_status_t pass_config(walk_t *walk, char *name, int64_t *num_sequences) {
    cache_config_t *config = &walk->config;
    char kind[NAME_MAX_LENGTH + 1], dtype[NAME_MAX_LENGTH + 1];
    snprintf(kind, sizeof kind, "%s", walk->writes ? config->kind->name : "");
    snprintf(dtype, sizeof dtype, "%s", attnd_dtype_name(config->dtype));
    TRY(pass_name(walk, name));
    TRY(pass_name(walk, kind));
    TRY(pass_name(walk, dtype));
    TRY(pass_count(walk, "num_pages", &config->num_pages, INT32_MAX));
    TRY(pass_count(walk, "page_size", &config->page_size, INT32_MAX));
    TRY(pass_count(walk, "num_layers", &config->num_layers, KV_MAX_LAYERS));
    TRY(pass_count(walk, "num_kv_heads", &config->num_kv_heads, INT32_MAX));
    TRY(pass_count(walk, "head_dim", &config->head_dim, INT32_MAX));
    TRY(pass(walk, &config->ttl_s, sizeof config->ttl_s));
    for (int part = 0; part < MAX_PARTS; part++)
        TRY(pass(walk, config->scales[part], (size_t)config->num_layers * sizeof(float)));
    TRY(pass_count(walk, "the number of sequences", num_sequences, KV_MAX_ID));
    TRY(pass_checksum(walk));
    config->kind = cache_kind_find(kind);
    config->dtype = dtype_parse(dtype);
    if (!config->kind)
        return INVALID("the cache %s is of a kind that this attnd does not know", name);
    return ATTND_OK;
}

/* The sequence's layers and page list are in `walk`. */
static attnd_status_t pass_sequence(walk_t *walk, int64_t *id, int64_t *num_pages) {
    TRY(pass_count(walk, "a sequence's id", id, KV_MAX_ID));
    for (int i = 0; i < walk->config.num_layers; i++) {
        int64_t length = walk->layers[i].length;
        TRY(pass_count(walk, "a layer's length", &length, KV_MAX_LENGTH));
        TRY(pass_count(walk, "a layer's step", &walk->layers[i].step, INT64_MAX));
        walk->layers[i].length = (int32_t)length;
    }
    TRY(pass_count(walk, "a sequence's number of pages", num_pages, walk->config.num_pages));
    TRY(pass(walk, walk->list, (size_t)*num_pages * sizeof *walk->list));
    return pass_checksum(walk);
}

/* One part of one layer of every page in use. The pages are treated as one long sequence. */
static attnd_status_t pass_rows(walk_t *walk, const cache_t *cache, int32_t layer, int part) {
    int64_t page_size = cache->config.page_size, total = walk->num_used * page_size;
    size_t row_bytes = cache->parts[part].row_bytes;
    for (int64_t done = 0; done < total;) {
        sequence_t pages = {.pages = walk->page_of + done / page_size};
        cache_rows_t rows = {
            .sequence = &pages,
            .layer = layer,
            .part = part,
            .first = (int32_t)(done % page_size),
            .count = (int32_t)min64(total - done, (int64_t)(CHUNK_BYTES / row_bytes)),
        };
        if (walk->writes)
            TRY(cache_read_rows(cache, &walk->transfer, &rows, walk->chunk));
        TRY(pass(walk, walk->chunk, (size_t)rows.count * row_bytes));
        if (!walk->writes)
            TRY(cache_write_rows(cache, &walk->transfer, &rows, walk->chunk));
        done += rows.count;
    }
    return ATTND_OK;
}

static attnd_status_t pass_pages(walk_t *walk, const cache_t *cache) {
    for (int32_t layer = 0; layer < cache->config.num_layers; layer++) {
        for (int part = 0; part < cache->config.kind->num_parts; part++)
            TRY(pass_rows(walk, cache, layer, part));
        TRY(pass_checksum(walk));
    }
    return ATTND_OK;
}

/* ---- Caches ---- */

static void end_cache(walk_t *walk) {
    mem_free(walk->ids);
    mem_free(walk->list);
    walk->ids = NULL;
    walk->list = NULL;
    walk->num_used = 0;
}

static attnd_status_t begin_numbering(walk_t *walk) {
    size_t num_pages = (size_t)walk->config.num_pages;
    if (!(walk->list = mem_zalloc(3 * num_pages, sizeof *walk->list)))
        return ATTND_OUT_OF_MEMORY;
    walk->number_of = walk->list + num_pages;
    walk->page_of = walk->number_of + num_pages;
    return ATTND_OK;
}

/* Numbers the sequence's pages into the list. */
static void number_pages(walk_t *walk, const sequence_t *sequence) {
    for (int32_t i = 0; i < sequence->num_pages; i++) {
        int32_t page = sequence->pages[i];
        if (walk->number_of[page] == 0) {
            walk->page_of[walk->num_used++] = page;
            walk->number_of[page] = walk->num_used;
        }
        walk->list[i] = walk->number_of[page] - 1;
    }
}

static attnd_status_t write_cache(walk_t *walk, cache_t *cache) {
    int64_t count = (int64_t)cache->kv.sequences.count;
    walk->config = cache->config;
    TRY(pass_config(walk, cache->named.name, &count));
    TRY(begin_numbering(walk));
    if (!(walk->ids = mem_zalloc((size_t)count + 1, sizeof *walk->ids)))
        return ATTND_OUT_OF_MEMORY;
    kv_list(&cache->kv, -1, (size_t)count, walk->ids);
    for (int64_t i = 0; i < count; i++) {
        sequence_t *sequence;
        TRY(kv_find(&cache->kv, walk->ids[i], &sequence));
        number_pages(walk, sequence);
        memcpy(walk->layers, sequence->layers,
               (size_t)cache->config.num_layers * sizeof(kv_layer_t));
        TRY(pass_sequence(walk, &walk->ids[i], &(int64_t){sequence->num_pages}));
    }
    return pass_pages(walk, cache);
}

static attnd_status_t read_cache(walk_t *walk, store_t *store) {
    char name[NAME_MAX_LENGTH + 1];
    int64_t count = 0;
    cache_t *cache;
    TRY(pass_config(walk, name, &count));
    if (registry_find(&store->caches, name))
        return INVALID("it is damaged: it has the cache %s twice", name);
    TRY(cache_create(store->memory, name, &walk->config, &cache));
    attnd_status_t status = registry_put(&store->caches, cache);
    named_release(cache);
    TRY(status);
    TRY(begin_numbering(walk));
    for (int64_t i = 0; i < count; i++) {
        int64_t id = 0, num_pages = 0;
        sequence_t *sequence;
        TRY(pass_sequence(walk, &id, &num_pages));
        TRY(kv_restore(&cache->kv, id, walk->layers, walk->list, num_pages));
        TRY(kv_find(&cache->kv, id, &sequence));
        number_pages(walk, sequence);
    }
    return pass_pages(walk, cache);
}

/* ---- The file ---- */

static attnd_status_t pass_store(walk_t *walk, store_t *store) {
    int64_t count = (int64_t)store->caches.count;
    TRY(transfer_init(&walk->transfer, store->device, false));
    if (!(walk->chunk = mem_alloc(CHUNK_BYTES)))
        return ATTND_OUT_OF_MEMORY;
    TRY(pass_preamble(walk, &count));
    for (int64_t i = 0; i < count; i++) {
        TRY(walk->writes ? write_cache(walk, store->caches.items[i]) : read_cache(walk, store));
        end_cache(walk);
    }
    if (!walk->writes && fgetc(walk->file) != EOF)
        return INVALID("it is damaged: it goes on after its end, at byte %zu", walk->position);
    return ATTND_OK;
}

static attnd_status_t walk_file(FILE *file, store_t *store, bool writes) {
    walk_t walk = {.file = file, .writes = writes};
    attnd_status_t status = pass_store(&walk, store);
    end_cache(&walk);
    mem_free(walk.chunk);
    transfer_destroy(&walk.transfer);
    return status;
}

attnd_status_t state_file_write(FILE *file, store_t *store) {
    return walk_file(file, store, true);
}

attnd_status_t state_file_read(FILE *file, store_t *store) {
    return walk_file(file, store, false);
}
