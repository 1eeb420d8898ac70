/* New tensors that become resident together, and the shapes of those that stack others. */
#pragma once

#include "kvcache/store.h"

/* All zeros is an empty set. */
typedef struct {
    tensor_t **items;
    size_t count, capacity;
    void **by_name; /* the same, once sorted */
} tensor_set_t;

/* Not on the loop thread. The new tensor is the last item. */
attnd_status_t tensor_set_add(tensor_set_t *set, memory_t *memory, const char *name,
                              const tensor_type_t *type);

/* Any thread, after the last addition. Spares tensor_set_publish most of its time. */
attnd_status_t tensor_set_sort(tensor_set_t *set);

/* Registers every tensor, or none. */
attnd_status_t tensor_set_publish(tensor_set_t *set, store_t *store);

/* Takes a tensor_set_t. */
void tensor_set_release(void *set);

/* The type of `count` entries, each of which is `parts` tensors of type `part` joined along their
 * first side. Its bytes are theirs, end to end. */
attnd_status_t stacked_type(const char *name, const tensor_type_t *part, int64_t count,
                            int64_t parts, tensor_type_t *stack);

/* Refuses a part that is unlike the first of its stack. */
attnd_status_t check_stackable(const char *name, const tensor_type_t *type, const char *first_name,
                               const tensor_type_t *first_type);
