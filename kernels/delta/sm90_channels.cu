/* The chunked gated delta rule on Hopper, with one decay a channel. */
#include "kernels/delta/in_turn.cuh"
#include "kernels/delta/sm90_products.cuh"

attnd_status_t delta_launch_sm90_channels(const attnd_device_t *device,
                                          const delta_params_t *params, const delta_pass_t *pass,
                                          const attnd_launch_t *launch) {
    return launch_in_turn<group_products, true>(device, *params, *pass, launch->stream);
}
