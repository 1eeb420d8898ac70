/* Runs a request's steps, keeps what they take, and releases it when the last has ended. */
#include "api/request/stages.h"
#include "core/alloc.h"

#include <assert.h>
#include <stdio.h>

enum {
    /* Ended requests are kept with their memory, so that a steady load allocates nothing. */
    MAX_SPARES = 512,
    MAX_SPARE_BUFFER_BYTES = 16 * KIB,
    MAX_SPARE_BODIES = 64, /* since they are cut from the pinned slab */
};

typedef struct deferred {
    void (*release)(void *object);
    void *object;
    struct deferred *earlier;
} deferred_t;

static void release_hold(request_t *r);

void request_leave_order(request_t *r) {
    if (r->is_in_order)
        list_remove(&r->api->arrival_order, &r->order_link);
    r->is_in_order = false;
}

void request_leave_cache_order(request_t *r) {
    list_t *order = r->cache_order;
    if (!order)
        return;
    bool was_first = order->first == &r->cache_link;
    list_remove(order, &r->cache_link);
    r->cache_order = NULL;
    request_t *next = LIST_ITEM(order->first, request_t, cache_link);
    if (was_first && next && next->after_wait)
        list_append(&r->api->unblocked, &next->order_link);
}

void request_run_step(request_t *r, step_t step) {
    r->holds++;
    attnd_status_t status = step(r);
    if (status != ATTND_OK) {
        request_leave_order(r);
        request_leave_cache_order(r);
        request_reply_with_error(r, status);
    }
    release_hold(r);
}

void request_on_written(request_t *r) {
    if (request_is_open(r))
        request_run_step(r, r->after_write);
}

void request_refuse(request_t *r, attnd_status_t status) {
    r->holds++;
    request_reply_with_error(r, status);
    release_hold(r);
}

void request_suspend(request_t *r, void (*on_leave)(request_t *r)) {
    r->holds++;
    r->on_leave = on_leave;
}

void request_resume(request_t *r, step_t next) {
    r->on_leave = NULL;
    request_run_step(r, next);
    release_hold(r);
}

attnd_status_t request_offload(request_t *r, step_t work, step_t next) {
    if (!request_is_open(r))
        return ATTND_OK;
    if (!r->work_message && !(r->work_message = arena_alloc(&r->arena, ERROR_MESSAGE_BYTES)))
        return ATTND_OUT_OF_MEMORY;
    r->work = work;
    r->after_work = next;
    TRY(r->transport->offload(r->peer, r));
    r->holds++;
    return ATTND_OK;
}

void request_work(request_t *r) {
    r->work_status = r->work(r);
    if (r->work_status != ATTND_OK)
        snprintf(r->work_message, ERROR_MESSAGE_BYTES, "%s", attnd_last_error());
}

static attnd_status_t finish_work(request_t *r) {
    r->work = NULL;
    if (r->work_status != ATTND_OK)
        return FAIL(r->work_status, "%s", r->work_message);
    return request_is_open(r) ? r->after_work(r) : ATTND_OK;
}

void request_on_worked(request_t *r) {
    request_run_step(r, finish_work);
    release_hold(r);
}

/* ---- What a request holds ---- */

attnd_status_t request_defer(request_t *r, void (*release)(void *object), void *object) {
    deferred_t *deferred = arena_alloc(&r->arena, sizeof *deferred);
    if (!deferred) {
        release(object);
        return ATTND_OUT_OF_MEMORY;
    }
    *deferred = (deferred_t){release, object, r->deferred};
    r->deferred = deferred;
    return ATTND_OK;
}

attnd_status_t request_check_room(const request_t *r, size_t bytes, size_t held_bytes) {
    size_t limit = r->api->config.max_inflight_bytes;
    if (bytes > limit || r->charged_bytes > limit - bytes)
        return FAIL(ATTND_TOO_LARGE,
                    "the request and its reply need %zu bytes or more, and --max-inflight is %zu; "
                    "send less at once",
                    r->charged_bytes + bytes, limit);
    if (held_bytes > limit - bytes)
        return FAIL(ATTND_OVERLOADED,
                    "requests in flight hold %zu of the %zu bytes of --max-inflight, and this one "
                    "needs %zu more; try again",
                    held_bytes, limit, bytes);
    return ATTND_OK;
}

attnd_status_t request_charge(request_t *r, size_t bytes) {
    size_t held = r->api->inflight_bytes;
    do
        TRY(request_check_room(r, bytes, held));
    while (!atomic_compare_exchange_weak(&r->api->inflight_bytes, &held, held + bytes));
    r->charged_bytes += bytes;
    return ATTND_OK;
}

typedef struct {
    buffers_t *pool;
    void *memory;
} pooled_buffer_t;

static void return_buffer(void *object) {
    pooled_buffer_t *buffer = object;
    buffer_return(buffer->pool, buffer->memory);
}

attnd_status_t request_buffer(request_t *r, size_t bytes, void **memory) {
    buffers_t *pool = r->api->store->buffers;
    TRY(request_charge(r, bytes));
    pooled_buffer_t *buffer = arena_alloc(&r->arena, sizeof *buffer);
    if (!buffer || !(*memory = buffer_take(pool, bytes)))
        return ATTND_OUT_OF_MEMORY;
    *buffer = (pooled_buffer_t){pool, *memory};
    return request_defer(r, return_buffer, buffer);
}

/* ---- Ending ---- */

void request_detach(request_t *r) {
    r->is_detached = true;
    r->holds++;
    if (r->on_leave)
        r->on_leave(r);
    release_hold(r);
}

static void destroy(request_t *r) {
    buffer_return(r->api->store->buffers, r->body_buffer);
    arena_free(&r->arena);
    text_free(&r->text);
    mem_free(r);
}

static void end(request_t *r) {
    api_t *api = r->api;
    request_leave_order(r);
    request_leave_cache_order(r);
    for (deferred_t *deferred = r->deferred; deferred; deferred = deferred->earlier)
        deferred->release(deferred->object);
    session_release(r->session);
    api->inflight_bytes -= r->charged_bytes;
    list_remove(&api->requests, &r->link);
    if (r->transport->recycle)
        r->transport->recycle(r->peer);
    else
        request_recycle(r, &api->spare_requests);
}

static void release_hold(request_t *r) {
    assert(r->holds > 0);
    if (--r->holds == 0 && r->is_detached)
        end(r);
}

void request_recycle(request_t *r, list_t *spares) {
    if (spares->count >= MAX_SPARES) {
        destroy(r);
        return;
    }
    if (r->body_buffer_bytes > MAX_SPARE_BUFFER_BYTES || spares->count >= MAX_SPARE_BODIES) {
        buffer_return(r->api->store->buffers, r->body_buffer);
        r->body_buffer = NULL;
        r->body_buffer_bytes = 0;
    }
    if (r->text.capacity > MAX_SPARE_BUFFER_BYTES)
        text_free(&r->text);
    text_clear(&r->text);
    arena_reset(&r->arena);
    list_prepend(spares, &r->link);
}

void requests_free(list_t *spares) {
    while (spares->first)
        destroy(LIST_ITEM(list_shift(spares), request_t, link));
}
