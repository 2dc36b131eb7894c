// Copies A to the workspace, where its rows start at multiples of 16 bytes, as TMA needs. The grid strides over a
// matrix's chunks along x, and over matrices along z.
// Constants: ELEMENT_BYTES, 1 or 2.
#include "gemm/chunks.cuh"
#include "gemm/params.h"

static_assert(PARAM_BYTES == sizeof(CopyRowsParams));

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ CopyRowsParams p) {
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
    const int first_row = thread / p.chunks, first_chunk = thread % p.chunks;
    const int row_step = threads / p.chunks, chunk_step = threads % p.chunks;
    // The GEMM fetches its weights meanwhile, as it would with no copy before it.
    let_next_kernel_start();
    wait_for_earlier_kernels();
    for (int batch = blockIdx.z; batch < p.batches; batch += gridDim.z) {
        const int rows = p.counts ? min(p.counts[batch], p.m) : p.m;
        for (int row = first_row, chunk = first_chunk; row < rows;) {
            ((uint4 *)(p.copy + (i64{batch} * p.m + row) * p.copy_row_stride))[chunk] = load_chunk<ELEMENT_BYTES>(
                p.a + batch * p.a_batch_stride + row * p.a_row_stride, chunk * (CHUNK_BYTES / ELEMENT_BYTES), p.k);
            row += row_step, chunk += chunk_step;
            if (chunk >= p.chunks)
                row++, chunk -= p.chunks;
        }
    }
}
