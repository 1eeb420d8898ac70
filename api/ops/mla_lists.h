/* mla's index lists and its second pool. */
#pragma once

#include "api/ops/paged.h"

enum { TOPK_INDICES = PAGED_SLOTS_END + 1, EXTRA_INDICES, EXTRA_CKV, EXTRA_KPE, LIST_SLOTS_END };

/* In `check`, once the problem has its other fields. Checks all but the entries. */
attnd_status_t check_lists(call_t *call, attnd_mla_problem_t *problem);

/* In `plan`, where a cache's lengths are known. Checks the entries, and stages the lists that are
 * not resident. */
attnd_status_t plan_lists(batch_t *batch, const attnd_mla_problem_t *problem);
