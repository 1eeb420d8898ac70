/* One set of functions walks the format in both directions: each `pass` call writes its value or
 * reads into it. A checksum follows every group of values, and nothing read is acted on before its
 * checksum has passed. Only the pages in use are stored, each once. */
#include "storage/state_file.h"

#include "core/alloc.h"
#include "core/crc32c.h"
#include "kvcache/pages/lifecycle.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define MAGIC "attnd-kv"
enum { VERSION = 2, CHUNK_PAGES = 4096, CHUNK_BYTES = TRANSFER_CHUNK_BYTES };

/* A fuzzer cannot forge checksums, and must reach the checks behind them. */
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
enum { CHECKS_SUMS = 0 };
#else
enum { CHECKS_SUMS = 1 };
#endif

struct state_codec {
    store_t *store;
    transfer_t transfer;

    FILE *file;
    bool writes;
    int64_t version;
    uint32_t crc; /* of all but the checksums so far */
    size_t position;

    cache_config_t config;
    kv_layer_t layers[KV_MAX_LAYERS];
    int32_t *list; /* of the sequence being read */
    size_t list_capacity;
    int32_t pages[CHUNK_PAGES];
    char chunk[CHUNK_BYTES];
};

/* ---- Values ---- */

static attnd_status_t pass_unsummed(state_codec_t *codec, void *data, size_t bytes) {
    size_t done =
        codec->writes ? fwrite(data, 1, bytes, codec->file) : fread(data, 1, bytes, codec->file);
    codec->position += done;
    if (done == bytes)
        return ATTND_OK;
    if (codec->writes || ferror(codec->file))
        return FAIL(ATTND_IO_ERROR, "%s", strerror(errno));
    return INVALID("it is damaged: it ends early, after %zu bytes", codec->position);
}

static attnd_status_t pass(state_codec_t *codec, void *data, size_t bytes) {
    TRY(pass_unsummed(codec, data, bytes));
    codec->crc = crc32c(codec->crc, data, bytes);
    return ATTND_OK;
}

static attnd_status_t pass_checksum(state_codec_t *codec) {
    uint32_t stored = codec->crc;
    TRY(pass_unsummed(codec, &stored, sizeof stored));
    if (stored != codec->crc && CHECKS_SUMS)
        return INVALID("it is damaged: the checksum that ends at byte %zu is wrong",
                       codec->position);
    return ATTND_OK;
}

static attnd_status_t pass_count(state_codec_t *codec, const char *what, int64_t *count,
                                 int64_t most) {
    TRY(pass(codec, count, sizeof *count));
    if (*count < 0 || *count > most)
        return INVALID("it is damaged: %s is %" PRId64 " at byte %zu", what, *count,
                       codec->position - sizeof *count);
    return ATTND_OK;
}

static attnd_status_t pass_position(state_codec_t *codec, const char *what, int32_t *position) {
    int64_t wide = *position;
    TRY(pass_count(codec, what, &wide, KV_MAX_LENGTH));
    *position = (int32_t)wide;
    return ATTND_OK;
}

static attnd_status_t pass_flag(state_codec_t *codec, const char *what, bool *flag) {
    int64_t wide = *flag;
    TRY(pass_count(codec, what, &wide, 1));
    *flag = wide;
    return ATTND_OK;
}

static attnd_status_t pass_string(state_codec_t *codec, char *string, int64_t most_bytes) {
    int64_t length = codec->writes ? (int64_t)strlen(string) : 0;
    TRY(pass_count(codec, "the length of a name", &length, most_bytes));
    string[length] = '\0';
    return pass(codec, string, (size_t)length);
}

static attnd_status_t pass_name(state_codec_t *codec, char name[NAME_MAX_LENGTH + 1]) {
    return pass_string(codec, name, NAME_MAX_LENGTH);
}

/* ---- Groups ---- */

static attnd_status_t pass_preamble(state_codec_t *codec, int64_t *num_caches) {
    char magic[] = MAGIC;
    codec->version = VERSION;
    TRY(pass(codec, magic, strlen(MAGIC)));
    if (strcmp(magic, MAGIC) != 0)
        return INVALID("it is damaged, or not a state that attnd saved");
    TRY(pass(codec, &codec->version, sizeof codec->version));
    TRY(pass_checksum(codec));
    if (codec->version < 1 || codec->version > VERSION)
        return INVALID("it has format version %" PRId64 ", and this attnd reads 1 to %d; use the "
                       "newer attnd that saved it",
                       codec->version, VERSION);
    TRY(pass_count(codec, "the number of caches", num_caches, INT32_MAX));
    return pass_checksum(codec);
}

