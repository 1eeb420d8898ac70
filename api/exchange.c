/* The life of an exchange: its steps, what it waits for, and what it holds. */
#include "api/flight.h"
#include "core/alloc.h"

#include <assert.h>
#include <stdio.h>

/* Ended exchanges are kept with their memory, so that a steady load allocates nothing. */
enum { MAX_SPARES = 512, MAX_SPARE_TEXT_BYTES = 16 * KIB };

exchange_t *exchange_open(api_t *api, const transport_t *transport, void *peer) {
    flight_t *flight = LIST_ITEM(list_shift(&api->spare_exchanges), flight_t, link);
    if (!flight && !(flight = mem_zalloc(1, sizeof *flight)))
        return NULL;
    exchange_t fresh = {.api = api, .op = -1, .arena = flight->x.arena, .text = flight->x.text};
    memset(flight, 0, offsetof(flight_t, job));
    flight->x = fresh;
    flight->transport = transport;
    flight->peer = peer;
    list_append(&api->exchanges, &flight->link);
    return &flight->x;
}

static void destroy(flight_t *flight) {
    arena_free(&flight->x.arena);
    text_free(&flight->x.text);
    mem_free(flight);
}

void exchanges_free_spares(api_t *api) {
    while (api->spare_exchanges.first)
        destroy(LIST_ITEM(list_shift(&api->spare_exchanges), flight_t, link));
}

static void end_if_unheld(flight_t *flight) {
    if (flight->peer || flight->holds > 0)
        return;
    exchange_t *x = &flight->x;
    api_t *api = x->api;
    exchange_leave_line(x);
    for (deferred_t *deferred = flight->deferred; deferred; deferred = deferred->earlier)
        deferred->release(deferred->object);
    buffer_return(api->store->buffers, flight->body_buffer);
    api->inflight_bytes -= flight->charged_bytes;
    list_remove(&api->exchanges, &flight->link);
    if (api->spare_exchanges.count >= MAX_SPARES) {
        destroy(flight);
        return;
    }
    arena_reset(&x->arena);
    if (x->text.capacity > MAX_SPARE_TEXT_BYTES)
        text_free(&x->text);
    text_clear(&x->text);
    list_prepend(&api->spare_exchanges, &flight->link);
}

static void let_go(flight_t *flight) {
    assert(flight->holds > 0);
    flight->holds--;
    end_if_unheld(flight);
}

bool flight_is_open(const flight_t *flight) {
    return flight->peer && flight->reply != REPLY_ENDED;
}

void flight_run(exchange_t *x, step_t step) {
    flight_t *flight = flight_of(x);
    flight->holds++;
    attnd_status_t status = step(x);
    if (status != ATTND_OK) {
        exchange_leave_line(x);
        flight_fail(flight, status);
    }
    let_go(flight);
}

/* ---- News from the connection ---- */

void exchange_detach(exchange_t *x) {
    flight_t *flight = flight_of(x);
    flight->peer = NULL;
    flight->holds++;
    if (flight->on_leave)
        flight->on_leave(x);
    let_go(flight);
}

void exchange_refuse(exchange_t *x, attnd_status_t status) {
    flight_t *flight = flight_of(x);
    flight->holds++;
    flight_fail(flight, status);
    let_go(flight);
}

/* ---- Waiting ---- */

void exchange_suspend(exchange_t *x, void (*on_leave)(exchange_t *x)) {
    flight_of(x)->holds++;
    flight_of(x)->on_leave = on_leave;
}

void exchange_resume(exchange_t *x, step_t next) {
    flight_of(x)->on_leave = NULL;
    flight_run(x, next);
    let_go(flight_of(x));
}

attnd_status_t exchange_offload(exchange_t *x, step_t work, step_t next) {
    flight_t *flight = flight_of(x);
    if (!flight_is_open(flight))
        return ATTND_OK;
    if (!flight->work_message &&
        !(flight->work_message = arena_alloc(&x->arena, ERROR_MESSAGE_BYTES)))
        return ATTND_OUT_OF_MEMORY;
    flight->work = work;
    flight->after_work = next;
    TRY(flight->transport->offload(flight->peer, x));
    flight->holds++;
    return ATTND_OK;
}

