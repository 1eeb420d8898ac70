/* The chunked gated delta rule on mma.sync. */
#include "kernels/delta/in_turn.cuh"

namespace {

template <typename T>
struct warp_products {
    template <typename Work>
    static __device__ __forceinline__ void scores(float (&d)[CHUNK / 2], const head_tile &x,
                                                  const head_tile &k, int warp, Work meanwhile) {
        meanwhile();
        memset(d, 0, sizeof d);
        add_scores<T>((float(&)[1][CHUNK / 2]) d, tokens_of(x), warp * WARP_ROWS, tokens_of(k));
    }

    template <int ROWS, int D, typename Work>
    static __device__ __forceinline__ void abt(float (&d)[CHUNK / 2], const uint32_t (&a)[D / 4],
                                               const panel_tile<ROWS, D> &b, bool accumulate,
                                               Work meanwhile) {
        meanwhile();
        if (!accumulate)
            memset(d, 0, sizeof d);
#pragma unroll
        for (int step = 0; step < D / 16; step++)
            multiply_rows<T>(d, &a[4 * step], tokens_of(b), step);
    }

    template <typename Tile, typename Work>
    static __device__ __forceinline__ void
    add_ab(float (&d)[TILE / 2], const uint32_t (&a)[CHUNK / 4], const Tile &b, Work meanwhile) {
        meanwhile();
        add_weighted_rows<T>(d, a, tokens_of(b));
    }

    static __device__ __forceinline__ void publish() {
    }
};

} // namespace

attnd_status_t delta_launch_portable(const attnd_device_t *device, const delta_params_t *params,
                                     const delta_pass_t *pass, const attnd_launch_t *launch) {
    auto launcher = params->num_decays > 1 ? launch_in_turn<warp_products, true>
                                           : launch_in_turn<warp_products, false>;
    return launcher(device, *params, *pass, launch->stream);
}
