/* Keeps requests in the order of their arrival.
 *
 * Most requests look their names up and join their sequences' queues in the turn in which they
 * arrive. One that first needs another thread, for large JSON or for indices on the device, keeps
 * its place in the line meanwhile, and later ones wait behind it. The line is empty otherwise. */
#include "api/flight.h"

static flight_t *first_in_line(const api_t *api) {
    return LIST_ITEM(api->line.first, flight_t, line_link);
}

void exchange_join_line(exchange_t *x) {
    flight_t *flight = flight_of(x);
    if (!flight->is_in_line)
        list_append(&x->api->line, &flight->line_link);
    flight->is_in_line = true;
}

void exchange_hold_line(exchange_t *x) {
    flight_t *flight = flight_of(x);
    if (!flight->is_in_line)
        list_prepend(&x->api->line, &flight->line_link);
    flight->is_in_line = true;
}

void exchange_leave_line(exchange_t *x) {
    flight_t *flight = flight_of(x);
    if (flight->is_in_line)
        list_remove(&x->api->line, &flight->line_link);
    flight->is_in_line = false;
}

static attnd_status_t take_turn(exchange_t *x) {
    flight_t *flight = flight_of(x);
    step_t step = flight->after_wait;
    flight->after_wait = NULL;
    exchange_leave_line(x);
    return flight_is_open(flight) ? step(x) : ATTND_OK;
}

attnd_status_t exchange_in_order(exchange_t *x, step_t next) {
    flight_t *flight = flight_of(x), *first = first_in_line(x->api);
    flight->after_wait = next;
    if (!first || first == flight)
        return take_turn(x);
    exchange_join_line(x);
    exchange_suspend(x, NULL);
    return ATTND_OK;
}

bool line_advance(api_t *api) {
    bool has_moved = false;
    for (flight_t *first; (first = first_in_line(api)) && first->after_wait; has_moved = true)
        exchange_resume(&first->x, take_turn);
    return has_moved;
}
