// Copies a staged subtile to rows of D that start at any element, which TMA cannot. Whole chunks of D take one store
// each, and the elements before and after them one too.
#pragma once
#include "gemm/chunks.cuh"
#include "gemm/subtile.cuh"

// Rows that are 8 apart have the same alignment in D and the same swizzle in the subtile. So a lane works out one
// chunk or element of the first 8 rows, and then only steps down.
template <int STORING_WARPS>
struct UnalignedStore {
    static constexpr int BYTES = Subtile::ELEMENT_BYTES, CHUNK = CHUNK_BYTES / BYTES, PERIOD = 8;
    const u32 start; // In shared memory.
    char *const corner;
    const i64 row_bytes;
    const int rows, columns; // Either may be negative.

    // The columns before the row's first whole chunk.
    __forceinline__ int lead_of(int row) const { return bytes_to_alignment(corner + row * row_bytes) / u32{BYTES}; }

    // Stores a column of `row` and of every 8th row below it. read(bytes down in the subtile) gives its value, and
    // write(address, value) stores that. Two rows are read at a time, as a lone warp has nothing else to do meanwhile.
    template <class Read, class Write>
    __forceinline__ void step_down(int row, int column, Read read, Write write) const {
        static_assert(SUBTILE_BYTES == 0 || Subtile::ROWS % (2 * PERIOD) == 0);
        constexpr int STEP = PERIOD * Subtile::STRIP_ROW_BYTES;
        char *to = corner + row * row_bytes + column * BYTES;
        const int end = (rows - row) * Subtile::STRIP_ROW_BYTES;
#pragma unroll 1
        for (int down = 0; down < end; down += 2 * STEP, to += PERIOD * row_bytes) {
            const auto upper = read(down), lower = read(down + STEP);
            write(to, upper);
            to += PERIOD * row_bytes;
            if (down + STEP < end)
                write(to, lower);
        }
    }

    __forceinline__ void store_chunks(int warp, u64 l2_policy) const {
        constexpr u32 ROW_CHUNKS = Subtile::COLUMNS / CHUNK;
#pragma unroll 1
        for (u32 slot = 32 * warp + lane_index(); slot < PERIOD * ROW_CHUNKS; slot += 32 * STORING_WARPS) {
            const int row = slot / ROW_CHUNKS, first = slot % ROW_CHUNKS * CHUNK, lead = lead_of(row);
            const u32 low = start + Subtile::offset_of(row, first);
            const u32 high = start + Subtile::offset_of(row, lead > 0 ? first + CHUNK : first);
            const auto read = [&](int down) {
                return cut_chunk<BYTES>(*shared_pointer<uint4>(low + down), *shared_pointer<uint4>(high + down),
                                        lead * BYTES);
            };
            if (first + lead + CHUNK <= columns)
                step_down(row, first + lead, read,
                          [&](char *to, uint4 chunk) { store_global_with_policy(to, chunk, l2_policy); });
        }
    }

    // A row's two ends have one chunk's elements between them, or none. At the edge of D they may have up to twice
    // that.
    __forceinline__ void store_ends(int warp) const {
        const u32 slots = PERIOD * CHUNK * (columns % CHUNK == 0 ? 1 : 2);
#pragma unroll 1
        for (u32 slot = 32 * warp + lane_index(); slot < slots; slot += 32 * STORING_WARPS) {
            const int row = slot / CHUNK % PERIOD, index = slot / (PERIOD * CHUNK) * CHUNK + slot % CHUNK;
            const int lead = lead_of(row), column = index < lead ? index : index + (max(columns - lead, 0) & -CHUNK);
            const u32 from = start + Subtile::offset_of(row, column);
            const auto read = [&](int down) {
                return BYTES == 2 ? *shared_pointer<u16>(from + down) : *shared_pointer<u32>(from + down);
            };
            if (column < columns)
                step_down(row, column, read, [](char *to, u32 element) { store_global<BYTES>(to, element); });
        }
    }
};
