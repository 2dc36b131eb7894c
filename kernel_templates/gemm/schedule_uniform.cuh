// Schedule for shapes that the host knows: one product, a batch of them, or the partial sums of a batch-reduced one.
#pragma once
#include "gemm/tile_order.cuh"

struct Schedule {
    static constexpr bool READS_MEMORY = false, PADS = false;
    const GemmParams &p;
    const ClusterPlace &place;

    // Where a part starts if `parts` share `blocks`; the first parts take one more.
    static __forceinline__ u32 share_start(u32 blocks, u32 parts, u32 part) {
        const u32 share = blocks / parts;
        return part * share + min(part, blocks - share * parts);
    }

    __forceinline__ Tile tile(u32 index) const {
        Tile tile{};
        const u32 per_batch = p.m_tiles * p.n_tiles;
        if (index >= per_batch * p.batches)
            return tile;
        const u32 batch = index / per_batch;
        place_tile(tile, p, place, index - batch * per_batch, p.m_tiles, p.m, TILE_M);
        tile.a_batch = tile.b_batch = tile.d_batch = batch;

        const bool reduces = p.reduced_blocks != 0;
        const u32 blocks = reduces ? p.reduced_blocks : p.k_blocks;
        const u32 parts = (reduces ? p.batches : 1) * p.split, part = (reduces ? batch : 0) * p.split + place.k;
        tile.k_first = share_start(blocks, parts, part);
        tile.k_count = share_start(blocks, parts, part + 1) - tile.k_first;
        if (reduces) {
            tile.a_batch = tile.b_batch = u32(tile.k_first) / p.k_blocks;
            tile.k_first -= tile.a_batch * p.k_blocks;
        }
        return tile;
    }

    static __forceinline__ const TensorMap *map(const GemmParams &p, const Tile &, int operand) {
        return &p.a_map + operand;
    }
};
