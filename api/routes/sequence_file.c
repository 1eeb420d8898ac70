/* A sequence's KV as a safetensors file, which docs/formats.md describes. */
#include "api/routes/routes.h"
#include "api/routes/safetensors_stream.h"
#include "api/routes/sequences.h"
#include "kvcache/pages/checkpoints.h"
#include "kvcache/pages/lifecycle.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define VERSION_KEY "attnd_kv_version"
#define FIRST_POS_KEY "first_pos"
enum { MAX_FREED_PAGES = 1 << 24 }; /* which a file lists without bringing their rows */

typedef struct {
    safetensors_stream_t stream;
    cache_t *cache;
    sequence_t *sequence; /* a snapshot, or a draft until it is installed */
    int32_t *places;      /* for each entry of the header: layer * num_parts + part */
    kv_layer_t *layers;   /* of an import */
    int32_t *first_pos;   /* of each layer's rows; they differ only with checkpoints */
    int64_t epoch;
} sequence_file_t;

typedef struct {
    char text[32];
} tensor_name_t;

static int count_parts(const cache_t *cache) {
    return cache->num_parts;
}

static int32_t count_places(const cache_t *cache) {
    return (int32_t)cache->config.num_layers * count_parts(cache);
}

static tensor_name_t name_of(const cache_t *cache, int32_t place) {
    tensor_name_t name;
    snprintf(name.text, sizeof name.text, "layers.%d.%s", place / count_parts(cache),
             cache->config.kind->part_names[place % count_parts(cache)]);
    return name;
}

static const cache_part_t *part_of(const cache_t *cache, int32_t place) {
    return &cache->parts[place % count_parts(cache)];
}

/* For a layer of which the file has `tokens` tokens. */
static tensor_type_t type_of(const cache_t *cache, int32_t place, int64_t tokens) {
    part_type_t part = part_of(cache, place)->type;
    tensor_type_t type = {.dtype = part.dtype};
    if (part.rows_of_a_page)
        type.sides[type.rank++] = kv_pages_for(&cache->kv, tokens);
    type.sides[type.rank++] = part.rows_of_a_page ? part.rows_of_a_page : tokens;
    if (part.has_heads)
        type.sides[type.rank++] = part.heads;
    type.sides[type.rank++] = part.dim;
    return type;
}

static void place_entry(sequence_file_t *file, size_t entry, int32_t place) {
    file->places[entry] = place;
    file->stream.row_bytes[entry] = part_of(file->cache, place)->row_bytes;
}

static cache_rows_t rows_of(const sequence_file_t *file, const stream_part_t *part) {
    const cache_t *cache = file->cache;
    int32_t place = file->places[part->entry], layer = place / count_parts(cache);
    const cache_part_t *of = part_of(cache, place);
    int64_t first_row = (int64_t)file->first_pos[layer] * of->num_rows / cache->kv.page_size;
    return (cache_rows_t){
        .sequence = file->sequence,
        .layer = layer,
        .part = place % count_parts(cache),
        .first = first_row + (int64_t)(part->offset / of->row_bytes),
        .count = (int32_t)(part->bytes / of->row_bytes),
    };
}

static void discard_sequence(void *state) {
    sequence_file_t *file = state;
    kv_discard(&file->cache->kv, file->sequence);
}

static attnd_status_t begin_file(request_t *r) {
    sequence_file_t *file = r->state = arena_zalloc(&r->arena, 1, sizeof *file);
    if (!file)
        return ATTND_OUT_OF_MEMORY;
    TRY(request_find_cache(r, r->name, &file->cache));
    size_t count = (size_t)count_places(file->cache);
    file->places = arena_zalloc(&r->arena, count, sizeof(int32_t));
    file->stream.row_bytes = arena_zalloc(&r->arena, count, sizeof(size_t));
    file->first_pos = arena_zalloc(&r->arena, (size_t)file->cache->kv.num_layers, sizeof(int32_t));
    if (!file->places || !file->stream.row_bytes || !file->first_pos)
        return ATTND_OUT_OF_MEMORY;
    return request_defer(r, discard_sequence, file);
}

/* ---- Export ---- */

static attnd_status_t download_rows(request_t *r, transfer_t *transfer, const stream_part_t *part) {
    const sequence_file_t *file = r->state;
    cache_rows_t rows = rows_of(file, part);
    return cache_read_rows(file->cache, transfer, &rows, part->host);
}

/* Notes are written in the reply's text, which is still empty. This takes one out again. */
static attnd_status_t add_note(request_t *r, safetensors_t *header, const char *key) {
    TRY(text_status(&r->text));
    const char *value = arena_copy(&r->arena, r->text.data, r->text.length);
    if (!value)
        return ATTND_OUT_OF_MEMORY;
    header->notes[header->num_notes++] = (safetensors_note_t){key, value};
    text_clear(&r->text);
    return ATTND_OK;
}

