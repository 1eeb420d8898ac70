/* What the daemon says of itself: its metadata, its health and its ops. */
#include "api/ops/op.h"
#include "api/request/jobs.h"
#include "api/routes/routes.h"

attnd_status_t route_server_metadata(request_t *r) {
    const attnd_device_t *device = r->api->store->device;
    text_t *text = &r->text;
    json_begin_object(text, NULL);
    json_put_string(text, "name", "attnd");
    json_put_string(text, "version", attnd_version());
    json_begin_array(text, "extensions");
    json_put_string(text, NULL, "binary_tensor_data");
    json_put_string(text, NULL, "parameters");
    json_put_string(text, NULL, "model_configuration");
    json_put_string(text, NULL, "statistics");
    if (r->api->config.allow_shm)
        json_put_string(text, NULL, "system_shared_memory");
    if (r->api->config.allow_shm && device_is_gpu(device))
        json_put_string(text, NULL, "cuda_shared_memory");
    json_end_array(text);
    json_put_string(text, "device", device->name);
    json_put_string(text, "kernels", attnd_device_family(device));
    json_end_object(text);
    return request_reply(r);
}

static attnd_status_t reply_if_alive(request_t *r, const char *json) {
    if (sched_fault(r->api->sched))
        return FAIL(ATTND_DEVICE_ERROR, "%s", sched_fault(r->api->sched));
    text_add(&r->text, json);
    return request_reply(r);
}

attnd_status_t route_live(request_t *r) {
    return reply_if_alive(r, "{\"live\":true}");
}

attnd_status_t route_ready(request_t *r) {
    if (r->api->draining && !sched_fault(r->api->sched))
        return FAIL(ATTND_OVERLOADED, "the daemon is stopping");
    return reply_if_alive(r, "{\"ready\":true}");
}

attnd_status_t route_model_ready(request_t *r) {
    int op;
    TRY(op_find(r->name, &op));
    return route_ready(r);
}

/* Every op is always ready, so `ready` filters nothing. */
attnd_status_t route_repository_index(request_t *r) {
    bool only_ready;
    TRY(json_as_object(r->json, "the body", JSON_KEYS("ready")));
    if (json_get(r->json, "ready"))
        TRY(json_as_bool(json_get(r->json, "ready"), "ready", &only_ready));
    text_t *text = &r->text;
    json_begin_array(text, NULL);
    for (int op = 0; op < NUM_OPS; op++) {
        json_begin_object(text, NULL);
        json_put_string(text, "name", ops[op]->name);
        json_put_string(text, "version", "1");
        json_put_string(text, "state", "READY");
        json_put_string(text, "reason", "");
        json_end_object(text);
    }
    json_end_array(text);
    return request_reply(r);
}
