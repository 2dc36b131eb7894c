// Math for BF16 or FP16 operands: wgmma accumulates the whole of K.
#pragma once
#include "gemm/stages.cuh"

struct Math16Bit {
    using Params = NoParams;
    using ScaleLoad = NoScaleLoad;
    static_assert(SCALE_BYTES == 0 && MMA_WIDTH == Y_ROWS && A_ROW_BYTES == STRIP_BYTES);

    // One wgmma takes 16 of K: 32 bytes along a K-major row, or 16 rows of an MN-major block.
    static constexpr int A_STEP = A_MN_MAJOR ? 16 * STRIP_BYTES : 32, B_STEP = B_MN_MAJOR ? 16 * STRIP_BYTES : 32;
    static constexpr int X_STEP = SWAPPED ? B_STEP : A_STEP, Y_STEP = SWAPPED ? A_STEP : B_STEP;

    template <int WIDTH>
    static __forceinline__ Stage issue_next(StageReader &stages, ConsumerWarp warp, Accumulator &sum) {
        const Stage stage = stages.take();
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++)
#pragma unroll
            for (int pass = 0; pass < X_PASSES; pass++)
                Wgmma<WIDTH>::issue(sum.values[pass],
                                    stage.descriptor(X_OFFSET + step * X_STEP, warp.warpgroup_x(pass)),
                                    stage.descriptor(Y_OFFSET + step * Y_STEP), true);
        wgmma_commit();
        stages.look_ahead();
        return stage;
    }

    template <int WIDTH>
    static __forceinline__ void finish(StageReader &stages, const Stage &stage, Accumulator &sum) {
        wgmma_wait<0>();
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            pin_registers<WIDTH / 2>(sum.values[pass]);
        stages.release(stage);
    }

    template <int WIDTH>
    static __forceinline__ void one_at_a_time(StageReader &stages, ConsumerWarp warp, int k_count, Accumulator &sum) {
#pragma unroll 1
        for (; k_count > 0; k_count--)
            finish<WIDTH>(stages, issue_next<WIDTH>(stages, warp, sum), sum);
    }

    // For a lone warpgroup, whose waits nobody else fills. It ties up one more stage.
    template <int WIDTH>
    static __forceinline__ void overlapped(StageReader &stages, ConsumerWarp warp, int k_count, Accumulator &sum) {
        if (k_count == 0)
            return;
        Stage running = issue_next<WIDTH>(stages, warp, sum);
#pragma unroll 1
        for (; k_count > 1; k_count--) {
            const Stage next = issue_next<WIDTH>(stages, warp, sum);
            wgmma_wait<1>();
            stages.release(running);
            running = next;
        }
        finish<WIDTH>(stages, running, sum);
    }

    static __forceinline__ void multiply(const Params &, const Tile &, StageReader &stages, ConsumerWarp warp,
                                         TileSize size, Accumulator &sum) {
        with_width_for(size.y_count(), [&](auto width) {
            if constexpr (WARPGROUPS == 1)
                overlapped<decltype(width)::value>(stages, warp, size.k_count, sum);
            else
                one_at_a_time<decltype(width)::value>(stages, warp, size.k_count, sum);
        });
    }
};
