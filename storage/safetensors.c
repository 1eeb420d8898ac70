#include "storage/safetensors.h"

#include "core/alloc.h"
#include "json/json.h"
#include "json/scan.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_JSON_BYTES = 100000000 }; /* the format's own limit */

static const char *const dtype_names[DTYPE_END] = {
    [ATTND_FP16] = "F16",
    [ATTND_BF16] = "BF16",
    [ATTND_FP32] = "F32",
    [ATTND_FP8_E4M3] = "F8_E4M3",
    [ATTND_INT32] = "I32",
    [ATTND_INT64] = "I64",
    [ATTND_UINT8] = "U8",
    [ATTND_UINT16] = "U16",
    [ATTND_UINT32] = "U32",
    [ATTND_UINT64] = "U64",
    [ATTND_INT8] = "I8",
    [ATTND_INT16] = "I16",
    [ATTND_BOOL] = "BOOL",
    [ATTND_FP64] = "F64",
    [ATTND_COMPLEX64] = "C64",
    [ATTND_FP8_E5M2] = "F8_E5M2",
    [ATTND_FP8_E8M0] = "F8_E8M0",
    [ATTND_FP8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [ATTND_FP8_E5M2FNUZ] = "F8_E5M2FNUZ",
    [ATTND_FP6_E2M3] = "F6_E2M3",
    [ATTND_FP6_E3M2] = "F6_E3M2",
    [ATTND_FP4] = "F4",
};

/* Files that are often mistaken for safetensors, by their first bytes. */
static const struct {
    const char *magic, *is;
} lookalikes[] = {
    {"version ", "a Git LFS pointer; fetch its contents with `git lfs pull`"},
    {"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint; convert it to safetensors"},
    {"GGUF", "a GGUF file; convert it to safetensors"},
    {"\x1F\x8B\x08", "compressed with gzip; unpack it"},
    {"--------", "a multipart form; send the file itself, as curl's -T does"},
};

attnd_status_t safetensors_json_bytes(const uint8_t prefix[SAFETENSORS_PREFIX_BYTES],
                                      size_t *bytes) {
    uint64_t length;
    memcpy(&length, prefix, sizeof length);
    *bytes = length;
    if (length >= strlen("{}") && length <= MAX_JSON_BYTES)
        return ATTND_OK;
    for (size_t i = 0; i < COUNT_OF(lookalikes); i++)
        if (memcmp(prefix, lookalikes[i].magic, strlen(lookalikes[i].magic)) == 0)
            return INVALID("not a safetensors file: it is %s", lookalikes[i].is);
    return INVALID("not a safetensors file: its header's length is %zu, not 2 to %d", *bytes,
                   MAX_JSON_BYTES);
}

/* ---- Reading ---- */

typedef struct {
    scan_t scan;
    safetensors_t *header;
    size_t entry_capacity, note_capacity;
    char *next_string, *strings_end;
} reader_t;

static size_t string_room(const reader_t *reader) {
    return (size_t)(reader->strings_end - reader->next_string);
}

/* Keeps the string that was just decoded. */
static const char *keep_string(reader_t *reader) {
    const char *kept = reader->next_string;
    reader->next_string += strlen(kept) + 1;
    return kept;
}

static int by_key(const void *a, const void *b) {
    return strcmp(((const safetensors_note_t *)a)->key, ((const safetensors_note_t *)b)->key);
}

static attnd_status_t read_notes(reader_t *reader) {
    safetensors_t *header = reader->header;
    scan_t *scan = &reader->scan;
    if (scan_null(scan))
        return ATTND_OK;
    if (!scan_enter(scan, SCAN_OBJECT))
        return scan_refuse(scan, "an object of strings", "__metadata__");
    while (scan_member(scan, reader->next_string, string_room(reader))) {
        const char *key = keep_string(reader);
        if (!scan_string(scan, reader->next_string, string_room(reader)))
            return scan_refuse(scan, "a string", "__metadata__.%s", key);
        TRY(RESERVE(header->notes, reader->note_capacity, header->num_notes + 1));
        header->notes[header->num_notes++] = (safetensors_note_t){key, keep_string(reader)};
    }
    if (header->num_notes > 1)
        qsort(header->notes, header->num_notes, sizeof *header->notes, by_key);
    for (size_t i = 1; i < header->num_notes; i++)
        if (by_key(&header->notes[i - 1], &header->notes[i]) == 0)
            return INVALID("__metadata__ has %s twice", header->notes[i].key);
    return ATTND_OK;
}

static attnd_status_t read_dtype(scan_t *scan, safetensors_entry_t *entry) {
    scan_t start = *scan;
    char name[32];
    if (scan_string(scan, name, sizeof name))
        for (int i = 1; i < DTYPE_END; i++)
            if (strcmp(name, dtype_names[i]) == 0)
                entry->type.dtype = (attnd_dtype_t)i;
    if (!entry->type.dtype)
        return scan_refuse(&start, "a safetensors type, such as F16, BF16, F32 or F8_E4M3",
                           "dtype of tensor %s", entry->name);
    return ATTND_OK;
}

static attnd_status_t read_entry(scan_t *scan, safetensors_entry_t *entry) {
    enum { DTYPE, SHAPE, OFFSETS, FIELDS };
    static const char *const fields[FIELDS] = {"dtype", "shape", "data_offsets"};
    const char *name = entry->name;
    scan_t values[FIELDS] = {0};
    char key[32];
    if (!scan_enter(scan, SCAN_OBJECT))
        return scan_refuse(scan, "an object with dtype, shape and data_offsets", "tensor %s", name);
    for (; scan_member(scan, key, sizeof key); scan_skip(scan)) {
        for (int i = 0; i < FIELDS; i++) {
            if (strcmp(key, fields[i]) != 0)
                continue;
            if (values[i].at)
                return INVALID("tensor %s has %s twice", name, key);
            values[i] = *scan;
        }
    }
    for (int i = 0; i < FIELDS; i++)
        if (!values[i].at)
            return INVALID("tensor %s has no %s", name, fields[i]);

    TRY(read_dtype(&values[DTYPE], entry));
    if (!scan_sizes(&values[SHAPE], entry->type.sides, TENSOR_MAX_RANK, &entry->type.rank))
        return scan_refuse(&values[SHAPE], "at most 8 whole numbers, none negative",
                           "shape of tensor %s", name);
    if (!dtype_tensor_bytes(entry->type.dtype, entry->type.sides, entry->type.rank, &entry->bytes))
        return INVALID("shape of tensor %s is too large, or not a whole number of bytes", name);
    int64_t offsets[2];
    int count;
    scan_t offsets_at = values[OFFSETS];
    if (!scan_sizes(&offsets_at, offsets, 2, &count) || count != 2 || offsets[0] > offsets[1])
        return scan_refuse(&values[OFFSETS], "[begin, end]", "data_offsets of tensor %s", name);
    entry->offset = (size_t)offsets[0];
    if ((size_t)(offsets[1] - offsets[0]) != entry->bytes)
        return INVALID("tensor %s needs %zu bytes for its shape and dtype, but its data_offsets "
                       "span %zu",
                       name, entry->bytes, (size_t)(offsets[1] - offsets[0]));
    return ATTND_OK;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const safetensors_entry_t *)a)->name, ((const safetensors_entry_t *)b)->name);
}

