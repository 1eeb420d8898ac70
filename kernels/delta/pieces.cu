/* The two small kernels round the chunked passes: the planner for lengths on the device, and the
 * chains that carry a state across pieces. See schedule.h. */
#include "kernels/delta/sequence.cuh"
#include "kernels/tile/mma.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) delta_plan(const __grid_constant__ delta_schedule_t s) {
    __shared__ delta_planner_t planner;
    if (threadIdx.x == 0)
        planner = {};
    follow_previous_kernel();
    FOR_EACH_THREAD (i, s.capacity.first_pass)
        s.passes[0][i].span.end = 0;
    FOR_EACH_THREAD (i, s.capacity.second_pass)
        s.passes[1][i].span.end = 0;
    FOR_EACH_THREAD (i, s.capacity.chains)
        s.chains[i].steps = 0;
    __syncthreads();
    delta_list_pieces(&s, &planner);
}

/* A block takes COLUMNS columns of one head through B = M S + B, and a warp 16 rows of them. Each
 * factor is a sum of two BF16 numbers, which keeps 16 bits. */
constexpr int COLUMNS = 32, STEPS = DELTA_TILE / 16;
static_assert(THREADS / 32 * WARP_ROWS == DELTA_TILE);

__device__ __forceinline__ void split_pair(float2 x, uint32_t &high, uint32_t &low) {
    high = pack_pair<bfloat16>(x.x, x.y);
    float2 kept = unpack_pair<bfloat16>(high);
    low = pack_pair<bfloat16>(x.x - kept.x, x.y - kept.y);
}

/* Where pair i of a fragment lies, from the lane's first. */
__device__ __forceinline__ int pair_offset(int i, int stride) {
    return 8 * fragment_row(2 * i) * stride + fragment_column(2 * i);
}

template <int PAIRS>
__device__ __forceinline__ void load_pairs(float2 (&pairs)[PAIRS], const float *from, int stride) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++)
        pairs[i] = *(const float2 *)(from + pair_offset(i, stride));
}

__global__ void __launch_bounds__(THREADS)
    delta_chain(const __grid_constant__ delta_params_t p, const delta_chain_t *chains) {
    __shared__ panel_tile<DELTA_TILE, COLUMNS> high, low;
    follow_previous_kernel();
    delta_chain_t chain = chains[blockIdx.z];
    if (chain.steps == 0)
        return;
    int stride = p.padded_dv, row = warp_index() * WARP_ROWS, column = blockIdx.x * COLUMNS;
    int64_t next = (int64_t)p.num_v_heads * DELTA_TILE * stride;
    float *at = p.piece_states + chain.first * next +
                (blockIdx.y * DELTA_TILE + row + lane_index() / 4) * stride + lane_index() % 4 * 2;
    float2 state[COLUMNS / 4], b[COLUMNS / 4], m[4 * STEPS];
    load_pairs(state, at + column, stride);
    load_pairs(m, at + next, stride);
    load_pairs(b, at + 2 * next + column, stride);
    for (int left = chain.steps; left > 0; left--) {
        uint32_t s_high[COLUMNS / 4], s_low[COLUMNS / 4], m_high[4 * STEPS], m_low[4 * STEPS];
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++) {
            split_pair(state[i], s_high[i], s_low[i]);
            state[i] = b[i];
        }
        high.write(s_high, row + lane_index() % 16);
        low.write(s_low, row + lane_index() % 16);
#pragma unroll
        for (int i = 0; i < 4 * STEPS; i++)
            split_pair(m[i], m_high[i], m_low[i]);
        at += 2 * next;
        if (left > 1) {
            load_pairs(m, at + next, stride);
            load_pairs(b, at + 2 * next + column, stride);
        }
        __syncthreads();
        auto &sums = (float(&)[COLUMNS / 2]) state;
        add_weighted_rows<bfloat16>(sums, m_low, high.view());
        add_weighted_rows<bfloat16>(sums, m_high, low.view());
        add_weighted_rows<bfloat16>(sums, m_high, high.view());
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++)
            *(float2 *)(at + column + pair_offset(i, stride)) = state[i];
        __syncthreads();
    }
}

} // namespace

attnd_status_t delta_launch_planner(const attnd_device_t *device, const delta_schedule_t *schedule,
                                    void *stream) {
    launch_shape shape = {1, THREADS};
    shape.dependent = device->compute_capability >= 90;
    return cuda_launch(delta_plan, shape, stream, *schedule);
}

attnd_status_t delta_launch_chains(const attnd_device_t *device, const delta_params_t *params,
                                   const delta_chain_t *chains, int32_t count, void *stream) {
    launch_shape shape = {dim3(ceil_div(params->dv, COLUMNS), params->num_v_heads, count), THREADS};
    shape.dependent = device->compute_capability >= 90;
    return cuda_launch(delta_chain, shape, stream, *params, chains);
}
