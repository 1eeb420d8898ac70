/* A connection, the router and the management routes. The input is all that a client sends to a
 * private Unix socket before it leaves; afterwards the daemon must hold nothing of it. */
#include "core/random.h"
#include "fuzz/support/fuzz.h"
#include "server/connection.h"
#include "server/listener.h"

#include <stdio.h>
#include <unistd.h>

static loop_t loop;
static loop_config_t config;

static void iterate(void) {
    loop_note_activity(&loop);
    uv_run(&loop.uv, UV_RUN_NOWAIT);
}

/* The socket's file is gone again once the client is connected. */
static int connect_client(void) {
    char name[64];
    snprintf(name, sizeof name, "unix:/tmp/attnd-fuzz-%d.sock", getpid());
    address_t address;
    REQUIRE(address_parse(name, &address) == ATTND_OK);
    REQUIRE(listener_open(&loop, &address, (socket_access_t){-1, -1}) == ATTND_OK);
    int fd = address_connect(&address, 1);
    REQUIRE(fd >= 0);
    while (!loop.connections.first)
        iterate();
    listeners_close(&loop);
    return fd;
}

static void discard_replies(int fd) {
    static char replies[READ_BYTES];
    while (recv(fd, replies, sizeof replies, MSG_DONTWAIT) > 0)
        continue;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!loop.api) {
        signal(SIGPIPE, SIG_IGN);
        REQUIRE(loop_init(&loop, &config, connections_poll) == ATTND_OK);
        REQUIRE(sender_create(0, loop_wake, &loop, &loop.sender) == ATTND_OK);
        loop.api = fuzz_daemon();
        loop.api->config.allow_shm = false; /* or an input could name another program's memory */
        loop.max_connections = 1;
    }
    uint64_t seed = size;
    int fd = connect_client();
    for (size_t at = 0; at < size && loop.connections.first; iterate()) {
        size_t bytes = (size_t)random_between(&seed, 1, (int64_t)(size - at));
        at += (size_t)max64(send(fd, data + at, bytes, MSG_DONTWAIT), 0);
        discard_replies(fd);
    }
    shutdown(fd, size % 4 ? SHUT_WR : SHUT_RDWR);
    for (; loop.connections.first || !api_is_idle(loop.api); iterate())
        discard_replies(fd);
    close(fd);
    REQUIRE(loop.api->inflight_bytes == 0);
    fuzz_reset();
    return 0;
}
