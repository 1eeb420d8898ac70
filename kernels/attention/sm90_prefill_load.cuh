/* The two warps that load K and V for sm90_prefill.cuh. */
#pragma once

#include "kernels/attention/sm90_prefill.cuh"

namespace prefill {

/* One warp's side of the ring of K or of V. */
template <typename C, bool Values, typename Trace>
struct key_ring {
    static constexpr bool VALUES = Values, FP8 = C::FP8;
    static constexpr int KEYS = C::KEYS, STAGES = Values ? C::V_STAGES : C::K_STAGES;
    static constexpr int DIM = Values ? C::DIM_V : C::DIM;
    /* What a step's copies fill. */
    using landing_t = panel_tile<KEYS, C::FP8 ? (DIM + 127) / 128 * 64 : DIM>;

    const params &p;
    shared_storage<C> &shared;
    Trace &trace;
    const l2_policy policy = uniform(p.args.table.counts->evict_first[PREFILL_KERNEL])
                                 ? L2_EVICT_FIRST
                                 : L2_EVICT_NORMAL;
    ring_cursor<STAGES> at = {};

    __device__ __forceinline__ const attnd_pool_t &pool() const {
        return Values ? p.args.tensors.v : p.args.tensors.k;
    }

    __device__ __forceinline__ const CUtensorMap *map() const {
        return Values ? &p.v : &p.k;
    }

    __device__ __forceinline__ int first_column(const tile_t &tile) const {
        return Values && DIM == 256 ? uniform(tile.column) / (C::FP8 ? 2 : 1) : 0;
    }

    __device__ __forceinline__ landing_t &landing() const {
        return *(landing_t *)(Values ? (void *)&shared.v[at.stage] : (void *)&shared.k[at.stage]);
    }

    __device__ __forceinline__ mbarrier_t *landed() const {
        if (C::FP8)
            return Values ? &shared.v_landed[at.stage] : &shared.k_landed[at.stage];
        return Values ? &shared.v_ring.full[at.stage] : &shared.k_ring.full[at.stage];
    }

    __device__ __forceinline__ int page_of(const tile_t &tile, int key) const {
        return p.args.tensors.kv_indices[(int64_t)tile.kv_start + p.pages.quotient(key)];
    }

    __device__ __forceinline__ void open_stage() {
        trace.begin(EVENT_WAIT_EMPTY);
        if constexpr (Values)
            shared.v_ring.wait_empty(at);
        else
            shared.k_ring.wait_empty(at);
        trace.end(EVENT_WAIT_EMPTY);
        trace.begin(EVENT_ISSUE_LOAD_KV);
    }

    __device__ __forceinline__ void close_stage() {
        trace.end(EVENT_ISSUE_LOAD_KV);
        at.advance();
    }
};

/* Loads dense KV by TMA: one copy for each panel. The loading warps share their schedulers with the
 * softmax, which has no time to spare, so every instruction of a step counts here. */
template <typename Ring>
struct dense_copier {
    Ring ring;
    int64_t origin = 0; /* of the tile's head and sequence */
    int key_end = 0, column = 0;

    __device__ __forceinline__ void start(const tile_t &tile) {
        origin = uniform(kv_head_of(ring.p.args, tile)) * ring.pool().head_stride +
                 uniform(tile.kv_start) * ring.pool().token_stride;
        key_end = uniform(tile.key_end);
        column = ring.first_column(tile);
    }

    __device__ __forceinline__ void load(const tile_t &, int step) {
        int64_t stride = ring.pool().token_stride;
        int key = step * Ring::KEYS;
        clipped_rows rows(origin + key * stride, min(key_end - key, Ring::KEYS), Ring::KEYS,
                          stride);
        ring.open_stage();
        if (elect_one()) {
            if (ring.p.blocks == 2)
                copy_first_box<true>(ring.landing(), ring.map(), rows, column, ring.landed(),
                                     ring.policy);
            else
                copy_first_box<false>(ring.landing(), ring.map(), rows, column, ring.landed(),
                                      ring.policy);
        }
        ring.close_stage();
    }
};

/* Loads pages by TMA: one copy for each page and panel. Each lane looks up one page. */
template <typename Ring>
struct page_copier {
    Ring ring;
    int64_t origin = 0;                                /* of the tile's head */
    int next_page = 0, next_token = 0, next_count = 0; /* this lane's copy in the next step */

    __device__ __forceinline__ void start(const tile_t &tile) {
        origin = kv_head_of(ring.p.args, tile) * ring.pool().head_stride;
        look_up(tile, tile.first_step + max(tile.num_steps - 1, 0));
    }

    __device__ __forceinline__ void load(const tile_t &tile, int step) {
        const attnd_pool_t &pool = ring.pool();
        clipped_rows own(origin + next_page * pool.page_stride + next_token * pool.token_stride,
                         next_count, ring.p.copy_rows, pool.token_stride);
        if (step > tile.first_step)
            look_up(tile, step - 1);

        if (ring.p.blocks == 2)
            copy<true>(tile, own);
        else
            copy<false>(tile, own);
        ring.close_stage();
    }

