/* Between the JSON of the inference protocol and a call of an op. Any thread. */
#pragma once

#include "api/ops/op.h"
#include "json/json.h"
#include "json/scan.h"

/* Fills in a zeroed call that has its op and its arena. The call then points into `body`, whose
 * first `json_bytes` are JSON. */
attnd_status_t infer_decode(call_t *call, char *body, size_t json_bytes, size_t body_bytes);

/* Converts an input's `data` to the bytes that its type and shape call for. */
attnd_status_t infer_decode_data(arena_t *arena, scan_t data, size_t json_bytes, const char *name,
                                 argument_t *input);

/* The JSON of a finished call's reply, and how long that can be once its outputs have shapes. */
void infer_encode(const call_t *call, text_t *text);
size_t infer_encoded_bound(const call_t *call);
