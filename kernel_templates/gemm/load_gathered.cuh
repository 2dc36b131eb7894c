// The ALoader for rows of A that lie anywhere, such as an expert's tokens. TMA would need an instruction for each row,
// so lanes copy them: eight lanes to a row's strip, swizzled as TMA would. Each block loads all of its own rows.
#pragma once
#include "gemm/stages.cuh"

struct GatherALoader {
    using Params = GatherParams;
    static constexpr int COMMITS = 32;
    static constexpr bool USES_STORE_WARP = false;
    static_assert(A_IS_GATHERED && !A_MN_MAJOR && A_ROW_BYTES % STRIP_BYTES == 0);
    static constexpr int ROWS_AT_ONCE = 4, BATCH = TILE_M < 16 ? TILE_M / ROWS_AT_ONCE : 4,
                         BATCH_ROWS = BATCH * ROWS_AT_ONCE;
    static_assert(TILE_M % BATCH_ROWS == 0);

    static __forceinline__ void set_up(const Params &) {}
    static __forceinline__ void await(const Params &, const Tile &) { wait_for_earlier_kernels(); }
    static __forceinline__ void start_in_consumer(const Params &, ConsumerWarp) {}
    static __forceinline__ void run_in_store_warp(const Params &) {}

    // The byte offsets of the tile's rows in A, in shared memory. Rows past the tile's repeat its last. Eight lanes
    // take every fourth row, and find those of a batch in one load.
    static __forceinline__ void find_rows(const Params &p, const Tile &tile, int rows) {
        const int lane = lane_index(), place = (lane & 16) + lane % 4 * 4 + lane % 16 / 4;
        u32 sources[ceil_div(TILE_M, 32)];
#pragma unroll
        for (int first = 0; first < TILE_M; first += 32)
            sources[first / 32] = first < rows ? p.rows[tile.row + min(first + lane, rows - 1)] : 0;
        __syncwarp(); // [barrier] After the last tile's reads, and then before this one's.
#pragma unroll
        for (int first = 0; first < TILE_M; first += 32)
            shared_pointer<u32>(p.table_offset)[first + place] = sources[first / 32] * p.row_stride;
        __syncwarp();
    }

    // `byte` is this lane's place in a row. Outside the row it writes zeros. A copy holds its address registers for
    // some 30 cycles. Each batch's are made in the iteration before, or ptxas would give them all the same ones.
    static __forceinline__ void copy_strip(const Params &p, u32 strip, int rows, int byte) {
        const bool exists = u32(byte) < p.row_bytes;
        const char *const column = computed_once((char *)p.data + (exists ? byte : 0));
        const uint4 *offsets = shared_pointer<uint4>(p.table_offset) + lane_index() / 8;
        const char *from[] = {column + offsets->x, column + offsets->y, column + offsets->z, column + offsets->w};
        u32 to = strip + swizzle<STRIP_BYTES>(16 * lane_index());
#pragma unroll 1
        for (; rows > 0; rows -= BATCH_ROWS, to += BATCH_ROWS * STRIP_BYTES) {
            offsets += rows > BATCH_ROWS ? ROWS_AT_ONCE : 0;
            const uint4 next = *offsets;
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                stream_quad((to ^ i % 2 * 16 * ROWS_AT_ONCE) + i * ROWS_AT_ONCE * STRIP_BYTES, from[i], exists);
            from[0] = column + next.x, from[1] = column + next.y, from[2] = column + next.z, from[3] = column + next.w;
        }
    }

    static __forceinline__ void load(const Params &p, const ClusterPlace &, const Tile &tile, StageWriter &stages,
                                     bool) {
        await(p, tile);
        const int rows = uniform(tile.rows);
        find_rows(p, tile, rows);
        int byte = uniform(tile.k_first) * A_ROW_BYTES + lane_index() % 8 * 16 - p.lead_bytes;
#pragma unroll 1
        for (int left = uniform(tile.k_count); left > 0; left--) {
            const Stage stage = stages.acquire();
#pragma unroll 1
            for (int strip = 0; strip < A_ROW_BYTES / STRIP_BYTES; strip++, byte += STRIP_BYTES)
                copy_strip(p, stage.operands() + strip * TILE_M * STRIP_BYTES, rows, byte);
            StageRing::commit_words(stage.slot);
        }
    }
};
