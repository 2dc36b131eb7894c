// Schedule for both linears. Work comes in units, each a gate and up pair or a down tile, which clusters claim in
// order. Tiles of rows go in chunks, and a chunk's down tiles follow the next chunk's pairs. So no tile waits for a
// later one, few wait at all, and results leave for their ranks all through the call. Units go across N first: rows are
// then needed in the order in which they arrive. Rows to pull are claimed too, so no block waits for one that has no SM
// yet.
#pragma once
#include "gemm/claims.cuh"
#include "moe/experts.cuh"

struct ExpertsSchedule {
    static_assert(STAGE_K == 128);
    using Params = ExpertsScheduleParams;
    static constexpr bool READS_MEMORY = true;
    const Params &p;
    const ClusterPlace &place;
    u32 row_tiles;
    Claims claims{p.claims, place};
    int role = DOWN; // Of the last tile.

    static __forceinline__ void set_up(const Params &p, int warp) { Claims::set_up(p.claims, warp); }

    __forceinline__ ExpertsSchedule(const Params &p, const ClusterPlace &place) : p(p), place(place) {
        claims.request();
        row_tiles = uniform(p.header->row_tiles);
    }

    // Returns whether it is a down tile, and leaves its number among those of its kind.
    __forceinline__ bool sort_unit(u32 &unit) const {
        const u32 lead = 2 * (p.chunk_units.value - p.chunk_downs), pairs = row_tiles * p.across[0].value;
        const u32 chunk = (max(unit, lead) - lead) / p.chunk_units, start = lead + chunk * p.chunk_units.value;
        const u32 downs_before = chunk * p.chunk_downs + min(max(unit, start) - start, p.chunk_downs);
        const bool past_pairs = unit - downs_before >= pairs, down = unit - start < p.chunk_downs;
        unit = past_pairs ? unit - pairs : down ? downs_before : unit - downs_before;
        return past_pairs || down;
    }

    __forceinline__ Tile tile(u32) {
        if (role != GATE)
            claims.take();
        u32 index = claims.unit;
        const bool down = sort_unit(index);
        const Divisor &across = p.across[down];
        const u32 row_tile = index / across;
        role = down ? DOWN : role == GATE || JOINED ? UP : GATE;
        Tile tile{};
        if (row_tile >= row_tiles)
            return tile;
        const RowTile rows = p.tiles[row_tile];
        if (role != GATE)
            claims.request();
        const int column =
            ((index - row_tile * across.value) * place.shape.cluster_n + place.n) * (down ? TILE_N : PAIR_CHANNELS);
        tile.row = rows.row + place.m * rows.step;
        tile.rows = clamp(rows.rows - place.m * rows.step, 0, rows.step);
        tile.column = column + (role == UP && !JOINED ? INTER : 0);
        tile.columns = clamp((down ? HIDDEN : INTER) - column, 0, TILE_N);
        // The gate's half counts as whole, as the up rows follow it in the stage.
        if (JOINED && !down) {
            const int up_rows = SHORT_INTER_BLOCK ? min(INTER - column, PAIR_CHANNELS) : PAIR_CHANNELS;
            tile.columns = column < INTER ? PAIR_CHANNELS + up_rows : 0;
        }
        tile.linear = down;
        tile.b_batch = rows.expert;
        tile.d_batch = role;
        tile.k_count = down ? INTER_BLOCKS : HIDDEN_BLOCKS;
        tile.exists = true;
        return tile;
    }
};