static void give_defaults(cache_config_t *config, int64_t first) {
    for (const kind_field_t *field = config->kind->fields + first; field->name; field++)
        if (field->fallback)
            *config_field(config, field) = field->fallback(config);
}

/* The whole numbers of a configuration that not every cache has, by name. One that a file lacks
 * gets its default. */
static attnd_status_t pass_fields(state_codec_t *codec) {
    cache_config_t *config = &codec->config;
    if (codec->version == 1) {
        TRY(pass_count(codec, "num_kv_heads", &config->num_kv_heads, INT32_MAX));
        TRY(pass_count(codec, "head_dim", &config->head_dim, INT32_MAX));
        give_defaults(config, 0);
        return ATTND_OK;
    }
    const kind_field_t *fields = config->kind->fields;
    int64_t known = 0;
    while (fields[known].name)
        known++;
    int64_t count = known;
    TRY(pass_count(codec, "the number of fields", &count, known));
    for (int64_t i = 0; i < count; i++) {
        char name[NAME_MAX_LENGTH + 1];
        snprintf(name, sizeof name, "%s", fields[i].name);
        TRY(pass_name(codec, name));
        const kind_field_t *field = fields;
        while (field->name && strcmp(field->name, name) != 0)
            field++;
        if (!field->name)
            return INVALID("it is damaged: a cache has an unknown field, before byte %zu",
                           codec->position);
        TRY(pass_count(codec, field->name, config_field(config, field), INT64_MAX));
    }
    give_defaults(config, count); /* fields are only ever appended */
    return ATTND_OK;
}

static attnd_status_t pass_config(state_codec_t *codec, char *name, int64_t *num_sequences) {
    cache_config_t *config = &codec->config;
    char kind[NAME_MAX_LENGTH + 1], dtype[NAME_MAX_LENGTH + 1];
    snprintf(kind, sizeof kind, "%s", config->kind ? config->kind->name : "");
    snprintf(dtype, sizeof dtype, "%s", attnd_dtype_name(config->dtype));
    TRY(pass_name(codec, name));
    TRY(pass_name(codec, kind));
    TRY(pass_name(codec, dtype));
    config->dtype = dtype_parse(dtype);
    if (!(config->kind = cache_kind_find(kind)))
        return INVALID("it is damaged, or has a kind of cache that this attnd does not know");
    TRY(pass_count(codec, "num_pages", &config->num_pages, INT32_MAX));
    TRY(pass_count(codec, "page_size", &config->page_size, INT32_MAX));
    TRY(pass_count(codec, "num_layers", &config->num_layers, KV_MAX_LAYERS));
    TRY(pass_fields(codec));
    TRY(pass(codec, &config->ttl_s, sizeof config->ttl_s));
    for (int part = 0; part < KV_PARTS; part++)
        TRY(pass(codec, config->scales[part], (size_t)config->num_layers * sizeof(float)));
    if (codec->version > 1) {
        TRY(pass_string(codec, config->metadata, MAX_METADATA_BYTES));
        TRY(pass_flag(codec, "prefix_cache", &config->prefix_cache));
        TRY(pass_count(codec, "host_bytes", &config->host_bytes, INT64_MAX));
        TRY(pass_count(codec, "disk_bytes", &config->disk_bytes, INT64_MAX));
        TRY(pass_count(codec, "keep_tokens", &config->keep_tokens, KV_MAX_LENGTH));
    }
    TRY(pass_count(codec, "the number of sequences", num_sequences, KV_MAX_ID));
    return pass_checksum(codec);
}

