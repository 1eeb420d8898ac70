/* The two warps that load Q and store O for sm90_prefill.cuh. They are idle for most of a tile, so
 * the first also claims the tiles: in the warp that loads K, that would stall the groups. */
#pragma once

#include "kernels/attention/sm90_prefill.cuh"

namespace prefill {

/* ---- Tiles ---- */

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

/* Q's buffer is free only a step or so before Q is needed, which is too late to go to memory. Whole
 * warp. */
template <typename C>
__device__ __forceinline__ void prefetch_q(const params &p, const tile_t &tile) {
    int64_t stride = p.args.tensors.q.token_stride;
#pragma unroll 1
    for (int first = 0; first < tile.num_tokens; first += p.group_tokens) {
        clipped_rows rows((tile.q_start + first) * stride,
                          min(tile.num_tokens - first, p.group_tokens), p.group_tokens, stride);
        if (elect_one()) {
#pragma unroll 1
            for (int column = 0; column < C::DIM; column += PANEL_COLUMNS)
                tma_prefetch(&p.q, {column, tile.head, rows.row, rows.low, rows.high},
                             L2_EVICT_FIRST);
        }
    }
}

/* The claiming warp's side of the ring of tiles. The whole warp calls. */
template <typename C>
struct tile_claims {
    static constexpr int POLL_NS = 64;

    const params &p;
    shared_storage<C> &shared;
    bool more;       /* this is the claiming warp, and the last tile is not yet known */
    uint32_t n = 0;  /* the next tile to claim */
    int segment = 0; /* of the one before */

    /* Waits for a barrier, and meanwhile claims the tiles that the loading of K asks for. */
    __device__ __forceinline__ void wait(mbarrier_t *barrier, uint32_t parity) {
        while (more) {
            if (uniform(mbarrier_test(barrier, parity)))
                return;
            if (n == 0 || uniform(mbarrier_test(&shared.tile_wanted, (n - 1) % 2)))
                claim();
            else
                __nanosleep(POLL_NS);
        }
        mbarrier_wait(barrier, parity);
    }

  private:
    /* Each worker starts on the tile of its own number, and takes a ticket for each later one.
     * Every tile leads to one ticket, so the last of them wraps the counter back to 0. */
    __device__ __forceinline__ void claim() {
        uint32_t count = tile_range(p.args, PREFILL_KERNEL).count;
        uint32_t workers = gridDim.x >> (p.blocks - 1);
        uint32_t index = n == 0 ? blockIdx.x >> (p.blocks - 1) : workers;
        if (n > 0 && count > workers && lane_id() == 0)
            index += atomicInc(&p.args.table.counts->tickets[PREFILL_KERNEL], count - 1);
        index = uniform(index);
        more = index < count;
        tile_t tile =
            more ? find_tile<C::KEYS>(p.args, p.args.first_tile + index, segment) : tile_t{};
        if (lane_id() == 0)
            publish_tile(p, shared, n, tile);
        __syncwarp();
        /* A long run of short tiles is bound by memory, which the prefetch would slow. */
        if (n > 0 && !tile.is_prefix && (count <= 16 * workers || tile.num_steps > 4))
            prefetch_q<C>(p, tile);
        n++;
    }
};

/* ---- Q and O ---- */

/* One warp's side of a group's buffer. */
template <typename C>
struct row_buffer {
    const params &p;
    shared_storage<C> &shared;
    int group;

    __device__ __forceinline__ void load_q(const tile_t &tile) {
        if (uniform(tile.is_prefix))
            return gather_q(tile);
        mbarrier_t *full = &shared.rows_full[group];
        clipped_rows rows = rows_of(tile, p.args.tensors.q);
        if (elect_one()) {
            mbarrier_arrive_expect(full, p.group_tokens * token_bytes());
#pragma unroll
            for (int i = 0; i < C::DIM / PANEL_COLUMNS; i++)
                tma_load(shared.rows[group].panels[i], &p.q,
                         {i * PANEL_COLUMNS, tile.head, rows.row, rows.low, rows.high}, full,
                         L2_EVICT_FIRST);
        }
    }

