#include "kernels/reference/split.h"

#include "core/random.h"
#include "kernels/reference/compare.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static int64_t part_width(const attnd_qkv_split_t *split, int part) {
    return part == 0 ? split->q_width : part == 1 ? split->k_width : split->v_width;
}

static int64_t total_width(const attnd_qkv_split_t *split) {
    return split->q_width + split->k_width + split->v_width;
}

/* The index in the input buffer of an element; an axis with a negative stride starts at its end. */
static int64_t input_index(const split_case_t *c, int64_t token, int64_t column) {
    const attnd_qkv_split_t *split = &c->split;
    if (split->token_stride < 0)
        token -= max64(split->num_tokens - 1, 0);
    if (split->column_stride < 0)
        column -= max64(total_width(split) - 1, 0);
    return c->misalignment + token * split->token_stride + column * split->column_stride;
}

static attnd_status_t scramble(buffer_t *buffer) {
    TRY(buffer_fetch(buffer));
    uint16_t *words = buffer->host;
    for (size_t i = 0; i < (size_t)buffer->count * dtype_size(buffer->dtype) / sizeof *words; i++)
        words[i] = (uint16_t)random_next(&buffer->fixture->rng);
    return buffer_push(buffer);
}

attnd_status_t split_case_make(fixture_t *fixture, split_case_t *c, bool any_bits) {
    attnd_qkv_split_t *split = &c->split;
    int64_t reach = max64(split->num_tokens - 1, 0) * llabs(split->token_stride) +
                    max64(total_width(split) - 1, 0) * llabs(split->column_stride);
    TRY(buffer_random(fixture, &c->input, split->dtype, c->misalignment + reach + 1, 1));
    if (any_bits)
        TRY(scramble(&c->input));
    for (int part = 0; part < 3; part++)
        TRY(buffer_poisoned(fixture, &c->outputs[part], split->dtype,
                            c->misalignment + split->num_tokens * part_width(split, part)));
    split->mixed_qkv = buffer_address(&c->input, input_index(c, 0, 0));
    split->q = buffer_address(&c->outputs[0], c->misalignment);
    split->k = buffer_address(&c->outputs[1], c->misalignment);
    split->v = buffer_address(&c->outputs[2], c->misalignment);
    return ATTND_OK;
}

static uint32_t input_bits(const buffer_t *input, int64_t index) {
    uint32_t bits = 0;
    size_t size = dtype_size(input->dtype);
    if (input->host)
        memcpy(&bits, (const char *)input->host + (size_t)index * size, size);
    else
        dtype_store(input->dtype, &bits, 0, (float)buffer_at(input, index));
    return bits;
}

static attnd_status_t check_token(const split_case_t *c, int64_t token, char *row) {
    const fixture_t *fixture = c->input.fixture;
    size_t size = dtype_size(c->split.dtype);
    int64_t column = 0;
    for (int part = 0; part < 3; part++) {
        int64_t width = part_width(&c->split, part);
        const void *got = buffer_address(&c->outputs[part], c->misalignment + token * width);
        TRY(attnd_copy(fixture->device, row, got, (size_t)width * size, fixture->launch.stream));
        TRY(fixture_wait(fixture));
        for (int64_t i = 0; i < width; i++, column++) {
            uint32_t want = input_bits(&c->input, input_index(c, token, column));
            if (memcmp(row + (size_t)i * size, &want, size) != 0)
                return FAIL(ATTND_DEVICE_ERROR, "%c is wrong at token %" PRId64 ", column %" PRId64,
                            "qkv"[part], token, i);
        }
    }
    return ATTND_OK;
}

attnd_status_t split_case_check(split_case_t *c, int64_t samples) {
    char *row;
    TRY(FIXTURE_ARRAY(c->input.fixture, row,
                      (size_t)total_width(&c->split) * dtype_size(c->split.dtype)));
    for (int64_t i = 0; i < min64(samples, c->split.num_tokens); i++)
        TRY(check_token(c, sample_row(i, samples, c->split.num_tokens), row));
    return ATTND_OK;
}
