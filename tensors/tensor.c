#include "tensors/tensor.h"

#include "core/alloc.h"
#include "core/dtype.h"
#include "core/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

bool tensor_same_type(const tensor_type_t *a, const tensor_type_t *b) {
    return a->dtype == b->dtype && a->rank == b->rank &&
           memcmp(a->sides, b->sides, (size_t)a->rank * sizeof *a->sides) == 0;
}

shape_text_t shape_text(const tensor_type_t *type) {
    shape_text_t shape;
    text_t text = text_within(shape.text, sizeof shape.text);
    text_add(&text, "[");
    for (int i = 0; i < type->rank; i++)
        text_printf(&text, "%s%" PRId64, i ? ", " : "", type->sides[i]);
    text_add(&text, "]");
    return shape;
}

static void destroy(void *object) {
    tensor_t *tensor = object;
    (tensor->is_result ? memory_return : memory_free)(tensor->resource.memory, &tensor->block);
    mem_free(tensor);
}

static attnd_status_t create(memory_t *memory, const char *name, const tensor_type_t *type,
                             bool is_result, tensor_t **result) {
    TRY(check_name("tensor", name));
    size_t bytes;
    if (!dtype_tensor_bytes(type->dtype, type->sides, type->rank, &bytes))
        return INVALID("the shape of tensor %s gives no possible number of bytes", name);
    tensor_t *tensor = mem_zalloc(1, sizeof *tensor);
    if (!tensor)
        return ATTND_OUT_OF_MEMORY;

    /* Even an empty tensor takes room, so the limit also bounds how many there are. */
    char what[NAME_MAX_LENGTH + 16];
    snprintf(what, sizeof what, "tensor %s", name);
    attnd_status_t status = (is_result ? memory_borrow : memory_alloc)(
        memory, what, bytes < 512 ? 512 : bytes, &tensor->block);
    if (status != ATTND_OK) {
        mem_free(tensor);
        return status;
    }
    resource_init(&tensor->resource, memory, name, destroy);
    tensor->type = *type;
    tensor->bytes = bytes;
    tensor->is_result = is_result;
    *result = tensor;
    return ATTND_OK;
}

attnd_status_t tensor_create(memory_t *memory, const char *name, const tensor_type_t *type,
                             tensor_t **tensor) {
    return create(memory, name, type, false, tensor);
}

attnd_status_t tensor_create_result(memory_t *memory, const char *name, const tensor_type_t *type,
                                    tensor_t **tensor) {
    return create(memory, name, type, true, tensor);
}
