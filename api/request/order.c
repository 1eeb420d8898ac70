/* Moves a request to the owner loop, and holds it behind those that arrived earlier. */
#include "api/request/stages.h"

attnd_status_t request_on_owner(request_t *r, step_t next) {
    if (r->is_adopted)
        return next(r);
    r->after_adoption = next;
    return ATTND_OK;
}

bool request_needs_owner(const request_t *r) {
    return r->after_adoption != NULL;
}

void request_adopt(request_t *r) {
    r->is_adopted = true;
    session_hold(r->session);
    list_append(&r->api->requests, &r->link);
    if (r->after_adoption)
        request_run_step(r, r->after_adoption);
}

static request_t *first_in_order(const api_t *api) {
    return LIST_ITEM(api->arrival_order.first, request_t, order_link);
}

void request_join_order(request_t *r) {
    if (!r->is_in_order)
        list_append(&r->api->arrival_order, &r->order_link);
    r->is_in_order = true;
}

void request_join_cache_order(request_t *r, cache_t *cache) {
    if (!r->cache_order)
        list_append(&cache->arrival_order, &r->cache_link);
    r->cache_order = &cache->arrival_order;
}

static attnd_status_t stop_waiting(request_t *r) {
    step_t step = r->after_wait;
    r->after_wait = NULL;
    request_leave_order(r);
    request_leave_cache_order(r);
    return request_is_open(r) ? step(r) : ATTND_OK;
}

static attnd_status_t wait_in_order(request_t *r) {
    request_t *first = first_in_order(r->api);
    if (!first || first == r)
        return stop_waiting(r);
    request_join_order(r);
    request_suspend(r, NULL);
    return ATTND_OK;
}

attnd_status_t request_in_order(request_t *r, step_t next) {
    r->after_wait = next;
    return request_on_owner(r, wait_in_order);
}

attnd_status_t request_in_cache_order(request_t *r, cache_t *cache, step_t next) {
    const link_t *first = cache->arrival_order.first;
    if (!first || first == &r->cache_link) {
        request_leave_cache_order(r);
        return next(r);
    }
    r->after_wait = next;
    request_join_cache_order(r, cache);
    request_suspend(r, NULL);
    return ATTND_OK;
}

bool requests_advance(api_t *api) {
    for (bool has_moved = false;; has_moved = true) {
        request_t *r = LIST_ITEM(list_shift(&api->unblocked), request_t, order_link);
        if (!r && (!(r = first_in_order(api)) || !r->after_wait))
            return has_moved;
        request_resume(r, stop_waiting);
    }
}
