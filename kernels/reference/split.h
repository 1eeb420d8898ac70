/* A case of qkv_split, and its definition. */
#pragma once

#include "kernels/reference/fixture.h"

typedef struct {
    attnd_qkv_split_t split; /* the caller sets the type, the sizes and both strides */
    int64_t misalignment;    /* and by how many elements every pointer misses 256 bytes */
    buffer_t input, outputs[3];
} split_case_t;

/* Makes the tensors. With `any_bits` the input is random bits, NaNs included, made on the host. */
attnd_status_t split_case_make(fixture_t *fixture, split_case_t *c, bool any_bits);

/* Compares the bits of up to `samples` tokens. */
attnd_status_t split_case_check(split_case_t *c, int64_t samples);