/* A sequence that is read gets the codec's list. Its layers are the codec's either way. */
static attnd_status_t pass_sequence(state_codec_t *codec, sequence_t *sequence) {
    bool has_checkpoints = codec->config.kind->has_checkpoints;
    TRY(pass_count(codec, "a sequence's id", &sequence->id, KV_MAX_ID));
    if (codec->version > 1) {
        TRY(pass_count(codec, "a sequence's epoch", &sequence->epoch, KV_MAX_ID));
        TRY(pass_position(codec, "first_pos", &sequence->first_pos));
        TRY(pass_position(codec, "a sequence's published pages", &sequence->num_published));
        TRY(pass(codec, &sequence->last_key, sizeof sequence->last_key));
    }
    for (kv_layer_t *layer = codec->layers; layer < codec->layers + codec->config.num_layers;
         layer++) {
        TRY(pass_position(codec, "a layer's length", &layer->length));
        TRY(pass_count(codec, "a layer's step", &layer->step, INT64_MAX));
        if (codec->version > 1)
            TRY(pass_position(codec, "a layer's start_pos", &layer->start_pos));
        else
            layer->start_pos = 0;
        if (has_checkpoints)
            TRY(pass_position(codec, "a layer's earliest cut", &layer->earliest));
        else
            layer->earliest = 0;
    }
    int64_t num_pages = sequence->num_pages;
    TRY(pass_count(codec, "a sequence's number of pages", &num_pages,
                   has_checkpoints ? KV_MAX_LENGTH
                                   : codec->config.num_pages + sequence->first_pos));
    /* The list grows as it is read, so a damaged count cannot ask for much memory. */
    for (int64_t done = 0, count; done < num_pages; done += count) {
        count = min64(num_pages - done, CHUNK_PAGES);
        if (!codec->writes) {
            TRY(RESERVE(codec->list, codec->list_capacity, (size_t)(done + count)));
            sequence->pages = codec->list;
            sequence->num_pages = (int32_t)(done + count);
        }
        TRY(pass(codec, sequence->pages + done, (size_t)count * sizeof *sequence->pages));
    }
    return pass_checksum(codec);
}

static attnd_status_t pass_published(state_codec_t *codec, const cache_t *cache, int64_t *page,
                                     page_entry_t *entry) {
    TRY(pass_count(codec, "a published page", page, cache->config.num_pages - 1));
    TRY(pass(codec, &entry->key, sizeof entry->key));
    TRY(pass(codec, &entry->parent, sizeof entry->parent));
    TRY(pass_flag(codec, "whether a page was reused", &entry->is_reused));
    return pass_checksum(codec);
}

/* Held pages first, and then the cached ones in their order of eviction. None is dirty by now. */
static attnd_status_t write_index(state_codec_t *codec, const cache_t *cache) {
    const page_pool_t *pool = &cache->kv.pool;
    TRY(pass_count(codec, "the number of published pages", &(int64_t){(int64_t)pool->by_key.count},
                   INT32_MAX));
    TRY(pass_checksum(codec));
    for (int64_t page = 0; page < pool->num_touched; page++)
        if (page_entry(pool, (int32_t)page) && pool->holders[page] > 0)
            TRY(pass_published(codec, cache, &page, &pool->entries[page]));
    for (size_t i = 0; i < COUNT_OF(pool->cached); i++)
        for (link_t *link = pool->cached[i].first; link; link = link->next) {
            page_entry_t *entry = CONTAINER_OF(link, page_entry_t, link);
            TRY(pass_published(codec, cache, &(int64_t){entry - pool->entries}, entry));
        }
    return ATTND_OK;
}

static attnd_status_t read_index(state_codec_t *codec, cache_t *cache) {
    page_pool_t *pool = &cache->kv.pool;
    int64_t count = 0, page = 0;
    TRY(pass_count(codec, "the number of published pages", &count,
                   cache->kv.has_checkpoints ? 0 : pool->num_pages));
    TRY(pass_checksum(codec));
    for (int64_t i = 0; i < count; i++) {
        page_entry_t entry = {0};
        TRY(pass_published(codec, cache, &page, &entry));
        TRY(kv_add_index(&cache->kv));
        if (!page_restore_published(pool, (int32_t)page, &entry))
            return INVALID("it is damaged: page %" PRId64 " cannot be published", page);
    }
    return ATTND_OK;
}

/* One part of one layer of the first `num_pages` in codec->pages. */
static attnd_status_t pass_rows(state_codec_t *codec, const cache_t *cache, int32_t layer, int part,
                                int32_t num_pages) {
    size_t row_bytes = cache->parts[part].row_bytes;
    sequence_t pages = {.pages = codec->pages};
    cache_rows_t rows = {&pages, layer, part, .first = 0};
    for (int64_t total = (int64_t)num_pages * cache->parts[part].num_rows; rows.first < total;
         rows.first += rows.count) {
        rows.count = (int32_t)min64(total - rows.first, (int64_t)(CHUNK_BYTES / row_bytes));
        if (codec->writes)
            TRY(cache_read_rows(cache, &codec->transfer, &rows, codec->chunk));
        TRY(pass(codec, codec->chunk, (size_t)rows.count * row_bytes));
        if (!codec->writes)
            TRY(cache_write_rows(cache, &codec->transfer, &rows, codec->chunk));
    }
    return ATTND_OK;
}