  private:
    /* Rows outside the tile's keys become zeros, and their pages are not followed. */
    __device__ __forceinline__ void look_up(const tile_t &tile, int step) {
        int rows = ring.p.copy_rows;
        int key = step * Ring::KEYS + min(lane_id() * rows, Ring::KEYS - 1);
        next_count = key + rows > tile.key_begin ? min(max(tile.key_end - key, 0), rows) : 0;
        next_token = ring.p.pages.remainder(key);
        next_page = next_count ? ring.page_of(tile, key) : 0;
    }

    template <bool Multicast>
    __device__ __forceinline__ void copy(const tile_t &tile, const clipped_rows &own) {
        copy_pages<Multicast>(ring.landing(), ring.map(), own, ring.p.copies, ring.p.copy_rows,
                              ring.landed(), ring.first_column(tile), ring.policy,
                              [&] { ring.open_stage(); });
    }
};

/* Loads small pages by cp.async. Keys before the tile's first repeat that one, and are masked. */
template <typename Ring>
struct page_gatherer {
    static constexpr int ROUNDS = (Ring::KEYS + 31) / 32;
    Ring ring;
    int64_t origin = 0;          /* of the tile's head and columns */
    int next_pages[ROUNDS] = {}; /* of rows lane, lane + 32, ... */

    __device__ __forceinline__ void start(const tile_t &tile) {
        origin = kv_head_of(ring.p.args, tile) * ring.pool().head_stride + ring.first_column(tile);
        look_up(tile, tile.first_step + max(tile.num_steps - 1, 0));
    }

    __device__ __forceinline__ void load(const tile_t &tile, int step) {
        const params &p = ring.p;
        int pages[ROUNDS];
#pragma unroll
        for (int i = 0; i < ROUNDS; i++)
            pages[i] = next_pages[i];
        if (step > tile.first_step)
            look_up(tile, step - 1);

        int key_begin = tile.key_begin;
        auto offset_of = [&](int i) {
            uint32_t token = p.pages.remainder(max(own_key(step, i), key_begin));
            return 2 *
                   (origin + pages[i] * ring.pool().page_stride + token * ring.pool().token_stride);
        };
        ring.open_stage();
        gather_pages(ring.landing(), ring.pool().data, offset_of, tile.key_end - step * Ring::KEYS,
                     (Ring::VALUES ? p.v_columns : p.k_columns) - ring.first_column(tile),
                     ring.landed());
        ring.close_stage();
    }

  private:
    static __device__ __forceinline__ int own_key(int step, int round) {
        return step * Ring::KEYS + 32 * round + lane_id();
    }

    __device__ __forceinline__ void look_up(const tile_t &tile, int step) {
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            int key = max(own_key(step, i), tile.key_begin);
            next_pages[i] = key < tile.key_end ? ring.page_of(tile, key) : 0;
        }
    }
};

/* The groups always wait for one more K, so a step of zeros follows the last tile. */
template <template <typename> class Loader, bool Values, typename C, typename Trace>
__device__ __forceinline__ void load_tiles(const params &p, shared_storage<C> &shared,
                                           Trace &trace) {
    Loader<key_ring<C, Values, Trace>> loader{{p, shared, trace}};
    for (uint32_t n = 0;; n++) {
        const tile_t &tile = shared.await_tile(n);
        int num_steps = uniform(tile.num_steps);
        if (num_steps == 0 && (Values || n == 0))
            return;
        if (n == 0)
            await_tensors(p.args);
        loader.start(tile);
        for (int i = max(num_steps - 1, 0); i >= 0; i--) {
            if (!Values && i == min(num_steps - 1, CLAIM_STEPS))
                warp_arrive(&shared.tile_wanted);
            loader.load(tile, tile.first_step + i);
        }
        if (num_steps == 0)
            return;
    }
}

template <template <typename> class Loader, typename C, typename Trace>
__device__ __forceinline__ void load_with(const params &p, shared_storage<C> &shared, Trace &trace,
                                          int warp) {
    recorder<false> untraced(p.profile);
    if (warp == 0 && cluster_rank() == 0)
        load_tiles<Loader, false>(p, shared, trace);
    else if (warp == 1 && (int)cluster_rank() == p.blocks - 1)
        load_tiles<Loader, true>(p, shared, untraced);
}

/* Warps 0 and 1, with the loader that suits the pages. Dense KV is never FP8. */
template <typename C, typename Trace>
__device__ __forceinline__ void load_k_and_v(const params &p, shared_storage<C> &shared,
                                             Trace &trace, int warp) {
    if (p.copy_rows < MIN_TMA_ROWS)
        load_with<page_gatherer>(p, shared, trace, warp);
    else if (!C::FP8 && p.args.page_size == 0)
        load_with<dense_copier>(p, shared, trace, warp);
    else
        load_with<page_copier>(p, shared, trace, warp);
}

} // namespace prefill
