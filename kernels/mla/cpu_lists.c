/* MLA over index lists on the CPU.
 *
 * A first step looks each token's positions up in the page table, and packs the slots of those that
 * count, in order, into the workspace. Each token is then a sequence of its own, whose kv_indices
 * name slots and not pages, so the dense kernel needs no mask for skipped entries.
 *
 * Tokens go in groups, which bounds the workspace. If slices are asked for, each is one group. */
#include "kernels/mla/mla.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/slices.h"

enum { MOST_SLOT_BYTES = 4 << 20 };

static int32_t group_tokens(const attnd_plan_t *plan) {
    const attnd_mla_problem_t *p = &plan->problem.mla;
    int64_t tokens = mla_num_tokens(p), width = mla_list_width(p);
    double work = 2.0 * (double)(width * round_up(p->num_heads, SIMD_WIDTH)) * p->latent_dim;
    int64_t wanted = ceil_div(tokens, cpu_count_slices(plan, work * (double)tokens));
    int64_t fitting = MOST_SLOT_BYTES / (width * (int64_t)sizeof(int32_t));
    return (int32_t)max64(1,
                          min64(round_up(wanted, plan->device->num_units), min64(fitting, tokens)));
}

/* The packed lists end the workspace: a qo_indptr, each token's count, and its slots. */
static size_t packed_bytes(const attnd_plan_t *plan) {
    size_t width = (size_t)mla_list_width(&plan->problem.mla);
    return sizeof(int32_t) * (1 + (size_t)group_tokens(plan) * (2 + width));
}

static attnd_status_t plan_lists(attnd_plan_t *plan) {
    attnd_mla_problem_t dense = plan->problem.mla;
    int32_t tokens = group_tokens(plan);
    dense.causal = false;
    dense.batch = (attnd_paged_batch_t){.batch_size = tokens, .page_size = 1};
    dense.bounds = (attnd_bounds_t){tokens, mla_list_width(&dense)};
    TRY(mla_cpu_plan(plan, &dense));
    plan_workspace_add(plan, packed_bytes(plan));
    int64_t groups = max64(1, ceil_div(mla_num_tokens(&plan->problem.mla), tokens));
    plan->info.num_slices = plan->options.slice_us ? (int32_t)groups : 1;
    return ATTND_OK;
}

/* Returns the number of slots. */
static int32_t pack_list(const attnd_mla_problem_t *p, const attnd_mla_tensors_t *t, int64_t token,
                         int32_t *slots) {
    int32_t b = lengths_sequence_of(&t->lengths, p->batch.batch_size, token), count = 0;
    int32_t visible = lengths_visible(&t->lengths, b, token, p->causal), size = p->batch.page_size;
    int64_t start = lengths_kv_start(&t->lengths, b);
    for (int32_t j = 0; j < p->topk; j++) {
        int32_t position = t->topk_indices[token * p->topk + j];
        if (position >= 0 && position < visible)
            slots[count++] = t->kv_indices[start + position / size] * size + position % size;
    }
    for (int32_t j = 0; j < p->extra_topk; j++) {
        int32_t slot = t->extra_indices[token * p->extra_topk + j];
        if (slot >= 0 && slot < t->extra_num_pages * p->extra_page_size)
            slots[count++] = slot | MLA_EXTRA_SLOT;
    }
    return count;
}

static attnd_rows_t rows_from(attnd_rows_t rows, int64_t token) {
    rows.data = rows.data ? (uint16_t *)rows.data + token * rows.token_stride : NULL;
    return rows;
}

static attnd_status_t run_lists(const attnd_plan_t *plan, const void *tensors,
                                const attnd_launch_t *launch) {
    const attnd_mla_problem_t *p = &plan->problem.mla;
    attnd_mla_tensors_t whole = *(const attnd_mla_tensors_t *)tensors, slice = whole;
    if (!lengths_on_device(p->bounds))
        whole.lengths = lengths_of_batch(&p->batch);

    int64_t tokens = group_tokens(plan), width = mla_list_width(p);
    int32_t *indptr =
        (int32_t *)((char *)launch->workspace + plan->info.workspace_bytes - packed_bytes(plan));
    int32_t *counts = indptr + tokens + 1, *slots = counts + tokens;
    slice.kv_indices = slots;
    slice.lengths = (attnd_lengths_t){indptr, NULL, counts, width};

    int64_t real = whole.lengths.qo_indptr[p->batch.batch_size];
    int64_t end =
        launch->slice && plan->options.slice_us ? min64(real, launch->slice * tokens) : real;
    for (int64_t first = max64(launch->slice - 1, 0) * tokens; first < end; first += tokens) {
        indptr[0] = 0;
        for (int64_t i = 0; i < tokens; i++) {
            bool exists = first + i < end;
            counts[i] = exists ? pack_list(p, &whole, first + i, slots + i * width) : 0;
            indptr[i + 1] = indptr[i] + exists;
        }
        slice.q_nope = rows_from(whole.q_nope, first);
        slice.q_pe = rows_from(whole.q_pe, first);
        slice.o = rows_from(whole.o, first);
        slice.lse = whole.lse ? whole.lse + first * p->num_heads : NULL;
        slice.max_scores = whole.max_scores ? whole.max_scores + first * p->num_heads : NULL;
        TRY(mla_cpu.run(plan, &slice,
                        &(attnd_launch_t){.table = launch->table, .workspace = launch->workspace}));
    }
    return ATTND_OK;
}

static bool has_lists(const attnd_plan_t *plan) {
    return plan->problem.mla.topk > 0;
}

const kernel_t mla_cpu_lists = {.name = "cpu_mla_lists",
                                .family = FAMILY_CPU,
                                .covers = has_lists,
                                .plan = plan_lists,
                                .run = run_lists};