static attnd_status_t pass_part(state_codec_t *codec, const cache_t *cache, int32_t layer,
                                int part) {
    const page_pool_t *pool = &cache->kv.pool;
    for (int32_t page = 0; page < pool->num_touched;) {
        int32_t count = 0;
        for (; page < pool->num_touched && count < CHUNK_PAGES; page++)
            if (pool->holders[page] > 0 || page_entry(pool, page))
                codec->pages[count++] = page;
        TRY(pass_rows(codec, cache, layer, part, count));
    }
    return ATTND_OK;
}

static attnd_status_t pass_pages(state_codec_t *codec, const cache_t *cache) {
    for (int32_t layer = 0; layer < cache->config.num_layers; layer++) {
        for (int part = 0; part < cache->num_parts; part++)
            TRY(pass_part(codec, cache, layer, part));
        TRY(pass_checksum(codec));
    }
    return ATTND_OK;
}

/* ---- Caches ---- */

static attnd_status_t write_cache(state_codec_t *codec, cache_t *cache) {
    const kv_t *kv = &cache->kv;
    codec->config = cache->config;
    TRY(pass_config(codec, cache->named.name, &(int64_t){(int64_t)kv->sequences.count}));
    for (sequence_t *sequence = kv_after(kv, -1); sequence; sequence = kv_after(kv, sequence->id)) {
        memcpy(codec->layers, sequence->layers, (size_t)kv->num_layers * sizeof(kv_layer_t));
        TRY(pass_sequence(codec, sequence));
    }
    TRY(write_index(codec, cache));
    return pass_pages(codec, cache);
}

static attnd_status_t read_cache(state_codec_t *codec) {
    store_t *store = codec->store;
    char name[NAME_MAX_LENGTH + 1];
    int64_t count = 0;
    cache_t *cache;
    codec->config = (cache_config_t){0};
    TRY(pass_config(codec, name, &count));
    if (registry_find(&store->caches, name))
        return INVALID("it is damaged: it has the cache %s twice", name);
    TRY(cache_create(store->memory, &store->page_tables, name, &codec->config, &cache));
    attnd_status_t status = registry_put(&store->caches, cache);
    named_release(cache);
    TRY(status);
    for (int64_t i = 0; i < count; i++) {
        sequence_t saved = {0};
        TRY(pass_sequence(codec, &saved));
        TRY(kv_restore(&cache->kv, &saved, codec->layers));
    }
    if (codec->version > 1)
        TRY(read_index(codec, cache));
    page_pool_restored(&cache->kv.pool);
    return pass_pages(codec, cache);
}

/* ---- The file ---- */

static attnd_status_t pass_store(state_codec_t *codec, FILE *file, bool writes) {
    const registry_t *caches = &codec->store->caches;
    int64_t count = (int64_t)caches->count;
    codec->file = file;
    codec->writes = writes;
    codec->crc = 0;
    codec->position = 0;
    TRY(pass_preamble(codec, &count));
    for (int64_t i = 0; i < count; i++)
        TRY(writes ? write_cache(codec, caches->items[i]) : read_cache(codec));
    if (!writes && fgetc(file) != EOF)
        return INVALID("it is damaged: it goes on after its end, at byte %zu", codec->position);
    return ATTND_OK;
}

attnd_status_t state_file_write(state_codec_t *codec, FILE *file) {
    return pass_store(codec, file, true);
}

/* What was stored always opens, so --sequence-memory refuses only the sequences that come later. */
attnd_status_t state_file_read(state_codec_t *codec, FILE *file) {
    kv_shared_t *shared = &codec->store->page_tables;
    size_t limit_bytes = shared->limit_bytes;
    shared->limit_bytes = SIZE_MAX;
    attnd_status_t status = pass_store(codec, file, false);
    shared->limit_bytes = limit_bytes;
    mem_free(codec->list);
    codec->list = NULL;
    codec->list_capacity = 0;
    return status;
}

attnd_status_t state_codec_create(store_t *store, state_codec_t **codec) {
    if (!(*codec = mem_zalloc(1, sizeof **codec)))
        return ATTND_OUT_OF_MEMORY;
    (*codec)->store = store;
    return transfer_init(&(*codec)->transfer, store->device, false);
}

void state_codec_destroy(state_codec_t *codec) {
    if (codec)
        transfer_destroy(&codec->transfer);
    mem_free(codec);
}
