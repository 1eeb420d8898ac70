/* One register of floats, in the compiler's vector extension: loads, stores, conversions and exp.
 *
 * The including file defines TARGET (a function attribute) and LANES. Where its instruction set has
 * them, it also defines GREATER, LESSER, EXTEND_8, EXTEND_16, WIDEN_FP16 and NARROW_FP16. */
#pragma once

#include "core/dtype.h"

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float floats_t __attribute__((vector_size(4 * LANES)));
typedef int32_t mask_t __attribute__((vector_size(4 * LANES))); /* what comparisons give */
typedef uint32_t words_t __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves_t __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes_t __attribute__((vector_size(LANES)));

static const uint32_t SIGN_BIT = 1u << 31;

INLINE floats_t load(const void *from) {
    floats_t x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, floats_t x) {
    memcpy(to, &x, sizeof x);
}

INLINE floats_t splat(float x) {
    return x - (floats_t){0};
}

INLINE words_t choose_words(mask_t mask, words_t yes, words_t no) {
    return ((words_t)mask & yes) | (~(words_t)mask & no);
}

INLINE floats_t choose(mask_t mask, floats_t yes, floats_t no) {
    return (floats_t)choose_words(mask, (words_t)yes, (words_t)no);
}

/* Both keep a NaN in x, and ignore one in the bound. */
INLINE floats_t at_least(floats_t x, floats_t bound) {
#ifdef GREATER
    return GREATER(bound, x);
#else
    return choose(x < bound, bound, x);
#endif
}

INLINE floats_t at_most(floats_t x, floats_t bound) {
#ifdef LESSER
    return LESSER(bound, x);
#else
    return choose(x > bound, bound, x);
#endif
}

INLINE floats_t magnitude(floats_t x) {
    return (floats_t)((words_t)x & ~SIGN_BIT);
}

INLINE mask_t is_nan(floats_t x) {
    return (mask_t)magnitude(x) > 0x7F800000;
}

/* exp(x) = 2^n exp(r), with |r| <= ln(2)/2 and six terms of the series. Tiny results become 0,
 * because arithmetic on subnormal numbers is slow. */
INLINE floats_t exponential(floats_t x) {
    const float rounder = 0x1.8p23f; /* adding it leaves a whole number in the low bits */
    floats_t bounded = at_most(x, splat(88));
    floats_t shifted = bounded * (float)M_LOG2E + rounder;
    floats_t r = bounded - (shifted - rounder) * (float)M_LN2;
    floats_t series = r * (1.0f / 720) + 1.0f / 120;
    series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1) * r + 1;
    floats_t power = (floats_t)(((words_t)shifted + 127) << 23);
    return choose(x < -78.0f, splat(0), series * power);
}

/* ---- Small floating-point formats. core/dtype.c has the same steps for one number. ---- */

/* The finite magnitudes whose codes in a small format are `codes`. */
INLINE floats_t decode(words_t codes, int mantissa_bits, int bias) {
    floats_t normal = (floats_t)((codes << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23));
    floats_t subnormal = 2 * normal - 1.0f / (float)(1 << (bias - 1));
    return choose((mask_t)codes < 1 << mantissa_bits, subnormal, normal);
}

INLINE words_t encode(floats_t magnitudes, int mantissa_bits, int bias) {
    int dropped = 23 - mantissa_bits;
    words_t anchor = (words_t){0} + ((uint32_t)(128 - bias + dropped) << 23);
    words_t subnormal = (words_t)(magnitudes + (floats_t)anchor) - anchor;
    words_t bits = (words_t)magnitudes - ((uint32_t)(127 - bias) << 23);
    words_t normal = (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    return choose_words((mask_t)magnitudes < (128 - bias) << 23, subnormal, normal);
}

INLINE words_t extend_halves(halves_t codes) {
#ifdef EXTEND_16
    return (words_t)EXTEND_16(codes);
#else
    return __builtin_convertvector(codes, words_t);
#endif
}

INLINE floats_t widen_fp16(halves_t halves) {
#ifdef WIDEN_FP16
    return WIDEN_FP16(halves);
#else
    words_t bits = extend_halves(halves), codes = bits & 0x7FFF;
    words_t special = codes << 13 | 0x7F800000;
    words_t finite = (words_t)decode(codes, 10, 15);
    return (floats_t)(choose_words((mask_t)codes < 0x7C00, finite, special) | bits >> 15 << 31);
#endif
}

INLINE halves_t narrow_fp16(floats_t x) {
#ifdef NARROW_FP16
    return (halves_t)NARROW_FP16(x);
#else
    words_t codes = encode(at_most(magnitude(x), splat(65536)), 10, 15);
    codes = choose_words(is_nan(x), (words_t){0} + 0x7E00, codes);
    return __builtin_convertvector(codes | (words_t)x >> 31 << 15, halves_t);
#endif
}

INLINE halves_t narrow_bf16(floats_t x) {
    words_t bits = (words_t)x;
    words_t rounded = choose_words(is_nan(x), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1));
    return __builtin_convertvector(rounded >> 16, halves_t);
}

INLINE floats_t load_fp8(const void *from) {
#ifdef EXTEND_8
    words_t bits = (words_t)EXTEND_8(from);
#else
    bytes_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    words_t bits = extend_halves(__builtin_convertvector(bytes, halves_t));
#endif
    words_t codes = bits & 0x7F;
    floats_t value = choose(codes == 0x7F, splat(NAN), decode(codes, 3, 7));
    return (floats_t)((words_t)value | bits >> 7 << 31);
}

INLINE bytes_t narrow_fp8(floats_t x) {
    words_t codes = encode(at_most(magnitude(x), splat(448)), 3, 7);
    codes = choose_words(is_nan(x), (words_t){0} + 0x7F, codes);
    return __builtin_convertvector(codes | (words_t)x >> 31 << 7, bytes_t);
}

/* The elements from `index` on. `dtype` should be a constant. */
INLINE floats_t load_as(attnd_dtype_t dtype, const char *array, int64_t index) {
    if (dtype == ATTND_FP32)
        return load(array + 4 * index);
    if (dtype == ATTND_FP8_E4M3)
        return load_fp8(array + index);
    halves_t halves;
    memcpy(&halves, array + 2 * index, sizeof halves);
    return dtype == ATTND_FP16 ? widen_fp16(halves) : (floats_t)(extend_halves(halves) << 16);
}

INLINE void store_as(attnd_dtype_t dtype, char *array, int64_t index, floats_t x) {
    if (dtype == ATTND_FP32) {
        store(array + 4 * index, x);
    } else if (dtype == ATTND_FP8_E4M3) {
        bytes_t bytes = narrow_fp8(x);
        memcpy(array + index, &bytes, sizeof bytes);
    } else {
        halves_t halves = dtype == ATTND_FP16 ? narrow_fp16(x) : narrow_bf16(x);
        memcpy(array + 2 * index, &halves, sizeof halves);
    }
}
