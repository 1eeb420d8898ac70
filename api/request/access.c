#include "api/request/access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

attnd_status_t access_read_key(const char *path, char key[MAX_KEY_BYTES + 1]) {
    char text[MAX_KEY_BYTES + 8], *first = text;
    FILE *file = fopen(path, "rbe");
    size_t length = file ? fread(text, 1, sizeof text, file) : 0;
    int error = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (error)
        return INVALID("cannot read --api-key-file %s: %s", path, strerror(error));

    bool is_cut = length == sizeof text;
    if (length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) {
        first += 3;
        length -= 3;
    }
    while (length > 0 && isspace((unsigned char)first[length - 1]))
        length--;
    for (; length > 0 && isspace((unsigned char)*first); length--)
        first++;
    bool is_printable = true;
    for (size_t i = 0; i < length; i++)
        is_printable &= first[i] > ' ' && first[i] < 0x7F;
    if (length == 0 || length > MAX_KEY_BYTES || is_cut || !is_printable)
        return INVALID("--api-key-file %s must hold one line of 1 to %d printable ASCII characters "
                       "with no spaces; `openssl rand -hex 32` writes one",
                       path, MAX_KEY_BYTES);
    memcpy(key, first, length);
    key[length] = '\0';
    return ATTND_OK;
}

/* The time taken depends on the lengths alone. */
static bool is_the_key(const char *offered, const char *key) {
    return strlen(offered) == strlen(key) && sodium_memcmp(offered, key, strlen(key)) == 0;
}

static attnd_status_t check_key(const char *authorization, const char *key) {
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return FAIL(ATTND_UNAUTHENTICATED, "this daemon needs its key; send the header "
                                           "\"Authorization: Bearer KEY\"");
    const char *offered = authorization + strlen(scheme);
    if (!is_the_key(offered + strspn(offered, " "), key))
        return FAIL(ATTND_UNAUTHENTICATED, "the key in Authorization is not this daemon's");
    return ATTND_OK;
}

/* A page can point its own name at 127.0.0.1, but the browser still sends that name as the Host. */
static attnd_status_t check_host(const access_config_t *config, const char *host) {
    char name[256];
    struct in6_addr address;
    bool is_bracketed = *host == '[';
    size_t length = strcspn(host + is_bracketed, is_bracketed ? "]" : ":");
    if (length < sizeof name) {
        memcpy(name, host + is_bracketed, length);
        name[length] = '\0';
        if (strcasecmp(name, "localhost") == 0 ||
            inet_pton(is_bracketed ? AF_INET6 : AF_INET, name, &address) == 1)
            return ATTND_OK;
        for (size_t i = 0; i < config->num_allowed_hosts; i++)
            if (strcasecmp(name, config->allowed_hosts[i]) == 0 ||
                strcasecmp(host, config->allowed_hosts[i]) == 0)
                return ATTND_OK;
    }
    return FAIL(ATTND_FORBIDDEN,
                "Host is \"%.200s\"; use localhost or an address, or start the daemon with "
                "--allow-host",
                host);
}

attnd_status_t access_check(const access_config_t *config, const request_head_t *head,
                            bool is_public) {
    if (head->origin)
        return FAIL(ATTND_FORBIDDEN, "the request has an Origin header, and web pages may not use "
                                     "the daemon; call it from a server");
    if (config->key)
        return is_public ? ATTND_OK : check_key(head->authorization, config->key);
    return head->via_loopback && head->host ? check_host(config, head->host) : ATTND_OK;
}
