// Epilogue that adds C in FP32, rounds once and stores D.
#pragma once
#include "gemm/piece_store.cuh"
#include "ptx/global_memory.cuh"

struct Epilogue {
    static constexpr bool has_chores(bool schedule_pads) { return STAGED || HAS_C || schedule_pads; }

    StagingWriter staging;

    // TMA can add to an FP32 D that is also C. Each element gets one sum, so the order cannot vary.
    static __forceinline__ bool adds_in_place(const GemmParams &p) {
        return HAS_C && STAGED && OUTPUT_BYTES == 4 && p.store_by_tma && p.c.data == p.d.data &&
               p.c.row_stride == p.d.row_stride && p.c.batch_stride == p.d.batch_stride;
    }

    // While the tile is multiplied: zero the padding rows, and bring C into L2.
    static __forceinline__ void prepare_output(const GemmParams &p, const Tile &tile) {
        constexpr int CHUNK_COLUMNS = 16 / OUTPUT_BYTES, CHUNKS = TILE_N / CHUNK_COLUMNS;
        const TileOutput d(p, p.d, tile);
        for (u32 chunk = lane_index(), chunks = tile.padding_rows * CHUNKS; chunk < chunks; chunk += 32)
            if (const int column = chunk % CHUNKS * CHUNK_COLUMNS; column < d.columns)
                *(uint4 *)d.at(d.rows + chunk / CHUNKS, column) = {};
        if constexpr (HAS_C) {
            const TileOutput c(p, p.c, tile);
            for (int row = lane_index(); row < c.rows; row += 32)
                for (int column = 0; column < c.columns; column += 128 / OUTPUT_BYTES)
                    prefetch_line(c.at(row, column));
        }
    }

    static __forceinline__ void do_chores(const GemmParams &p) {
        wait_for_earlier_kernels();
        StagingReader staging;
        for (TileReader tiles; tiles.wait().exists; tiles.release()) {
            prepare_output(p, tiles.tile());
            if constexpr (STAGED)
                if (!CAN_SPLIT || p.split == 1)
                    PieceStore{p, tiles.tile(), adds_in_place(p)}.drain(staging, !tiles.wait_for_next().exists);
        }
    }

    struct UnitWriter {
        const TileOutput c, d;

        __forceinline__ UnitWriter(const GemmParams &p, const Tile &tile) : c(p, p.c, tile), d(p, p.d, tile) {}

        __forceinline__ void operator()(int x, int y, float4 unit) const {
            d.store_unit(x, y, HAS_C ? unit + c.load_unit(x, y) : unit);
        }
    };

    template <class Visit>
    static __forceinline__ void for_each_unit(Visit visit) {
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
#pragma unroll
            for (int unit = 0; unit < Y_UNITS; unit++)
                visit(pass, unit);
    }

    // All of C is read before any of D is written: they may be the same memory, so mixing would serialize the loads.
    __forceinline__ void write_tile(const GemmParams &p, const Tile &tile, bool is_last, MathWarp warp,
                                    Accumulator &sum) {
        if (HAS_C && !adds_in_place(p)) {
            const TileOutput c(p, p.c, tile);
            for_each_unit([&](int pass, int unit) {
                sum.add_to_unit(pass, unit, c.load_unit(warp.lane_x(pass), warp.lane_y(unit)));
            });
        }
        if constexpr (STAGED) {
            staging.write(p, is_last, warp, sum);
        } else {
            const TileOutput d(p, p.d, tile);
            for_each_unit(
                [&](int pass, int unit) { d.store_unit(warp.lane_x(pass), warp.lane_y(unit), sum.unit(pass, unit)); });
        }
    }

    static __forceinline__ void finish_last_tile(const GemmParams &p, const Tile &tile, MathWarp warp) {
        if constexpr (STAGED)
            PieceStore{p, tile, adds_in_place(p)}.store_last(warp);
    }
};
