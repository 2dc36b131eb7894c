// A tile of codes in shared memory. It lets a block read along whichever dimension the checkpoint has contiguous, and
// write in another order.
#pragma once
#include "weights/pack_common.cuh"

constexpr int TILE_VECTORS = PACK_TILE_BYTES / 16, VECTORS_PER_THREAD = PACK_TILE_ROWS * TILE_VECTORS / PACK_THREADS;

struct CodeTile {
    uint4 vectors[PACK_TILE_ROWS][TILE_VECTORS];

    // Swizzled, so that eight vectors of a row, of neighbouring rows, or of rows 8 apart lie in different banks.
    __forceinline__ uint4 &vector(int row, int index) { return vectors[row][index ^ ((row + row / 8) & 7)]; }
    __forceinline__ u32 &word(int row, int index) { return ((u32 *)&vector(row, index >> 2))[index & 3]; }
};

// Neighbouring blocks read neighbouring bytes, so that they share what L2 fetches. In activation order, all
// blocks of a panel share words, unless a word has only one column.
struct TilePlace {
    int first_row, column; // The first packed row, and the tile's number along K.

    __forceinline__ explicit TilePlace(const pack_params &p) {
        const bool rows_first = is_transposed(p.codes) && (!p.is_indexed || p.layout == LAYOUT_AWQ);
        const u32 inner = rows_first ? p.row_tiles : p.column_tiles, slow = blockIdx.x / inner;
        const u32 fast = blockIdx.x - slow * inner;
        first_row = (p.first_packed_row / PACK_TILE_ROWS + (rows_first ? fast : slow)) * PACK_TILE_ROWS;
        column = rows_first ? slow : fast;
    }
};

// With loads of a `Piece`, which lie `stride` bytes apart.
template <class Piece>
__forceinline__ void load_pieces(const pack_params &p, CodeTile &tile, int first_row, i64 first_byte, i64 end_byte,
                                 i64 stride) {
    constexpr int BYTES = sizeof(Piece), PIECES = 16 / BYTES, AT_ONCE = BYTES >= 4 ? VECTORS_PER_THREAD : 1;
    const bool rows_first = is_transposed(p.codes);
    const int bytes = int(min(end_byte - first_byte, i64(PACK_TILE_BYTES)));
    const char *corner = element_of(p.codes, source_row(p, first_row), 0) + first_byte / BYTES * stride;
    const auto row_of = [&](u32 item) { return int(rows_first ? item % PACK_TILE_ROWS : item / TILE_VECTORS); };
    const auto index_of = [&](u32 item) { return int(rows_first ? item / PACK_TILE_ROWS : item % TILE_VECTORS); };
#pragma unroll 1
    for (int done = 0; done < VECTORS_PER_THREAD; done += AT_ONCE) {
        uint4 loaded[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const u32 item = threadIdx.x + (done + i) * PACK_THREADS;
            const int row = row_of(item), index = index_of(item);
            const char *from = corner + row * p.codes.row_stride + index * PIECES * stride;
            u32 *words = (u32 *)&loaded[i];
#pragma unroll
            for (int piece = 0; piece < PIECES; piece++) {
                if (!has_row(p, first_row + row) || index * 16 + piece * BYTES >= bytes)
                    continue;
                if constexpr (BYTES == 16)
                    loaded[i] = *(const uint4 *)from;
                else
                    words[piece * BYTES / 4] |= u32(*(const Piece *)(from + piece * stride)) << piece * BYTES % 4 * 8;
            }
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const u32 item = threadIdx.x + (done + i) * PACK_THREADS;
            tile.vector(row_of(item), index_of(item)) = loaded[i];
        }
    }
}

// Loads each row from `first_byte`, which starts an element, with the widest loads that stay aligned and inside the
// row. Rows that the part lacks become zeros, and bytes from `end_byte` on mean nothing.
__forceinline__ void load_tile(const pack_params &p, CodeTile &tile, int first_row, i64 first_byte, i64 end_byte) {
    const bool is_contiguous = p.codes.column_stride == p.element_bytes;
    const u32 offsets = u32(u64(element_of(p.codes, 0, 0)) | p.codes.row_stride | p.code_bytes | first_byte) | 16;
    const int widest = is_contiguous ? offsets & -offsets : p.element_bytes;
    if (widest == 16)
        load_pieces<uint4>(p, tile, first_row, first_byte, end_byte, 16);
    else if (widest >= 4)
        load_pieces<u32>(p, tile, first_row, first_byte, end_byte, is_contiguous ? 4 : p.codes.column_stride);
    else if (widest == 2)
        load_pieces<u16>(p, tile, first_row, first_byte, end_byte, is_contiguous ? 2 : p.codes.column_stride);
    else
        load_pieces<u8>(p, tile, first_row, first_byte, end_byte, p.codes.column_stride);
}
