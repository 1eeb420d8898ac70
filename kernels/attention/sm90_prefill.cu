/* The host's side of sm90_prefill.cuh: the shape of tiles, the tensor maps and the launch. */
#include "kernels/attention/sm90_prefill.cuh"

#include "kernels/device/tensor_map.cuh"

#include <numeric>

namespace prefill {

static int copy_rows(int page_size, int keys) {
    return std::gcd(page_size, keys);
}

static bool covers(const tile_batch_t *batch) {
    return batch->kv_dtype == batch->attention.dtype;
}

/* Clusters of two halve the reads from L2, which saves power and so time. They pay where their
 * taller tiles add few masked steps. */
static bool clusters_pay(const attnd_plan_t *plan, const tile_batch_t *batch,
                         const tile_shape_t &single, const tile_shape_t &clustered) {
    constexpr double GAIN = 1.02;
    if (plan->options.replayable || copy_rows(batch->page_size, single.keys) < MIN_TMA_ROWS)
        return false;
    return 2 * tiles_count_steps(batch, &clustered) < GAIN * tiles_count_steps(batch, &single);
}

static tile_shape_t choose_shape(const attnd_plan_t *plan, const tile_batch_t *batch) {
    int heads = tiles_choose_heads(plan, batch, GROUP_ROWS);
    int keys = with_config(batch->attention.head_dim, [](auto config) { return config.KEYS; });
    tile_shape_t single = {GROUPS * (GROUP_ROWS / heads), heads, keys};
    tile_shape_t clustered = {2 * single.tokens, heads, keys};
    return clusters_pay(plan, batch, single, clustered) ? clustered : single;
}

/* ---- Maps; see clipped_rows ---- */

static attnd_status_t map_rows(CUtensorMap *map, const params &p, const attnd_rows_t &rows,
                               int dim) {
    return tensor_map_encode(map, rows.data, 2,
                             {{dim, 1, PANEL_COLUMNS},
                              {p.args.attention.num_q_heads, rows.head_stride, p.args.shape.heads},
                              {p.group_tokens, rows.token_stride, p.group_tokens},
                              LOW_AXIS,
                              HIGH_AXIS});
}

static attnd_status_t map_pool(CUtensorMap *map, const params &p, const attnd_pool_t &pool,
                               int dim) {
    /* With no keys at all, every row is clipped, and any memory will do. */
    return tensor_map_encode(map, pool.data ? pool.data : p.args.tensors.q.data, 2,
                             {{dim, 1, PANEL_COLUMNS},
                              {p.copy_rows, pool.token_stride, p.copy_rows},
                              LOW_AXIS,
                              HIGH_AXIS});
}

/* ---- Launching ---- */

static attnd_status_t fill_params(params &p, const tile_args_t &args) {
    const attnd_attention_t &attention = args.attention;
    float cap = attention.logits_soft_cap;
    p.args = args;
    p.group_tokens = GROUP_ROWS / args.shape.heads;
    p.blocks = args.shape.tokens / (GROUPS * p.group_tokens);
    p.copy_rows = copy_rows(args.page_size, args.shape.keys);
    p.copies = args.shape.keys / p.copy_rows;
    p.page_shift = args.page_size ? __builtin_ctz(args.page_size) : 0;
    p.inverse_heads = (int)ceil_div(1 << 16, args.shape.heads);
    p.cap_factor = cap ? attention.sm_scale / cap : 0;
    p.scale = (cap ? cap : attention.sm_scale) * LOG2_E;
    TRY(map_rows(&p.q, p, args.tensors.q, attention.head_dim));
    TRY(map_rows(&p.o, p, args.tensors.o, attention.head_dim_v));
    TRY(map_pool(&p.k, p, args.tensors.k, attention.head_dim));
    return map_pool(&p.v, p, args.tensors.v, attention.head_dim_v);
}

static entry choose_entry(const attnd_attention_t &attention, bool profile) {
    if (attention.dtype == ATTND_FP16)
        return (profile ? entry_for<half, true> : entry_for<half, false>)(attention.head_dim);
    return (profile ? entry_for<bfloat16, true> : entry_for<bfloat16, false>)(attention.head_dim);
}

static attnd_status_t launch_tiles(const attnd_plan_t *plan, const tile_plan_t *,
                                   const tile_args_t *args, const attnd_launch_t *launch) {
    params p;
    TRY(fill_params(p, *args));
    p.profile = {launch->profile, launch->profile_bytes};
    entry chosen = choose_entry(args->attention, launch->profile);
    int64_t workers =
        min64(max64(plan->device->num_units / p.blocks, 1), args->end_tile - args->first_tile);
    launch_shape shape = {dim3(workers * p.blocks), THREADS, chosen.shared_bytes, p.blocks};
    return cuda_launch(chosen.kernel, shape, launch->stream, p);
}

} // namespace prefill

const tile_kernel_t tiles_sm90 = {
    .name = "sm90_prefill",
    .family = FAMILY_SM90,
    .covers = prefill::covers,
    .shape = prefill::choose_shape,
    .rows_per_unit = prefill::GROUPS * GROUP_ROWS,
    .flop_per_us = 5.3e6,
    .launch = prefill::launch_tiles,
};
