/* Headers of safetensors files. A file is the length of its header in eight bytes, the header in
 * JSON, and then the tensors' bytes, with no gap and no overlap. */
#pragma once

#include "core/dtype.h"
#include "core/text.h"
#include "tensors/tensor.h"

enum { SAFETENSORS_PREFIX_BYTES = 8, SAFETENSORS_MAX_TENSORS = 1 << 18 };

typedef struct {
    const char *name;
    tensor_type_t type;
    size_t offset, bytes; /* within the data */
} safetensors_entry_t;

typedef struct {
    const char *key, *value;
} safetensors_note_t;

/* A zeroed header is empty. Entries are in the order of their data. */
typedef struct {
    safetensors_entry_t *entries;
    size_t num_entries;
    safetensors_note_t *notes; /* __metadata__ */
    size_t num_notes;
    size_t data_bytes;
    char *strings;
} safetensors_t;

/* The length of the JSON that follows a file's first bytes. */
attnd_status_t safetensors_json_bytes(const uint8_t prefix[SAFETENSORS_PREFIX_BYTES],
                                      size_t *bytes);

/* Checks everything that the header alone can show. Free the result also after a failure. */
attnd_status_t safetensors_parse(safetensors_t *header, const char *json, size_t bytes);
void safetensors_free(safetensors_t *header);

/* Checks the header against the bytes that really follow it. */
attnd_status_t safetensors_check_data(const safetensors_t *header, size_t data_bytes);

/* NULL if absent. */
const char *safetensors_note(const safetensors_t *header, const char *key);

/* Lays the entries out in order, setting their offsets and sizes, and fills an empty `text` with
 * all that precedes the data. */
attnd_status_t safetensors_write(safetensors_t *header, text_t *text);
