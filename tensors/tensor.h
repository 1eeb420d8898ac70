/* A resident tensor. Its contents never change once it is in a registry: a new tensor replaces it.
 * Hold and release it as core/registry.h says. */
#pragma once

#include "tensors/memory.h"

enum { TENSOR_MAX_RANK = 8 };

typedef struct {
    attnd_dtype_t dtype;
    int rank;
    int64_t sides[TENSOR_MAX_RANK];
} tensor_type_t;

bool tensor_same_type(const tensor_type_t *a, const tensor_type_t *b);

/* "[2, 16, 512]" */
typedef struct {
    char text[192];
} shape_text_t;
shape_text_t shape_text(const tensor_type_t *type);

typedef struct tensor {
    RESOURCE_HEAD;
    tensor_type_t type;
    size_t bytes;
    bool is_result;
    block_t block;
} tensor_t;

/* Not on the loop thread. Checks the name and the size; the contents are left for the caller. */
attnd_status_t tensor_create(memory_t *memory, const char *name, const tensor_type_t *type,
                             tensor_t **tensor);

/* The same for an op's output. The next request tends to replace it, so its memory is borrowed, and
 * a steady stream of such requests neither allocates nor frees. */
attnd_status_t tensor_create_result(memory_t *memory, const char *name, const tensor_type_t *type,
                                    tensor_t **tensor);
