/* What the daemon says of itself: its metadata, its health and its ops. */
#include "api/context.h"
#include "api/ops/op.h"
#include "api/routes/routes.h"

attnd_status_t route_server_metadata(exchange_t *x) {
    const attnd_device_t *device = x->api->config.device;
    text_t *text = &x->text;
    json_begin_object(text, NULL);
    json_put_string(text, "name", "attnd");
    json_put_string(text, "version", attnd_version());
    json_begin_array(text, "extensions");
    json_put_string(text, NULL, "binary_tensor_data");
    json_put_string(text, NULL, "parameters");
    json_put_string(text, NULL, "model_configuration");
    json_put_string(text, NULL, "statistics");
    if (x->api->config.allow_shm)
        json_put_string(text, NULL, "system_shared_memory");
    if (x->api->config.allow_shm && device_is_gpu(device))
        json_put_string(text, NULL, "cuda_shared_memory");
    json_end_array(text);
    json_put_string(text, "device", device->name);
    json_put_string(text, "kernels", attnd_device_family(device));
    json_end_object(text);
    return exchange_reply(x);
}

static attnd_status_t reply_if_alive(exchange_t *x, const char *json) {
    if (api_fault(x->api))
        return FAIL(ATTND_DEVICE_ERROR, "%s", api_fault(x->api));
    text_add(&x->text, json);
    return exchange_reply(x);
}

attnd_status_t route_live(exchange_t *x) {
    return reply_if_alive(x, "{\"live\":true}");
}

attnd_status_t route_ready(exchange_t *x) {
    if (x->api->draining && !api_fault(x->api))
        return FAIL(ATTND_OVERLOADED, "the daemon is stopping");
    return reply_if_alive(x, "{\"ready\":true}");
}

attnd_status_t route_model_ready(exchange_t *x) {
    int op;
    TRY(op_find(x->name, &op));
    return route_ready(x);
}

/* Every op is always ready, so `ready` filters nothing. */
attnd_status_t route_repository_index(exchange_t *x) {
    bool only_ready;
    TRY(json_as_object(x->json, "the body", JSON_KEYS("ready")));
    if (json_get(x->json, "ready"))
        TRY(json_as_bool(json_get(x->json, "ready"), "ready", &only_ready));
    text_t *text = &x->text;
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
    return exchange_reply(x);
}
