/* The four warps that move data for sm90_prefill.cuh. */
#pragma once

#include "kernels/attention/sm90_prefill.cuh"
#include "kernels/ptx/math.cuh"

#ifndef Q_POLICY
#define Q_POLICY L2_EVICT_FIRST
#endif
#ifndef O_POLICY
#define O_POLICY L2_EVICT_FIRST
#endif
namespace prefill {

__device__ __forceinline__ int clamp_rows(int rows, int most) {
    return min(max(rows, 0), most);
}

/* ---- K and V ---- */

/* One warp's side of the ring of K or of V. */
template <int Keys, int Dim, int Stages>
struct key_loader {
    using stage_t = panels<Keys, Dim>;

    const params &p;
    const CUtensorMap &map;
    const attnd_pool_t &pool;
    stage_t *stages;
    ring_barriers<Stages> &ring;
    ring_cursor<Stages> at;

    template <typename Trace>
    __device__ __forceinline__ void load(const tile_t &tile, int step, Trace &trace) {
        const attnd_attention_t &attention = p.args.attention;
        int head = (uint32_t)tile.head / (uint32_t)(attention.num_q_heads / attention.num_kv_heads);
        if (p.copy_rows >= MIN_TMA_ROWS)
            copy(tile, step * Keys, head, trace);
        else
            gather(tile, step * Keys, head, trace);
        trace.end(EVENT_ISSUE_LOAD_KV);
        at.advance();
    }

  private:
    __device__ __forceinline__ int page_of(const tile_t &tile, int key) const {
        return p.args.tensors.kv_indices[(int64_t)tile.kv_start + (key >> p.page_shift)];
    }

    template <typename Trace>
    __device__ __forceinline__ void await_stage(Trace &trace) {
        trace.begin(EVENT_WAIT_EMPTY);
        mbarrier_wait(&ring.empty[at.stage], at.parity ^ 1);
        trace.end(EVENT_WAIT_EMPTY);
        trace.begin(EVENT_ISSUE_LOAD_KV);
    }

    /* Each lane copies one page's rows. Dense KV takes one lane. */
    template <typename Trace>
    __device__ __forceinline__ void copy(const tile_t &tile, int first_key, int head,
                                         Trace &trace) {
        int lane = lane_id(), row = lane * p.copy_rows, key = first_key + row;
        int count = row < Keys ? clamp_rows(tile.kv_len - key, p.copy_rows) : 0;
        int first = p.args.page_size ? key & (p.args.page_size - 1) : tile.kv_start + key;
        int page = p.args.page_size && count ? page_of(tile, key) : 0;
        clipped_rows rows(page * pool.page_stride + first * pool.token_stride +
                              head * pool.head_stride,
                          count, p.copy_rows, pool.token_stride);
        await_stage(trace);

        mbarrier_t *full = &ring.full[at.stage];
        if (lane == 0) {
            mbarrier_arrive_expect(full, sizeof(stage_t));
            if (p.blocks == 2)
                mbarrier_arrive_expect_remote(full, sizeof(stage_t), cluster_rank() ^ 1);
        }
        if (row < Keys) {
#pragma unroll
            for (int i = 0; i < stage_t::COUNT; i++) {
                char *to = stages[at.stage].panel[i] + row * PANEL_ROW_BYTES;
                const int from[] = {i * PANEL_COLUMNS, rows.row, rows.low, rows.high};
                if (p.blocks == 2)
                    tma_load_multicast(to, &map, from, full, 0b11);
                else
                    tma_load(to, &map, from, full);
            }
        }
        __syncwarp();
    }

    /* Eight lanes copy each row, four rows at a time. */
    template <typename Trace>
    __device__ __forceinline__ void gather(const tile_t &tile, int first_key, int head,
                                           Trace &trace) {
        constexpr int ROUNDS = (Keys + 31) / 32;
        int lane = lane_id(), own_row = lane / 8, chunk = lane % 8, pages[ROUNDS];
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            int key = first_key + 32 * i + lane;
            pages[i] = key < tile.kv_len ? page_of(tile, key) : -1;
        }
        const uint16_t *base = (const uint16_t *)pool.data + head * pool.head_stride +
                               (own_row & (p.args.page_size - 1)) * pool.token_stride + 8 * chunk;
        int columns = p.args.attention.head_dim - 8 * chunk;
        await_stage(trace);

        uint32_t stage = shared_address(&stages[at.stage]);
        uint32_t to[] = {stage + swizzle_128b(own_row, chunk, Keys),
                         stage + swizzle_128b(own_row + 4, chunk, Keys)};
#pragma unroll
        for (int row = 0; row < Keys; row += 4) {
            int page = __shfl_sync(ALL_LANES, pages[row / 32], row % 32 + own_row);
            const uint16_t *from = base + page * pool.page_stride;
#pragma unroll
            for (int i = 0; i < stage_t::COUNT; i++)
                cp_async_16(to[row / 4 % 2] + row / 8 * 1024 + i * stage_t::PANEL_BYTES,
                            from + i * PANEL_COLUMNS, page >= 0 && i * PANEL_COLUMNS < columns);
        }
        mbarrier_arrive_after_cp_async(&ring.full[at.stage]);
    }
};

