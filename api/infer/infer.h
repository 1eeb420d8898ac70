/* The inference route, and the descriptions of its models.
 *
 * A request is decoded against its op's description (decode.c). Then the names in it are
 * looked up, its indices are copied and checked, and it becomes a job (infer.c). The finished job
 * becomes the reply (encode.c). */
#pragma once

#include "api/exchange.h"
#include "api/json/scan.h"
#include "api/ops/op.h"

attnd_status_t route_infer(exchange_t *x);
attnd_status_t route_model_metadata(exchange_t *x);
attnd_status_t route_model_config(exchange_t *x);

/* ---- The codec. Any thread. ---- */

/* Fills in a zeroed call that has its op and its arena. The call then points into `body`, whose
 * first `json_bytes` are JSON. */
attnd_status_t infer_decode(call_t *call, char *body, size_t json_bytes, size_t body_bytes);

/* Converts an input's `data` to the bytes that its type and shape call for. */
attnd_status_t infer_decode_data(arena_t *arena, scan_t data, size_t json_bytes, const char *name,
                                 argument_t *input);

/* The JSON of a finished call's reply, and how long that can be once its outputs have shapes. */
void infer_encode(const call_t *call, text_t *text);
size_t infer_encoded_bound(const call_t *call);
