/* Paged attention's public functions: checks, defaults and the choice of kernel. */
#include "kernels/attention/cpu.h"
#include "kernels/attention/decode.h"
#include "kernels/attention/tiles.h"
#include "kernels/common/check.h"

#include <math.h>
#include <string.h>

/* ---- On a GPU, sequences with few query rows are decoded, and the others cut into tiles. ---- */

#if ATTND_HAVE_CUDA

/* Decode reads KV once for every 16 rows, and a tile once for 128. Costs count the keys that one
 * SM takes through one warp's rows; a key of a tile takes about twice as long. */
enum {
    ALWAYS_DECODE_ROWS = 32,
    FIXED_DECODE_ROWS = 64, /* where the choice may not depend on the batch */
    TILE_ROWS = 128,
    TILE_KEY_COST = 2,
    START_COST = 128, /* of an item or a tile */
};

typedef struct {
    decode_plan_t decode;
    tile_plan_t tiles; /* no kernel: no sequence needs it */
} gpu_plan_t;

static int32_t group_of(const attnd_attention_t *attention) {
    return attention->num_q_heads / attention->num_kv_heads;
}

static int32_t tokens_in(const attnd_attention_t *attention, int32_t rows) {
    return rows > group_of(attention) ? rows / group_of(attention) : 1;
}

/* If sequences of up to `max_q_len` tokens are decoded. Tiles do not split their keys, so a few
 * long ones leave most SMs idle. */
static double estimate_cost(const attnd_plan_t *plan, int32_t max_q_len) {
    const attnd_attention_t *attention = &plan->problem.paged.attention;
    const attnd_paged_batch_t *batch = &plan->problem.paged.batch;
    double decoded = 0, tiled = 0, longest_tile = 0;
    for (int32_t b = 0; b < batch->batch_size; b++) {
        int32_t q_len = paged_q_len(batch, b), kv_len = batch->kv_lens[b];
        int64_t rows = (int64_t)q_len * group_of(attention);
        double keys = kv_len - keys_begin(attention, kv_len - q_len) + START_COST;
        if (q_len <= max_q_len) {
            decoded += keys * (double)ceil_div(rows, DECODE_WARP_ROWS);
        } else {
            tiled += keys * (double)ceil_div(rows, TILE_ROWS);
            longest_tile = keys > longest_tile ? keys : longest_tile;
        }
    }
    double heads_per_unit = (double)attention->num_kv_heads / plan->device->num_units;
    return decoded * heads_per_unit + TILE_KEY_COST * fmax(tiled * heads_per_unit, longest_tile);
}

/* The most query tokens of a sequence that is decoded, given the most of any. */
static int32_t choose_max_q_len(const attnd_plan_t *plan, int32_t longest) {
    const attnd_attention_t *attention = &plan->problem.paged.attention;
    if (plan->options.replayable || plan->options.batch_invariant)
        return tokens_in(attention, FIXED_DECODE_ROWS);
    int32_t best = tokens_in(attention, ALWAYS_DECODE_ROWS);
    if (longest <= best)
        return best;
    double least = estimate_cost(plan, best);
    for (int32_t rows = 2 * ALWAYS_DECODE_ROWS; rows <= 8 * TILE_ROWS; rows *= 2) {
        double cost = estimate_cost(plan, tokens_in(attention, rows));
        if (cost < least)
            least = cost, best = tokens_in(attention, rows);
    }
    return best;
}

static attnd_status_t plan_tiles(attnd_plan_t *plan, int32_t min_q_len, tile_plan_t *tiles) {
    const attnd_paged_attention_problem_t *problem = &plan->problem.paged;
    tile_batch_t batch = {
        .attention = problem->attention,
        .kv_dtype = problem->kv_dtype,
        .page_size = problem->batch.page_size,
        .batch_size = problem->batch.batch_size,
        .qo_indptr = problem->batch.qo_indptr,
        .kv_starts = problem->batch.kv_starts,
        .kv_lens = problem->batch.kv_lens,
        .min_q_len = min_q_len,
    };
    TRY(tiles_plan(plan, &batch, tiles));
    plan->info.num_slices = tiles->num_slices;
    return ATTND_OK;
}

/* What a replay finds by a fixed offset comes first in the table, and what may grow comes last. */
static attnd_status_t plan_gpu(attnd_plan_t *plan) {
    gpu_plan_t *gpu = PLAN_STATE(plan, gpu_plan_t);
    const attnd_paged_batch_t *batch = &plan->problem.paged.batch;
    const attnd_paged_attention_problem_t *p = &plan->problem.paged;
    TRY(check_gpu_attention(&p->attention, batch->page_size, p->bounds, p->kv_ranges));
    int32_t longest = 0;
    for (int32_t b = 0; b < batch->batch_size; b++)
        longest = (int32_t)max64(longest, paged_q_len(batch, b));
    int32_t max_q_len = choose_max_q_len(plan, longest);
    TRY(decode_reserve(plan, max_q_len, &gpu->decode));
    if (longest > max_q_len || plan->options.replayable)
        TRY(plan_tiles(plan, max_q_len + 1, &gpu->tiles));
    if (longest > max_q_len)
        plan->info.kernel = gpu->tiles.kernel->name;
    return decode_plan(plan, max_q_len, &gpu->decode);
}

