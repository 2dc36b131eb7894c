// Epilogue for both linears. The second's results go straight to the slots of their tokens' ranks.
#pragma once
#include "gemm/staging.cuh"
#include "moe/swiglu.cuh"

struct Epilogue {
    // K is never split, so a row's bits do not depend on the tile.
    static_assert(!CAN_SPLIT && STRIP_COLUMNS == 64);
    static constexpr int STRIP_BYTES = WarpgroupPart::ROWS * STRIP_COLUMNS * 2;

    // The chore warp pulls rows at first, and would hold up the ring of tiles. It gets a copy of each that it sends.
    static constexpr bool chores_read_tiles(bool) { return false; }

    StagingWriter staging;

    static __forceinline__ Tile &handed_tile(const ExpertsParams &p, int warpgroup) {
        return shared_pointer<Tile>(p.handed_offset)[warpgroup];
    }

    // Eight lanes write 128 bytes of the row.
    static __forceinline__ void send_row(const WarpgroupPart &part, int row, Source source) {
        const int first_column = lane_index() % 8 * 8;
        u16 *to = of_rank<u16>(part.call, source.rank(), slot_offset(part.call, source.token(), source.slot())) +
                  (part.column + first_column);
        const uint4 *from = shared_pointer<uint4>(part.scratch + Staging::offset_in_piece(row, first_column));
#pragma unroll
        for (int column = 0; column < WarpgroupPart::COLUMNS; column += STRIP_COLUMNS)
            if (row < part.rows && column < part.columns)
                *(uint4 *)(to + column) = from[column / STRIP_COLUMNS * STRIP_BYTES / sizeof(uint4)];
    }

    // The caller is `warp` of WARPS. They take turns at four rows, and look up where 32 of their own go at once.
    template <int WARPS>
    static __forceinline__ void send_results(const WarpgroupPart &part, int warp) {
        constexpr int STEP = 4 * WARPS;
#pragma unroll 1
        for (int first = 4 * warp; first < part.rows; first += 8 * STEP) {
            const u32 sources =
                part.pool_rows()[min(first + lane_index() / 4 * STEP + lane_index() % 4, part.rows - 1)].source;
#pragma unroll 2
            for (int turn = 0; turn < min(ceil_div(part.rows - first, STEP), 8); turn++)
                send_row(part, first + turn * STEP + lane_index() / 8,
                         {__shfl_sync(ALL_LANES, sources, 4 * turn + lane_index() / 8)});
        }
    }

    static __forceinline__ void release_results() {
        if constexpr (RANKS > 1)
            fence_across_gpus();
    }

    static __forceinline__ void do_chores(const GemmParams &gemm) {
        const ExpertsParams &p = experts_params(gemm);
        for (StagingReader staging;; staging.make_room())
#pragma unroll 1
            for (int warpgroup = 0; warpgroup < WARPGROUPS; warpgroup++) {
                staging.wait_for(warpgroup);
                const Tile &tile = handed_tile(p, warpgroup);
                if (!uniform(tile.exists))
                    return release_results();
                send_results<1>(WarpgroupPart(p, tile, {warpgroup, 0}), 0);
            }
    }

    // A block's down tiles come after all its others, so only they wait for the chore warp.
    __forceinline__ void write_down(const WarpgroupPart &part, const Tile &tile, bool is_last, const Accumulator &sum) {
        staging.wait_for_room();
        sync_warpgroup(part.warp.warpgroup);
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            Staging::stage_bf16(part.scratch + pass * STRIP_BYTES, part.warp, sum.values[pass], Y_ROWS);
        if (part.thread < sizeof(Tile) / sizeof(int))
            ((int *)&handed_tile(part.p, part.warp.warpgroup))[part.thread] = ((const int *)&tile)[part.thread];
        if (!is_last)
            staging.hand_over(part.warp);
    }

    __forceinline__ void write_tile(const GemmParams &p, const Tile &tile, bool is_last, MathWarp warp,
                                    Accumulator &sum) {
        const SwiGlu part(experts_params(p), tile, warp);
        const int role = uniform(tile.d_batch);
        if (role == DOWN)
            write_down(part, tile, is_last, sum);
        else if (part.in_use() && role == GATE)
            part.keep_gate(sum.values[0]);
        else if (part.in_use())
            part.write_h(sum.values[0]);
        __syncwarp();
        if (role == UP && lane_index() == 0 && tile.rows > 0)
            add_release(&counts_at(part.call, tile.row)->activated, tile.columns);
        __syncwarp();
    }

    __forceinline__ void finish_last_tile(const GemmParams &p, const Tile &tile, MathWarp warp) {
        if (uniform(tile.d_batch) != DOWN)
            return;
        sync_warpgroup(warp.warpgroup);
        send_results<4>(WarpgroupPart(experts_params(p), tile, warp), warp.quarter);
        staging.keep_room();
    }

    // Ends the chore warp.
    __forceinline__ void finish(const GemmParams &p, MathWarp warp) {
        staging.wait_for_room();
        if (threadIdx.x % 128 == 0)
            handed_tile(experts_params(p), warp.warpgroup).exists = false;
        staging.hand_over(warp);
        release_results();
    }
};
