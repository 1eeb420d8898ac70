/* Written by `python -m bench.gemm_costs` from bench/results/gemm_tilings.txt. */
#include "kernels/gemm/cost.h"

const gemm_costs_t gemm_fitted_costs = {
    .launch_us = 6.4,
    .second_group_us = 0.282,
    .second_block_us = 0.426,
    .subtile_us = 0.0307,
    .throttling = 0.312,
    .promote_us = 0.0884,
    .load_row_us = 0.000793,
    .latency_us = 1.22,
    .multicast_factor = 0.997,
    .tile_us = 0.317,
    .imbalance = 0.599,
    .store_subtile_us = 0.206,
    .third_store_us = 0.396,
    .token_split_us = 0.38,
    .split_us = 3.72,
    .split_subtile_us = 0.0735,
    .tail_us = 1.99,
    .tail_subtile_us = 0.0485,
    .dram_factor = 1.18,
    .idling = 0.0687,
};
