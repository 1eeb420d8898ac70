/* A relay lives in its request's arena, which is emptied only when the last message, `recycle`, has
 * come back to the connection's loop. Messages keep their order, so none outlives it. Each kind is
 * under way once at most, since a read or a write is answered before the next is asked for. */
#include "server/relay.h"

#include <stdio.h>

typedef struct {
    request_t *request;
    loop_t *loop;
    const transport_t *transport;

    /* The connection's loop writes these. */
    void *peer; /* NULL once the connection is done with the request */
    bool is_handed_over;
    message_t adopt, refuse, has_read, has_written, detach;
    size_t read_bytes;
    bool body_ended;
    attnd_status_t refusal;

    /* The owner writes these. */
    message_t read, write, abort, recycle;
    void *read_to;
    size_t read_room;
    reply_head_t head;
    iobuf_t bufs[REPLY_MAX_BUFS];
    size_t num_bufs;
    bool has_head, is_last;

    char refusal_message[ERROR_MESSAGE_BYTES];
} relay_t;

#define RELAY_OF(message, kind) CONTAINER_OF(message, relay_t, kind)

/* ---- From the connection to the request ---- */

static void deliver_adopt(message_t *message) {
    request_adopt(RELAY_OF(message, adopt)->request);
}

static void hand_over(relay_t *relay) {
    relay->is_handed_over = true;
    loop_post(relay->loop->owner, &relay->adopt, deliver_adopt);
}

static void start(request_t *r, const request_head_t *head) {
    request_start(r, head);
    if (request_needs_owner(r))
        hand_over(r->peer);
}

static void deliver_refuse(message_t *message) {
    relay_t *relay = RELAY_OF(message, refuse);
    request_refuse(relay->request, FAIL(relay->refusal, "%s", relay->refusal_message));
}

static void refuse(request_t *r, attnd_status_t status) {
    relay_t *relay = r->peer;
    if (relay->refusal != ATTND_OK)
        return;
    relay->refusal = status;
    snprintf(relay->refusal_message, sizeof relay->refusal_message, "%s", attnd_last_error());
    if (!relay->is_handed_over)
        hand_over(relay);
    loop_post(relay->loop->owner, &relay->refuse, deliver_refuse);
}

static void deliver_has_read(message_t *message) {
    relay_t *relay = RELAY_OF(message, has_read);
    request_on_read(relay->request, relay->read_bytes, relay->body_ended);
}

static void on_read(request_t *r, size_t bytes, bool body_ended) {
    relay_t *relay = r->peer;
    if (relay->is_handed_over) {
        relay->read_bytes = bytes;
        relay->body_ended = body_ended;
        loop_post(relay->loop->owner, &relay->has_read, deliver_has_read);
        return;
    }
    request_on_read(r, bytes, body_ended);
    if (request_needs_owner(r))
        hand_over(relay);
}

static void deliver_has_written(message_t *message) {
    request_on_written(RELAY_OF(message, has_written)->request);
}

static void on_written(request_t *r) {
    relay_t *relay = r->peer;
    loop_post(relay->loop->owner, &relay->has_written, deliver_has_written);
}

static void deliver_detach(message_t *message) {
    request_detach(RELAY_OF(message, detach)->request);
}

static void detach(request_t *r) {
    relay_t *relay = r->peer;
    relay->peer = NULL;
    if (!relay->is_handed_over)
        hand_over(relay);
    loop_post(relay->loop->owner, &relay->detach, deliver_detach);
}

/* ---- From the request to the connection, which may have gone meanwhile ---- */

static void deliver_read(message_t *message) {
    relay_t *relay = RELAY_OF(message, read);
    if (relay->peer)
        relay->transport->read(relay->peer, relay->read_to, relay->read_room);
}

static void read_body(void *peer, void *to, size_t bytes) {
    relay_t *relay = peer;
    relay->read_to = to;
    relay->read_room = bytes;
    if (relay->is_handed_over)
        loop_post(relay->loop, &relay->read, deliver_read);
    else
        deliver_read(&relay->read);
}

static void deliver_write(message_t *message) {
    relay_t *relay = RELAY_OF(message, write);
    if (relay->peer)
        relay->transport->write(relay->peer, relay->has_head ? &relay->head : NULL, relay->bufs,
                                relay->num_bufs, relay->is_last);
}

static void write_reply(void *peer, const reply_head_t *head, const iobuf_t *bufs, size_t count,
                        bool last) {
    relay_t *relay = peer;
    if (head)
        relay->head = *head;
    memcpy(relay->bufs, bufs, count * sizeof *bufs);
    relay->has_head = head != NULL;
    relay->num_bufs = count;
    relay->is_last = last;
    loop_post(relay->loop, &relay->write, deliver_write);
}

static void deliver_encode(message_t *message) {
    relay_t *relay = RELAY_OF(message, write);
    if (relay->peer)
        request_write_encoded(relay->request, relay->transport, relay->peer);
}

static void encode_reply(void *peer) {
    relay_t *relay = peer;
    loop_post(relay->loop, &relay->write, deliver_encode);
}

static void deliver_abort(message_t *message) {
    relay_t *relay = RELAY_OF(message, abort);
    if (relay->peer)
        relay->transport->abort(relay->peer);
}

static void abort_reply(void *peer) {
    relay_t *relay = peer;
    loop_post(relay->loop, &relay->abort, deliver_abort);
}

static attnd_status_t offload(void *peer, request_t *r) {
    return loop_offload(((relay_t *)peer)->loop->owner, r);
}

static void deliver_recycle(message_t *message) {
    relay_t *relay = RELAY_OF(message, recycle);
    request_recycle(relay->request, &relay->loop->spare_requests);
}

static void recycle(void *peer) {
    relay_t *relay = peer;
    loop_post(relay->loop, &relay->recycle, deliver_recycle);
}

/* ---- Opening ---- */

request_t *relay_open(loop_t *loop, session_t *session, const transport_t *transport, void *peer,
                      const request_events_t **events) {
    static const request_events_t direct = {request_start, request_refuse, request_on_read,
                                            request_on_written, request_detach};
    static const request_events_t relayed = {start, refuse, on_read, on_written, detach};
    static const transport_t by_message = {read_body, write_reply,  abort_reply,
                                           offload,   encode_reply, recycle};
    *events = loop == loop->owner ? &direct : &relayed;
    if (loop == loop->owner)
        return request_open(loop->api, session, transport, peer);

    request_t *r = request_open_apart(loop->api, &loop->spare_requests, session, &by_message);
    relay_t *relay = r ? arena_alloc(&r->arena, sizeof *relay) : NULL;
    if (!relay) {
        if (r)
            request_recycle(r, &loop->spare_requests);
        return NULL;
    }
    relay->request = r;
    relay->loop = loop;
    relay->transport = transport;
    relay->peer = peer;
    relay->is_handed_over = false;
    relay->refusal = ATTND_OK;
    r->peer = relay;
    return r;
}
