#include "kernels/reference/attention.h"

#include <math.h>

static bool sees(const attnd_attention_t *attention, const reference_query_t *query, int64_t key) {
    return (!attention->causal || key <= query->position) &&
           (!attention->window || key > (int64_t)query->position - attention->window) &&
           (!query->kv_first || key >= *query->kv_first) &&
           (!query->kv_last || key <= *query->kv_last);
}

static double score_of(const attnd_attention_t *attention, const float *q, const float *k) {
    double dot = 0, cap = attention->logits_soft_cap;
    for (int d = 0; d < attention->head_dim; d++)
        dot += (double)q[d] * k[d];
    double score =
        dot * (attention->sm_scale ? attention->sm_scale : 1 / sqrt(attention->head_dim));
    return cap ? cap * tanh(score / cap) : score;
}

double reference_attention(const attnd_attention_t *attention, const reference_query_t *query,
                           double *o) {
    int dim_v = attention->head_dim_v ? attention->head_dim_v : attention->head_dim;
    for (int d = 0; d < dim_v; d++)
        o[d] = 0;
    /* `o` is the weighted mean of the values so far, and `lse` the log of their weights. */
    double lse = query->sink ? *query->sink : -INFINITY;
    for (int32_t key = 0; key < query->kv_len; key++) {
        if (!sees(attention, query, key))
            continue;
        float k[REFERENCE_MAX_HEAD_DIM], v[REFERENCE_MAX_HEAD_DIM];
        query->read_key(query->context, key, k, v);
        double score = score_of(attention, query->q, k);
        lse = fmax(lse, score) + log1p(exp(-fabs(lse - score)));
        double share = exp(score - lse);
        for (int d = 0; d < dim_v; d++)
            o[d] += share * (v[d] - o[d]);
    }
    return lse;
}
