/* The GPU kernels round a mixture-of-experts layer's two GEMMs. A slot is one entry of topk_ids,
 * and the GEMMs' rows are the slots that have an expert, in order of expert and then of slot. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

typedef struct {
    attnd_moe_problem_t problem;
    attnd_moe_tensors_t tensors;
    int32_t *expert_indptr; /* [E + 1] */
    int32_t *row_of_slot;   /* [T, top_k] */
    void *rows;             /* [T top_k, K]: the experts' inputs, and later their outputs */
    bool overlaps;          /* the device can start a kernel while the previous one ends */
} moe_routing_t;

/* Fills expert_indptr, row_of_slot and rows. */
attnd_status_t moe_dispatch(const moe_routing_t *routing, void *stream);

/* Makes y the weighted sum of each token's rows. */
attnd_status_t moe_combine(const moe_routing_t *routing, void *stream);

END_C
