#include "server/address.h"

#include "core/text.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <sys/time.h>
#include <unistd.h>

static attnd_status_t parse_unix(const char *path, address_t *address) {
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof address->local.sun_path)
        return INVALID("--listen has a socket path of %zu bytes; use 1 to %zu", length,
                       sizeof address->local.sun_path - 1);
    address->local.sun_family = AF_UNIX;
    memcpy(address->local.sun_path, path, length);
    address->bytes = sizeof address->local;
    return ATTND_OK;
}

/* Of a name's addresses IPv4 comes first, since clients of "localhost" all try it. */
static const struct addrinfo *preferred(const struct addrinfo *found) {
    for (const struct addrinfo *at = found; at; at = at->ai_next)
        if (at->ai_family == AF_INET)
            return at;
    return found;
}

attnd_status_t address_parse(const char *text, address_t *address) {
    *address = (address_t){0};
    if (strncmp(text, "unix:", 5) == 0)
        return parse_unix(text + 5, address);

    const char *colon = strrchr(text, ':');
    int64_t port;
    if (!colon || colon == text || !parse_count(colon + 1, &port) || port > UINT16_MAX)
        return INVALID("--listen is \"%s\"; use HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000, "
                       "or unix:PATH",
                       text);
    int bracket = text[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(colon - text) - 2 * bracket, text + bracket);

    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    int error = getaddrinfo(host, colon + 1, &wanted, &found);
    if (error)
        return INVALID("--listen is \"%s\", whose host has no address: %s", text,
                       gai_strerror(error));
    address->bytes = preferred(found)->ai_addrlen;
    memcpy(&address->any, preferred(found)->ai_addr, address->bytes);
    freeaddrinfo(found);
    return ATTND_OK;
}

void address_format(const address_t *address, char text[ADDRESS_TEXT_BYTES]) {
    char host[64] = "", port[8] = "";
    if (address_is_unix(address)) {
        snprintf(text, ADDRESS_TEXT_BYTES, "unix:%s", address->local.sun_path);
        return;
    }
    getnameinfo(&address->any, address->bytes, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(text, ADDRESS_TEXT_BYTES,
             address->any.sa_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

bool address_is_unix(const address_t *address) {
    return address->any.sa_family == AF_UNIX;
}

bool address_is_loopback(const address_t *address) {
    if (address->any.sa_family == AF_INET)
        return ntohl(address->ip4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&address->ip6.sin6_addr);
}

int address_connect(const address_t *address, int timeout_s) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    struct timeval timeout = {.tv_sec = timeout_s};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    if (connect(fd, &address->any, address->bytes) == 0)
        return fd;
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}
