#include "server/network.h"

#include "core/alloc.h"
#include "server/connection.h"

typedef struct {
    loop_t loop;
    pthread_t thread;
    uv_timer_t tick;
    message_t close, stop;
} network_loop_t;

static void on_tick(uv_timer_t *tick) {
    connections_expire(&CONTAINER_OF(tick, network_loop_t, tick)->loop);
}

static void *run(void *argument) {
    network_loop_t *network = argument;
    pthread_setname_np(pthread_self(), "attnd-network");
    uv_timer_init(&network->loop.uv, &network->tick);
    uv_timer_start(&network->tick, on_tick, TICK_MS, TICK_MS);
    uv_run(&network->loop.uv, UV_RUN_DEFAULT);
    return NULL;
}

static attnd_status_t start_thread(loop_t *owner, network_loop_t *network) {
    TRY(loop_init(&network->loop, owner->config, connections_poll));
    network->loop.owner = owner;
    network->loop.api = owner->api;
    int error = pthread_create(&network->thread, NULL, run, network);
    if (!error)
        return ATTND_OK;
    loop_close(&network->loop);
    return FAIL(ATTND_OUT_OF_MEMORY, "cannot start a thread for --loops: %s", strerror(error));
}

attnd_status_t network_start(loop_t *owner, int count) {
    for (int i = 0; i < count; i++) {
        network_loop_t *network = mem_zalloc(1, sizeof *network);
        attnd_status_t status = network ? start_thread(owner, network) : ATTND_OUT_OF_MEMORY;
        if (status != ATTND_OK) {
            mem_free(network);
            return status;
        }
        list_append(&owner->network_loops, &network->loop.link);
    }
    return ATTND_OK;
}

static void deliver_close(message_t *message) {
    connections_close(&CONTAINER_OF(message, network_loop_t, close)->loop);
}

void network_close_connections(loop_t *owner) {
    connections_close(owner);
    for (link_t *at = owner->network_loops.first; at; at = at->next) {
        network_loop_t *network = CONTAINER_OF(at, network_loop_t, loop.link);
        loop_post(&network->loop, &network->close, deliver_close);
    }
}

static void deliver_stop(message_t *message) {
    uv_stop(&CONTAINER_OF(message, network_loop_t, stop)->loop.uv);
}

void network_stop(loop_t *owner) {
    for (link_t *at; (at = list_shift(&owner->network_loops));) {
        network_loop_t *network = CONTAINER_OF(at, network_loop_t, loop.link);
        loop_post(&network->loop, &network->stop, deliver_stop);
        pthread_join(network->thread, NULL);
        requests_free(&network->loop.spare_requests);
        loop_close(&network->loop);
        mem_free(network);
    }
}
