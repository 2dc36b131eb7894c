// A tile of D, and how warps share it.
//
// wgmma multiplies 64 rows of an operand X by any multiple of 8 rows of an operand Y. X is A, unless SWAPPED: with few
// tokens, B takes the 64-row side. A warpgroup owns X_PASSES x 64 rows of X and all of Y. A warp's results come in
// units of 16 X rows by 8 Y rows, of which lane l holds (l / 4, l % 4 * 2), its Y neighbour, and the same 8 X rows on.
#pragma once
#include "gemm/params.h"
#include "ptx/wgmma.cuh"

constexpr int ROW_BYTES = 128;
constexpr int MATH_WARPS = 4 * WARPGROUPS;
constexpr int X_ROWS = SWAPPED ? TILE_N : TILE_M, Y_ROWS = SWAPPED ? TILE_M : TILE_N;
constexpr int X_PASSES = X_ROWS / (64 * WARPGROUPS), Y_UNITS = Y_ROWS / 8;
constexpr int Y_PASSES = Y_ROWS / MMA_WIDTH;

// A stage holds one K block of the tile's rows of A, then of B.
constexpr int B_OFFSET = TILE_M * ROW_BYTES;
constexpr int X_OFFSET = SWAPPED ? B_OFFSET : 0, Y_OFFSET = SWAPPED ? 0 : B_OFFSET;

static_assert(X_PASSES * 64 * WARPGROUPS == X_ROWS && Y_ROWS % MMA_WIDTH == 0);
static_assert(OPERAND_BYTES == B_OFFSET + TILE_N * B_ROW_BYTES);

__forceinline__ u32 operator/(u32 dividend, const Divisor &divisor) {
    return u64{dividend} * divisor.multiplier >> divisor.shift;
}

// All that a warp needs before its first wgmma, which one load brings.
struct alignas(16) TileSize {
    int rows, columns; // At the edge of a cluster's tile there may be none.
    int k_count;
    int exists;

    __forceinline__ int x_count() const { return SWAPPED ? columns : rows; }
    __forceinline__ int y_count() const { return SWAPPED ? rows : columns; }
};

struct Tile : TileSize {
    int row;    // In A and D.
    int column; // In D, and so a row of B.
    int a_batch, b_batch, d_batch;
    int padding_rows; // After `rows`, to be set to zero.
    int k_first;
    int b_gap; // If B_HAS_GAP: rows of B that lie between the two halves of the tile's.
};

struct MathWarp {
    int warpgroup, quarter;

    __forceinline__ int index() const { return 4 * warpgroup + quarter; }
    __forceinline__ int warpgroup_x(int pass) const { return (warpgroup * X_PASSES + pass) * 64; }
    __forceinline__ int lane_x(int pass) const { return warpgroup_x(pass) + quarter * 16 + lane_index() / 4; }
    __forceinline__ int lane_y(int unit) const { return unit * 8 + lane_index() % 4 * 2; }
};

struct Accumulator {
    float values[X_PASSES][4 * Y_UNITS] = {};

    __forceinline__ float4 unit(int pass, int index) const {
        const float *at = values[pass] + 4 * index;
        return {at[0], at[1], at[2], at[3]};
    }

    __forceinline__ void add_to_unit(int pass, int index, float4 addend) {
        float *at = values[pass] + 4 * index;
        at[0] += addend.x, at[1] += addend.y, at[2] += addend.z, at[3] += addend.w;
    }

    // Pinned, or the compiler would leave it until the next tile is waiting.
    __forceinline__ void clear() {
#pragma unroll
        for (int i = 0; i < X_PASSES * 4 * Y_UNITS; i++)
            values[i / (4 * Y_UNITS)][i % (4 * Y_UNITS)] = 0;
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            pin_registers<4 * Y_UNITS>(values[pass]);
    }

    // `half` is 0 for the lane's first X row, and 1 for the one 8 rows on.
    __forceinline__ void scale_row(int pass, int half, float factor) {
#pragma unroll
        for (int i = 2 * half; i < 4 * Y_UNITS; i += 4)
            values[pass][i] *= factor, values[pass][i + 1] *= factor;
    }
};
