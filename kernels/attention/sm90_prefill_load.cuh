/* The four warps that load and store for sm90_prefill.cuh. */
#pragma once

#include "kernels/attention/sm90_prefill.cuh"

namespace prefill {

/* ---- K and V ---- */

/* One warp's side of the ring of K or of V. */
template <int Keys, int Dim, int Stages, typename Trace>
struct key_ring {
    static constexpr int KEYS = Keys;

    const params &p;
    const CUtensorMap &map;
    const attnd_pool_t &pool;
    panel_tile<Keys, Dim> *stages;
    barrier_ring<Stages> &barriers;
    Trace &trace;
    ring_cursor<Stages> at = {};

    __device__ __forceinline__ int page_of(const tile_t &tile, int key) const {
        return p.args.tensors.kv_indices[(int64_t)tile.kv_start + (key >> p.page_shift)];
    }

    __device__ __forceinline__ int64_t head_offset(const tile_t &tile) const {
        const attnd_attention_t &attention = p.args.attention;
        return (uint32_t)tile.head / (uint32_t)(attention.num_q_heads / attention.num_kv_heads) *
               pool.head_stride;
    }

    __device__ __forceinline__ void open_stage() {
        trace.begin(EVENT_WAIT_EMPTY);
        barriers.wait_empty(at);
        trace.end(EVENT_WAIT_EMPTY);
        trace.begin(EVENT_ISSUE_LOAD_KV);
    }

    __device__ __forceinline__ void close_stage() {
        trace.end(EVENT_ISSUE_LOAD_KV);
        at.advance();
    }
};

/* Loads by TMA: one copy for each page and panel. Each lane looks up one page. */
template <typename Ring>
struct key_copier {
    Ring ring;
    int64_t origin = 0; /* of the tile's head, and of its sequence in dense KV */
    int next_page = 0;

    __device__ __forceinline__ void start(const tile_t &tile) {
        origin = ring.head_offset(tile) +
                 (ring.p.args.page_size ? 0 : tile.kv_start * ring.pool.token_stride);
        look_up(tile, tile.first_step + max(tile.num_steps - 1, 0));
    }

    __device__ __forceinline__ void load(const tile_t &tile, int step) {
        const params &p = ring.p;
        int key = own_key(step), count = min(max(tile.kv_len - key, 0), p.copy_rows);
        int64_t first = origin + next_page * ring.pool.page_stride +
                        (key & (p.args.page_size - 1)) * ring.pool.token_stride;
        clipped_rows own(first, count, p.copy_rows, ring.pool.token_stride);
        if (step > tile.first_step)
            look_up(tile, step - 1);

        ring.open_stage();
        if (p.blocks == 2)
            copy<true>(own);
        else
            copy<false>(own);
        ring.close_stage();
    }

  private:
    __device__ __forceinline__ int own_key(int step) const {
        return step * Ring::KEYS + min(lane_id() * ring.p.copy_rows, Ring::KEYS - 1);
    }

    __device__ __forceinline__ void look_up(const tile_t &tile, int step) {
        next_page = ring.p.args.page_size && own_key(step) < tile.kv_len
                        ? ring.page_of(tile, own_key(step))
                        : 0;
    }

    template <bool Multicast>
    __device__ __forceinline__ void copy(const clipped_rows &own) {
        copy_pages<Multicast>(ring.stages[ring.at.stage], &ring.map, own, ring.p.copies,
                              ring.p.copy_rows, ring.barriers.full_at(ring.at));
    }
};

/* Loads small pages by cp.async. */
template <typename Ring>
struct key_gatherer {
    static constexpr int ROUNDS = (Ring::KEYS + 31) / 32;
    Ring ring;
    int64_t origin = 0;          /* of this lane's row in page 0 */
    int next_pages[ROUNDS] = {}; /* of rows lane, lane + 32, ... */

    __device__ __forceinline__ void start(const tile_t &tile) {
        origin = ring.head_offset(tile) +
                 (lane_id() & (ring.p.args.page_size - 1)) * ring.pool.token_stride;
        look_up(tile, tile.first_step + max(tile.num_steps - 1, 0));
    }

    __device__ __forceinline__ void load(const tile_t &tile, int step) {
        int pages[ROUNDS];
#pragma unroll
        for (int i = 0; i < ROUNDS; i++)
            pages[i] = next_pages[i];
        if (step > tile.first_step)
            look_up(tile, step - 1);

        ring.open_stage();
        gather_pages(
            ring.stages[ring.at.stage], ring.pool.data,
            [&](int i) { return 2 * (origin + pages[i] * ring.pool.page_stride); },
            tile.kv_len - step * Ring::KEYS, ring.p.args.attention.head_dim,
            ring.barriers.full_at(ring.at));
        ring.close_stage();
    }

  private:
    __device__ __forceinline__ void look_up(const tile_t &tile, int step) {
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            int key = step * Ring::KEYS + 32 * i + lane_id();
            next_pages[i] = key < tile.kv_len ? ring.page_of(tile, key) : 0;
        }
    }
};

