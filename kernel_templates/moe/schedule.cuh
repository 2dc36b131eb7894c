// Schedule for both linears. Every cluster takes all its tiles of the first before any of the second, so no tile waits
// for one that comes later anywhere. Tiles go across N first: rows are then needed in the order in which they arrive.
#pragma once
#include "moe/experts.cuh"

struct Schedule {
    static constexpr bool READS_MEMORY = true, PADS = false;
    static constexpr u32 DOWN_TILES_FOR_A_PAIR = 2 * HIDDEN / INTER;
    const ExpertsParams &p;
    const ClusterPlace &place;
    const u32 row_tiles;
    u32 step = 0, first_steps; // This cluster's tiles so far, and those that it has of the first linear.
    // The `light` clusters that get one pair fewer than the others make up for it with `extra` down tiles each.
    u32 light, extra;

    __forceinline__ Schedule(const GemmParams &gemm, const ClusterPlace &place)
        : p(experts_params(gemm)), place(place), row_tiles(uniform(header(p.call)->row_tiles)) {
        const u32 pairs = row_tiles * p.across[0].value, rounds = pairs / cluster_count();
        const u32 heavy = pairs - rounds * cluster_count();
        first_steps = 2 * (rounds + (cluster_index() < heavy));
        light = cluster_count() - heavy;
        // Only tiles whose inputs the whole rounds have finished.
        extra = min(DOWN_TILES_FOR_A_PAIR, (pairs - heavy) / p.across[0] * p.across[1].value / light);
    }

    __forceinline__ u32 down_index(u32 round) const {
        const u32 from_last = cluster_count() - 1 - cluster_index();
        if (from_last < light && round < extra)
            return round * light + from_last;
        return extra * light + (round - (from_last < light ? extra : 0)) * cluster_count() + from_last;
    }

    __forceinline__ Tile tile(u32) {
        const bool down = step >= first_steps;
        const u32 index = down ? down_index(step - first_steps) : step / 2 * cluster_count() + cluster_index();
        const int role = down ? DOWN : step % 2;
        const Divisor &across = p.across[down];
        const u32 row_tile = index / across;
        step++;
        Tile tile{};
        if (row_tile >= row_tiles)
            return tile;
        const RowTile rows = own<RowTile>(p.call, p.call.layout.tiles)[row_tile];
        const int column = ((index - row_tile * across.value) * p.gemm.cluster_n + place.n) * TILE_N;
        tile.row = rows.row + place.m * rows.step;
        tile.rows = clamp(rows.rows - place.m * rows.step, 0, rows.step);
        tile.column = column + (role == UP ? INTER : 0);
        tile.columns = clamp((down ? HIDDEN : INTER) - column, 0, TILE_N);
        tile.b_batch = rows.expert;
        tile.d_batch = role;
        tile.k_count = (down ? INTER : HIDDEN) / ROW_BYTES;
        tile.exists = true;
        return tile;
    }

    static __forceinline__ const TensorMap *map(const GemmParams &p, const Tile &tile, int operand) {
        return (uniform(tile.d_batch) == DOWN ? experts_params(p).l2_maps : &p.a_map) + operand;
    }
};
