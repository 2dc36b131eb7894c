// Schedule for weight gradients: each group has a whole D, and its own slice of K.
#pragma once
#include "gemm/k_slices.cuh"
#include "gemm/tile_order.cuh"
#include "ptx/tensor_map.cuh"

struct Schedule {
    static constexpr bool READS_MEMORY = true, PADS = false;
    static constexpr int BLOCKS_PER_128 = ELEMENT_BYTES;
    const GemmParams &p;
    const ClusterPlace &place;
    KSlices slices = {p.layout, p.k_blocks / BLOCKS_PER_128};

    __forceinline__ Tile tile(u32 index) {
        Tile tile{};
        tile.d_batch = index / p.batch_tiles;
        if (tile.d_batch >= p.batches)
            return tile;
        place_tile(tile, p, place, index - tile.d_batch * p.batch_tiles.value, p.m_tiles, p.m, TILE_M);
        tile.k_count = slices.seek(tile.d_batch) * BLOCKS_PER_128;
        tile.k_first = slices.first * BLOCKS_PER_128;
        return tile;
    }

    static __forceinline__ const TensorMap *map(const GemmParams &p, const Tile &tile, int operand) {
        if (!p.group_maps)
            return &p.a_map + operand;
        const TensorMap *own = p.group_maps + 2 * uniform(tile.d_batch) + operand;
        acquire_tensor_map(own);
        return own;
    }
};
