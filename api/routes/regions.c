/* The routes of shared memory. System and CUDA regions share one set of names. */
#include "api/context.h"
#include "api/routes/routes.h"

typedef struct {
    const char *key;
    int64_t offset, bytes, device_id;
    unsigned char handle[DEVICE_IPC_HANDLE_BYTES];
    region_t *region;
} registration_t;

/* ---- Registering ---- */

static attnd_status_t check_name_is_free(const exchange_t *x) {
    if (registry_find(&x->api->store->regions, x->name))
        return FAIL(
            ATTND_CONFLICT,
            "the region \"%s\" is registered already; unregister it, or choose another name",
            x->name);
    return ATTND_OK;
}

static attnd_status_t publish(exchange_t *x) {
    const registration_t *registration = x->state;
    TRY(check_name_is_free(x));
    TRY(registry_put(&x->api->store->regions, registration->region));
    return exchange_reply_empty(x);
}

static void release_registration(void *registration) {
    named_release(((registration_t *)registration)->region);
}

static attnd_status_t begin_registration(exchange_t *x, const char *const *keys) {
    registration_t *registration = x->state = arena_zalloc(&x->arena, 1, sizeof *registration);
    if (!registration)
        return ATTND_OUT_OF_MEMORY;
    TRY(json_as_object(x->json, "the body", keys));
    TRY(json_as_int(json_get(x->json, "byte_size"), "byte_size", 1, JSON_MAX_INT,
                    &registration->bytes));
    TRY(check_name_is_free(x));
    return exchange_defer(x, release_registration, registration);
}

static attnd_status_t open_system(exchange_t *x, transfer_t *transfer) {
    (void)transfer;
    registration_t *r = x->state;
    return region_open_system(x->api->store->memory, x->name, r->key, (size_t)r->offset,
                              (size_t)r->bytes, &r->region);
}

attnd_status_t route_register_system_region(exchange_t *x) {
    TRY(begin_registration(x, JSON_KEYS("key", "offset", "byte_size")));
    registration_t *registration = x->state;
    TRY(json_as_string(json_get(x->json, "key"), "key", &registration->key));
    if (json_get(x->json, "offset"))
        TRY(json_as_int(json_get(x->json, "offset"), "offset", 0, JSON_MAX_INT,
                        &registration->offset));
    return exchange_chore(x, open_system, publish);
}

/* True if `text` is base64 for exactly `bytes`. Triton's C++ client breaks it into lines. */
static bool decode_base64(const char *text, unsigned char *to, size_t bytes) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    size_t count = 0;
    unsigned bits = 0, num_bits = 0;
    for (; *text && *text != '='; text++) {
        if (*text == '\n' || *text == '\r')
            continue;
        const char *digit = strchr(digits, *text);
        if (!digit || count == bytes)
            return false;
        bits = bits << 6 | (unsigned)(digit - digits);
        if ((num_bits += 6) >= 8)
            to[count++] = (unsigned char)(bits >> (num_bits -= 8));
    }
    return count == bytes && !text[strspn(text, "=\r\n")];
}

static attnd_status_t open_cuda(exchange_t *x, transfer_t *transfer) {
    (void)transfer;
    registration_t *r = x->state;
    return region_open_cuda(x->api->store->memory, x->name, r->handle, r->device_id,
                            (size_t)r->bytes, &r->region);
}

attnd_status_t route_register_cuda_region(exchange_t *x) {
    TRY(begin_registration(x, JSON_KEYS("raw_handle", "device_id", "byte_size")));
    registration_t *registration = x->state;
    TRY(json_as_int(json_get(x->json, "device_id"), "device_id", 0, INT32_MAX,
                    &registration->device_id));
    const cJSON *handle = json_get(x->json, "raw_handle"), *base64 = json_get(handle, "b64");
    TRY(json_as_object(handle, "raw_handle", JSON_KEYS("b64")));
    if (!decode_base64(json_text(base64), registration->handle, sizeof registration->handle))
        return json_refuse(base64, "raw_handle.b64", "the 64 bytes of a CUDA IPC handle in base64");
    return exchange_chore(x, open_cuda, publish);
}

/* ---- Listing and unregistering: the region that the path names, or else all of a kind ---- */

static bool is_meant(const exchange_t *x, const region_t *region, region_kind_t kind) {
    return region->kind == kind && (!x->name || strcmp(x->name, region->named.name) == 0);
}

static void put_region(text_t *text, const region_t *region) {
    json_begin_object(text, NULL);
    json_put_string(text, "name", region->named.name);
    if (region->kind == REGION_SYSTEM) {
        json_put_string(text, "key", region->key);
        json_put_int(text, "offset", (int64_t)region->offset);
    } else {
        json_put_int(text, "device_id", region->device_id);
    }
    json_put_int(text, "byte_size", (int64_t)region->bytes);
    json_end_object(text);
}

static attnd_status_t list(exchange_t *x, region_kind_t kind) {
    const registry_t *regions = &x->api->store->regions;
    const region_t *named = x->name ? registry_find(regions, x->name) : NULL;
    if (x->name && (!named || named->kind != kind))
        return FAIL(ATTND_NOT_FOUND, "there is no %s region \"%s\"; register it first",
                    kind == REGION_SYSTEM ? "system" : "CUDA", x->name);
    json_begin_array(&x->text, NULL);
    for (size_t i = 0; i < regions->count; i++)
        if (is_meant(x, regions->items[i], kind))
            put_region(&x->text, regions->items[i]);
    json_end_array(&x->text);
    return exchange_reply(x);
}

static attnd_status_t unregister(exchange_t *x, region_kind_t kind) {
    registry_t *regions = &x->api->store->regions;
    TRY(json_as_object(x->json, "the body", (const char *const[]){NULL}));
    for (size_t i = regions->count; i-- > 0;) {
        const region_t *region = regions->items[i];
        if (is_meant(x, region, kind))
            registry_remove(regions, region->named.name);
    }
    return exchange_reply_empty(x);
}

attnd_status_t route_list_system_regions(exchange_t *x) {
    return list(x, REGION_SYSTEM);
}

attnd_status_t route_list_cuda_regions(exchange_t *x) {
    return list(x, REGION_CUDA);
}

attnd_status_t route_unregister_system_regions(exchange_t *x) {
    return unregister(x, REGION_SYSTEM);
}

attnd_status_t route_unregister_cuda_regions(exchange_t *x) {
    return unregister(x, REGION_CUDA);
}
