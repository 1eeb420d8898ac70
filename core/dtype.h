/* Facts about data types, and scalar conversions. */
#pragma once

#include "core/status.h"

BEGIN_C

/* Sets of types: DT(FP16) | DT(BF16). */
#define DT(name) (1u << ATTND_##name)
#define DT_HALF (DT(FP16) | DT(BF16))
#define DT_INDEX (DT(INT32) | DT(INT64))

enum { DTYPE_END = 1 ATTND_DTYPES(COUNT_ONE) };

static inline bool dtype_in(attnd_dtype_t dtype, uint32_t set) {
    return (unsigned)dtype < DTYPE_END && (set >> dtype & 1);
}

int dtype_bits(attnd_dtype_t dtype);
size_t dtype_size(attnd_dtype_t dtype);      /* bytes, rounded up */
attnd_dtype_t dtype_parse(const char *name); /* in any case; ATTND_NO_DTYPE if unknown */

/* The bytes of a packed tensor. False if they pass 2^62 or are not whole. */
bool dtype_tensor_bytes(attnd_dtype_t dtype, const int64_t *shape, int rank, size_t *bytes);

/* Narrowing rounds to nearest even; FP8 saturates. */
float fp16_to_float(uint16_t bits);
float bf16_to_float(uint16_t bits);
float fp8_to_float(uint8_t bits);
uint16_t float_to_fp16(float value);
uint16_t float_to_bf16(float value);
uint8_t float_to_fp8(float value);

/* Element `index` of an FP16, BF16, FP32 or FP8_E4M3 array of any alignment. */
float dtype_load(attnd_dtype_t dtype, const void *array, int64_t index);
void dtype_store(attnd_dtype_t dtype, void *array, int64_t index, float value);

END_C
