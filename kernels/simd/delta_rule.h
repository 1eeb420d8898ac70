/* simd_t.delta_rule, a part of routines.h.
 *
 * The columns of S are independent, so a panel of them stays in the L1 cache for all the tokens.
 * One pass over it for each token updates S, and sums both that token's output and what the next
 * token's key reads. */
#pragma once

/* S = decay S + k u. Both kinds of pass share it, so that they round alike. */
INLINE floats_t update_state(float *state, float decay, float k, floats_t u) {
    floats_t updated = load(state) * decay + k * u;
    store(state, updated);
    return updated;
}

/* Here and below `vectors` is a constant, so the sums stay in registers. */
INLINE void replay_panel(const simd_delta_t *p, int64_t column, int vectors) {
    for (int64_t t = 0; t < p->tokens; t++) {
        floats_t u[TILE_VECTORS];
        UNROLLED
        for (int64_t j = 0; j < vectors; j++)
            u[j] = load(p->u + t * p->values + column + j * LANES);
        float *row = p->state + column;
        for (int64_t i = t * p->keys; i < (t + 1) * p->keys; i++, row += p->state_stride) {
            float decay = p->decay[i], k = p->k[i];
            UNROLLED
            for (int64_t j = 0; j < vectors; j++)
                update_state(row + j * LANES, decay, k, u[j]);
        }
    }
}

/* (decay S)^T k is S^T (decay k). */
INLINE void decay_key(const simd_delta_t *p, int64_t t, float *to) {
    for (int64_t i = 0; i < p->keys; i += LANES)
        store(to + i, load(p->k + t * p->keys + i) * load(p->decay + t * p->keys + i));
}

INLINE void step_panel(const simd_delta_t *p, int64_t column, int vectors) {
    float key[SIMD_DELTA_MAX_KEYS];
    floats_t read[TILE_VECTORS] = {0};
    decay_key(p, 0, key);
    for (int64_t i = 0; i < p->keys; i++) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++)
            read[j] += key[i] * load(p->state + i * p->state_stride + column + j * LANES);
    }
    for (int64_t t = 0; t < p->tokens; t++) {
        floats_t u[TILE_VECTORS], o[TILE_VECTORS];
        int64_t first = t * p->values + column;
        UNROLLED
        for (int64_t j = 0; j < vectors; j++) {
            u[j] = p->beta[t] * (load(p->u + first + j * LANES) - read[j]);
            store(p->u + first + j * LANES, u[j]);
            o[j] = read[j] = splat(0);
        }
        if (t + 1 < p->tokens)
            decay_key(p, t + 1, key);
        float *row = p->state + column;
        for (int64_t i = 0, at = t * p->keys; i < p->keys; i++, at++, row += p->state_stride) {
            float decay = p->decay[at], k = p->k[at], q = p->q[at], next = key[i];
            UNROLLED
            for (int64_t j = 0; j < vectors; j++) {
                floats_t updated = update_state(row + j * LANES, decay, k, u[j]);
                o[j] += q * updated;
                read[j] += next * updated;
            }
        }
        UNROLLED
        for (int64_t j = 0; j < vectors; j++)
            store(p->o + first + j * LANES, o[j]);
    }
}

INLINE void delta_panel(const simd_delta_t *p, int64_t column, int vectors) {
    if (p->q)
        step_panel(p, column, vectors);
    else
        replay_panel(p, column, vectors);
}

ROUTINE void delta_rule(const simd_delta_t *steps) {
    enum { PANEL = TILE_VECTORS * LANES };
    simd_delta_t p = *steps; /* a copy that stores to S cannot alias */
    int64_t column = 0;
    for (; column + PANEL <= p.values; column += PANEL)
        delta_panel(&p, column, TILE_VECTORS);
    for (; column < p.values; column += LANES)
        delta_panel(&p, column, 1);
}
