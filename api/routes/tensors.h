/* Resident tensors in replies. */
#pragma once

#include "storage/tensor_set.h"
#include "json/json.h"

/* Appends {name, datatype, shape}. */
void json_put_tensor(text_t *text, const tensor_t *tensor);

/* Appends {tensors: [...]}. Any thread. */
void json_put_tensor_list(text_t *text, const tensor_set_t *tensors);
