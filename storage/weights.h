/* Checkpoints as resident tensors. A load makes all of its tensors resident, or none. */
#pragma once

#include "kvcache/store.h"

/* Before the loop runs. Each path is a safetensors file, an index of shards, or a folder. Experts
 * are stacked as they load if `stack_experts` is not NULL: "all", or "FIRST-LAST" to leave the
 * others out. */
attnd_status_t weights_load(store_t *store, const char *const *paths, size_t num_paths,
                            const char *stack_experts);
