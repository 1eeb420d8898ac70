/* Every op's validation, and the CPU kernels behind it. The input is a string of choices, from
 * which a few requests are built out of the ops' own descriptions. Zeros choose what is usual, so
 * most requests are valid or one mistake away. */
#include "api/ops/op.h"
#include "fuzz/support/fuzz.h"

#include <stdio.h>

enum { MOST_TENSOR_BYTES = 256 * KIB, MOST_REQUESTS = 3 };

static struct { const uint8_t *next, *end; } choices;

static unsigned choose(unsigned count) {
    return choices.next < choices.end ? *choices.next++ % count : 0;
}

#define CHOOSE(type, ...) ((type[]){__VA_ARGS__}[choose(COUNT_OF(((type[]){__VA_ARGS__})))])

static bool rarely(void) {
    return choose(32) == 31;
}

static int64_t any_number(void) {
    return CHOOSE(int64_t, 0, 1, 2, 3, 4, 5, 8, 16, 17, 32, 64, 80, 128, 192, 256, 257, -1, -2,
                  65536, 1 << 30, INT32_MAX, (int64_t)INT32_MAX + 1, INT64_MAX, INT64_MIN);
}

typedef struct {
    const op_t *op;
    bool has_cache, is_mla;
    int lists; /* how many index lists mla has */
    attnd_dtype_t dtype;
    int64_t sizes[NUM_AXES];
    text_t json, binary;
} draft_t;

static bool named(const char *name, const char *part) {
    return strstr(name, part) != NULL;
}

static void choose_axes(draft_t *draft) {
    for (int i = 0; i < NUM_AXES; i++)
        draft->sizes[i] = 2;
    SIZE(draft, HEAD_DIM) = SIZE(draft, VALUE_DIM) = CHOOSE(int, 32, 64, 80, 128);
    SIZE(draft, LATENT_DIM) = ATTND_MLA_LATENT_DIM;
    SIZE(draft, ROPE_DIM) = ATTND_MLA_ROPE_DIM;
    SIZE(draft, HIDDEN) = SIZE(draft, INNER) = CHOOSE(int, 16, 48, 144);
    SIZE(draft, KV_TOKENS) = SIZE(draft, TOKENS) = CHOOSE(int, 2, 0, 1, 3, 7, 70);
    SIZE(draft, SEQUENCES) = CHOOSE(int, 2, 0, 1, 3);
    if (named(draft->op->name, "delta")) {
        SIZE(draft, KEY_DIM) = 16;
        SIZE(draft, CHANNELS) = 2 * (SIZE(draft, KEY_DIM) + SIZE(draft, VALUE_DIM));
    }
    for (unsigned changes = choose(3); changes > 0; changes--)
        draft->sizes[choose(NUM_AXES)] = any_number();
}

static int64_t free_side(const draft_t *draft, const char *name, int place) {
    if (named(name, "indptr") || named(name, "seqlens"))
        return min64(SIZE(draft, SEQUENCES), 1000) + 1;
    if (named(name, "mixed_qkv"))
        return place == 0 ? SIZE(draft, TOKENS) : 12;
    if (named(name, "w_gate_up"))
        return 2 * max64(0, min64(SIZE(draft, INNER), 1000));
    return named(name, "indices") ? SIZE(draft, SEQUENCES) : SIZE(draft, HIDDEN);
}

static tensor_type_t choose_type(const draft_t *draft, const tensor_spec_t *spec) {
    tensor_type_t type = {.dtype = draft->dtype, .rank = spec_rank(spec)};
    if (!dtype_in(type.dtype, spec->dtypes))
        type.dtype = spec->flags & INDICES ? CHOOSE(attnd_dtype_t, ATTND_INT32, ATTND_INT64)
                                           : (attnd_dtype_t)__builtin_ctz(spec->dtypes);
    for (int i = 0; i < type.rank; i++) {
        int32_t side = spec->shape[i];
        type.sides[i] = side > 0      ? side
                        : side == ANY ? free_side(draft, spec->name, i)
                                      : SIZE(draft, side);
    }
    if (type.rank == 0)
        for (int rank = 1 + (int)choose(3); type.rank < rank;)
            type.sides[type.rank++] =
                CHOOSE(int64_t, 2, 1, SIZE(draft, TOKENS), SIZE(draft, HIDDEN));
    if (rarely())
        type.dtype = (attnd_dtype_t)(1 + choose(DTYPE_END - 1));
    if (rarely())
        type.sides[choose((unsigned)type.rank)] = any_number();
    return type;
}

