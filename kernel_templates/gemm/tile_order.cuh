// The order of the tiles in one matrix, which every schedule shares.
#pragma once
#include "gemm/ring.cuh"

// Sets the rows and columns of this block's part of cluster tile `index`. The matrix has `rows` rows, of which each
// block takes `step`.
template <bool RAGGED = false>
__forceinline__ void place_tile(Tile &tile, const GemmParams &p, const ClusterPlace &place, u32 index, u32 m_tiles,
                                int rows, int step) {
    const u32 band_first = index / p.band_tiles * p.band_height.value, in_band = index - band_first * p.n_tiles;
    const u32 band_height = min(p.band_height.value, m_tiles - band_first);
    const u32 across = band_height == p.band_height.value ? in_band / p.band_height : in_band / band_height;
    u32 down = in_band - across * band_height;
    // Otherwise some blocks would get a group's short last tile every time, and others never.
    if (RAGGED)
        down = (down + across) % band_height;
    tile.row = ((band_first + down) * p.cluster_m + place.m) * step;
    tile.rows = clamp(rows - tile.row, 0, step);
    tile.column = (across * p.cluster_n + place.n) * TILE_N;
    tile.columns = clamp(p.n - tile.column, 0, TILE_N);
    tile.exists = true;
}
