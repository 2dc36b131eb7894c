// Mega MoE's weights in the order in which engines store them for DeepGEMM, if B_UP_ROW is not 0. Tiles count rows as
// ever, with the first linear's up rows from B_UP_ROW on. In memory, eight gate rows alternate with their eight up
// rows, and each 128 of MXFP4's scale rows are a 4 x 32 matrix, transposed. The loaders undo both, so a stage looks as
// it does in any other order.
#pragma once
#include "gemm/stages.cuh"

static_assert(B_UP_ROW % 128 == 0);

__forceinline__ bool has_interleaved_rows(const Tile &tile) {
    return B_UP_ROW != 0 && tile.operands() == 0;
}

// In a tensor map of (K, 16 rows, every expert's runs of 16), whose box takes eight rows of each run.
__forceinline__ Coordinates interleaved_box(int k, int row, int expert) {
    const bool is_up = row >= B_UP_ROW;
    return {k, 8 * is_up, ((expert - is_up) * B_UP_ROW + row) / 8};
}

// A word of scales for each of a tile's rows of B, for one stage after another.
struct TransposedScaleWords {
    const ScaleView &view;
    const bool interleaved;
    const int rows; // A multiple of 128.
    const float *next;

    // Of a gate row, or of the second linear's. It only moves bits, so a sum of distinct bits gives a sum.
    __forceinline__ int stored_row(int row) const {
        const int at = interleaved ? row / 8 * 16 + row % 8 : row;
        return at / 128 * 128 + at % 32 * 4 + at / 32 % 4;
    }

    __forceinline__ TransposedScaleWords(const ScaleView &view, const Tile &tile)
        : view(view), interleaved(has_interleaved_rows(tile)), rows(tile.columns) {
        const bool is_up = interleaved && tile.column >= B_UP_ROW;
        const int lane_row = stored_row(tile.column - is_up * B_UP_ROW + lane_index()) + 32 * is_up;
        next = view.data + tile.b_batch * view.batch_stride + tile.k_first * view.k_stride + lane_row * view.row_stride;
    }

    // As ScaleColumn's.
    __forceinline__ void load_next(const Stage &stage, u32 offset) {
        const u32 to = shared_address(stage.scales_offset() + offset) + 4 * lane_index();
        jitter();
        // The warp has no registers for the addresses of more than 128 rows.
#pragma unroll 1
        for (int first = 0; first < min(rows, TILE_N); first += 128) {
            const float *from = next + stored_row(first) * view.row_stride;
#pragma unroll
            for (int row = 0; row < 128; row += 32)
                copy_word(to + 4 * (first + row), from + stored_row(row) * view.row_stride);
        }
        next += view.k_stride;
    }
};