static int64_t choose_index(const draft_t *draft, const char *name, int64_t at, int64_t count) {
    if (rarely())
        return any_number();
    if (named(name, "kv_indptr") && !named(draft->op->name, "prefill"))
        return at;
    if (named(name, "indptr") || named(name, "seqlens"))
        return at == count - 1 ? SIZE(draft, TOKENS) : min64(at, SIZE(draft, TOKENS));
    return named(name, "seq_ids") ? at : choose(2);
}

static void add_input(draft_t *draft, const tensor_spec_t *spec) {
    tensor_type_t type = choose_type(draft, spec);
    size_t bytes, width = dtype_size(type.dtype);
    if (!dtype_tensor_bytes(type.dtype, type.sides, type.rank, &bytes) || bytes > MOST_TENSOR_BYTES)
        bytes = 0;
    text_t *json = &draft->json, *binary = &draft->binary;
    json_begin_object(json, NULL);
    json_put_string(json, "name", spec->name);
    json_put_string(json, "datatype", attnd_dtype_name(type.dtype));
    json_put_ints(json, "shape", type.sides, (size_t)type.rank);
    text_printf(json, ",\"parameters\":{\"binary_data_size\":%zu}}", bytes);
    if (spec->flags & INDICES) {
        for (int64_t at = 0, count = (int64_t)(bytes / width); at < count; at++)
            text_append(binary, &(int64_t){choose_index(draft, spec->name, at, count)}, width);
    } else if (text_reserve(binary, bytes)) {
        memset(binary->data + binary->length, (int)choose(256), bytes);
        binary->length += bytes;
    }
}

/* Whether a valid request of this form usually has the input. */
static bool is_usual(const draft_t *draft, const tensor_spec_t *spec) {
    const char *name = spec->name, *op = draft->op->name;
    if (!(spec->flags & OPTIONAL) || named(op, "prefill") || named(name, "qo_indptr"))
        return true;
    if (named(name, "extra_") || named(name, "topk_indices"))
        return draft->lists > named(name, "extra_");
    if (named(name, "_cache") || named(name, "state") || strncmp(name, "kv_", 3) == 0)
        return !draft->has_cache;
    if (named(name, "scale") || named(name, "sinks") || named(name, "weight_indices"))
        return choose(2);
    if (named(op, "kv_append") && spec->flags & MAIN_TYPE)
        return (strlen(name) > 1) == draft->is_mla;
    return draft->has_cache;
}

static void add_parameter(draft_t *draft, const parameter_spec_t *spec) {
    text_t *json = &draft->json;
    bool is_delta = named(draft->op->name, "delta");
    if (is_delta && spec->kind == IS_INTEGER && spec->low > 0 && !rarely())
        json_put_int(json, spec->name, (int64_t)spec->low);
    else if (spec->kind == IS_CACHE && draft->has_cache && is_delta != rarely())
        json_put_string(json, spec->name, "delta");
    else if (spec->kind == IS_CACHE && draft->has_cache &&
             named(draft->op->name, "index") != rarely())
        json_put_string(json, spec->name, "index");
    else if (spec->kind == IS_CACHE && draft->has_cache)
        json_put_string(json, spec->name,
                        draft->is_mla != rarely() ? "mla" : CHOOSE(char *, "gqa", "fp8"));
    else if (spec->kind == IS_CACHE || (spec->is_required ? rarely() : choose(2) == 0))
        return;
    else if (spec->kind == IS_FLAG)
        json_put_bool(json, spec->name, choose(2));
    else if (spec->kind == IS_CHOICE)
        json_put_string(json, spec->name, spec->choices[choose(2)]);
    else if (spec->kind == IS_REAL)
        json_put_float(json, spec->name, CHOOSE(float, 0.5f, 0, 1, 0.9999998f, 2e-38f, 3e38f, -1));
    else
        json_put_int(json, spec->name, rarely() ? any_number() : spec->is_required ? 2 : choose(2));
}