/* Empty tensors come before the one that starts where they stand. */
static int by_offset(const void *left, const void *right) {
    const safetensors_entry_t *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return a->bytes != b->bytes ? (a->bytes < b->bytes ? -1 : 1) : by_name(a, b);
}

static attnd_status_t check_layout(safetensors_t *header) {
    safetensors_entry_t *entries = header->entries;
    if (header->num_entries == 0)
        return ATTND_OK;
    qsort(entries, header->num_entries, sizeof *entries, by_name);
    for (size_t i = 1; i < header->num_entries; i++)
        if (by_name(&entries[i - 1], &entries[i]) == 0)
            return INVALID("tensor %s is listed twice", entries[i].name);
    qsort(entries, header->num_entries, sizeof *entries, by_offset);
    for (size_t i = 0; i < header->num_entries; i++) {
        if (entries[i].offset < header->data_bytes)
            return INVALID("tensor %s overlaps tensor %s", entries[i].name, entries[i - 1].name);
        if (entries[i].offset > header->data_bytes)
            return INVALID("tensor %s follows a gap of %zu bytes that no tensor owns",
                           entries[i].name, entries[i].offset - header->data_bytes);
        header->data_bytes += entries[i].bytes;
    }
    return ATTND_OK;
}

attnd_status_t safetensors_parse(safetensors_t *header, const char *json, size_t bytes) {
    *header = (safetensors_t){0};
    reader_t reader = {.header = header};
    TRY(scan_open(&reader.scan, "the safetensors header", json, bytes));
    reader.next_string = header->strings = mem_alloc(bytes);
    if (!header->strings)
        return ATTND_OUT_OF_MEMORY;
    reader.strings_end = header->strings + bytes;

    bool has_notes = false;
    scan_enter(&reader.scan, SCAN_OBJECT);
    while (scan_member(&reader.scan, reader.next_string, string_room(&reader))) {
        const char *name = keep_string(&reader);
        if (strcmp(name, "__metadata__") != 0) {
            if (header->num_entries == SAFETENSORS_MAX_TENSORS)
                return INVALID("the file has over %d tensors; split it", SAFETENSORS_MAX_TENSORS);
            TRY(RESERVE(header->entries, reader.entry_capacity, header->num_entries + 1));
            header->entries[header->num_entries] = (safetensors_entry_t){.name = name};
            TRY(read_entry(&reader.scan, &header->entries[header->num_entries++]));
        } else if (has_notes) {
            return INVALID("__metadata__ is listed twice");
        } else {
            TRY(read_notes(&reader));
            has_notes = true;
        }
    }
    return check_layout(header);
}

