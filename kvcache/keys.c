#include "kvcache/keys.h"

#include <sodium.h>
#include <string.h>

/* The tag keeps tokens from colliding with a name or a salt of the same bytes. */
static page_key_t hash(const page_key_t *before, unsigned char tag, const void *data,
                       size_t bytes) {
    crypto_generichash_blake2b_state state;
    page_key_t key;
    crypto_generichash_blake2b_init(&state, NULL, 0, sizeof key);
    crypto_generichash_blake2b_update(&state, (const unsigned char *)before, sizeof *before);
    crypto_generichash_blake2b_update(&state, &tag, 1);
    crypto_generichash_blake2b_update(&state, data, bytes);
    crypto_generichash_blake2b_final(&state, (unsigned char *)&key, sizeof key);
    return key;
}

page_key_t key_of_salt(const char *salt) {
    return hash(&(page_key_t){{0}}, 's', salt, strlen(salt));
}

page_key_t key_of_tokens(const page_key_t *before, const int32_t *tokens, int32_t count) {
    return hash(before, 't', tokens, (size_t)count * sizeof *tokens);
}

page_key_t key_of_name(const page_key_t *before, const char *name) {
    return hash(before, 'n', name, strlen(name));
}

page_key_t key_of_config(const cache_config_t *config) {
    part_type_t parts[MAX_PARTS] = {0};
    config->kind->describe_parts(config, parts);
    page_key_t key = key_of_salt(config->metadata);
    key = key_of_name(&key, config->kind->name);
    key = key_of_tokens(&key, (int32_t[]){(int32_t)config->page_size, (int32_t)config->num_layers},
                        2);
    for (int i = 0; i < KV_PARTS && parts[i].dim; i++) {
        key = key_of_name(&key, attnd_dtype_name(parts[i].dtype));
        key = key_of_tokens(&key, (int32_t[]){parts[i].heads, parts[i].dim}, 2);
        key = hash(&key, 'f', config->scales[i], (size_t)config->num_layers * sizeof(float));
    }
    return key;
}
