#include "storage/expert_scales.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FP8_BLOCK = 128, MXFP4_GROUP = 32 };

typedef enum { FP8_SCALES, MXFP4_SCALES, BIASES } role_t;

/* The tensor <matrix><suffix> belongs to the weights <matrix><weights_suffix>. */
static const struct {
    const char *suffix, *weights_suffix;
    role_t role;
} companions[] = {
    {".weight_scale_inv", "", FP8_SCALES}, {"_scale_inv", "", FP8_SCALES},
    {"_scales", "_blocks", MXFP4_SCALES},  {".scale", "", MXFP4_SCALES},
    {"_bias", "_blocks", BIASES},
};

static const char *const matrices[] = {"experts.w_gate_up", "experts.w_down",
                                       "experts.gate_up_proj", "experts.down_proj"};

static int by_name(const void *name, const void *item) {
    return strcmp(name, (*(tensor_t *const *)item)->named.name);
}

/* False for weights of another format, about which nothing is known here. */
static bool fitting_shape(role_t role, const tensor_type_t *weights, tensor_type_t *shape) {
    const int64_t *sides = weights->sides;
    bool is_mxfp4 = dtype_in(weights->dtype, DT(UINT8) | DT(INT8)) &&
                    (weights->rank == 3 || weights->rank == 4);
    if (role == FP8_SCALES) {
        *shape = (tensor_type_t){
            .rank = 3, {sides[0], ceil_div(sides[1], FP8_BLOCK), ceil_div(sides[2], FP8_BLOCK)}};
        return weights->dtype == ATTND_FP8_E4M3 && weights->rank == 3;
    }
    int64_t groups = weights->rank == 4 ? sides[2] : sides[2] / (MXFP4_GROUP / 2);
    *shape = (tensor_type_t){.rank = role == BIASES ? 2 : 3,
                             {sides[0], sides[1], role == BIASES ? 0 : groups}};
    return is_mxfp4;
}

static attnd_status_t check_fit(const tensor_t *tensor, role_t role, const tensor_t *weights) {
    tensor_type_t shape;
    /* Scales of whole matrices or rows serve grouped_gemm, and other bytes may be INT8 weights. */
    if (!fitting_shape(role, &weights->type, &shape) ||
        (role == FP8_SCALES && tensor->type.rank < 3) ||
        (role == MXFP4_SCALES && dtype_size(tensor->type.dtype) > 1))
        return ATTND_OK;
    int64_t gate_rows = weights->type.sides[1] / 2;
    if (role == FP8_SCALES && strstr(weights->named.name, "experts.w_gate_up") &&
        gate_rows % FP8_BLOCK)
        return INVALID("%s cannot be stacked: a gate has %" PRId64 " rows, so a block of %d would "
                       "straddle gate and up; load these experts without --stack-experts",
                       tensor->named.name, gate_rows, FP8_BLOCK);
    shape.dtype = tensor->type.dtype;
    if (tensor_same_type(&tensor->type, &shape))
        return ATTND_OK;
    return INVALID("%s has shape %s, but the weights %s of shape %s need %s", tensor->named.name,
                   shape_text(&tensor->type).text, weights->named.name,
                   shape_text(&weights->type).text, shape_text(&shape).text);
}

static attnd_status_t check_tensor(const tensor_set_t *set, const tensor_t *tensor,
                                   const char *matrix) {
    const char *found = strstr(tensor->named.name, matrix);
    for (size_t i = 0; found && i < COUNT_OF(companions); i++) {
        const char *suffix = found + strlen(matrix);
        if (strcmp(suffix, companions[i].suffix) != 0)
            continue;
        char name[2 * NAME_MAX_LENGTH];
        snprintf(name, sizeof name, "%.*s%s", (int)(suffix - tensor->named.name),
                 tensor->named.name, companions[i].weights_suffix);
        tensor_t *const *weights =
            bsearch(name, set->items, set->count, sizeof *set->items, by_name);
        if (weights)
            TRY(check_fit(tensor, companions[i].role, *weights));
    }
    return ATTND_OK;
}

attnd_status_t check_expert_scales(const tensor_set_t *set) {
    for (size_t i = 0; i < set->count; i++)
        for (size_t j = 0; j < COUNT_OF(matrices); j++)
            TRY(check_tensor(set, set->items[i], matrices[j]));
    return ATTND_OK;
}
