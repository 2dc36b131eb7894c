// Quantizes 128x1 or 128x128 blocks to E4M3. A CTA holds one 128x128 tile in registers, and blockIdx.y is the group.
// Constants: INPUT_TYPE, SCALE_TYPE, POWER_OF_TWO, BLOCK_VALUES (a block's width).
#include "token/scale.cuh"

static_assert(sizeof(quantize_params) == PARAM_BYTES);

constexpr int VALUES = 8;
constexpr int ROW_THREADS = TILE_SIDE / VALUES;
constexpr int ROW_STEP = TILE_THREADS / ROW_THREADS;
constexpr int THREAD_ROWS = TILE_SIDE / ROW_STEP;
constexpr int WARPS = TILE_THREADS / 32;
using Input = InputRun<INPUT_TYPE, VALUES>;

// The largest magnitude in the block of one of this thread's columns, over the warp's rows.
inline float warp_amax(const Input (&runs)[THREAD_ROWS], int i) {
    float amax = AMAX_FLOOR;
#pragma unroll
    for (const Input &run : runs)
        amax = fmaxf(amax, fabsf(run[i]));
    static_assert(ROW_THREADS == 16);
    return BLOCK_VALUES == 1 ? fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, 16)) : max_over_lanes<32>(amax);
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS) KERNEL_NAME(const __grid_constant__ quantize_params p) {
    __shared__ alignas(16) float warp_amaxes[WARPS][TILE_SIDE], inverses[TILE_SIDE];
    const u32 row_tiles = (p.columns + TILE_SIDE - 1) / TILE_SIDE;
    const u32 tile_y = blockIdx.x / row_tiles, tile_x = blockIdx.x % row_tiles;
    const u32 first_row = tile_y * TILE_SIDE + threadIdx.x / ROW_THREADS;
    const u32 tile_column = threadIdx.x % ROW_THREADS * VALUES, column = tile_x * TILE_SIDE + tile_column;
    const auto available = [&](u32 row) { return row < p.rows ? static_cast<int>(p.columns - column) : 0; };
    const char *const input = p.input + blockIdx.y * p.input_strides[0] + static_cast<u64>(column) * Input::VALUE_BYTES;
    char *const output = p.output + blockIdx.y * p.output_strides[0] + column;
    begin_kernel();

    Input runs[THREAD_ROWS];
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++) {
        const u32 row = first_row + r * ROW_STEP;
        runs[r].load(input + row * p.input_strides[1], available(row));
    }
    float amax[VALUES], overall = AMAX_FLOOR;
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
        amax[i] = warp_amax(runs, i);
        overall = fmaxf(overall, amax[i]);
    }
    if (threadIdx.x % 32 < ROW_THREADS) {
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            warp_amaxes[threadIdx.x / 32][tile_column + i] = BLOCK_VALUES == 1 ? amax[i] : overall;
    }
    __syncthreads();

    if (threadIdx.x < TILE_SIDE) {
        float block_amax = AMAX_FLOOR;
#pragma unroll
        for (const auto &of_warp : warp_amaxes)
            block_amax = fmaxf(block_amax, of_warp[threadIdx.x]);
        const BlockScale<TYPE_E4M3, POWER_OF_TWO> scale(block_amax);
        inverses[threadIdx.x] = scale.inverse;
        const u32 own_column = tile_x * TILE_SIDE + threadIdx.x;
        if (own_column < p.columns && own_column % BLOCK_VALUES == 0)
            store_scale<SCALE_TYPE>(p.scales, blockIdx.y, tile_y, own_column / BLOCK_VALUES, p.row_blocks, scale);
    }
    __syncthreads();

#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++) {
        const u32 row = first_row + r * ROW_STEP;
        float values[VALUES];
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            values[i] = runs[r][i] * inverses[tile_column + i];
        OutputRun<TYPE_E4M3, VALUES>(values).store(output + row * p.output_strides[1], available(row));
    }
}
