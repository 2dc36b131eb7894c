// Copies A, with its UE8M0 scale for each 32, to the workspace, with an FP32 scale for each 128. The grid covers K
// along x, and strides over rows along y and over matrices along z.
// Constants: UNALIGNED_ROWS, if K is no multiple of 16. A's rows then start anywhere, and the copy's are padded.
#include "gemm/chunks.cuh"
#include "gemm/merge_scales.cuh"
#include "gemm/params.h"

static_assert(PARAM_BYTES == sizeof(MergeScalesParams));

__forceinline__ int merged_k(const MergeScalesParams &p) {
    return UNALIGNED_ROWS ? ceil_div(p.k, CHUNK_BYTES) * CHUNK_BYTES : p.k;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ MergeScalesParams p) {
    const int k = (blockIdx.x * THREADS + threadIdx.x) * 16, block = k / 128;
    const i64 k_blocks = ceil_div(p.k, 128);
    wait_for_earlier_kernels();
    let_next_kernel_start();
    for (int batch = blockIdx.z; batch < p.batches; batch += gridDim.z) {
        const int rows = p.counts ? min(p.counts[batch], p.m) : p.m;
        for (int row = blockIdx.y; row < rows; row += gridDim.y) {
            uint4 values = {};
            int exponent = 0;
            if (k < p.k) {
                const char *from = p.a + batch * p.a_batch_stride + row * p.a_row_stride + k;
                if constexpr (UNALIGNED_ROWS)
                    values = load_chunk<1>(from - k, k, p.k);
                else
                    values = *(const uint4 *)from;
                exponent = p.exponents[batch * p.batch_stride + row * p.row_stride + block * p.block_stride +
                                       k / 32 % 4 * p.group_stride];
            }
            const float scale = merge_scales(values, exponent);
            if (k < p.k)
                *(uint4 *)(p.merged + (i64{batch} * p.m + row) * merged_k(p) + k) = values;
            if (k < p.k && k % 128 == 0)
                p.scales[(batch * k_blocks + block) * p.scale_rows + row] = scale;
        }
    }
}
