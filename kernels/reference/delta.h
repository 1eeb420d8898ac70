/* A case of gated_delta with slots, and its definition. */
#pragma once

#include "kernels/reference/fixture.h"

typedef struct {
    attnd_gated_delta_problem_t problem; /* the caller sets all of it, with host lengths */
    attnd_gated_delta_tensors_t tensors; /* packed; sequence b has slot b */
    buffer_t mixed_qkv, a, b, conv_weight, a_log, dt_bias, o;
    buffer_t state, conv_state, final_state, final_conv_state;
    /* Keys repeat, so that a chunk's roundings add up in one direction instead of at random. */
    bool repeats_keys;
} delta_case_t;

/* Makes random tensors. Sequences start from zero unless `has_initial`. */
attnd_status_t delta_case_make(fixture_t *fixture, delta_case_t *c, bool has_initial);

/* Moves the initial states, which the case must have, into pages whose logs hold 1 to 16 tokens.
 * Each sequence lists that page and its last two. Only the outputs are then checked. */
attnd_status_t delta_case_move_to_pages(delta_case_t *c);

/* Compares all the outputs and the final state of up to `samples` pairs of sequence and value head,
 * and the final conv_state of their sequences, with the recurrence in double precision. */
attnd_status_t delta_case_check(delta_case_t *c, int64_t samples);
