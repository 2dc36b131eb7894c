// Schedule for weight gradients: each group has a whole D, and its own slice of K, which gemm/group_maps.cuh has found.
#pragma once
#include "gemm/tile.cuh"

struct KGroupsSchedule {
    using Params = KGroupsParams;
    static constexpr bool READS_MEMORY = true;
    const Params &p;
    const ClusterPlace &place;

    static __forceinline__ void set_up(const Params &, int) {}

    __forceinline__ Tile tile(u32 index) const {
        const TileGrid &grid = p.grid;
        Tile tile{};
        tile.d_batch = index / grid.batch_tiles;
        if (tile.d_batch >= grid.batches)
            return tile;
        const KSlice slice = p.slices ? p.slices[tile.d_batch] : KSlice{};
        // With no rows, a tile leaves alone what gemm/unaligned_slices.cuh has written.
        const bool is_ours = slice.route == SLICE_BY_TMA;
        place_tile(tile, grid, place, index - tile.d_batch * grid.batch_tiles.value, TILE_M);
        tile.rows = is_ours ? tile.rows : 0;
        tile.k_count = is_ours ? ceil_div(slice.length, STAGE_K) : 0;
        tile.k_first = slice.first_block;
        return tile;
    }
};
