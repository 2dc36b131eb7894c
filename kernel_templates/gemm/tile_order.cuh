// The order of the tiles in one matrix, which every schedule shares.
#pragma once
#include "gemm/ring.cuh"

// Sets the rows and columns of this block's part of cluster tile `index`. The matrix has `rows` rows, of which each
// block takes `step`.
__forceinline__ void place_tile(Tile &tile, const GemmParams &p, const ClusterPlace &place, u32 index, u32 m_tiles,
                                int rows, int step) {
    const u32 band_first = index / (p.band * p.n_tiles) * p.band, in_band = index - band_first * p.n_tiles;
    const u32 band_height = min(u32(p.band), m_tiles - band_first), across = in_band / band_height;
    tile.row = ((band_first + in_band - across * band_height) * p.cluster_m + place.m) * step;
    tile.rows = clamp(rows - tile.row, 0, step);
    tile.column = (across * p.cluster_n + place.n) * TILE_N;
    tile.columns = clamp(p.n - tile.column, 0, TILE_N);
    tile.exists = true;
}
