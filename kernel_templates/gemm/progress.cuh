// Tells the next kernel, which runs beside this one on SMs of its own, which parts of D are finished, so that it
// finds them in L2. The finished elements of each PROGRESS_ROWS rows, or of each sweep of columns, have a counter.
#pragma once
#include "gemm/tile.cuh"
#include "ptx/copy.cuh"
#include "ptx/ordering.cuh"

// What one lane of the store warp will add, once a tile's stores have landed.
struct ProgressReport {
    u32 counter = 0, elements = 0;

    static __forceinline__ ProgressReport of(const StoreParams &p, const Tile &tile) {
        if (p.progress_columns.value > 0)
            return {tile.column / p.progress_columns, lane_index() == 0 ? u32(tile.rows * tile.columns) : 0};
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

    // Before a tile is stored. A report takes longer than a tile of few stages, so those for one counter go together.
    __forceinline__ void move_to(const StoreParams &p, const Tile &tile) {
        const ProgressReport next = of(p, tile);
        if (__any_sync(ALL_LANES, next.counter != counter)) {
            send(p.progress);
            elements = 0;
        }
        counter = next.counter, elements += next.elements;
    }
};
