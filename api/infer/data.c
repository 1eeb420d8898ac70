/* An input's values in JSON, flat or nested by its shape. */
#include "api/infer/codec.h"

#include "kernels/common/check.h"

#include <inttypes.h>
#include <math.h>

#define DT_REAL (DT_HALF | DT(FP32) | DT(FP8_E4M3))

typedef struct {
    scan_t scan;
    const char *name;
    argument_t *input;
    int64_t count; /* values read */
} reader_t;

static attnd_status_t refuse_value(const reader_t *reader, const scan_t *at, const char *wanted) {
    return scan_refuse(at, wanted, "value %" PRId64 " in the data of %s, which is %s,",
                       reader->count, reader->name, attnd_dtype_name(reader->input->type.dtype));
}

static attnd_status_t read_real(reader_t *reader) {
    const argument_t *input = reader->input;
    attnd_dtype_t dtype = input->type.dtype;
    scan_t start = reader->scan;
    double value = NAN;
    if (!scan_number(&reader->scan, &value) && !scan_null(&reader->scan))
        return refuse_value(reader, &start, "a number, or null for NaN");
    dtype_store(dtype, input->host, reader->count, (float)value);
    if (fabs(value) > 65504 && isfinite(value) &&
        isinf(dtype_load(dtype, input->host, reader->count)))
        return refuse_value(reader, &start, "a number that the type holds, or 1e999 for infinity");
    return ATTND_OK;
}

static attnd_status_t read_integer(reader_t *reader) {
    attnd_dtype_t dtype = reader->input->type.dtype;
    size_t bytes = dtype_size(dtype);
    bool is_signed = dtype_in(dtype, DT_INDEX);
    int64_t high = (int64_t)(UINT64_MAX >> (64 - dtype_bits(dtype) + is_signed)), value;
    scan_t start = reader->scan;
    if (!scan_integer(&reader->scan, &value) || value > high || value < (is_signed ? -high - 1 : 0))
        return refuse_value(reader, &start, "a whole number that the type holds");
    memcpy(reader->input->host + (size_t)reader->count * bytes, &value, bytes); /* little-endian */
    return ATTND_OK;
}

/* Reads an array of the `rank` given sides.
 * NOLINTNEXTLINE(misc-no-recursion): bounded by the rank */
static attnd_status_t read_array(reader_t *reader, const int64_t *sides, int rank) {
    const tensor_type_t *type = &reader->input->type;
    if (rank == 0) {
        TRY(dtype_in(type->dtype, DT_REAL) ? read_real(reader) : read_integer(reader));
        reader->count++;
        return ATTND_OK;
    }
    if (!scan_enter(&reader->scan, SCAN_ARRAY))
        return scan_refuse(&reader->scan, "arrays, flat or nested as the shape is",
                           "part of the data of %s", reader->name);
    int64_t length = 0;
    for (; scan_next(&reader->scan); length++) {
        if (length < sides[0])
            TRY(read_array(reader, sides + 1, rank - 1));
        else
            scan_skip(&reader->scan);
    }
    if (length != sides[0])
        return INVALID("%s has shape %s, but an array in its data has %" PRId64
                       " entries instead of %" PRId64,
                       reader->name, shape_text(type).text, length, sides[0]);
    return ATTND_OK;
}

attnd_status_t infer_decode_data(arena_t *arena, scan_t data, size_t json_bytes, const char *name,
                                 argument_t *input) {
    TRY(check_dtype(name, input->type.dtype, DT_REAL | DT_INDEX | DT(UINT8) | DT(UINT16)));
    if (input->count > (int64_t)json_bytes / 2 + 8) /* before a false shape can claim memory */
        return INVALID("%s has shape %s, but its data holds far fewer than %" PRId64 " values",
                       name, shape_text(&input->type).text, input->count);
    input->host = arena_alloc(arena, input->bytes);
    if (!input->host)
        return ATTND_OUT_OF_MEMORY;

    reader_t reader = {.scan = data, .name = name, .input = input};
    bool is_nested =
        scan_enter(&data, SCAN_ARRAY) && scan_next(&data) && scan_enter(&data, SCAN_ARRAY);
    return is_nested ? read_array(&reader, input->type.sides, input->type.rank)
                     : read_array(&reader, &input->count, 1);
}
