/* Resident tensors in replies. */
#pragma once

#include "tensors/tensor.h"
#include "json/json.h"

/* Appends {name, datatype, shape}. */
void json_put_tensor(text_t *text, const tensor_t *tensor);
