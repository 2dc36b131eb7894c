// Schedule for both linears. Work comes in units, each a gate and up pair or a down tile, with all pairs first.
// Clusters claim them in that order, so no tile waits for a later one, and those with short tiles simply take more.
// Units go across N first: rows are then needed in the order in which they arrive. Rows to pull are claimed too, so no
// block waits for one that has no SM yet.
#pragma once
#include "moe/experts.cuh"

// Hands out units from an atomic counter. A cluster's first block claims the next unit while the current one is loaded,
// and posts it to a mailbox in the second block's shared memory. That block lags by at most the ring of stages, and
// knows a new post by its being larger than any before. Posts are relaxed: the word is all that they carry, and the
// second block frees stages only after it has acted on one, so its read is [done].
struct Claims {
    static_assert(MOE_MAILBOX_SLOTS == 32 && MOE_MAILBOX_SLOTS > GEMM_MAX_STAGES + 1);
    const ExpertsScheduleParams &p;
    const ClusterPlace &place;
    int unit = -1;
    u32 taken = 0, requested = 0;

    __forceinline__ void request() {
        if (cluster_rank() == 0 && lane_index() == 0)
            requested = take_ticket(&p.header->claimed_units);
    }

    __forceinline__ void take() {
        const u32 mailbox = shared_address(p.mailbox_offset + 4 * (taken++ % MOE_MAILBOX_SLOTS));
        if (cluster_rank() == 0) {
            unit = uniform(requested);
            if (place.group_size > 1 && lane_index() == 0)
                post_to_peer(peer_address(mailbox, 1), unit);
        } else {
            int posted;
            while ((posted = uniform(read_post(mailbox))) <= unit) {
            }
            unit = posted;
        }
    }
};

struct ExpertsSchedule {
    static_assert(STAGE_K == 128);
    using Params = ExpertsScheduleParams;
    static constexpr bool READS_MEMORY = true;
    const Params &p;
    const ClusterPlace &place;
    u32 row_tiles;
    Claims claims{p, place};
    int role = DOWN; // Of the last tile.

    // Empties the mailbox.
    static __forceinline__ void set_up(const Params &p, int warp) {
        if (warp == 0 && cluster_rank() != 0) {
            shared_pointer<int>(p.mailbox_offset)[lane_index()] = -1;
            fence_in_cluster();
        }
    }

    __forceinline__ ExpertsSchedule(const Params &p, const ClusterPlace &place) : p(p), place(place) {
        claims.request();
        row_tiles = uniform(p.header->row_tiles);
    }

    __forceinline__ Tile tile(u32) {
        if (role != GATE)
            claims.take();
        const u32 pairs = row_tiles * p.across[0].value;
        const bool down = u32(claims.unit) >= pairs;
        const u32 index = claims.unit - (down ? pairs : 0);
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
