#include "fuzz/support/fuzz.h"

#include "core/log.h"
#include "json/scan.h"

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

/* The connection of the request at hand. It owes its request one answer at a time. */
static struct {
    const fuzz_request_t *request;
    size_t sent_bytes, read_bytes;
    enum { OWES_NOTHING, OWES_READ, OWES_WRITE, OWES_WORK, OWES_DETACH } owes;
    int status;
    int64_t json_bytes; /* of the reply; -1 if it has no JSON */
    text_t reply;
} peer;

static sem_t woken;

void fuzz_require(bool holds, const char *promise) {
    if (holds)
        return;
    fprintf(stderr, "broken: %s\nlast error: %s\nlast reply: %.600s\n", promise, attnd_last_error(),
            peer.reply.length ? peer.reply.data : "");
    abort();
}

/* ---- The transport ---- */

static void on_read(void *context, void *to, size_t bytes) {
    (void)context;
    size_t left = peer.request->body_bytes - peer.sent_bytes;
    peer.read_bytes = bytes < left ? bytes : left;
    if (peer.read_bytes)
        memcpy(to, (const char *)peer.request->body + peer.sent_bytes, peer.read_bytes);
    peer.sent_bytes += peer.read_bytes;
    peer.owes = OWES_READ;
}

static void on_write(void *context, const reply_head_t *head, const iobuf_t *pieces, size_t count,
                     bool last) {
    (void)context;
    if (head) {
        bool is_json = strcmp(head->content_type, CONTENT_JSON) == 0;
        peer.status = (int)strtol(head->status, NULL, 10);
        peer.json_bytes = is_json ? (int64_t)head->content_length : head->json_bytes;
    }
    for (size_t i = 0; i < count; i++)
        if (pieces[i].bytes)
            text_append(&peer.reply, pieces[i].data, pieces[i].bytes);
    peer.owes = last ? OWES_DETACH : OWES_WRITE;
}

static void on_abort(void *context) {
    (void)context;
    fuzz_require(false, "no reply breaks off");
}

static attnd_status_t on_offload(void *context, request_t *r) {
    (void)context;
    request_work(r);
    peer.owes = OWES_WORK;
    return ATTND_OK;
}

static void wake(void *context) {
    (void)context;
    sem_post(&woken);
}

static void converse(api_t *api, request_t *r) {
    while (!api_is_idle(api)) {
        int owed = peer.owes;
        peer.owes = OWES_NOTHING;
        if (owed == OWES_READ)
            request_on_read(r, peer.read_bytes, peer.sent_bytes == peer.request->body_bytes);
        else if (owed == OWES_WRITE)
            request_on_written(r);
        else if (owed == OWES_WORK)
            request_on_worked(r);
        else if (owed == OWES_DETACH)
            request_detach(r);
        else if (api_poll(api) != 0 && peer.owes == OWES_NOTHING && sched_load(api->sched).running)
            sem_wait(&woken);
    }
}

/* ---- The daemon ---- */

api_t *fuzz_daemon(void) {
    static api_t *api;
    if (api)
        return api;
    attnd_device_t *device;
    log_configure(LOG_ERROR, LOG_AS_TEXT);
    sem_init(&woken, 0, 0);
    REQUIRE(attnd_device_open("cpu", NULL, &device) == ATTND_OK);
    api_config_t config = {
        .sched = {.device = device,
                  .num_workers = 1,
                  .memory_limit_bytes = 128 * MIB,
                  .max_queue = 16,
                  .wake = wake},
        .max_body_bytes = 8 * MIB,
        .max_inflight_bytes = 64 * MIB,
        .allow_shm = true, /* with no region registered */
    };
    REQUIRE(api_create(&config, &api) == ATTND_OK);
    return api;
}

void fuzz_reset(void) {
    store_t *store = fuzz_daemon()->store;
    registry_destroy(&store->caches);
    registry_destroy(&store->tensors);
    memory_sweep(store->memory);
}

/* A number that changes with what the daemon holds. */
static uint64_t fingerprint(const store_t *store) {
    uint64_t sum = store->tensors.count;
    for (size_t i = 0; i < store->caches.count; i++) {
        const kv_t *kv = &((const cache_t *)store->caches.items[i])->kv;
        sum = sum * 1000003 + (uint64_t)pages_free(&kv->pool);
        for (link_t *link = kv->by_use.first; link; link = link->next)
            for (int32_t layer = 0; layer < kv->num_layers; layer++)
                sum +=
                    1 + 8191 * (uint64_t)LIST_ITEM(link, sequence_t, by_use)->layers[layer].length;
    }
    return sum;
}

int fuzz_ask(const fuzz_request_t *request) {
    static const transport_t transport = {
        .read = on_read, .write = on_write, .abort = on_abort, .offload = on_offload};
    api_t *api = fuzz_daemon();
    uint64_t before = fingerprint(api->store);
    peer.request = request;
    peer.sent_bytes = 0;
    text_clear(&peer.reply);

    session_t *session = session_create(false, 0);
    request_t *r = request_open(api, session, &transport, &peer);
    session_release(session);
    request_head_t head = {
        .method = request->method,
        .target = request->target,
        .host = "localhost",
        .content_length = request->is_chunked ? -1 : (int64_t)request->body_bytes,
        .json_bytes = request->json_bytes ? (int64_t)request->json_bytes : -1,
    };
    request_start(r, &head);
    converse(api, r);

    scan_t scan;
    REQUIRE(peer.status != 500);
    REQUIRE(peer.json_bytes < 0 ||
            !scan_open(&scan, "the reply", peer.reply.data, (size_t)peer.json_bytes));
    REQUIRE(peer.status == 200 || fingerprint(api->store) == before);
    REQUIRE(api->inflight_bytes == 0);
    return peer.status;
}

const text_t *fuzz_reply(void) {
    return &peer.reply;
}

void fuzz_must(const char *method, const char *target, const char *json) {
    fuzz_request_t request = {
        .method = method, .target = target, .body = json, .body_bytes = strlen(json)};
    REQUIRE(fuzz_ask(&request) == 200);
}
