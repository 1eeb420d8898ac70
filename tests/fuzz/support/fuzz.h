/* What fuzz targets share: libFuzzer's entry point, and a daemon with no sockets. */
#pragma once

#include "api/api.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Aborts with the thread's error message, so that the input counts as a finding. */
void fuzz_require(bool holds, const char *promise);
#define REQUIRE(condition) fuzz_require(condition, #condition)

/* On the CPU, with small limits. It is made on first use, and lasts as long as the process. */
api_t *fuzz_daemon(void);

/* Empties the daemon, so that no input depends on an earlier one. */
void fuzz_reset(void);

typedef struct {
    const char *method, *target;
    const void *body;
    size_t body_bytes;
    size_t json_bytes; /* for Inference-Header-Content-Length, unless 0 */
    bool is_chunked;
} fuzz_request_t;

/* Returns the reply's status, having checked what holds for any reply: it is not a 500, its JSON is
 * valid, and a refusal has changed nothing. */
int fuzz_ask(const fuzz_request_t *request);

/* The body of the latest reply. */
const text_t *fuzz_reply(void);

/* A request with a JSON body, which must succeed. */
void fuzz_must(const char *method, const char *target, const char *json);