static attnd_status_t run_gpu(const attnd_plan_t *plan, const void *tensors,
                              const attnd_launch_t *launch) {
    const gpu_plan_t *gpu = PLAN_STATE(plan, const gpu_plan_t);
    const attnd_paged_attention_tensors_t *t = tensors;
    if (gpu->decode.num_block_groups > 0 && launch->slice <= 1)
        TRY(decode_launch(plan, &gpu->decode, t, launch));
    if (!gpu->tiles.kernel)
        return ATTND_OK;
    tile_tensors_t tiled = {
        .q = t->q,
        .o = t->o,
        .k = t->k,
        .v = t->v,
        .kv_indices = t->kv_indices,
        .k_scale = t->k_scale,
        .v_scale = t->v_scale,
        .sinks = t->sinks,
        .lse = t->lse,
    };
    return tiles_run(plan, &gpu->tiles, &tiled, launch);
}

static const kernel_t paged_attention_gpu = {
    .name = "portable_decode", .family = FAMILY_PORTABLE, .plan = plan_gpu, .run = run_gpu};

#endif

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_CUDA
    &paged_attention_gpu,
#endif
    &paged_attention_cpu,
};

/* ---- The public functions ---- */

static int64_t num_tokens(const attnd_paged_attention_problem_t *problem) {
    return lengths_num_rows(problem->bounds, problem->batch.qo_indptr, problem->batch.batch_size);
}

/* Checks the groups, and moves them into the plan. */
static attnd_status_t check_shared_prefix(attnd_plan_t *plan, attnd_paged_attention_problem_t *p) {
    const attnd_shared_prefix_t *prefix = p->shared_prefix;
    int32_t count = p->batch.batch_size;
    if (lengths_on_device(p->bounds) && prefix)
        return INVALID("shared_prefix needs lengths in host memory; use find_shared_prefix");
    if (!lengths_on_device(p->bounds) && p->find_shared_prefix)
        return INVALID("find_shared_prefix needs bounds; name the groups in shared_prefix");
    if (!prefix)
        return ATTND_OK;
    int32_t *first = plan_scratch(plan, 0, (size_t)count * sizeof *first); /* of each group */
    if (!first)
        return ATTND_OUT_OF_MEMORY;
    memset(first, -1, (size_t)count * sizeof *first);
    for (int32_t b = 0; b < count; b++) {
        int32_t group = prefix[b].group, length = prefix[b].length;
        if (group < 0)
            continue;
        if (group >= count)
            return INVALID("shared_prefix[%d].group is %d; use less than batch_size, which is %d",
                           b, group, count);
        if (length < 0 || length > p->batch.kv_lens[b])
            return INVALID("shared_prefix[%d].length is %d; use 0 to its kv_len, which is %d", b,
                           length, p->batch.kv_lens[b]);
        if (first[group] < 0)
            first[group] = b;
        if (length != prefix[first[group]].length)
            return INVALID("shared_prefix[%d].length is %d, but sequence %d of its group has %d", b,
                           length, first[group], prefix[first[group]].length);
    }
    const int32_t *pairs = &prefix->group;
    TRY(plan_keep(plan, &pairs, 2 * (int64_t)count));
    p->shared_prefix = (const attnd_shared_prefix_t *)pairs;
    return ATTND_OK;
}

attnd_status_t attnd_paged_attention_plan_sized(attnd_plan_t *plan,
                                                const attnd_paged_attention_problem_t *problem,
                                                size_t size) {
    TRY(plan_begin(plan, "paged_attention", problem));
    attnd_paged_attention_problem_t *kept = &plan->problem.paged;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_attention(&kept->attention));
    TRY(check_kv_dtype(&kept->kv_dtype, kept->attention.dtype));
    TRY(check_paged_batch(plan, &kept->batch, kept->bounds));
    TRY(check_shared_prefix(plan, kept));
    TRY(check_range("query tokens x num_q_heads", num_tokens(kept) * kept->attention.num_q_heads, 0,
                    INT32_MAX));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

static attnd_status_t check_tensors(const attnd_paged_attention_problem_t *problem,
                                    attnd_paged_attention_tensors_t *t) {
    const attnd_attention_t *a = &problem->attention;
    attnd_dtype_t kv_dtype = problem->kv_dtype;
    int64_t tokens = num_tokens(problem), page_size = problem->batch.page_size;
    TRY(check_rows("q", &t->q, a->dtype, tokens, a->num_q_heads, a->head_dim));
    TRY(check_rows("o", &t->o, a->dtype, tokens, a->num_q_heads, a->head_dim_v));
    TRY(check_pool("k", &t->k, kv_dtype, t->num_pages, page_size, a->num_kv_heads, a->head_dim));
    TRY(check_pool("v", &t->v, kv_dtype, t->num_pages, page_size, a->num_kv_heads, a->head_dim_v));
    TRY(check_kv_scale("k_scale", &t->k_scale, kv_dtype));
    TRY(check_kv_scale("v_scale", &t->v_scale, kv_dtype));
    TRY(check_pointer("sinks", t->sinks, sizeof *t->sinks, true));
    TRY(check_pointer("lse", t->lse, sizeof *t->lse, true));
    TRY(check_kv_ranges(problem->kv_ranges, t->kv_first, t->kv_last));
    TRY(check_device_lengths(&t->lengths, problem->bounds, problem->batch.batch_size, true));
    return check_kv_indices(&problem->batch, problem->bounds, t->kv_indices, t->num_pages);
}

attnd_status_t attnd_paged_attention_run_sized(const attnd_plan_t *plan,
                                               const attnd_paged_attention_tensors_t *tensors,
                                               size_t size, const attnd_launch_t *launch,
                                               size_t launch_size) {
    attnd_paged_attention_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "paged_attention", &where, launch, launch_size));
    TRY(check_tensors(&plan->problem.paged, &checked));
    return plan->kernel->run(plan, &checked, &where);
}
