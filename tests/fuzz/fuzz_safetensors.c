/* A safetensors file, as weights and as a sequence. An input is the header's JSON, a NUL and the
 * data, so that mutations need not mend the length in front; with no NUL, it is the file. */
#include "fuzz/support/fuzz.h"

#define SEQUENCE "/v2/caches/kv/sequences/1/kv"

static int send_both_ways(const char *method, const char *target, const text_t *file) {
    fuzz_request_t request = {method, target, file->data, file->length, 0, false};
    int status = fuzz_ask(&request);
    request.is_chunked = true;
    REQUIRE((fuzz_ask(&request) == 200) == (status == 200));
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_reset();
    fuzz_must("PUT", "/v2/caches/kv",
              "{\"kind\":\"gqa\",\"datatype\":\"FP8_E4M3\",\"num_pages\":4096,\"page_size\":2,"
              "\"num_layers\":2,\"num_kv_heads\":1,\"head_dim\":32,\"k_scale\":[1,0.5]}");
    text_t file = {0};
    const uint8_t *nul = size ? memchr(data, '\0', size) : NULL;
    if (nul) {
        size_t json_bytes = (size_t)(nul - data);
        text_append(&file, &(uint64_t){json_bytes}, sizeof(uint64_t));
        text_append(&file, data, json_bytes);
        text_append(&file, nul + 1, size - json_bytes - 1);
    } else if (size) {
        text_append(&file, data, size);
    }

    send_both_ways("POST", "/v2/tensors", &file);
    if (send_both_ways("PUT", SEQUENCE, &file) == 200) {
        fuzz_must("GET", SEQUENCE, "");
        text_clear(&file);
        text_append(&file, fuzz_reply()->data, fuzz_reply()->length);
        REQUIRE(send_both_ways("PUT", SEQUENCE, &file) == 200);
    }
    text_free(&file);
    return 0;
}