    __device__ __forceinline__ void store_o(const tile_t &tile) {
        clipped_rows rows = rows_of(tile, p.args.tensors.o);
        if (uniform(tile.slot) == NO_SLOT && elect_one()) {
#pragma unroll
            for (int i = 0; i < C::DIM_V / PANEL_COLUMNS; i++)
                tma_store(
                    &p.o,
                    {tile.column + i * PANEL_COLUMNS, tile.head, rows.row, rows.low, rows.high},
                    shared.rows[group].panels[i], L2_EVICT_FIRST);
            tma_store_commit();
            tma_store_wait_read();
        }
        __syncwarp();
    }

  private:
    __device__ __forceinline__ int token_bytes() const {
        return p.args.shape.heads * C::DIM * 2;
    }

    /* The group's share of a tile. */
    __device__ __forceinline__ int first_token(const tile_t &tile) const {
        return min((int)(cluster_rank() * GROUPS + group) * p.group_tokens, tile.num_tokens);
    }

    __device__ __forceinline__ int num_tokens(const tile_t &tile) const {
        return min(tile.num_tokens - first_token(tile), p.group_tokens);
    }

    __device__ __forceinline__ clipped_rows rows_of(const tile_t &tile,
                                                    const attnd_rows_t &tensor) const {
        return {(tile.q_start + first_token(tile)) * tensor.token_stride, num_tokens(tile),
                p.group_tokens, tensor.token_stride};
    }

    /* Each lane copies a token. The swizzle follows the address, so a box may start at any row. */
    __device__ __forceinline__ void gather_q(const tile_t &tile) {
        mbarrier_t *full = &shared.rows_full[group];
        if (elect_one())
            mbarrier_arrive_expect(full, num_tokens(tile) * token_bytes());
        __syncwarp();
        const int32_t *tokens = p.args.table.prefix_tokens + tile.q_start + first_token(tile);
#pragma unroll 1
        for (int token = lane_id(); token < num_tokens(tile); token += 32) {
            int from = tokens[token], offset = token * p.args.shape.heads * 2 * PANEL_COLUMNS;
#pragma unroll 1
            for (int i = 0; i < C::DIM / PANEL_COLUMNS; i++)
                tma_load(shared.rows[group].panels[i] + offset, &p.q_token,
                         {i * PANEL_COLUMNS, tile.head, from}, full);
        }
        __syncwarp();
    }
};

/* With Q in registers, the group swaps tile n's Q for tile n - 1's O, so O leaves a tile later. */
template <typename C>
__device__ __forceinline__ void load_q_and_store_o(const params &p, shared_storage<C> &shared,
                                                   int group) {
    constexpr uint32_t LAG = C::Q_IN_REGISTERS ? 1 : 0;
    row_buffer<C> buffer{p, shared, group};
    tile_claims<C> claims{p, shared, group == 0 && cluster_rank() == 0};
    bool more = true;
    /* One loop over both of a tile's waits, so that the code which claims tiles stands once. */
#pragma unroll 1
    for (uint32_t turn = 0;; turn++) {
        uint32_t n = turn / 2;
        bool loads = turn % 2 == 0;
        claims.wait(loads ? &shared.tile_full[n % TILE_SLOTS] : &shared.rows_done[group],
                    (loads ? n / TILE_SLOTS : n) % 2);
        if (loads) {
            const tile_t &tile = shared.tiles[n % TILE_SLOTS];
            more = uniform(tile.num_steps) > 0;
            if (more && n == 0)
                await_tensors(p.args);
            if (more)
                buffer.load_q(tile);
            else if (LAG && n > 0)
                warp_arrive(&shared.rows_full[group]);
            else
                return;
        } else {
            if (n + 1 > LAG)
                buffer.store_o(shared.tiles[(n - LAG) % TILE_SLOTS]);
            if (!more)
                return;
        }
    }
}

} // namespace prefill
