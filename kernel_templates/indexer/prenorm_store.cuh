// Adds up the pre-norm GEMM's sums over a block's teams and a cluster's blocks, and stores them. They stay in mma's
// fragments throughout, so that no address depends on more than the lane.
#pragma once
#include "indexer/prenorm_math.cuh"
#include "ptx/cluster.cuh"
#include "ptx/global_memory.cuh"

// Teams take turns at the tiles of columns, the squares' included.
constexpr int FRAGMENT_COLUMNS = COLUMN_TILES + 1, TURNS = ceil_div(FRAGMENT_COLUMNS, TEAMS);
using TileSums = float4[ROW_WARPS * ROW_TILES][FRAGMENT_COLUMNS][32];
static_assert(TEAMS == 1 || sizeof(TileSums) <= sizeof(Stage));

// Where a lane's two columns go, in every eighth row.
struct Destination {
    char *first;
    i64 step;
    u32 stores; // Three bits for each row: both columns in one store, the first alone, and the second alone.

    Destination() = default;
    __forceinline__ Destination(const PrenormParams &p, const Work &work, int column_tile, int lane, bool is_used) {
        const PrenormOutput &to = p.output;
        const bool has_squares = column_tile == COLUMN_TILES;
        const int row = work.warp_row + row_of_lane(lane), column = (has_squares ? 0 : 8 * column_tile) + lane % 4 * 2;
        const int columns = is_used ? (has_squares ? 1 : p.n) - column : 0;
        const i64 row_stride = has_squares ? to.sums_row_stride : to.d_row_stride;
        float *const split =
            has_squares ? to.square_sums + work.split * to.sums_split_stride : to.d + work.split * to.d_split_stride;
        first = (char *)(split + (work.first_row + row) * row_stride + column);
        step = 8 * sizeof(float) * row_stride;
        const u32 row_stores = columns <= 0 ? 0 : columns == 1 ? 2 : u64(first) % sizeof(float2) == 0 ? 1 : 6;
        stores = 0;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++)
            if (row + 8 * i >= work.repeated_rows && row + 8 * i < p.tile_rows)
                stores |= row_stores << 3 * i;
    }

    // Keeps the compiler from putting off the work above.
    __forceinline__ Destination pinned() const {
        Destination same;
        same.first = computed_once(first), same.step = i64(computed_once((char *)step));
        same.stores = computed_once(stores);
        return same;
    }

    __forceinline__ void store(int row_tile, float4 sums) const {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const int i = 2 * row_tile + lower;
            const u32 words[] = {__float_as_uint(lower ? sums.z : sums.x), __float_as_uint(lower ? sums.w : sums.y)};
            char *const to = first + i * step;
            if (stores & 1 << 3 * i)
                store_global<8>(to, words);
            if (stores & 2 << 3 * i)
                store_global<4>(to, words[0]);
            if (stores & 4 << 3 * i)
                store_global<4>(to + 4, words[1]);
        }
    }
};

// In a cluster, each block owns an equal run of every fragment's lanes. Its inbox has those runs from all blocks side
// by side, so shuffles add them up.
struct Storer {
    const PrenormParams &p;
    const Work &work;
    const int run;
    u32 peer_inbox, peer_barrier;
    Destination destinations[TURNS];

    __forceinline__ Storer(const PrenormParams &p, const Work &work) : p(p), work(work), run(32 >> p.cluster_shift) {
        if (p.cluster_shift > 0 && threadIdx.x == 0)
            barrier_arrive_expecting(arrived(), sizeof(TileSums));
        if constexpr (!IS_TALL)
            find_addresses();
    }

    __forceinline__ void find_addresses() {
        // Being opaque, it keeps the compiler from moving all this before the main loop.
        const int lane = computed_once(lane_index());
        const int owner = lane >> (5 - p.cluster_shift), place = cluster_rank() * run + (lane & (run - 1));
        peer_inbox = computed_once(peer_address(address_of(&at(p.inbox_offset, 0, work.team, place)), owner));
        peer_barrier = computed_once(peer_address(arrived(), owner));
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const Destination found(p, work, column_tile(turn), place, lane < run);
            destinations[turn] = IS_TALL ? found : found.pinned();
        }
    }

    __forceinline__ u32 arrived() const {
        return barrier_at(p.barriers_offset);
    }
    __forceinline__ int column_tile(int turn) const {
        return turn * TEAMS + work.team;
    }
    __forceinline__ float4 &at(u32 offset, int i, int j, int lane = lane_index()) const {
        return (*shared_pointer<TileSums>(offset))[work.warp_row / 16 + i][j][lane];
    }

    template <class Visit>
    __forceinline__ void for_each_own(Visit visit) const {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
#pragma unroll
            for (int i = 0; i < ROW_TILES; i++)
                if ((turn + 1) * TEAMS <= FRAGMENT_COLUMNS || column_tile(turn) < FRAGMENT_COLUMNS)
                    visit(turn, i);
    }

    // Each team's sums replace its first stage, which it has read and no copy is bound for: [barrier], both times.
    __forceinline__ void add_teams(const WarpSums &sums, float4 (&totals)[TURNS][ROW_TILES]) const {
        if constexpr (TEAMS == 1) {
            for_each_own([&](int turn, int i) { totals[turn][i] = sums.fragment(i, turn); });
        } else {
            sync_team(work.team);
#pragma unroll
            for (int i = 0; i < ROW_TILES; i++)
#pragma unroll
                for (int j = 0; j < FRAGMENT_COLUMNS; j++)
                    at(stage_offset(0, work.team), i, j) = sums.fragment(i, j);
            sync_block();
            for_each_own([&](int turn, int i) {
                totals[turn][i] = at(stage_offset(0, 0), i, column_tile(turn));
#pragma unroll
                for (int team = 1; team < TEAMS; team++)
                    totals[turn][i] = totals[turn][i] + at(stage_offset(0, team), i, column_tile(turn));
            });
        }
    }

    // The sums reach their owners by [bytes].
    __forceinline__ void add_blocks(float4 (&totals)[TURNS][ROW_TILES], u32 parity) const {
        for_each_own([&](int turn, int i) {
            store_to_peer(peer_inbox + (i * FRAGMENT_COLUMNS + turn * TEAMS) * sizeof(float4[32]), totals[turn][i],
                          peer_barrier);
        });
        barrier_wait_for_peers(arrived(), parity);
        for_each_own([&](int turn, int i) { totals[turn][i] = at(p.inbox_offset, i, column_tile(turn)); });
#pragma unroll
        for (int distance = 16; distance >= 32 / PRENORM_MAX_CLUSTER; distance /= 2) {
            if (distance < run)
                break;
            const auto other = [&](float own) { return __shfl_xor_sync(ALL_LANES, own, distance); };
            for_each_own([&](int turn, int i) {
                float4 &own = totals[turn][i];
                own = own + float4{other(own.x), other(own.y), other(own.z), other(own.w)};
            });
        }
    }

    __forceinline__ void finish(const WarpSums &sums, u32 parity) {
        float4 totals[TURNS][ROW_TILES];
        if constexpr (IS_TALL)
            find_addresses();
        add_teams(sums, totals);
        if (p.cluster_shift > 0)
            add_blocks(totals, parity);
        for_each_own([&](int turn, int i) { destinations[turn].store(i, totals[turn][i]); });
    }
};
