#include "storage/tensor_set.h"

#include "core/alloc.h"

#include <stdlib.h>
#include <string.h>

attnd_status_t tensor_set_add(tensor_set_t *set, memory_t *memory, const char *name,
                              const tensor_type_t *type) {
    TRY(mem_reserve(&set->items, &set->capacity, set->count + 1, sizeof(tensor_t *)));
    TRY(tensor_create(memory, name, type, &set->items[set->count]));
    set->count++;
    return ATTND_OK;
}

static int by_name(const void *a, const void *b) {
    return strcmp((*(tensor_t *const *)a)->named.name, (*(tensor_t *const *)b)->named.name);
}

attnd_status_t tensor_set_sort(tensor_set_t *set) {
    if (set->by_name || set->count == 0)
        return ATTND_OK;
    if (!(set->by_name = mem_alloc(set->count * sizeof(void *))))
        return ATTND_OUT_OF_MEMORY;
    memcpy(set->by_name, set->items, set->count * sizeof(void *));
    qsort(set->by_name, set->count, sizeof(void *), by_name);
    return ATTND_OK;
}

attnd_status_t tensor_set_publish(tensor_set_t *set, store_t *store) {
    TRY(tensor_set_sort(set));
    return registry_put_sorted(&store->tensors, set->by_name, set->count);
}

void tensor_set_release(void *object) {
    tensor_set_t *set = object;
    for (size_t i = 0; i < set->count; i++)
        named_release(set->items[i]);
    mem_free(set->items);
    mem_free(set->by_name);
    *set = (tensor_set_t){0};
}

attnd_status_t stacked_type(const char *name, const tensor_type_t *part, int64_t count,
                            int64_t parts, tensor_type_t *stack) {
    if (part->rank == TENSOR_MAX_RANK)
        return INVALID("the stack %s would have more than %d sides", name, TENSOR_MAX_RANK);
    *stack = (tensor_type_t){.dtype = part->dtype, .rank = part->rank + 1, .sides = {count}};
    memcpy(stack->sides + 1, part->sides, (size_t)part->rank * sizeof *part->sides);
    if (part->rank == 0 && parts > 1)
        stack->sides[stack->rank++] = parts;
    else if (__builtin_mul_overflow(stack->sides[1], parts, &stack->sides[1]))
        return INVALID("the stack %s would be too large", name);
    return ATTND_OK;
}

attnd_status_t check_stackable(const char *name, const tensor_type_t *type, const char *first_name,
                               const tensor_type_t *first_type) {
    if (tensor_same_type(type, first_type))
        return ATTND_OK;
    return INVALID("tensor %s is %s %s, so it cannot be stacked with %s, which is %s %s", name,
                   attnd_dtype_name(type->dtype), shape_text(type).text, first_name,
                   attnd_dtype_name(first_type->dtype), shape_text(first_type).text);
}
