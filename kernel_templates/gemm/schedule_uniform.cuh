// Schedule for shapes that the host knows: one product, a batch of them, or the partial sums of a batch-reduced one.
#pragma once
#include "gemm/tile.cuh"

struct UniformSchedule {
    using Params = UniformParams;
    static constexpr bool READS_MEMORY = false;
    const Params &p;
    const ClusterPlace &place;

    static __forceinline__ void set_up(const Params &, int) {}

    static __forceinline__ Tile guess(const Params &p, const ClusterPlace &place) {
        return UniformSchedule{p, place}.tile(cluster_index());
    }

    __forceinline__ Tile tile(u32 index) const {
        const TileGrid &grid = p.grid;
        Tile tile{};
        const bool is_shared = wave_is_shared(index - cluster_index(), grid.batches * grid.batch_tiles.value);
        if (is_shared)
            index = shared_index(index);
        const int batch = index / grid.batch_tiles;
        if (batch >= grid.batches)
            return tile;
        place_tile(tile, grid, place, index - batch * grid.batch_tiles.value,
                   WIDTH_STEP < MMA_WIDTH ? p.tile_rows : TILE_M);
        if (is_shared)
            take_own_half(tile);
        tile.a_batch = tile.b_batch = tile.d_batch = batch;

        const int part = (p.reduces ? batch * place.shape.split : 0) + place.k;
        tile.k_first = part * p.part_blocks + min(part, p.longer_parts);
        tile.k_count = p.part_blocks + (part < p.longer_parts);
        if (p.deals_batches) {
            tile.a_batch = tile.b_batch = part;
            tile.k_first = 0;
            tile.k_count *= p.k_blocks;
        } else if (p.reduces) {
            tile.a_batch = tile.b_batch = u32(tile.k_first) / p.k_blocks;
            tile.k_first -= tile.a_batch * p.k_blocks;
        }
        return tile;
    }
};
