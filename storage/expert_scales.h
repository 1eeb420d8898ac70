/* Checks that a checkpoint's experts have the scales and biases that fit their weights. */
#pragma once

#include "storage/tensor_set.h"

/* The set's items are in order of name. */
attnd_status_t check_expert_scales(const tensor_set_t *set);
