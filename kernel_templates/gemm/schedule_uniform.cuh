// Schedule for shapes that the host knows: one product, a batch of them, or the partial sums of a batch-reduced one.
#pragma once
#include "gemm/tile_order.cuh"

struct Schedule {
    static constexpr bool READS_MEMORY = false, PADS = false;
    const GemmParams &p;
    const ClusterPlace &place;

    __forceinline__ Tile tile(u32 index) const {
        Tile tile{};
        const int batch = index / p.batch_tiles;
        if (batch >= p.batches)
            return tile;
        place_tile(tile, p, place, index - batch * p.batch_tiles.value, p.m_tiles, p.m, TILE_M);
        tile.a_batch = tile.b_batch = tile.d_batch = batch;

        const int part = (p.reduces ? batch * p.split : 0) + place.k;
        tile.k_first = part * p.part_blocks + min(part, p.longer_parts);
        tile.k_count = p.part_blocks + (part < p.longer_parts);
        if (p.reduces) {
            tile.a_batch = tile.b_batch = u32(tile.k_first) / p.k_blocks;
            tile.k_first -= tile.a_batch * p.k_blocks;
        }
        return tile;
    }

    static __forceinline__ const TensorMap *map(const GemmParams &p, const Tile &, int operand) {
        return &p.a_map + operand;
    }
};
