// Tells the next kernel, which runs beside this one on SMs of its own, which parts of D are finished, so that it
// finds them in L2. The finished elements of each PROGRESS_ROWS rows have a counter.
#pragma once
#include "gemm/tile.cuh"
#include "ptx/copy.cuh"
#include "ptx/ordering.cuh"

// What one lane of the store warp will add, once a tile's stores have landed.
struct ProgressReport {
    u32 counter = 0, elements = 0;

    static __forceinline__ ProgressReport of(const Tile &tile) {
        const int block = tile.row / PROGRESS_ROWS + lane_index(), top = block * PROGRESS_ROWS;
        const int rows = min(tile.row + tile.rows, top + PROGRESS_ROWS) - max(tile.row, top);
        return {u32(block), u32(max(rows, 0) * tile.columns)};
    }

    // One lane's boxes are written, [proxy], and pass to the others by [barrier], and on by [flag].
    __forceinline__ void send(u32 *counters) const {
        wait_until_boxes_are_written();
        fence_proxy_async_global();
        __syncwarp();
        if (elements > 0)
            add_release(counters + counter, elements);
        __syncwarp();
    }
};
