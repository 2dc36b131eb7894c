// Writes results through shared memory, so that TMA drains them while the next tile is multiplied.
#pragma once
#include "gemm/ring.cuh"
#include "gemm/tile_output.cuh"
#include "ptx/copy.cuh"

// A warpgroup stages its results in pieces of 64 X rows by PIECE_Y. A piece is made of strips, STRIP_COLUMNS wide and
// swizzled, and each strip is one TMA box: a warp that issues many small boxes has to wait for them. Warpgroups never
// wait for each other here, so one of them can keep the tensor cores busy.
struct StagedStore {
    static constexpr int PIECE_Y = Y_ROWS > 192 ? 128 : Y_ROWS;
    static constexpr int PIECES_PER_PASS = ceil_div(Y_ROWS, PIECE_Y), PIECES = X_PASSES * PIECES_PER_PASS;
    static constexpr int PIECE_ROWS = SWAPPED ? PIECE_Y : 64, PIECE_BYTES = 64 * PIECE_Y * OUTPUT_BYTES;
    static constexpr int STRIP_BYTES = STRIP_COLUMNS * OUTPUT_BYTES, CHUNK_COLUMNS = 16 / OUTPUT_BYTES;
    static_assert(!STAGED || (PIECE_BYTES == STAGING_PIECE_BYTES && (OUTPUT_BYTES == 2 || !SWAPPED)));

    const GemmParams &p;
    const Tile &tile;
    MathWarp warp;
    bool adds; // To what D holds. Needs TMA.

    static __forceinline__ u32 offset_in_piece(u32 row, u32 column) {
        return column / STRIP_COLUMNS * PIECE_ROWS * STRIP_BYTES +
               swizzle<STRIP_BYTES>(row * STRIP_BYTES + column % STRIP_COLUMNS * OUTPUT_BYTES);
    }

    // Moving along a swizzled row flips address bits, and moving down by 8 rows leaves the pattern alone.
    static __forceinline__ u32 move_along_y(u32 offset, int y) {
        if constexpr (SWAPPED)
            return offset + y * STRIP_BYTES;
        else
            return (offset ^ y % STRIP_COLUMNS * OUTPUT_BYTES) + y / STRIP_COLUMNS * PIECE_ROWS * STRIP_BYTES;
    }

    __forceinline__ void stage_bf16(u32 piece, const float *values, int y_rows) const {
        const u32 lane = lane_index(), x = warp.quarter * 16 + lane / 8 % 2 * 8, y = lane / 16 * 8;
        const u32 first = SWAPPED ? offset_in_piece(y + lane % 8, x) : offset_in_piece(x + lane % 8, y);
#pragma unroll
        for (int more = 0; more < y_rows; more += 16, values += 8)
            store_matrices<SWAPPED>(shared_address(piece + move_along_y(first, more)), pack_bf16(values[0], values[1]),
                                    pack_bf16(values[2], values[3]), pack_bf16(values[4], values[5]),
                                    pack_bf16(values[6], values[7]));
    }

    __forceinline__ void stage_fp32(u32 piece, const float *values, int y_rows) const {
        const u32 first = offset_in_piece(warp.quarter * 16 + lane_index() / 4, warp.lane_y(0));
#pragma unroll
        for (int more = 0; more < y_rows; more += 8, values += 4) {
            *shared_pointer<float2>(piece + move_along_y(first, more)) = {values[0], values[1]};
            *shared_pointer<float2>(piece + move_along_y(first, more) + 8 * STRIP_BYTES) = {values[2], values[3]};
        }
    }

    // TMA clips at the edges of D, but not at the end of a group: such a piece is copied by the lanes.
    template <int COLUMNS>
    __forceinline__ void drain(u32 piece, int first_row, int first_column) const {
        const int rows = min(uniform(tile.rows) - first_row, PIECE_ROWS);
        const int columns = min(uniform(tile.columns) - first_column, COLUMNS);
        const Coordinates corner = {uniform(tile.column) + first_column, uniform(tile.row) + first_row,
                                    uniform(tile.d_batch)};
        if (p.store_by_tma && rows > 0 && (rows == PIECE_ROWS || corner.outer + rows == p.m)) {
#pragma unroll 1
            for (int column = warp.quarter * STRIP_COLUMNS; column < columns; column += 4 * STRIP_COLUMNS)
                if (elect_one()) {
                    const Coordinates at = {output_column(p, corner.inner + column), corner.outer, corner.batch};
                    const u32 from = shared_address(piece + column * PIECE_ROWS * OUTPUT_BYTES);
                    if (adds)
                        add_box(&p.d_map, at, from);
                    else
                        store_box(&p.d_map, at, from);
                }
        } else {
            const TileOutput d(p, p.d, tile);
#pragma unroll 2
            for (int chunk = threadIdx.x % 128; chunk < rows * (COLUMNS / CHUNK_COLUMNS); chunk += 128) {
                const int row = u32(chunk) / (COLUMNS / CHUNK_COLUMNS),
                          column = u32(chunk) % (COLUMNS / CHUNK_COLUMNS) * CHUNK_COLUMNS;
                if (column < columns)
                    *(uint4 *)d.at(first_row + row, first_column + column) =
                        *shared_pointer<uint4>(piece + offset_in_piece(row, column));
            }
        }
        commit_box_stores();
    }

    template <int INDEX = 0>
    __forceinline__ void write(const Accumulator &sum) const {
        constexpr int PASS = INDEX / PIECES_PER_PASS, Y = INDEX % PIECES_PER_PASS * PIECE_Y;
        constexpr int Y_COUNT = Y_ROWS - Y < PIECE_Y ? Y_ROWS - Y : PIECE_Y;
        const bool own_buffer = p.staging_pieces == PIECES;
        const u32 piece =
            p.scratch_offset + (warp.warpgroup * p.staging_pieces + (own_buffer ? INDEX : 0)) * PIECE_BYTES;
        if (own_buffer)
            wait_for_box_stores<PIECES - 1>();
        else
            wait_for_box_stores<0>();
        sync_warpgroup(warp.warpgroup);
        if constexpr (OUTPUT_BYTES == 2)
            stage_bf16(piece, sum.values[PASS] + Y / 2, Y_COUNT);
        else
            stage_fp32(piece, sum.values[PASS] + Y / 2, Y_COUNT);
        fence_for_async_reads();
        sync_warpgroup(warp.warpgroup);
        if constexpr (SWAPPED)
            drain<64>(piece, Y, warp.warpgroup_x(PASS));
        else
            drain<Y_COUNT>(piece, warp.warpgroup_x(PASS), Y);
        if constexpr (INDEX + 1 < PIECES)
            write<INDEX + 1>(sum);
    }
};
