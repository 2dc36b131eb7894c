// Reads and writes a tile's part of C and D straight from registers, one unit at a time.
#pragma once
#include "gemm/output.cuh"
#include "gemm/tile.cuh"

// The column of D for a column of the product.
__forceinline__ int output_column(const GemmParams &p, int column) {
    if constexpr (HEAD_GAPS)
        return column + u32(column + p.head_width - p.head_left) / p.head_width * p.head_mid;
    return column;
}

// Rows and columns count from the tile's corner.
struct TileOutput {
    const GemmParams &p;
    const i64 row_bytes;
    char *const corner;
    const int first_column, rows, columns;

    __forceinline__ TileOutput(const GemmParams &p, const OutputView &view, const Tile &tile)
        : p(p), row_bytes(view.row_stride * OUTPUT_BYTES),
          corner(element_at(view, tile.d_batch, tile.row, HEAD_GAPS ? 0 : tile.column)), first_column(tile.column),
          rows(tile.rows), columns(tile.columns) {}

    __forceinline__ bool holds(int row, int column) const { return row < rows && column < columns; }

    __forceinline__ char *at(int row, int column) const {
        return corner + row * row_bytes +
               i64{HEAD_GAPS ? output_column(p, first_column + column) : column} * OUTPUT_BYTES;
    }

    // The two values at one X row: neighbours in memory, unless SWAPPED.
    __forceinline__ float2 load_along_y(int x, int y) const {
        if constexpr (SWAPPED)
            return {holds(y, x) ? load_element(at(y, x)) : 0, holds(y + 1, x) ? load_element(at(y + 1, x)) : 0};
        else
            return holds(x, y) ? load_pair(at(x, y)) : float2{};
    }

    __forceinline__ void store_along_y(int x, int y, float2 values) const {
        if constexpr (SWAPPED) {
            if (holds(y, x))
                store_element(at(y, x), values.x);
            if (holds(y + 1, x))
                store_element(at(y + 1, x), values.y);
        } else if (holds(x, y)) {
            store_pair(at(x, y), values);
        }
    }

    __forceinline__ float4 load_unit(int x, int y) const {
        const float2 upper = load_along_y(x, y), lower = load_along_y(x + 8, y);
        return {upper.x, upper.y, lower.x, lower.y};
    }

    __forceinline__ void store_unit(int x, int y, float4 values) const {
        store_along_y(x, y, {values.x, values.y});
        store_along_y(x + 8, y, {values.z, values.w});
    }
};
