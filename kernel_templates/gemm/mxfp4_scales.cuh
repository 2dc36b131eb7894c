// Loads a stage's scales for MXFP4 math: one for each row of A, then a word of four exponents for each row of B.
#pragma once
#include "gemm/block_scales.cuh"
#include "gemm/interleaved_rows.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/scalar_math.cuh"

// An FP32 scale that no exponent stands for is staged as this one, which fits no window and so takes the slow path.
constexpr u32 NO_EXPONENT = 255;
// 2^-127 as FP32, and in its low byte as UE8M0.
constexpr u32 LEAST_SCALE = 1 << 22;

__forceinline__ u32 exponent_of_fp32(u32 bits) {
    return bits == LEAST_SCALE || (bits != 0 && (bits & 0x807fffff) == 0) ? bits >> 23 : NO_EXPONENT;
}

// The values of a stage's scales of B, for the slow path.
struct GroupScales {
    const Mxfp4ScaleParams &p;
    const Tile &tile;
    int blocks_left; // Of the tile's K, with this stage's.

    __forceinline__ float value(u32 exponent, int row, int group) const {
        if (B_SCALES_IN_WORDS || exponent != NO_EXPONENT || p.gathered_bytes != 4)
            return ue8m0_to_float(exponent);
        const ScaleView &view = p.b;
        return view.data[tile.b_batch * view.batch_stride + (tile.column + row) * view.row_stride +
                         (4 * (tile.k_first + tile.k_count - blocks_left) + group) * view.k_stride];
    }
};

struct Mxfp4ScaleLoad {
    static constexpr int COMMITS = SCALE_COMMITS, BATCH = 8;
    const Mxfp4ScaleParams &p;
    const Tile &tile;
    ScaleColumn<A_SCALE_K && !A_BRINGS_SCALES ? TILE_M : 0, 1, 1, true> a{p.a, tile.row, tile.rows, tile.a_batch,
                                                                          tile.k_first};
    ScaleColumn<TILE_N> words{p.b, tile.column, tile.columns, tile.b_batch, tile.k_first};
    TransposedScaleWords transposed_words{p.b, tile};
    int lane_group = 4 * tile.k_first + lane_index() % 4;

    __forceinline__ Mxfp4ScaleLoad(const Mxfp4ScaleParams &p, const Tile &tile) : p(p), tile(tile) {}

    // For B's scales that do not lie in whole words: FP32 ones, or bytes in ragged rows. A quad of lanes takes a row.
    template <int BYTES>
    __forceinline__ void gather(u32 to_offset) {
        const ScaleView &view = p.b;
        const int lane_rows = lane_group < p.gathered_groups ? tile.columns - lane_index() / 4 : 0;
        const char *from =
            (const char *)view.data + BYTES * (tile.b_batch * view.batch_stride + lane_group * view.k_stride +
                                               (tile.column + lane_index() / 4) * view.row_stride);
#pragma unroll 1
        for (int first = 0; first < TILE_N; first += 8 * BATCH) {
            u32 loaded[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++, from += 8 * BYTES * view.row_stride)
                loaded[i] = first + 8 * i < lane_rows ? load_and_fetch_ahead<BYTES>(from) : LEAST_SCALE;
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                *shared_pointer<u8>(to_offset + 4 * (first + 8 * i) + lane_index()) =
                    BYTES == 4 ? exponent_of_fp32(loaded[i]) : loaded[i];
        }
        lane_group += 4;
    }

    __forceinline__ void fill(const Stage &stage) {
        const bool in_words = B_SCALES_IN_WORDS || p.gathered_bytes == 0;
        a.load_next(stage, 0);
        if (B_UP_ROW != 0)
            transposed_words.load_next(stage, 4 * TILE_M);
        else if (in_words)
            words.load_next(stage, 4 * TILE_M);
        else if (p.gathered_bytes == 1)
            gather<1>(stage.scales_offset() + 4 * TILE_M);
        else
            gather<4>(stage.scales_offset() + 4 * TILE_M);
        commit_scales(stage, !in_words);
    }
};
