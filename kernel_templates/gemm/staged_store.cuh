// Writes BF16 results through shared memory, so that TMA drains them while the next tile is multiplied.
#pragma once
#include "gemm/ring.cuh"
#include "gemm/tile_output.cuh"
#include "ptx/copy.cuh"

// A warpgroup stages its results in pieces of 64 X rows by PIECE_Y. A piece is made of strips, STRIP_COLUMNS wide and
// swizzled, and each 16 rows of a strip are one TMA box. Warpgroups never wait for each other here, so one of them
// keeps the tensor cores busy.
struct StagedStore {
    static constexpr int PIECE_Y = Y_ROWS > 192 ? 128 : Y_ROWS;
    static constexpr int PIECES_PER_PASS = ceil_div(Y_ROWS, PIECE_Y), PIECES = X_PASSES * PIECES_PER_PASS;
    static constexpr int PIECE_ROWS = SWAPPED ? PIECE_Y : 64, PIECE_BYTES = 64 * PIECE_Y * 2;
    static constexpr int STRIP_BYTES = 2 * STRIP_COLUMNS, BOX_ROWS = 16;
    static_assert(!STAGED || PIECE_BYTES == STAGING_PIECE_BYTES);

    const GemmParams &p;
    const Tile &tile;
    MathWarp warp;

    static __forceinline__ u32 offset_in_piece(u32 row, u32 column) {
        return column / STRIP_COLUMNS * PIECE_ROWS * STRIP_BYTES +
               swizzle<STRIP_BYTES>(row * STRIP_BYTES + column % STRIP_COLUMNS * 2);
    }

    // A warp holds whole rows of D, unless SWAPPED.
    __forceinline__ void sync_writers() const {
        if constexpr (SWAPPED)
            sync_warpgroup(warp.warpgroup);
        else
            __syncwarp();
    }

    __forceinline__ void stage(u32 piece, const float *values, int y_rows) const {
        const u32 lane = lane_index(), x = warp.quarter * 16 + lane / 8 % 2 * 8, y = lane / 16 * 8;
        const u32 first = SWAPPED ? offset_in_piece(y + lane % 8, x) : offset_in_piece(x + lane % 8, y);
#pragma unroll
        for (int more = 0; more < y_rows; more += 16, values += 8) {
            // Moving along a swizzled row flips address bits, and moving down by 16 rows leaves the pattern alone.
            const u32 offset = SWAPPED ? first + more * STRIP_BYTES
                                       : (first ^ more % STRIP_COLUMNS * 2) + more / STRIP_COLUMNS * 64 * STRIP_BYTES;
            store_matrices<SWAPPED>(shared_address(piece + offset), pack_bf16(values[0], values[1]),
                                    pack_bf16(values[2], values[3]), pack_bf16(values[4], values[5]),
                                    pack_bf16(values[6], values[7]));
        }
    }

    // TMA clips at the edges of D, but not at the end of a group: boxes that cross `rows` are copied by the lanes.
    template <int COLUMNS>
    __forceinline__ void drain(u32 piece, int first_row, int first_column) const {
        const int rows = min(uniform(tile.rows) - first_row, PIECE_ROWS);
        const int columns = min(uniform(tile.columns) - first_column, COLUMNS);
#pragma unroll 1
        for (int row = warp.quarter * BOX_ROWS; row < rows; row += 4 * BOX_ROWS) {
            if (p.store_by_tma && row + BOX_ROWS <= rows) {
                const Coordinates corner = {uniform(tile.column) + first_column, uniform(tile.row) + first_row + row,
                                            uniform(tile.d_batch)};
                if (elect_one())
#pragma unroll
                    for (int column = 0; column < COLUMNS; column += STRIP_COLUMNS)
                        if (column < columns)
                            store_box(&p.d_map, {output_column(p, corner.inner + column), corner.outer, corner.batch},
                                      shared_address(piece + column * PIECE_ROWS * 2 + row * STRIP_BYTES));
                continue;
            }
            const TileOutput d(p, p.d, tile);
#pragma unroll 2
            for (u32 chunk = lane_index(); chunk < BOX_ROWS * COLUMNS / 8; chunk += 32) {
                const int chunk_row = row + chunk / (COLUMNS / 8), column = chunk % (COLUMNS / 8) * 8;
                if (chunk_row < rows && column < columns)
                    *(uint4 *)d.at(first_row + chunk_row, first_column + column) =
                        *shared_pointer<uint4>(piece + offset_in_piece(chunk_row, column));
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
        sync_writers();
        stage(piece, sum.values[PASS] + Y / 2, Y_COUNT);
        fence_for_async_reads();
        sync_writers();
        if constexpr (SWAPPED)
            drain<64>(piece, Y, warp.warpgroup_x(PASS));
        else
            drain<Y_COUNT>(piece, warp.warpgroup_x(PASS), Y);
        if constexpr (INDEX + 1 < PIECES)
            write<INDEX + 1>(sum);
    }
};
