// Feed for an A that this kernel makes: the first linear's rows are pulled from their ranks while tiles are multiplied,
// and the second's come from the first's epilogue.
#pragma once
#include "moe/pull.cuh"

struct Feed {
    using Params = ExpertsParams;
    static constexpr bool BRINGS_ROWS = true;

    // Empties the schedule's mailbox.
    static __forceinline__ void set_up(const Params &p, int warp) {
        if (warp == 0 && cluster_rank() != 0) {
            shared_pointer<u32>(p.mailbox_offset)[lane_index()] = 0;
            fence_in_cluster();
        }
    }

    // Until the first tiles have their rows, the math warps have nothing else to do.
    static __forceinline__ void bring_first_rows(const Params &p, int warp) {
        const int end = min(uniform(header(p.call)->pool_rows), p.eager_rows * MATH_WARPS * int(gridDim.x));
#pragma unroll 1
        for (int row = warp * gridDim.x + blockIdx.x; row < end; row += MATH_WARPS * gridDim.x)
            pull_rows<1, false>(p, row);
    }

    static __forceinline__ void bring_other_rows(const Params &p) {
        constexpr int ROWS = 4; // They share the wait for their stores.
        wait_for_earlier_kernels();
        const int end = uniform(header(p.call)->pool_rows);
#pragma unroll 1
        for (int row = p.eager_rows * MATH_WARPS * gridDim.x + ROWS * blockIdx.x; row < end; row += ROWS * gridDim.x)
            pull_rows<ROWS, true>(p, row);
    }

    // A lane watches each block of the tile's rows. After a failure the tile is multiplied as it is.
    static __forceinline__ void await(const Params &p, const Tile &tile) {
        const MoeCall &call = p.call;
        const int role = uniform(tile.d_batch), rows = uniform(tile.rows);
        if (role == UP || rows == 0)
            return;
        wait_for_earlier_kernels();
        const BlockCounts *counts =
            counts_at(call, tile.row + (role == DOWN ? 0 : min(lane_index() * MOE_BLOCK_ROWS, rows - 1)));
        const u32 *count = role == DOWN ? &counts->activated : &counts->pulled;
        const u32 complete = role == DOWN ? INTER * MATH_WARPS : MOE_BLOCK_ROWS;
        wait_until(call, BLOCKS_STALLED, [&] { return load_acquire(count) == complete; });
        fence_for_async_global_reads();
    }

    // Only what Math::ScaleLoad reads is set.
    static __forceinline__ GemmParams scales(const Params &p, const Tile &tile) {
        const ScaleView *views = uniform(tile.d_batch) == DOWN ? p.l2_scales : &p.gemm.a_scale;
        GemmParams linear;
        linear.a_scale = {views[0].data, 1, p.call.layout.pool_tokens, 0};
        linear.b_scale = views[1];
        linear.gathered_bytes = linear.gathered_groups = 0;
        return linear;
    }
};
