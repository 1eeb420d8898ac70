#include "core/dtype.h"

#include <assert.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#define TRAITS(name, bits) {#name, bits},
static const struct {
    const char *name;
    int bits;
} traits[DTYPE_END] = {{"no type", 0}, ATTND_DTYPES(TRAITS)};

const char *attnd_dtype_name(attnd_dtype_t dtype) {
    return (unsigned)dtype < DTYPE_END ? traits[dtype].name : "unknown";
}

int dtype_bits(attnd_dtype_t dtype) {
    return traits[dtype].bits;
}

size_t dtype_size(attnd_dtype_t dtype) {
    return (size_t)(traits[dtype].bits + 7) / 8;
}

attnd_dtype_t dtype_parse(const char *name) {
    for (int i = 1; i < DTYPE_END; i++)
        if (strcasecmp(traits[i].name, name) == 0)
            return (attnd_dtype_t)i;
    return ATTND_NO_DTYPE;
}

bool dtype_tensor_bytes(attnd_dtype_t dtype, const int64_t *shape, int rank, size_t *bytes) {
    /* Sides beside a zero are bounded too, so that any product of sides is safe to compute. */
    size_t bits = (size_t)dtype_bits(dtype);
    bool empty = false;
    for (int i = 0; i < rank; i++) {
        empty |= shape[i] == 0;
        if (shape[i] < 0 || !checked_mul(bits, (size_t)max64(shape[i], 1), &bits))
            return false;
    }
    *bytes = empty ? 0 : bits / 8;
    return empty || bits % 8 == 0;
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The finite magnitude whose code in a small format is `code`. */
static float widen(uint32_t code, int mantissa_bits, int bias) {
    if (code >> mantissa_bits == 0)
        return (float)code * float_of((uint32_t)(128 - bias - mantissa_bits) << 23);
    return float_of((code << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23));
}

/* The inverse, for a magnitude that the format can round. Adding a power of two whose last place
 * is the format's smallest step makes the FPU round subnormals. */
static uint32_t narrow(float magnitude, int mantissa_bits, int bias) {
    int dropped = 23 - mantissa_bits;
    uint32_t bits = bits_of(magnitude);
    if (bits < (uint32_t)(128 - bias) << 23) {
        uint32_t anchor = (uint32_t)(128 - bias + dropped) << 23;
        return bits_of(magnitude + float_of(anchor)) - anchor;
    }
    bits -= (uint32_t)(127 - bias) << 23;
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

float fp16_to_float(uint16_t bits) {
    uint32_t code = bits & 0x7FFFu;
    float magnitude = code < 0x7C00 ? widen(code, 10, 15) : code == 0x7C00 ? INFINITY : NAN;
    return float_of(bits_of(magnitude) | (uint32_t)(bits >> 15) << 31);
}

float bf16_to_float(uint16_t bits) {
    return float_of((uint32_t)bits << 16);
}

float fp8_to_float(uint8_t bits) {
    uint32_t code = bits & 0x7Fu;
    return float_of(bits_of(code == 0x7F ? NAN : widen(code, 3, 7)) | (uint32_t)(bits >> 7) << 31);
}

uint16_t float_to_fp16(float value) {
    uint32_t code = isnan(value) ? 0x7E00 : narrow(fminf(fabsf(value), 65536.0f), 10, 15);
    return (uint16_t)(code | bits_of(value) >> 31 << 15);
}

uint16_t float_to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)(isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

uint8_t float_to_fp8(float value) {
    uint32_t code = isnan(value) ? 0x7F : narrow(fminf(fabsf(value), 448.0f), 3, 7);
    return (uint8_t)(code | bits_of(value) >> 31 << 7);
}

float dtype_load(attnd_dtype_t dtype, const void *array, int64_t index) {
    const uint8_t *bytes = array;
    if (dtype == ATTND_FP8_E4M3)
        return fp8_to_float(bytes[index]);
    if (dtype == ATTND_FP32) {
        float value;
        memcpy(&value, bytes + 4 * index, 4);
        return value;
    }
    assert(dtype_in(dtype, DT_HALF));
    uint16_t bits;
    memcpy(&bits, bytes + 2 * index, 2);
    return dtype == ATTND_FP16 ? fp16_to_float(bits) : bf16_to_float(bits);
}

void dtype_store(attnd_dtype_t dtype, void *array, int64_t index, float value) {
    uint8_t *bytes = array;
    if (dtype == ATTND_FP8_E4M3) {
        bytes[index] = float_to_fp8(value);
    } else if (dtype == ATTND_FP32) {
        memcpy(bytes + 4 * index, &value, 4);
    } else {
        assert(dtype_in(dtype, DT_HALF));
        uint16_t bits = dtype == ATTND_FP16 ? float_to_fp16(value) : float_to_bf16(value);
        memcpy(bytes + 2 * index, &bits, 2);
    }
}
