// The pre-norm GEMM: A times B transposed in TF32, and the sum of squares of each row of A. K is divided among the
// splits, then a cluster's blocks, then a block's teams of warps. All sums are taken in a fixed order.
// With few rows a call lasts only a few thousand cycles, and an instruction takes several when so few warps run. So
// whatever needs no data is worked out before the wait for the previous kernel.
// Constants: INPUT_TYPE (of A), COLUMN_TILES (of 8), ROW_TILES (of 16, for each warp), ROW_WARPS (of a team),
// STAGE_BYTES, BLOCKS_PER_SM.
#include "indexer/prenorm_load.cuh"
#include "indexer/prenorm_math.cuh"
#include "indexer/prenorm_store.cuh"

static_assert(sizeof(PrenormParams) == PARAM_BYTES);

// The main loop, over the team's part of K.
__forceinline__ void multiply(const Loader &loader, RingCursor &at, WarpSums &sums) {
    const Work &work = loader.work;
    const int stages = loader.p.stages, ring_k = stages * TEAMS * STAGE_K;
#pragma unroll 1
    for (int k = loader.first_k(); k < work.end_k; k += TEAMS * STAGE_K, at.advance(stages)) {
        barrier_wait(loader.full(at.slot), at.parity);
        sums.add(*shared_pointer<Stage>(stage_offset(at.slot, work.team)), work.warp_row);
        if (k + ring_k < work.end_k)
            loader.refill(at.slot, k + ring_k);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ PrenormParams p) {
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x <= TEAMS * p.stages)
        barrier_init(barrier_at(p.barriers_offset, threadIdx.x), 1);
    publish_barriers();
    if (warp == 1 && lane_index() < 2 && p.k > 0)
        prefetch_tensor_map(&p.a_map + lane_index());
    RingCursor at;
    for (u32 index = cluster_index(), parity = 0; index < p.row_tiles * p.splits;
         index += cluster_count(), parity ^= 1) {
        const Work work(p, index, warp);
        const Loader loader = {p, work};
        const bool is_first = index == cluster_index();
        if (is_first)
            loader.prefetch(warp);
        else
            fence_proxy_async(); // TMA overwrites the last work's stages and sums: [proxy].
        sync_block();
        // Tells the peers that this block runs, and that it has read the last work's inbox: [barrier].
        if (p.cluster_shift > 0 && is_first)
            cluster_arrive_relaxed();
        else if (p.cluster_shift > 0)
            cluster_arrive();
        Storer storer(p, work);
        loader.fill_ring(at.slot);
        let_next_kernel_start();
        if (p.cluster_shift > 0)
            cluster_wait();
        WarpSums sums;
        multiply(loader, at, sums);
        storer.finish(sums, parity);
    }
}
