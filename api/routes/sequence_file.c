/* A sequence's KV as a safetensors file, which docs/formats.md describes. */
#include "api/ops/op.h"
#include "api/routes/routes.h"
#include "api/routes/safetensors_stream.h"
#include "api/routes/sequences.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define VERSION_KEY "attnd_kv_version"
#define VERSION "1"

static const char *const scale_keys[NUM_PARTS] = {"k_scale", "v_scale"};

typedef struct {
    safetensors_stream_t stream;
    cache_t *cache;
    sequence_t *sequence; /* a snapshot, or a draft until it is published */
    int32_t *places;      /* for each entry of the header: layer * NUM_PARTS + part */
} passage_t;

typedef struct {
    char text[32];
} tensor_name_t;

static int32_t count_places(const cache_t *cache) {
    return (int32_t)cache->config.num_layers * NUM_PARTS;
}

static tensor_name_t name_of(const cache_t *cache, int32_t place) {
    static const char *const parts[][NUM_PARTS] = {
        [CACHE_MLA] = {"ckv", "kpe"}, [CACHE_GQA] = {"k", "v"}};
    tensor_name_t name;
    snprintf(name.text, sizeof name.text, "layers.%d.%s", place / NUM_PARTS,
             parts[cache->config.kind][place % NUM_PARTS]);
    return name;
}

static tensor_type_t type_of(const cache_t *cache, int32_t place, int64_t length) {
    int32_t dim = cache_dim(cache, (cache_part_t)(place % NUM_PARTS));
    if (cache->config.kind == CACHE_MLA)
        return (tensor_type_t){cache->config.dtype, 2, {length, dim}};
    return (tensor_type_t){cache->config.dtype, 3, {length, cache_heads(cache), dim}};
}

static cache_rows_t rows_of(const passage_t *passage, const stream_part_t *part) {
    int32_t place = passage->places[part->entry];
    cache_rows_t rows = {
        .sequence = passage->sequence,
        .layer = place / NUM_PARTS,
        .part = (cache_part_t)(place % NUM_PARTS),
    };
    size_t row_bytes = cache_row_bytes(passage->cache, rows.part);
    rows.first = (int32_t)(part->offset / row_bytes);
    rows.count = (int32_t)(part->bytes / row_bytes);
    return rows;
}

static void discard_sequence(void *state) {
    passage_t *passage = state;
    kv_discard(&passage->cache->kv, passage->sequence);
}

static attnd_status_t begin_passage(exchange_t *x) {
    passage_t *passage = x->state = arena_zalloc(&x->arena, 1, sizeof *passage);
    if (!passage)
        return ATTND_OUT_OF_MEMORY;
    passage->stream.by_rows = true;
    TRY(exchange_find_cache(x, x->name, &passage->cache));
    passage->places =
        arena_zalloc(&x->arena, (size_t)count_places(passage->cache), sizeof(int32_t));
    return passage->places ? exchange_defer(x, discard_sequence, passage) : ATTND_OUT_OF_MEMORY;
}

/* ---- Export ---- */

static attnd_status_t download_rows(exchange_t *x, transfer_t *transfer,
                                    const stream_part_t *part) {
    const passage_t *passage = x->state;
    cache_rows_t rows = rows_of(passage, part);
    return cache_read_rows(passage->cache, transfer, &rows, part->host);
}

/* Borrows the reply's text, which is still empty. */
static attnd_status_t list_notes(exchange_t *x, const cache_config_t *config,
                                 safetensors_t *header) {
    header->notes = arena_zalloc(&x->arena, 1 + NUM_PARTS, sizeof *header->notes);
    if (!header->notes)
        return ATTND_OUT_OF_MEMORY;
    header->notes[header->num_notes++] = (safetensors_note_t){VERSION_KEY, VERSION};
    for (int part = 0; part < NUM_PARTS && config->dtype == ATTND_FP8_E4M3; part++) {
        for (int layer = 0; layer < config->num_layers; layer++)
            json_put_float(&x->text, NULL, config->scales[part][layer]);
        TRY(text_status(&x->text));
        const char *scales = arena_copy(&x->arena, x->text.data, x->text.length);
        if (!scales)
            return ATTND_OUT_OF_MEMORY;
        header->notes[header->num_notes++] = (safetensors_note_t){scale_keys[part], scales};
        text_clear(&x->text);
    }
    return ATTND_OK;
}

static attnd_status_t send_file(exchange_t *x) {
    passage_t *passage = x->state;
    const cache_t *cache = passage->cache;
    safetensors_t *header = &passage->stream.header;
    header->num_entries = (size_t)count_places(cache);
    header->entries = arena_zalloc(&x->arena, header->num_entries, sizeof *header->entries);
    tensor_name_t *names = arena_zalloc(&x->arena, header->num_entries, sizeof *names);
    if (!header->entries || !names)
        return ATTND_OUT_OF_MEMORY;
    for (int32_t place = 0; place < count_places(cache); place++) {
        passage->places[place] = place;
        names[place] = name_of(cache, place);
        header->entries[place].name = names[place].text;
        header->entries[place].type =
            type_of(cache, place, passage->sequence->layers[place / NUM_PARTS].length);
    }
    TRY(list_notes(x, &cache->config, header));
    passage->stream.move = download_rows;
    return stream_write(x);
}

static attnd_status_t take_snapshot(exchange_t *x) {
    passage_t *passage = x->state;
    return kv_snapshot(&passage->cache->kv, x->seq_id, &passage->sequence);
}

