// A tile's row scales, column scales and bias, in a ring in shared memory. The store warp requests them a tile ahead,
// so that even a tile of few stages does not wait for them.
#pragma once
#include "gemm/elementwise.cuh"
#include "gemm/stages.cuh"

using TermsRing = Ring<EPILOGUE_BARRIERS, GEMM_TERMS_SLOTS>;

struct TileTerms {
    static constexpr int COMMITS = 2 * 32; // Each lane's copies, and its plain stores.
    float rows[TILE_M];
    ColumnTerms columns[TILE_N];

    // For the terms that a call lacks.
    __forceinline__ void set_defaults(const OutputParams &p) {
#pragma unroll 1
        for (int column = lane_index(); column < TILE_N; column += 32) {
            if (!p.column_scales.data)
                columns[column].scale = 1;
            columns[column].bias = 0;
        }
#pragma unroll 1
        for (int row = lane_index(); row < TILE_M && !p.row_scales.data; row += 32)
            rows[row] = 1;
        __syncwarp();
    }

    template <class Term>
    static __forceinline__ void request_scales(Term *terms, const VectorView &view, int batch, int first, int count,
                                               int lane) {
        if (!view.data)
            return;
        const float *from = (const float *)view.data + batch * view.batch_stride + (first + lane) * view.stride;
#pragma unroll 1
        for (int i = lane; i < count; i += 32, from += 32 * view.stride)
            copy_word(address_of(terms + i), from);
    }

    // Weights and a bias belong to B's matrix, except along K, where only D has several.
    __forceinline__ void request(const OutputParams &p, const Tile &tile, u32 slot) {
        const int matrix = max(tile.b_batch, tile.d_batch);
        const int lane = lane_index();
        request_scales(columns, p.column_scales, matrix, tile.column, tile.columns, lane);
        request_scales(rows, p.row_scales, tile.a_batch, tile.row, tile.rows, lane);
        TermsRing::commit_words(slot);
#pragma unroll 2
        for (int column = lane, end = p.bias.data ? tile.columns : 0; column < end; column += 32)
            columns[column].bias = load_term(p.bias, p.bias_type, matrix, tile.column + column, 0);
        TermsRing::commit(slot);
        __syncwarp(); // Reconverge, or ptxas keeps the warp's state out of uniform registers, and spills it.
    }

    __forceinline__ float finish(const OutputParams &p, int x, int y, float sum) const {
        return finish_sum(sum, p.alpha * rows[SWAPPED ? y : x], columns[SWAPPED ? x : y]);
    }

    __forceinline__ float4 finish(const OutputParams &p, int x, int y, float4 sums) const {
        return {finish(p, x, y, sums.x), finish(p, x, y + 1, sums.y), finish(p, x + 8, y, sums.z),
                finish(p, x + 8, y + 1, sums.w)};
    }
};