static attnd_status_t list_notes(request_t *r, const cache_config_t *config,
                                 safetensors_t *header) {
    header->notes = arena_zalloc(&r->arena, 2 + KV_PARTS, sizeof *header->notes);
    if (!header->notes)
        return ATTND_OUT_OF_MEMORY;
    const sequence_file_t *file = r->state;
    int64_t num_positions =
        config->kind->has_checkpoints ? config->num_layers : file->first_pos[0] > 0;
    header->notes[header->num_notes++] =
        (safetensors_note_t){VERSION_KEY, num_positions ? "2" : "1"};
    for (int layer = 0; layer < num_positions; layer++)
        json_put_int(&r->text, NULL, file->first_pos[layer]);
    if (num_positions)
        TRY(add_note(r, header, FIRST_POS_KEY));
    for (int part = 0; part < config->kind->num_scales && config->dtype == ATTND_FP8_E4M3; part++) {
        for (int layer = 0; layer < config->num_layers; layer++)
            json_put_float(&r->text, NULL, config->scales[part][layer]);
        TRY(add_note(r, header, cache_scale_names[part]));
    }
    return ATTND_OK;
}

static int32_t first_exported(const kv_t *kv, const sequence_t *sequence, int32_t layer) {
    return kv->has_checkpoints ? checkpoint_span(kv, &sequence->layers[layer]).first * kv->page_size
                               : sequence->first_pos;
}

static attnd_status_t send_file(request_t *r) {
    sequence_file_t *file = r->state;
    const cache_t *cache = file->cache;
    safetensors_t *header = &file->stream.header;
    header->num_entries = (size_t)count_places(cache);
    header->entries = arena_zalloc(&r->arena, header->num_entries, sizeof *header->entries);
    tensor_name_t *names = arena_zalloc(&r->arena, header->num_entries, sizeof *names);
    if (!header->entries || !names)
        return ATTND_OUT_OF_MEMORY;
    for (int32_t place = 0; place < count_places(cache); place++) {
        int32_t layer = place / count_parts(cache);
        file->first_pos[layer] = first_exported(&cache->kv, file->sequence, layer);
        place_entry(file, (size_t)place, place);
        names[place] = name_of(cache, place);
        header->entries[place].name = names[place].text;
        header->entries[place].type =
            type_of(cache, place, file->sequence->layers[layer].length - file->first_pos[layer]);
    }
    TRY(list_notes(r, &cache->config, header));
    file->stream.move = download_rows;
    return stream_write(r);
}

static attnd_status_t take_snapshot(request_t *r) {
    sequence_file_t *file = r->state;
    return kv_snapshot(&file->cache->kv, r->seq_id, &file->sequence);
}

attnd_status_t route_export_sequence(request_t *r) {
    TRY(begin_file(r));
    const sequence_file_t *file = r->state;
    return request_apply(r, file->cache, &r->seq_id, 1, false, take_snapshot, send_file);
}

/* ---- Import ---- */

static attnd_status_t upload_rows(request_t *r, transfer_t *transfer, const stream_part_t *part) {
    const sequence_file_t *file = r->state;
    cache_rows_t rows = rows_of(file, part);
    return cache_write_rows(file->cache, transfer, &rows, part->host);
}

