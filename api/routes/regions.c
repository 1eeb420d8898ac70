/* The routes of shared memory. System and CUDA regions share one set of names. */
#include "api/routes/regions.h"

#include "api/request/jobs.h"
#include "api/routes/routes.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>

enum { SWEEP_INTERVAL_NS = 200000000 };

typedef struct {
    const char *key;
    int64_t offset, bytes, device_id;
    unsigned char handle[DEVICE_IPC_HANDLE_BYTES];
    bool until_exit;
    region_t *region;
} registration_t;

/* ---- Registering ---- */

static attnd_status_t check_name_is_free(const request_t *r) {
    if (registry_find(&r->api->store->regions, r->name))
        return FAIL(
            ATTND_CONFLICT,
            "the region \"%s\" is registered already; unregister it, or choose another name",
            r->name);
    return ATTND_OK;
}

static attnd_status_t publish(request_t *r) {
    const registration_t *registration = r->state;
    TRY(check_name_is_free(r));
    TRY(registry_put(&r->api->store->regions, registration->region));
    if (registration->until_exit) {
        registration->region->owner = r->session->pid;
        r->api->region_sweep_ns = r->api->region_sweep_ns ? r->api->region_sweep_ns : now_ns();
    }
    return request_reply_empty(r);
}

static void release_registration(void *registration) {
    named_release(((registration_t *)registration)->region);
}

static attnd_status_t begin_registration(request_t *r, const char *const *keys) {
    registration_t *registration = r->state = arena_zalloc(&r->arena, 1, sizeof *registration);
    if (!registration)
        return ATTND_OUT_OF_MEMORY;
    TRY(json_as_object(r->json, "the body", keys));
    TRY(json_as_int(json_get(r->json, "byte_size"), "byte_size", 1, JSON_MAX_INT,
                    &registration->bytes));
    if (json_get(r->json, "until_exit"))
        TRY(json_as_bool(json_get(r->json, "until_exit"), "until_exit", &registration->until_exit));
    if (registration->until_exit && r->session->pid == 0)
        return INVALID("until_exit needs a Unix socket, and a client that the daemon can see in "
                       "its PID namespace; leave it out, and unregister the region");
    TRY(check_name_is_free(r));
    return request_defer(r, release_registration, registration);
}

static attnd_status_t open_system(request_t *r, transfer_t *transfer) {
    (void)transfer;
    registration_t *given = r->state;
    return region_open_system(r->api->store->memory, r->name, given->key, (size_t)given->offset,
                              (size_t)given->bytes, &given->region);
}

attnd_status_t route_register_system_region(request_t *r) {
    TRY(begin_registration(r, JSON_KEYS("key", "offset", "byte_size", "until_exit")));
    registration_t *registration = r->state;
    TRY(json_as_string(json_get(r->json, "key"), "key", &registration->key));
    if (json_get(r->json, "offset"))
        TRY(json_as_int(json_get(r->json, "offset"), "offset", 0, JSON_MAX_INT,
                        &registration->offset));
    return request_task(r, open_system, publish);
}

static attnd_status_t open_cuda(request_t *r, transfer_t *transfer) {
    (void)transfer;
    registration_t *given = r->state;
    return region_open_cuda(r->api->store->memory, r->name, given->handle, given->device_id,
                            (size_t)given->bytes, &given->region);
}

attnd_status_t route_register_cuda_region(request_t *r) {
    TRY(begin_registration(r, JSON_KEYS("raw_handle", "device_id", "byte_size", "until_exit")));
    registration_t *registration = r->state;
    TRY(json_as_int(json_get(r->json, "device_id"), "device_id", 0, INT32_MAX,
                    &registration->device_id));
    const cJSON *handle = json_get(r->json, "raw_handle"), *base64 = json_get(handle, "b64");
    TRY(json_as_object(handle, "raw_handle", JSON_KEYS("b64")));
    const char *name = "raw_handle.b64", *wanted = "the 64 bytes of a CUDA IPC handle in base64";
    void *bytes;
    size_t count;
    TRY(json_as_base64(&r->arena, base64, name, wanted, &bytes, &count));
    if (count != sizeof registration->handle)
        return json_refuse(base64, name, wanted);
    memcpy(registration->handle, bytes, count);
    return request_task(r, open_cuda, publish);
}

/* ---- Listing and unregistering: the region that the path names, or else all of a kind ---- */

static region_kind_t kind_in_path(const request_t *r) {
    return strstr(r->route->path, "cuda") ? REGION_CUDA : REGION_SYSTEM;
}

static bool is_meant(void *object, void *request) {
    const region_t *region = object;
    const request_t *r = request;
    return region->kind == kind_in_path(r) &&
           (!r->name || strcmp(r->name, region->named.name) == 0);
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

attnd_status_t route_list_regions(request_t *r) {
    const registry_t *regions = &r->api->store->regions;
    region_t *named = r->name ? registry_find(regions, r->name) : NULL;
    if (r->name && (!named || !is_meant(named, r)))
        return FAIL(ATTND_NOT_FOUND, "there is no %s region \"%s\"; register it first",
                    kind_in_path(r) == REGION_SYSTEM ? "system" : "CUDA", r->name);
    json_begin_array(&r->text, NULL);
    for (size_t i = 0; i < regions->count; i++)
        if (is_meant(regions->items[i], r))
            put_region(&r->text, regions->items[i]);
    json_end_array(&r->text);
    return request_reply(r);
}

attnd_status_t route_unregister_regions(request_t *r) {
    TRY(json_as_object(r->json, "the body", (const char *const[]){NULL}));
    registry_remove_if(&r->api->store->regions, is_meant, r);
    return request_reply_empty(r);
}

/* ---- until_exit ---- */

/* A process that has ended still takes signals until its parent has waited for it. */
static bool has_ended(pid_t pid) {
    if (kill(pid, 0) != 0)
        return errno == ESRCH;
    char path[32], line[128] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    const char *after_name = fread(line, 1, sizeof line - 1, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return after_name && strncmp(after_name, ") Z", 3) == 0;
}

/* `context` is the latest owner that was found alive, which spares most of the system calls. */
static bool has_lost_its_owner(void *object, void *context) {
    pid_t owner = ((const region_t *)object)->owner, *alive = context;
    if (owner == 0 || owner == *alive)
        return false;
    if (has_ended(owner))
        return true;
    *alive = owner;
    return false;
}

int64_t regions_poll(api_t *api) {
    if (api->region_sweep_ns == 0)
        return -1;
    int64_t now = now_ns();
    if (now < api->region_sweep_ns)
        return api->region_sweep_ns - now;
    pid_t alive = 0;
    registry_remove_if(&api->store->regions, has_lost_its_owner, &alive);
    api->region_sweep_ns = alive ? now + SWEEP_INTERVAL_NS : 0;
    return alive ? SWEEP_INTERVAL_NS : -1;
}
