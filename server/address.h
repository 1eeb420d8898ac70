/* The value of --listen: HOST:PORT, [IPV6]:PORT or unix:PATH. */
#pragma once

#include "core/status.h"

#include <netinet/in.h>
#include <sys/un.h>

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_in ip4;
        struct sockaddr_in6 ip6;
        struct sockaddr_un local;
    };
    socklen_t bytes;
} address_t;

enum { ADDRESS_TEXT_BYTES = 128 };

attnd_status_t address_parse(const char *text, address_t *address);

/* "http://127.0.0.1:8000" or "unix:/run/attnd.sock" */
void address_format(const address_t *address, char text[ADDRESS_TEXT_BYTES]);

bool address_is_unix(const address_t *address);
bool address_is_loopback(const address_t *address);

/* A blocking socket connected to the address, or -1 with errno set. */
int address_connect(const address_t *address, int timeout_s);
