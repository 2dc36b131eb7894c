// Adds up the pre-norm GEMM's partial sums, in order, into the caller's first split. Any others get zeros.
#include "indexer/params.h"
#include "ptx/basics.cuh"

static_assert(sizeof(PrenormSumParams) == PARAM_BYTES);

// Column n stands for the row's sum of squares.
__forceinline__ void write_output(const PrenormOutput &to, int n, int split, int row, int column, float value) {
    if (column < n)
        to.d[split * to.d_split_stride + row * to.d_row_stride + column] = value;
    else
        to.square_sums[split * to.sums_split_stride + row * to.sums_row_stride] = value;
}

extern "C" __global__ void __launch_bounds__(PRENORM_SUM_THREADS)
    KERNEL_NAME(const __grid_constant__ PrenormSumParams p) {
    const i64 elements = i64{p.m} * (p.n + 1);
    const int rows = PRENORM_SUM_THREADS / (p.n + 1), row_in_block = threadIdx.x / (p.n + 1);
    const int column = threadIdx.x - row_in_block * (p.n + 1);
    wait_for_earlier_kernels();
    let_next_kernel_start();
    for (int row = blockIdx.x * rows + row_in_block; row < p.m && row_in_block < rows; row += gridDim.x * rows) {
        const float *const partials = p.partials + i64{row} * (p.n + 1) + column;
        float values[PRENORM_MAX_PARTIALS], total = 0;
#pragma unroll
        for (int i = 0; i < PRENORM_MAX_PARTIALS; i++)
            values[i] = i < p.count ? partials[i * elements] : 0;
#pragma unroll
        for (int i = 0; i < PRENORM_MAX_PARTIALS; i++)
            total += values[i];
        for (int split = 0; split < p.splits; split++)
            write_output(p.output, p.n, split, row, column, split == 0 ? total : 0);
    }
}