void safetensors_free(safetensors_t *header) {
    mem_free(header->entries);
    mem_free(header->notes);
    mem_free(header->strings);
    *header = (safetensors_t){0};
}

attnd_status_t safetensors_check_data(const safetensors_t *header, size_t data_bytes) {
    if (data_bytes > header->data_bytes)
        return INVALID("the file has %zu bytes after its last tensor",
                       data_bytes - header->data_bytes);
    for (size_t i = 0; i < header->num_entries; i++)
        if (header->entries[i].offset + header->entries[i].bytes > data_bytes)
            return INVALID("the file is cut short in tensor %s: it has %zu of %zu bytes of data",
                           header->entries[i].name, data_bytes, header->data_bytes);
    return ATTND_OK;
}

const char *safetensors_note(const safetensors_t *header, const char *key) {
    for (size_t i = 0; i < header->num_notes; i++)
        if (strcmp(header->notes[i].key, key) == 0)
            return header->notes[i].value;
    return NULL;
}

/* ---- Writing ---- */

static void put_entry(text_t *text, const safetensors_entry_t *entry) {
    const int64_t offsets[] = {(int64_t)entry->offset, (int64_t)(entry->offset + entry->bytes)};
    json_begin_object(text, entry->name);
    json_put_string(text, "dtype", dtype_names[entry->type.dtype]);
    json_put_ints(text, "shape", entry->type.sides, (size_t)entry->type.rank);
    json_put_ints(text, "data_offsets", offsets, 2);
    json_end_object(text);
}

attnd_status_t safetensors_write(safetensors_t *header, text_t *text) {
    uint64_t json_bytes = 0;
    text_append(text, &json_bytes, sizeof json_bytes);
    text_add_char(text, '{');
    json_begin_object(text, "__metadata__");
    for (size_t i = 0; i < header->num_notes; i++)
        json_put_string(text, header->notes[i].key, header->notes[i].value);
    json_end_object(text);

    header->data_bytes = 0;
    for (size_t i = 0; i < header->num_entries; i++) {
        safetensors_entry_t *entry = &header->entries[i];
        if (!dtype_tensor_bytes(entry->type.dtype, entry->type.sides, entry->type.rank,
                                &entry->bytes))
            return INVALID("tensor %s is too large", entry->name);
        entry->offset = header->data_bytes;
        header->data_bytes += entry->bytes;
        put_entry(text, entry);
    }
    json_end_object(text);
    text_append(text, "       ", -text->length % 8); /* aligns the data */
    TRY(text_status(text));
    json_bytes = text->length - sizeof json_bytes;
    memcpy(text->data, &json_bytes, sizeof json_bytes);
    return ATTND_OK;
}
