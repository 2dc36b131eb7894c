// Math for BF16 operands: wgmma accumulates the whole of K.
#pragma once
#include "gemm/ring.cuh"
#include "gemm/widths.cuh"
#include "ptx/wgmma.cuh"

struct Math {
    static constexpr bool HAS_SCALES = false;
    static_assert(SCALE_BYTES == 0 && MMA_WIDTH == Y_ROWS);

    // One wgmma takes 16 of K: 32 bytes along a K-major row, or 16 rows of an MN-major block.
    static constexpr int A_STEP = A_MN_MAJOR ? 16 * ROW_BYTES : 32, B_STEP = B_MN_MAJOR ? 16 * ROW_BYTES : 32;
    static constexpr int X_STEP = SWAPPED ? B_STEP : A_STEP, Y_STEP = SWAPPED ? A_STEP : B_STEP;

    template <int WIDTH>
    static __forceinline__ void consume(StageReader &stages, MathWarp warp, Accumulator &sum) {
        const Stage stage = stages.acquire();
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
        wgmma_wait<0>();
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            pin_registers<WIDTH / 2>(sum.values[pass]);
        stages.release(stage);
    }

    static __forceinline__ void multiply(StageReader &stages, MathWarp warp, int k_count, int y_count,
                                         Accumulator &sum) {
        with_width_for(y_count, [&](auto width) {
#pragma unroll 1
            for (int left = k_count; left > 0; left--)
                consume<decltype(width)::value>(stages, warp, sum);
        });
    }
};