/* Calls `use` with the loader that suits the pages. */
template <typename Ring, typename Use>
__device__ __forceinline__ void with_loader(const Ring &ring, Use use) {
    if (ring.p.copy_rows >= MIN_TMA_ROWS)
        use(key_copier<Ring>{ring});
    else
        use(key_gatherer<Ring>{ring});
}

/* Tells the blocks of the cluster of their tile number `n`. One thread. */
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

/* Each worker starts on the tile of its own number, and takes a ticket for the next when a few
 * steps remain to be loaded: late enough to balance the workers, and early enough for Q to arrive.
 * Every tile leads to one ticket, so the last of them wraps the counter back to 0. */
template <typename C, typename Trace>
__device__ __forceinline__ void claim_tiles_and_load_k(const params &p, shared_storage<C> &shared,
                                                       Trace &trace) {
    constexpr int STEPS_AFTER_TICKET = 3, STEPS_AFTER_PUBLISHING = 1;
    const tile_args_t &args = p.args;
    uint32_t count = min(args.end_tile, args.table->num_tiles) - args.first_tile;
    int32_t cursor = 0;
    auto publish = [&](uint32_t n, uint32_t ticket) {
        if (lane_id() == 0)
            publish_tile(p, shared, n,
                         ticket < count ? tile_find(&args.attention, &args.shape, args.table,
                                                    args.first_tile + ticket, &cursor)
                                        : tile_t{});
        __syncwarp();
    };
    publish(0, blockIdx.x >> (p.blocks - 1));

    key_ring<C::KEYS, C::DIM, C::K_STAGES, Trace> ring{p,        p.k,           args.tensors.k,
                                                       shared.k, shared.k_ring, trace};
    with_loader(ring, [&](auto loader) {
        for (uint32_t n = 0, ticket = 0;; n++) {
            const tile_t &tile = shared.tiles[n % TILE_SLOTS];
            int num_steps = uniform(tile.num_steps);
            loader.start(tile);
            for (int i = max(num_steps - 1, 0); i >= 0; i--) {
                if (i == min(num_steps - 1, STEPS_AFTER_TICKET) && lane_id() == 0)
                    ticket = atomicInc(&args.table->tickets, count - 1);
                __syncwarp();
                /* The groups always wait for one more K, so a step of zeros follows the last tile.
                 */
                if (num_steps > 0 || n > 0)
                    loader.load(tile, tile.first_step + i);
                if (num_steps == 0)
                    return;
                if (i == min(num_steps - 1, STEPS_AFTER_PUBLISHING))
                    publish(n + 1, ticket + (gridDim.x >> (p.blocks - 1)));
            }
        }
    });
}

template <typename C>
__device__ __forceinline__ void load_v(const params &p, shared_storage<C> &shared) {
    recorder<false> untraced(p.profile);
    key_ring<C::KEYS, C::DIM_V, C::V_STAGES, recorder<false>> ring{
        p, p.v, p.args.tensors.v, shared.v, shared.v_ring, untraced};
    with_loader(ring, [&](auto loader) {
        for (uint32_t n = 0;; n++) {
            const tile_t &tile = shared.await_tile(n);
            int num_steps = uniform(tile.num_steps);
            if (num_steps == 0)
                return;
            loader.start(tile);
            for (int i = num_steps - 1; i >= 0; i--)
                loader.load(tile, tile.first_step + i);
        }
    });
}

/* ---- Q and O ---- */

/* One thread's side of a group's buffer. */
template <typename C>
struct row_buffer {
    const params &p;
    shared_storage<C> &shared;
    int group;

    __device__ __forceinline__ void load_q(const tile_t &tile) {
        mbarrier_t *full = &shared.rows_full[group];
        mbarrier_arrive_expect(full, p.group_tokens * p.args.shape.heads * C::DIM * 2);
        clipped_rows rows = rows_of(tile, p.args.tensors.q);
#pragma unroll
        for (int i = 0; i < C::DIM / PANEL_COLUMNS; i++)
            tma_load(shared.rows[group].panels[i], &p.q,
                     {i * PANEL_COLUMNS, tile.head, rows.row, rows.low, rows.high}, full,
                     L2_EVICT_FIRST);
    }

    __device__ __forceinline__ void store_o(const tile_t &tile) {
        clipped_rows rows = rows_of(tile, p.args.tensors.o);
#pragma unroll
        for (int i = 0; i < C::DIM_V / PANEL_COLUMNS; i++)
            tma_store(&p.o, {i * PANEL_COLUMNS, tile.head, rows.row, rows.low, rows.high},
                      shared.rows[group].panels[i], L2_EVICT_FIRST);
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
    row_buffer<C> buffer{p, shared, group};
    for (uint32_t n = 0;; n++) {
        const tile_t &tile = shared.await_tile(n);
        bool more = tile.num_steps > 0;
        if (more)
            buffer.load_q(tile);
        else if (LAG && n > 0)
            mbarrier_arrive(&shared.rows_full[group]);
        else
            return;
        mbarrier_wait(&shared.rows_done[group], n % 2);
        if (n + 1 > LAG)
            buffer.store_o(shared.tiles[(n - LAG) % TILE_SLOTS]);
        if (!more)
            return;
    }
}

} // namespace prefill
