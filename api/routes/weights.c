/* Uploading a safetensors file, and stacking resident tensors. */
#include "api/routes/routes.h"
#include "api/routes/safetensors_stream.h"
#include "api/routes/tensors.h"
#include "storage/tensor_set.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- POST /v2/tensors ---- */

enum { TENSORS_IN_A_SLICE = 256 };

typedef struct {
    safetensors_stream_t stream;
    tensor_set_t tensors; /* in the header's order */
} upload_t;

/* A few at a time, so that other tasks can pass. */
static attnd_status_t create_tensors(request_t *r, transfer_t *transfer) {
    (void)transfer;
    upload_t *upload = r->state;
    const safetensors_t *header = &upload->stream.header;
    memory_t *memory = r->api->store->memory;
    size_t first = upload->tensors.count;
    if (first == 0)
        TRY(memory_check_room(memory, "the file", header->data_bytes));
    for (size_t i = first; i < header->num_entries && i < first + TENSORS_IN_A_SLICE; i++)
        TRY(tensor_set_add(&upload->tensors, memory, header->entries[i].name,
                           &header->entries[i].type));
    r->job.is_paused = upload->tensors.count < header->num_entries;
    return ATTND_OK;
}

static attnd_status_t store_part(request_t *r, transfer_t *transfer, const stream_part_t *part) {
    const upload_t *upload = r->state;
    char *data = upload->tensors.items[part->entry]->block.data;
    return transfer_upload(transfer, data + part->offset, part->host, part->bytes);
}

static attnd_status_t publish_upload(request_t *r) {
    TRY(tensor_set_publish(&((upload_t *)r->state)->tensors, r->api->store));
    return request_reply(r);
}

static attnd_status_t read_data(request_t *r) {
    return stream_read_data(r, publish_upload);
}

/* Does ahead of time, and off the loop, what is slow in publishing many tensors. */
static attnd_status_t prepare_reply(request_t *r) {
    upload_t *upload = r->state;
    json_put_tensor_list(&r->text, &upload->tensors);
    TRY(text_status(&r->text));
    return tensor_set_sort(&upload->tensors);
}

static attnd_status_t after_allocating(request_t *r) {
    return request_offload(r, prepare_reply, read_data);
}

static attnd_status_t allocate_upload(request_t *r) {
    return request_task(r, create_tensors, after_allocating);
}

attnd_status_t route_upload_tensors(request_t *r) {
    upload_t *upload = r->state = arena_zalloc(&r->arena, 1, sizeof *upload);
    if (!upload)
        return ATTND_OUT_OF_MEMORY;
    upload->stream.move = store_part;
    TRY(request_defer(r, tensor_set_release, &upload->tensors));
    return stream_read_header(r, allocate_upload);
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

static attnd_status_t copy_parts(request_t *r, transfer_t *transfer) {
    stacking_t *stacking = r->state;
    TRY(tensor_set_add(&stacking->result, r->api->store->memory, r->name, &stacking->type));
    char *to = stacking->result.items[0]->block.data;
    for (size_t i = 0; i < stacking->num_parts; i++) {
        const tensor_t *part = stacking->parts[i];
        TRY(attnd_copy(transfer->device, to + i * part->bytes, part->block.data, part->bytes,
                       transfer->stream));
    }
    return transfer_wait(transfer);
}

static int by_address(const void *left, const void *right) {
    uintptr_t a = (uintptr_t) * (void *const *)left, b = (uintptr_t) * (void *const *)right;
    return (a > b) - (a < b);
}

static bool is_part(void *tensor, void *context) {
    const stacking_t *stacking = context;
    return bsearch(&tensor, stacking->parts, stacking->num_parts, sizeof(void *), by_address);
}

static attnd_status_t publish_stack(request_t *r) {
    stacking_t *stacking = r->state;
    json_put_tensor(&r->text, stacking->result.items[0]);
    TRY(text_status(&r->text));
    TRY(tensor_set_publish(&stacking->result, r->api->store));
    if (stacking->deletes_parts) {
        qsort(stacking->parts, stacking->num_parts, sizeof(void *), by_address);
        registry_remove_if(&r->api->store->tensors, is_part, stacking);
    }
    return request_reply(r);
}

static attnd_status_t find_part(request_t *r, const cJSON *item, int64_t number) {
    stacking_t *stacking = r->state;
    const char *pattern, *hole;
    TRY(json_as_string(item, "an entry of parts", &pattern));
    if (!(hole = strstr(pattern, "{}")))
        return json_refuse(item, "an entry of parts", "a name with {} where the number goes");
    char name[2 * NAME_MAX_LENGTH];
    snprintf(name, sizeof name, "%.*s%" PRId64 "%s", (int)(hole - pattern), pattern, number,
             hole + 2);
    TRY(check_name("tensor", name));
    tensor_t **part = &stacking->parts[stacking->num_parts++];
    TRY(request_find_tensor(r, name, part));
    return check_stackable(name, &(*part)->type, stacking->parts[0]->named.name,
                           &stacking->parts[0]->type);
}

attnd_status_t route_stack_tensors(request_t *r) {
    stacking_t *stacking = r->state = arena_zalloc(&r->arena, 1, sizeof *stacking);
    if (!stacking)
        return ATTND_OUT_OF_MEMORY;
    TRY(json_as_object(r->json, "the body", JSON_KEYS("parts", "count", "first", "delete_parts")));
    const cJSON *parts = json_get(r->json, "parts"), *given, *item;
    int64_t count, first = 0, per_entry = cJSON_GetArraySize(parts);
    TRY(json_as_array(parts, "parts"));
    if (per_entry < 1 || per_entry > MAX_STACK_PARTS)
        return INVALID("parts has %" PRId64 " entries; use 1 to %d", per_entry, MAX_STACK_PARTS);
    TRY(json_as_int(json_get(r->json, "count"), "count", 1, MAX_STACK_COUNT, &count));
    if ((given = json_get(r->json, "first")))
        TRY(json_as_int(given, "first", 0, INT32_MAX, &first));
    if ((given = json_get(r->json, "delete_parts")))
        TRY(json_as_bool(given, "delete_parts", &stacking->deletes_parts));

    stacking->parts = arena_zalloc(&r->arena, (size_t)(count * per_entry), sizeof(tensor_t *));
    if (!stacking->parts)
        return ATTND_OUT_OF_MEMORY;
    for (int64_t number = first; number < first + count; number++)
        for (item = parts->child; item; item = item->next)
            TRY(find_part(r, item, number));
    TRY(stacked_type(r->name, &stacking->parts[0]->type, count, per_entry, &stacking->type));
    TRY(request_defer(r, tensor_set_release, &stacking->result));
    return request_task(r, copy_parts, publish_stack);
}