void exchange_work(exchange_t *x) {
    flight_t *flight = flight_of(x);
    flight->work_status = flight->work(x);
    if (flight->work_status != ATTND_OK)
        snprintf(flight->work_message, ERROR_MESSAGE_BYTES, "%s", attnd_last_error());
}

static attnd_status_t finish_work(exchange_t *x) {
    flight_t *flight = flight_of(x);
    flight->work = NULL;
    if (flight->work_status != ATTND_OK)
        return FAIL(flight->work_status, "%s", flight->work_message);
    return flight_is_open(flight) ? flight->after_work(x) : ATTND_OK;
}

void exchange_on_worked(exchange_t *x) {
    flight_run(x, finish_work);
    let_go(flight_of(x));
}

/* ---- Resources ---- */

attnd_status_t exchange_defer(exchange_t *x, void (*release)(void *object), void *object) {
    flight_t *flight = flight_of(x);
    deferred_t *deferred = arena_alloc(&x->arena, sizeof *deferred);
    if (!deferred) {
        release(object);
        return ATTND_OUT_OF_MEMORY;
    }
    *deferred = (deferred_t){release, object, flight->deferred};
    flight->deferred = deferred;
    return ATTND_OK;
}

attnd_status_t flight_check_room(const flight_t *flight, size_t bytes) {
    const api_t *api = flight->x.api;
    size_t limit = api->config.max_inflight_bytes;
    if (bytes > limit || flight->charged_bytes > limit - bytes)
        return FAIL(ATTND_TOO_LARGE,
                    "the request and its reply need %zu bytes or more, and --max-inflight is %zu; "
                    "send less at once",
                    flight->charged_bytes + bytes, limit);
    if (api->inflight_bytes > limit - bytes)
        return FAIL(ATTND_OVERLOADED,
                    "requests in flight hold %zu of the %zu bytes of --max-inflight, and this one "
                    "needs %zu more; try again",
                    api->inflight_bytes, limit, bytes);
    return ATTND_OK;
}

attnd_status_t exchange_charge(exchange_t *x, size_t bytes) {
    flight_t *flight = flight_of(x);
    TRY(flight_check_room(flight, bytes));
    x->api->inflight_bytes += bytes;
    flight->charged_bytes += bytes;
    return ATTND_OK;
}

typedef struct {
    buffers_t *pool;
    void *memory;
} loan_t;

static void return_loan(void *object) {
    loan_t *loan = object;
    buffer_return(loan->pool, loan->memory);
}

attnd_status_t exchange_buffer(exchange_t *x, size_t bytes, void **memory) {
    buffers_t *pool = x->api->store->buffers;
    TRY(exchange_charge(x, bytes));
    loan_t *loan = arena_alloc(&x->arena, sizeof *loan);
    if (!loan || !(*memory = buffer_take(pool, bytes)))
        return ATTND_OUT_OF_MEMORY;
    *loan = (loan_t){pool, *memory};
    return exchange_defer(x, return_loan, loan);
}

static attnd_status_t hold_until_the_end(exchange_t *x, void *object, const char *noun,
                                         const char *name) {
    if (!object)
        return FAIL(ATTND_NOT_FOUND, "there is no %s \"%.200s\"; GET /v2/%ss lists those there are",
                    noun, name, noun);
    return exchange_defer(x, named_release, named_hold(object));
}

attnd_status_t exchange_find_cache(exchange_t *x, const char *name, cache_t **cache) {
    *cache = registry_find(&x->api->store->caches, name);
    return hold_until_the_end(x, *cache, "cache", name);
}

attnd_status_t exchange_find_tensor(exchange_t *x, const char *name, tensor_t **tensor) {
    *tensor = registry_find(&x->api->store->tensors, name);
    return hold_until_the_end(x, *tensor, "tensor", name);
}