attnd_status_t route_export_sequence(exchange_t *x) {
    TRY(begin_passage(x));
    const passage_t *passage = x->state;
    return exchange_apply(x, passage->cache, &x->seq_id, 1, false, take_snapshot, send_file);
}

/* ---- Import ---- */

static attnd_status_t upload_rows(exchange_t *x, transfer_t *transfer, const stream_part_t *part) {
    const passage_t *passage = x->state;
    cache_rows_t rows = rows_of(passage, part);
    return cache_write_rows(passage->cache, transfer, &rows, part->host);
}

static attnd_status_t find_place(const cache_t *cache, const char *name, int32_t *place) {
    const char *number = strchr(name, '.');
    long layer = number ? strtol(number + 1, NULL, 10) : -1;
    for (int part = 0; part < NUM_PARTS && layer >= 0 && layer < cache->config.num_layers; part++) {
        *place = (int32_t)layer * NUM_PARTS + part;
        if (strcmp(name, name_of(cache, *place).text) == 0)
            return ATTND_OK;
    }
    return INVALID("the cache %s has no place for the tensor %s; it takes %s to %s",
                   cache->named.name, name, name_of(cache, 0).text,
                   name_of(cache, count_places(cache) - 1).text);
}

static attnd_status_t check_entry(const cache_t *cache, const safetensors_entry_t *entry,
                                  int32_t place, int64_t length) {
    tensor_type_t wanted = type_of(cache, place, length);
    if (length > KV_MAX_LENGTH)
        return INVALID("tensor %s has %" PRId64 " rows; use at most %d", entry->name, length,
                       KV_MAX_LENGTH);
    if (!tensor_same_type(&entry->type, &wanted))
        return INVALID("tensor %s is %s %s; the cache %s needs %s %s", entry->name,
                       attnd_dtype_name(entry->type.dtype), shape_text(&entry->type).text,
                       cache->named.name, attnd_dtype_name(wanted.dtype), shape_text(&wanted).text);
    return ATTND_OK;
}

/* Finds each tensor's place, and the layers' lengths. */
static attnd_status_t read_layout(passage_t *passage, kv_layer_t *layers) {
    const safetensors_t *header = &passage->stream.header;
    const cache_t *cache = passage->cache;
    bool found[KV_MAX_LAYERS * NUM_PARTS] = {0};
    for (size_t i = 0; i < header->num_entries; i++) {
        const safetensors_entry_t *entry = &header->entries[i];
        int32_t place;
        TRY(find_place(cache, entry->name, &place)); /* names are distinct, so i is in range */
        kv_layer_t *layer = &layers[place / NUM_PARTS];
        TRY(check_entry(cache, entry, place,
                        found[place ^ 1] ? layer->length : entry->type.sides[0]));
        layer->length = (int32_t)entry->type.sides[0];
        passage->places[i] = place;
        found[place] = true;
    }
    for (int32_t place = 0; place < count_places(cache); place++)
        if (!found[place])
            return INVALID("the file lacks the tensor %s, which the cache %s needs; an empty layer "
                           "has no rows",
                           name_of(cache, place).text, cache->named.name);
    return ATTND_OK;
}

/* The note has one number, or one for each layer. */
static attnd_status_t check_scales(const cache_t *cache, const safetensors_t *header, int part) {
    const char *key = scale_keys[part], *note = safetensors_note(header, key);
    const char *at = note ? note : "1";
    bool has_one = !strchr(at, ',');
    for (int layer = 0; layer < cache->config.num_layers; layer++) {
        char *end;
        float scale = strtof(at, &end), own = cache->config.scales[part][layer];
        if (end == at || *end != (has_one || layer == cache->config.num_layers - 1 ? '\0' : ','))
            return INVALID("__metadata__.%s is \"%.60s\"; use a number, or one for each layer with "
                           "commas between",
                           key, note);
        if (scale != own)
            return FAIL(
                ATTND_CONFLICT,
                "the file's %s for layer %d is %.9g, and that of the cache %s is %.9g; import "
                "into a cache with the file's scales",
                key, layer, scale, cache->named.name, own);
        at = has_one ? at : end + 1;
    }
    return ATTND_OK;
}

static attnd_status_t publish(exchange_t *x) {
    passage_t *passage = x->state;
    TRY(kv_publish(&passage->cache->kv, passage->sequence, x->seq_id));
    json_put_sequence(&x->text, &passage->cache->kv, passage->sequence);
    passage->sequence = NULL;
    return ATTND_OK;
}

static attnd_status_t await_turn(exchange_t *x) {
    const passage_t *passage = x->state;
    return exchange_apply(x, passage->cache, &x->seq_id, 1, true, publish, exchange_reply);
}

static attnd_status_t take_pages(exchange_t *x) {
    passage_t *passage = x->state;
    const safetensors_t *header = &passage->stream.header;
    const char *version = safetensors_note(header, VERSION_KEY);
    if (version && strcmp(version, VERSION) != 0)
        return INVALID("the file's " VERSION_KEY " is \"%.60s\", and this attnd reads " VERSION
                       "; use a newer attnd",
                       version);
    kv_layer_t layers[KV_MAX_LAYERS] = {0};
    TRY(read_layout(passage, layers));
    for (int part = 0; part < NUM_PARTS; part++)
        TRY(check_scales(passage->cache, header, part));
    TRY(kv_draft(&passage->cache->kv, layers, &passage->sequence));
    passage->stream.move = upload_rows;
    return stream_read_data(x, await_turn);
}

attnd_status_t route_import_sequence(exchange_t *x) {
    TRY(begin_passage(x));
    return stream_read_header(x, take_pages);
}