static void ask_op(void) {
    draft_t draft = {.op = ops[choose(NUM_OPS)]};
    const op_t *op = draft.op;
    text_t *json = &draft.json;
    draft.has_cache = op->parameters[0].is_required || choose(2);
    draft.is_mla = named(op->name, "mla") || (named(op->name, "kv_append") && choose(2));
    draft.dtype = CHOOSE(attnd_dtype_t, ATTND_FP16, ATTND_BF16, ATTND_FP8_E4M3, ATTND_FP32);
    draft.lists = strcmp(op->name, "mla") == 0 ? (int)choose(3) : 0;
    choose_axes(&draft);

    text_add(json, "{\"inputs\":[");
    for (const tensor_spec_t *spec = op->tensors; spec < op->tensors + MAX_OPERANDS; spec++)
        if (spec->name && !(spec->flags & OUTPUT) && is_usual(&draft, spec) != rarely())
            add_input(&draft, spec);
    text_add(json, "],\"outputs\":[");
    for (const tensor_spec_t *spec = op->tensors; spec < op->tensors + MAX_OPERANDS; spec++)
        if (spec->flags & OUTPUT && (spec->flags & REPLY_ONLY ? rarely() : choose(2)))
            text_printf(json, "%s{\"name\":\"%s\"}", json->data[json->length - 1] == '[' ? "" : ",",
                        spec->name);
    text_add(json, "],\"parameters\":{");
    json_put_bool(json, "binary_data_output", !rarely());
    json_put_bool(json, "batch_invariant", choose(2));
    for (int i = 0; i < MAX_PARAMETERS && op->parameters[i].name; i++)
        add_parameter(&draft, &op->parameters[i]);
    text_add(json, "}}");

    char target[64];
    size_t json_bytes = json->length;
    snprintf(target, sizeof target, "/v2/models/%s/infer", op->name);
    if (draft.binary.length)
        text_append(json, draft.binary.data, draft.binary.length);
    fuzz_ask(&(fuzz_request_t){"POST", target, json->data, json->length, json_bytes, false});
    text_free(json);
    text_free(&draft.binary);
}

#define POOL "\"num_pages\":40,\"page_size\":2,\"num_layers\":2"
#define GQA "{\"kind\":\"gqa\",\"num_kv_heads\":2,\"head_dim\":32," POOL

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    choices.next = data;
    choices.end = data + size;
    fuzz_reset();
    fuzz_must("PUT", "/v2/caches/mla", "{\"kind\":\"mla\"," POOL ",\"datatype\":\"FP16\"}");
    fuzz_must("PUT", "/v2/caches/gqa", GQA ",\"datatype\":\"FP16\"}");
    fuzz_must("PUT", "/v2/caches/fp8", GQA ",\"datatype\":\"FP8_E4M3\"}");
    fuzz_must("PUT", "/v2/caches/index",
              "{\"kind\":\"index\",\"head_dim\":32," POOL ",\"datatype\":\"FP16\"}");
    fuzz_must("PUT", "/v2/caches/delta",
              "{\"kind\":\"delta\",\"datatype\":\"FP16\",\"num_pages\":6,\"page_size\":16,"
              "\"num_layers\":2,\"num_k_heads\":1,\"num_v_heads\":2,\"head_dim_k\":16,"
              "\"head_dim_v\":32}");
    for (int i = 0; i < MOST_REQUESTS && choices.next < choices.end; i++)
        ask_op();
    return 0;
}
