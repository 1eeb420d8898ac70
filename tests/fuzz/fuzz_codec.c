/* The text of inference requests. An input is a digit that picks the op, the JSON, and perhaps a
 * NUL and binary tensors. */
#include "api/ops/op.h"
#include "fuzz/support/fuzz.h"

#include <stdio.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0)
        return 0;
    fuzz_reset();
    fuzz_must("PUT", "/v2/caches/small",
              "{\"kind\":\"gqa\",\"datatype\":\"BF16\",\"num_pages\":8,\"page_size\":2,"
              "\"num_kv_heads\":1,\"head_dim\":32}");
    fuzz_must("PUT", "/v2/tensors/w?datatype=BF16&shape=2,16,16&fill=normal&seed=1", "");

    text_t body = {0};
    const uint8_t *nul = memchr(data + 1, '\0', size - 1);
    size_t json_bytes = nul ? (size_t)(nul - data) - 1 : size - 1;
    text_append(&body, data + 1, json_bytes);
    if (nul)
        text_append(&body, nul + 1, size - json_bytes - 2);
    char target[64];
    snprintf(target, sizeof target, "/v2/models/%s/infer",
             ops[(uint8_t)(data[0] - '0') % NUM_OPS]->name);
    fuzz_ask(
        &(fuzz_request_t){"POST", target, body.data, body.length, nul ? json_bytes : 0, false});
    text_free(&body);
    return 0;
}