static attnd_status_t find_place(const cache_t *cache, const char *name, int32_t *place) {
    const char *number = strchr(name, '.');
    long layer = number ? strtol(number + 1, NULL, 10) : -1;
    for (int part = 0; part < count_parts(cache) && layer >= 0 && layer < cache->config.num_layers;
         part++) {
        *place = (int32_t)layer * count_parts(cache) + part;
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

/* Finds each tensor's place, and how many tokens the file has of each layer. */
static attnd_status_t read_layout(sequence_file_t *file, kv_layer_t *layers) {
    const safetensors_t *header = &file->stream.header;
    const cache_t *cache = file->cache;
    bool found[KV_MAX_LAYERS * MAX_PARTS] = {0}, has_length[KV_MAX_LAYERS] = {0};
    for (size_t i = 0; i < header->num_entries; i++) {
        const safetensors_entry_t *entry = &header->entries[i];
        int32_t place;
        TRY(find_place(cache, entry->name, &place)); /* names are distinct, so i is in range */
        place_entry(file, i, place);
        found[place] = true;
        int32_t layer = place / count_parts(cache);
        if (has_length[layer] || part_of(cache, place)->type.rows_of_a_page)
            continue;
        TRY(check_entry(cache, entry, place, entry->type.sides[0]));
        layers[layer].length = (int32_t)entry->type.sides[0];
        has_length[layer] = true;
    }
    for (int32_t place = 0; place < count_places(cache); place++)
        if (!found[place])
            return INVALID("the file lacks the tensor %s, which the cache %s needs; an empty layer "
                           "has no rows",
                           name_of(cache, place).text, cache->named.name);
    for (size_t i = 0; i < header->num_entries; i++)
        TRY(check_entry(cache, &header->entries[i], file->places[i],
                        layers[file->places[i] / count_parts(cache)].length));
    return ATTND_OK;
}

/* The note has one number or, with checkpoints, may have one for each layer. */
static attnd_status_t read_first_pos(sequence_file_t *file, const char *note) {
    const kv_t *kv = &file->cache->kv;
    bool has_one = !kv->has_checkpoints || !strchr(note, ',');
    for (int32_t layer = 0; layer < kv->num_layers; layer++) {
        char *end;
        long long position = strtoll(note, &end, 10);
        if (*note < '0' || *note > '9' ||
            *end != (has_one || layer == kv->num_layers - 1 ? '\0' : ','))
            return INVALID("a file whose " VERSION_KEY
                           " is 2 needs a whole number as __metadata__." FIRST_POS_KEY "%s",
                           kv->has_checkpoints ? ", or one for each layer with commas between"
                                               : "");
        if (position / kv->page_size > MAX_FREED_PAGES)
            return INVALID(FIRST_POS_KEY " lies beyond page %d%s", MAX_FREED_PAGES,
                           kv->has_checkpoints ? "" : "; use a cache with larger pages");
        file->first_pos[layer] = (int32_t)min64(position, INT32_MAX);
        note = has_one ? note : end + 1;
    }
    return ATTND_OK;
}

/* Makes a layer's length its whole one, and checks that its checkpoints are those that it needs. */
static attnd_status_t place_layer(sequence_file_t *file, int32_t index) {
    const kv_t *kv = &file->cache->kv;
    kv_layer_t *layer = &file->layers[index];
    int32_t first_pos = file->first_pos[index], tokens = layer->length;
    if (first_pos > KV_MAX_LENGTH - tokens)
        return INVALID("the file's rows from " FIRST_POS_KEY " on reach past position %d",
                       KV_MAX_LENGTH);
    layer->length += first_pos;
    if (!kv->has_checkpoints)
        return ATTND_OK;
    layer->earliest = (int32_t)max64(layer->length - KV_CUT_TOKENS, first_pos ? first_pos + 1 : 0);
    if (layer->earliest > layer->length ||
        checkpoint_span(kv, layer).first * kv->page_size != first_pos)
        return INVALID("layer %d has a log of %d tokens from " FIRST_POS_KEY
                       " %d; use 1 to %d tokens from a multiple of %d",
                       index, tokens, first_pos, kv->page_size + KV_CUT_TOKENS, kv->page_size);
    return ATTND_OK;
}

/* The note has one number, or one for each layer. */
static attnd_status_t check_scales(const cache_t *cache, const safetensors_t *header, int part) {
    const char *key = cache_scale_names[part], *note = safetensors_note(header, key);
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

static attnd_status_t install(request_t *r) {
    sequence_file_t *file = r->state;
    TRY(kv_install(&file->cache->kv, file->sequence, r->seq_id, file->epoch));
    json_put_sequence(&r->text, &file->cache->kv, file->sequence);
    file->sequence = NULL;
    return ATTND_OK;
}

static attnd_status_t queue_install(request_t *r) {
    const sequence_file_t *file = r->state;
    return request_apply(r, file->cache, &r->seq_id, 1, true, install, request_reply);
}

static attnd_status_t take_pages(request_t *r) {
    sequence_file_t *file = r->state;
    return kv_draft(&file->cache->kv, file->layers, file->first_pos[0], &file->sequence);
}

static attnd_status_t read_rows(request_t *r) {
    sequence_file_t *file = r->state;
    file->stream.move = upload_rows;
    return stream_read_data(r, queue_install);
}

static attnd_status_t check_header(request_t *r) {
    sequence_file_t *file = r->state;
    const safetensors_t *header = &file->stream.header;
    const char *version = safetensors_note(header, VERSION_KEY);
    const char *first_pos = safetensors_note(header, FIRST_POS_KEY);
    bool is_second = version && strcmp(version, "2") == 0;
    if (version && !is_second && strcmp(version, "1") != 0)
        return INVALID("the file's " VERSION_KEY
                       " is \"%.60s\", and this attnd reads 1 and 2; use a newer attnd",
                       version);
    if (is_second)
        TRY(read_first_pos(file, first_pos ? first_pos : ""));
    int32_t num_layers = file->cache->kv.num_layers;
    if (!(file->layers = arena_zalloc(&r->arena, (size_t)num_layers, sizeof(kv_layer_t))))
        return ATTND_OUT_OF_MEMORY;
    TRY(read_layout(file, file->layers));
    for (int32_t layer = 0; layer < num_layers; layer++)
        TRY(place_layer(file, layer));
    for (int part = 0; part < KV_PARTS; part++)
        TRY(check_scales(file->cache, header, part));
    return request_apply(r, file->cache, NULL, 0, false, take_pages, read_rows);
}

attnd_status_t route_import_sequence(request_t *r) {
    TRY(begin_file(r));
    sequence_file_t *file = r->state;
    file->epoch = -1;
    TRY(request_query_int(r, "epoch", 0, KV_MAX_ID, &file->epoch));
    return stream_read_header(r, check_header);
}
