/* Resident tensors in replies. */
#pragma once

#include "api/json/json.h"
#include "tensors/tensor.h"

/* Appends {name, datatype, shape}. */
void json_put_tensor(text_t *text, const tensor_t *tensor);
