/* Uploading a safetensors file, and stacking resident tensors. */
#include "api/files/tensor_set.h"
#include "api/routes/routes.h"
#include "api/routes/safetensors_stream.h"
#include "api/routes/tensors.h"

#include <inttypes.h>
#include <stdio.h>

/* ---- POST /v2/tensors ---- */

typedef struct {
    safetensors_stream_t stream;
    tensor_set_t tensors; /* in the header's order */
} upload_t;

static attnd_status_t create_tensors(exchange_t *x, transfer_t *transfer) {
    (void)transfer;
    upload_t *upload = x->state;
    const safetensors_t *header = &upload->stream.header;
    memory_t *memory = x->api->store->memory;
    TRY(memory_check_room(memory, "the file", header->data_bytes));
    for (size_t i = 0; i < header->num_entries; i++)
        TRY(tensor_set_add(&upload->tensors, memory, header->entries[i].name,
                           &header->entries[i].type));
    return ATTND_OK;
}

static attnd_status_t store_part(exchange_t *x, transfer_t *transfer, const stream_part_t *part) {
    const upload_t *upload = x->state;
    char *data = upload->tensors.items[part->entry]->block.data;
    return transfer_upload(transfer, data + part->offset, part->host, part->bytes);
}

static attnd_status_t publish_upload(exchange_t *x) {
    upload_t *upload = x->state;
    json_begin_object(&x->text, NULL);
    json_begin_array(&x->text, "tensors");
    for (size_t i = 0; i < upload->tensors.count; i++)
        json_put_tensor(&x->text, upload->tensors.items[i]);
    json_end_array(&x->text);
    json_end_object(&x->text);
    TRY(text_status(&x->text));
    TRY(tensor_set_publish(&upload->tensors, x->api->store));
    return exchange_reply(x);
}

static attnd_status_t read_data(exchange_t *x) {
    return stream_read_data(x, publish_upload);
}

static attnd_status_t allocate_upload(exchange_t *x) {
    return exchange_chore(x, create_tensors, read_data);
}

attnd_status_t route_upload_tensors(exchange_t *x) {
    upload_t *upload = x->state = arena_zalloc(&x->arena, 1, sizeof *upload);
    if (!upload)
        return ATTND_OUT_OF_MEMORY;
    upload->stream.move = store_part;
    TRY(exchange_defer(x, tensor_set_release, &upload->tensors));
    return stream_read_header(x, allocate_upload);
}

/* ---- POST /v2/tensors/{name}/stack ---- */

enum { MAX_STACK_PARTS = 8, MAX_STACK_COUNT = 4096 };

typedef struct {
    tensor_t **parts; /* held */
    size_t num_parts;
    bool deletes_parts;
    tensor_type_t type;
    tensor_set_t result;
} stacking_t;

static attnd_status_t copy_parts(exchange_t *x, transfer_t *transfer) {
    stacking_t *stacking = x->state;
    TRY(tensor_set_add(&stacking->result, x->api->store->memory, x->name, &stacking->type));
    char *to = stacking->result.items[0]->block.data;
    for (size_t i = 0; i < stacking->num_parts; i++) {
        const tensor_t *part = stacking->parts[i];
        TRY(attnd_copy(transfer->device, to + i * part->bytes, part->block.data, part->bytes,
                       transfer->stream));
    }
    return transfer_wait(transfer);
}

static attnd_status_t publish_stack(exchange_t *x) {
    stacking_t *stacking = x->state;
    registry_t *registry = &x->api->store->tensors;
    json_put_tensor(&x->text, stacking->result.items[0]);
    TRY(text_status(&x->text));
    TRY(tensor_set_publish(&stacking->result, x->api->store));
    for (size_t i = 0; i < stacking->num_parts && stacking->deletes_parts; i++)
        if (registry_find(registry, stacking->parts[i]->named.name) == stacking->parts[i])
            registry_remove(registry, stacking->parts[i]->named.name);
    return exchange_reply(x);
}

static attnd_status_t find_part(exchange_t *x, const cJSON *item, int64_t number) {
    stacking_t *stacking = x->state;
    const char *pattern, *hole;
    TRY(json_as_string(item, "an entry of parts", &pattern));
    if (!(hole = strstr(pattern, "{}")))
        return json_refuse(item, "an entry of parts", "a name with {} where the number goes");
    char name[2 * NAME_MAX_LENGTH];
    snprintf(name, sizeof name, "%.*s%" PRId64 "%s", (int)(hole - pattern), pattern, number,
             hole + 2);
    TRY(check_name("tensor", name));
    tensor_t **part = &stacking->parts[stacking->num_parts++];
    TRY(exchange_find_tensor(x, name, part));
    return check_stackable(name, &(*part)->type, stacking->parts[0]->named.name,
                           &stacking->parts[0]->type);
}

attnd_status_t route_stack_tensors(exchange_t *x) {
    stacking_t *stacking = x->state = arena_zalloc(&x->arena, 1, sizeof *stacking);
    if (!stacking)
        return ATTND_OUT_OF_MEMORY;
    TRY(json_as_object(x->json, "the body", JSON_KEYS("parts", "count", "first", "delete_parts")));
    const cJSON *parts = json_get(x->json, "parts"), *given, *item;
    int64_t count, first = 0, per_entry = cJSON_GetArraySize(parts);
    TRY(json_as_array(parts, "parts"));
    if (per_entry < 1 || per_entry > MAX_STACK_PARTS)
        return INVALID("parts has %" PRId64 " entries; use 1 to %d", per_entry, MAX_STACK_PARTS);
    TRY(json_as_int(json_get(x->json, "count"), "count", 1, MAX_STACK_COUNT, &count));
    if ((given = json_get(x->json, "first")))
        TRY(json_as_int(given, "first", 0, INT32_MAX, &first));
    if ((given = json_get(x->json, "delete_parts")))
        TRY(json_as_bool(given, "delete_parts", &stacking->deletes_parts));

    stacking->parts = arena_zalloc(&x->arena, (size_t)(count * per_entry), sizeof(tensor_t *));
    if (!stacking->parts)
        return ATTND_OUT_OF_MEMORY;
    for (int64_t number = first; number < first + count; number++)
        for (item = parts->child; item; item = item->next)
            TRY(find_part(x, item, number));
    TRY(stacked_type(x->name, &stacking->parts[0]->type, count, per_entry, &stacking->type));
    TRY(exchange_defer(x, tensor_set_release, &stacking->result));
    return exchange_chore(x, copy_parts, publish_stack);
}
