// Lets a tile with few rows pay for a narrower wgmma.
#pragma once
#include "gemm/tile.cuh"

template <int VALUE>
struct Width {
    static constexpr int value = VALUE;
};

// Calls `run` with the least multiple of WIDTH_STEP that covers `y_count`, or with MMA_WIDTH.
template <int WIDTH = WIDTH_STEP, class Run>
__forceinline__ void with_width_for(int y_count, Run run) {
    if constexpr (WIDTH >= MMA_WIDTH)
        run(Width<MMA_WIDTH>{});
    else if (y_count <= WIDTH)
        run(Width<WIDTH>{});
    else
        with_width_for<WIDTH + WIDTH_STEP>(y_count, run);
}
