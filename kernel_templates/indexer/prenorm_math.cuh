// A warp's sums in the pre-norm GEMM. A dot product allows any order of K, so each lane takes eight adjacent values of
// a row in one load, and passes them to mma in that order.
#pragma once
#include "common/elements.cuh"
#include "indexer/prenorm_work.cuh"
#include "ptx/mma_tf32.cuh"

__forceinline__ void load_words(const char *rows, u32 offset, u32 *to) {
    const uint4 words = *(const uint4 *)(rows + swizzle<128>(offset));
    to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
}

struct WarpSums {
    float products[ROW_TILES][COLUMN_TILES][4] = {}, squares[2 * ROW_TILES] = {};

    __forceinline__ void multiply(const u32 (&a)[2 * ROW_TILES][4], const u32 (&b)[COLUMN_TILES][8]) {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            float2 values[2 * ROW_TILES];
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; i++) {
                values[i] = unpack_pair<INPUT_TYPE>(a[i][pair]); // TF32 holds both BF16 and FP16 exactly.
                squares[i] = fmaf(values[i].x, values[i].x, fmaf(values[i].y, values[i].y, squares[i]));
            }
#pragma unroll
            for (int j = 0; j < COLUMN_TILES; j++) {
                const u32 first = round_to_tf32(b[j][2 * pair]), second = round_to_tf32(b[j][2 * pair + 1]);
#pragma unroll
                for (int i = 0; i < ROW_TILES; i++)
                    mma_tf32(products[i][j], values[2 * i], values[2 * i + 1], first, second);
            }
        }
    }

    // Rows past the tile's hold junk, which reaches only their own sums.
    __forceinline__ void add_steps(const Stage &stage, int warp_row) {
        const int row = row_of_lane(lane_index()), quad = lane_index() / 4, part = lane_index() % 4;
#pragma unroll(IS_TALL ? 1 : STEPS)
        for (int step = 0; step < STEPS; step++) {
            u32 a[2 * ROW_TILES][4], b[COLUMN_TILES][8];
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; i++)
                load_words(stage.a + (warp_row + 8 * i) * 128, row * 128 + 64 * step + 16 * part, a[i]);
#pragma unroll
            for (int j = 0; j < 2 * COLUMN_TILES; j++)
                load_words(stage.b[step] + j / 2 * 1024, 128 * quad + 32 * part + j % 2 * 16, b[j / 2] + j % 2 * 4);
            multiply(a, b);
        }
    }

    // Tensor cores truncate as they add, so their error grows with the length of a sum. Each stage's sums therefore
    // start from zero, and are added with rounding.
    __forceinline__ void add(const Stage &stage, int warp_row) {
        WarpSums own;
        own.add_steps(stage, warp_row);
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; i++) {
            squares[i] += own.squares[i];
#pragma unroll
            for (int j = 0; j < 2 * COLUMN_TILES; j++)
                products[i / 2][j / 2][i % 2 * 2 + j % 2] += own.products[i / 2][j / 2][i % 2 * 2 + j % 2];
        }
    }

    // The lane's part of 16 rows and 8 columns, in mma's order. After the last tile of columns comes one whose first
    // column has the sums of squares.
    __forceinline__ float4 fragment(int i, int j) const {
        if (j < COLUMN_TILES)
            return {products[i][j][0], products[i][j][1], products[i][j][2], products[i][j][3]};
        const auto of_quad = [](float own) {
            own += __shfl_xor_sync(ALL_LANES, own, 1);
            return own + __shfl_xor_sync(ALL_LANES, own, 2);
        };
        return {of_quad(squares[2 * i]), 0, of_quad(squares[2 * i + 1]), 0};
    }
};
