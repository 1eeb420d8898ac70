/* The parameters and rules that the attention ops share. */
#pragma once

#include "api/ops/op.h"

#include <float.h>

/* clang-format off */
#define SCALE_PARAMETER(name, required)                                                            \
    {name, IS_REAL, FLT_MIN, FLT_MAX, .wanted = "a positive number", .is_required = (required)}

/* The four rows that read_attention expects, from the row `first` on. */
#define ATTENTION_PARAMETERS(first)                                                                \
    [first] = SCALE_PARAMETER("sm_scale", false),                                                  \
    {"causal", .kind = IS_FLAG},                                                                           \
    {"window_left", IS_INTEGER, .low = -1, .high = INT32_MAX},                                                    \
    {"logits_soft_cap", IS_REAL, 0, FLT_MAX, .wanted = "a positive number, or 0 for none"}

/* kv_first, and kv_last in the slot after it. */
#define RANGE_INPUTS(first)                                                                        \
    [first] = {"kv_first", DT_INDEX, {TOKENS}, INDICES | OPTIONAL},                                \
    {"kv_last", DT_INDEX, {TOKENS}, INDICES | OPTIONAL}
/* clang-format on */

enum { AT_SM_SCALE, AT_CAUSAL, AT_WINDOW_LEFT, AT_SOFT_CAP, NUM_ATTENTION_PARAMETERS };

/* Checks the heads of the queries in slot 0 against KV_HEADS, HEAD_DIM and VALUE_DIM, and fills in
 * `attention` from them and from `parameters`. */
attnd_status_t read_attention(const call_t *call, const parameter_t *parameters,
                              attnd_attention_t *attention);

/* For an op's settings, since the jobs of a launch must agree on these. */
typedef struct {
    bool has_first, has_last;
} ranges_t;

ranges_t read_ranges(const call_t *call, int first_slot);

/* In `plan`. Also sets the problem's `kv_ranges`. */
attnd_status_t stage_ranges(batch_t *batch, int first_slot, ranges_t ranges, bool *kv_ranges);

/* The work for one query token and one KV token. */
static inline double attention_pair_flops(const call_t *call) {
    return 2.0 * SIZE(call, HEADS) * ((double)SIZE(call, HEAD_DIM) + SIZE(call, VALUE_DIM));
}

/* How many keys a query reads at most, or 0 for all. */
static inline int32_t attention_window(const parameter_t *parameters) {
    const parameter_t *left = &parameters[AT_WINDOW_LEFT];
    return left->is_given && left->integer < KV_MAX_LENGTH ? (int32_t)left->integer + 1 : 0;
}