/* Tells this block, and its partner, of their tile number `n`. One thread. */
template <typename C>
__device__ __forceinline__ void publish_tile(const params &p, shared_storage<C> &shared, uint32_t n,
                                             const tile_t &tile) {
    tile_t *slot = &shared.tiles[n % TILE_SLOTS];
    mbarrier_t *full = &shared.tile_full[n % TILE_SLOTS];
    *slot = tile;
    mbarrier_arrive(full);
    if (p.blocks == 2) {
        mbarrier_arrive_expect_remote(full, sizeof tile, 1);
#pragma unroll
        for (int i = 0; i < (int)(sizeof tile / sizeof(uint4)); i++)
            store_remote_16((uint4 *)slot + i, ((const uint4 *)slot)[i], full, 1);
    }
}

/* Each worker starts on the tile of its own number, and takes a ticket for the next as late as it
 * can. Every tile leads to one ticket, so the last of them wraps the counter back to 0. */
template <typename C, typename Trace>
__device__ __forceinline__ void claim_tiles_and_load_k(const params &p, shared_storage<C> &shared,
                                                       Trace &trace) {
    key_loader<C::KEYS, C::DIM, C::K_STAGES> loader{p,        p.k,           p.args.tensors.k,
                                                    shared.k, shared.k_ring, {}};
    const tile_args_t &args = p.args;
    uint32_t count = min(args.end_tile, args.table->num_tiles) - args.first_tile;
    uint32_t ticket = blockIdx.x / p.blocks;
    int32_t cursor = 0;
    for (uint32_t n = 0;; n++) {
        if (lane_id() == 0)
            publish_tile(p, shared, n,
                         ticket < count ? tile_find(&args.attention, &args.shape, args.table,
                                                    args.first_tile + ticket, &cursor)
                                        : tile_t{});
        __syncwarp();
        const tile_t &tile = shared.tiles[n % TILE_SLOTS];
        if (tile.num_steps == 0)
            return;
        for (int i = tile.num_steps - 1; i >= 0; i--) {
            if (i == 0 && lane_id() == 0)
                ticket = atomicInc(&args.table->tickets, count - 1);
            loader.load(tile, tile.first_step + i, trace);
        }
        ticket += gridDim.x / p.blocks;
    }
}

template <typename C>
__device__ __forceinline__ void load_v(const params &p, shared_storage<C> &shared) {
    key_loader<C::KEYS, C::DIM_V, C::V_STAGES> loader{p,        p.v,           p.args.tensors.v,
                                                      shared.v, shared.v_ring, {}};
    recorder<false> untraced(p.profile);
    for (uint32_t n = 0;; n++) {
        const tile_t &tile = shared.await_tile(n);
        if (tile.num_steps == 0)
            return;
        for (int i = tile.num_steps - 1; i >= 0; i--)
            loader.load(tile, tile.first_step + i, untraced);
    }
}

/* ---- Q and O ---- */

/* One thread's side of a group's buffer. */
template <typename C>
struct row_mover {
    const params &p;
    shared_storage<C> &shared;
    int group;

    __device__ __forceinline__ void load_q(const tile_t &tile) {
        mbarrier_t *full = &shared.rows_full[group];
        mbarrier_arrive_expect(full, p.group_tokens * p.args.shape.heads * C::DIM * 2);
        clipped_rows rows = rows_of(tile, p.args.tensors.q);
#pragma unroll
        for (int i = 0; i < C::DIM / PANEL_COLUMNS; i++)
            tma_load(shared.rows[group].panel[i], &p.q,
                     {i * PANEL_COLUMNS, tile.head, rows.row, rows.low, rows.high}, full, Q_POLICY);
    }

    __device__ __forceinline__ void store_o(const tile_t &tile) {
        clipped_rows rows = rows_of(tile, p.args.tensors.o);
#pragma unroll
        for (int i = 0; i < C::DIM_V / PANEL_COLUMNS; i++)
            tma_store(&p.o, {i * PANEL_COLUMNS, tile.head, rows.row, rows.low, rows.high},
                      shared.rows[group].panel[i], O_POLICY);
        tma_store_commit();
        tma_store_wait_read();
    }

  private:
    /* The group's share of a tile. */
    __device__ __forceinline__ clipped_rows rows_of(const tile_t &tile,
                                                    const attnd_rows_t &tensor) const {
        int first = min((int)(cluster_rank() * GROUPS + group) * p.group_tokens, tile.num_tokens);
        int count = min(tile.num_tokens - first, p.group_tokens);
        return {(tile.q_start + first) * tensor.token_stride, count, p.group_tokens,
                tensor.token_stride};
    }
};

/* With Q in registers, the group swaps tile n's Q for tile n - 1's O, so O leaves a tile later. */
template <typename C>
__device__ __forceinline__ void load_q_and_store_o(const params &p, shared_storage<C> &shared,
                                                   int group) {
    constexpr uint32_t LAG = C::Q_IN_REGISTERS ? 1 : 0;
    row_mover<C> mover{p, shared, group};
    for (uint32_t n = 0;; n++) {
        const tile_t &tile = shared.await_tile(n);
        bool more = tile.num_steps > 0;
        if (more)
            mover.load_q(tile);
        else if (LAG && n > 0)
            mbarrier_arrive(&shared.rows_full[group]);
        else
            return;
        mbarrier_wait(&shared.rows_done[group], n % 2);
        if (n + 1 > LAG)
            mover.store_o(shared.tiles[(n - LAG) % TILE_SLOTS]);
        if (!more)
            return;
    }
}

} // namespace prefill
