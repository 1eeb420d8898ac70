/* Who may use the daemon: holders of its key, and never a web page. */
#pragma once

#include "api/request/transport.h"

enum { MAX_KEY_BYTES = 1024 };

typedef struct {
    const char *key; /* or NULL */
    const char *const *allowed_hosts;
    size_t num_allowed_hosts;
} access_config_t;

/* Reads a key from its file, without any byte-order mark or line end. No message quotes it. */
attnd_status_t access_read_key(const char *path, char key[MAX_KEY_BYTES + 1]);

/* `is_public` waives the key. */
attnd_status_t access_check(const access_config_t *config, const request_head_t *head,
                            bool is_public);
