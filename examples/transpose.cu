// out = SCALE * transpose(in), one TILE x TILE tile for each block. The JIT puts TILE and SCALE ahead of this text.

struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

extern "C" __global__ void transpose(const __grid_constant__ TensorMap in, float *out, int rows, int columns) {
    __shared__ alignas(128) float tile[TILE][TILE];
    __shared__ unsigned long long barrier;
    const unsigned tile_address = __cvta_generic_to_shared(tile);
    const unsigned barrier_address = __cvta_generic_to_shared(&barrier);
    const int first_column = blockIdx.x * TILE;
    const int first_row = blockIdx.y * TILE;

    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier_address) : "memory");
        // TMA works through the async proxy, which must see the barrier.
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier_address),
                     "n"(int(sizeof tile))
                     : "memory");
        // Coordinates start from the last dimension. What lies beyond the tensor reads as zero.
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(tile_address),
                     "l"(&in), "r"(first_column), "r"(first_row), "r"(barrier_address)
                     : "memory");
    }
    __syncthreads();
    for (unsigned arrived = 0; !arrived;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(arrived)
                     : "r"(barrier_address)
                     : "memory");

    for (int i = threadIdx.x; i < TILE * TILE; i += blockDim.x) {
        const int row = first_row + i % TILE;
        const int column = first_column + i / TILE;
        if (row < rows && column < columns)
            out[(long long)column * rows + row] = float(SCALE) * tile[i % TILE][i / TILE];
    }
}
