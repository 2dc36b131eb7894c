// A stage's scales for math_fp8_groups.cuh. Each operand has a table of FP32 values, with a column for each of its
// blocks of K. The scale warp copies FP32 scales straight there. UE8M0 ones come as a word of four for each row, which
// the consumers expand: that way the scale warp never waits for a load, and no scale is converted by every lane that
// uses it.
//
// TMA fills the operands with zeros past K. Groups there take the last scales that exist, so they add zero, and
// whatever lies beyond those is never used.
#pragma once
#include "gemm/block_scales.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/scalar_math.cuh"

extern const int A_HAS_EXPONENTS, B_HAS_EXPONENTS; // The scales are UE8M0 or UE8M0X4, for each 1 x 32.

// The scales of an operand with ROWS rows in the tile, from OFFSET to END in a stage's scales. A BLOCK_K of 0: it has
// none.
template <u32 OFFSET, int ROWS, int BLOCK_ROWS, int BLOCK_K, bool HAS_EXPONENTS, bool IS_X>
struct ScaleTable {
    static_assert(!HAS_EXPONENTS || (BLOCK_ROWS == 1 && BLOCK_K == 32));
    static constexpr bool EXISTS = BLOCK_K > 0;
    static constexpr int COLUMN_K = EXISTS ? BLOCK_K : STAGE_K, COLUMNS = STAGE_K / COLUMN_K;
    // A value serves GRAIN rows, which lie in one block wherever the tile starts.
    static constexpr int GRAIN = (ROWS | BLOCK_ROWS) & -(ROWS | BLOCK_ROWS), COUNT = EXISTS ? ROWS / GRAIN : 0;
    using Copier = ScaleColumn<COUNT, GRAIN, BLOCK_ROWS, false, HAS_EXPONENTS ? 1 : COLUMNS>;
    static constexpr int COLUMN_BYTES = Copier::COLUMN_BYTES, TABLE_BYTES = COLUMNS * COLUMN_BYTES;
    // Warpgroups share Y. Each expands it into a table of its own, so that none waits for another.
    static constexpr int TABLES = HAS_EXPONENTS && !IS_X ? WARPGROUPS : 1;
    static constexpr u32 WORDS = OFFSET + TABLES * TABLE_BYTES, END = WORDS + (HAS_EXPONENTS ? COLUMN_BYTES : 0);

    // `k_left` is the K from the stage's start on.
    static __forceinline__ int last_column(int k_left) { return u32(k_left - 1) / COLUMN_K; }

    // In the scale warp.
    struct Load {
        const GroupScaleView &from;
        const int first_row, rows, batch;
        Copier copier;

        __forceinline__ Load(const GroupScaleView &from, int first_row, int rows, int batch, int k_block)
            : from(from), first_row(first_row), rows(rows), batch(batch),
              copier(from.view, first_row, rows, batch, k_block) {}

        __forceinline__ bool is_gathered() const { return HAS_EXPONENTS && from.in_bytes; }

        __forceinline__ void copy(const Stage &stage, int k_left) {
            if (EXISTS && !is_gathered())
                copier.load_next(stage, HAS_EXPONENTS ? WORDS : OFFSET, last_column(k_left));
        }

        // A quad of lanes makes up a row's word.
        __forceinline__ void gather(const Stage &stage, int k, int k_left) const {
            if (!is_gathered())
                return;
            const u32 words = stage.scales_offset() + WORDS;
            const int column = u32(k - k_left) / 32 + min(lane_index() % 4, last_column(k_left));
            constexpr int BATCH = ROWS < 32 ? ROWS / 8 : 4;
            const ScaleView &view = from.view;
            const u8 *lane_column = (const u8 *)view.data + batch * view.batch_stride + column * view.k_stride;
            static_assert(!HAS_EXPONENTS || ROWS % (8 * BATCH) == 0);
#pragma unroll 1
            for (int top = 0; top < rows; top += 8 * BATCH) {
                u32 exponents[BATCH];
#pragma unroll
                for (int i = 0, row = top + lane_index() / 4; i < BATCH; i++, row += 8)
                    exponents[i] =
                        load_and_fetch_ahead<1>(lane_column + (first_row + min(row, rows - 1)) * view.row_stride);
#pragma unroll
                for (int i = 0; i < BATCH; i++)
                    *shared_pointer<u8>(words + 4 * top + 32 * i + lane_index()) = exponents[i];
            }
        }
    };

    // The column that holds the scales of the stage's K at `k`.
    static __forceinline__ float *column(const Stage &stage, ConsumerWarp warp, int k) {
        return shared_pointer<float>(stage.scales_offset() + OFFSET + (TABLES > 1 ? warp.warpgroup * TABLE_BYTES : 0) +
                                     k / COLUMN_K * COLUMN_BYTES);
    }

    // Each warp of a warpgroup fills one column, for the rows that the warpgroup multiplies.
    struct Expansion {
        static constexpr int OWN_ROWS = IS_X ? 64 * X_PASSES : ROWS;
        static constexpr int LANE_ROWS = HAS_EXPONENTS ? ceil_div(OWN_ROWS, 32) : 0;
        static_assert(!HAS_EXPONENTS || OWN_ROWS % 32 == 0 || 32 % OWN_ROWS == 0);
        float *to;
        u32 exponents[ceil_div(OWN_ROWS, 32)];

        __forceinline__ Expansion(const Stage &stage, ConsumerWarp warp, int k_left) {
            const int row = (IS_X ? warp.warpgroup_x(0) : 0) + lane_index() % OWN_ROWS;
            const u8 *from =
                shared_pointer<u8>(stage.scales_offset() + WORDS + 4 * row + min(warp.quarter, last_column(k_left)));
            to = column(stage, warp, 0) + warp.quarter * (COLUMN_BYTES / 4) + row;
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++)
                exponents[i] = from[4 * 32 * i];
        }

        __forceinline__ void store() const {
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++) {
                const float power = ue8m0_to_float(exponents[i]);
                to[32 * i] = power * 0 + power; // This turns 255's infinity into NaN, and changes nothing else.
            }
        }
    };
};

using AScaleTable = ScaleTable<0, TILE_M, 1, A_SCALE_K, A_HAS_EXPONENTS, !SWAPPED>;
using BScaleTable = ScaleTable<AScaleTable::END, TILE_N, B_SCALE_ROWS, B_SCALE_K, B_HAS_EXPONENTS, SWAPPED>;
static_assert(SCALE_BYTES == BScaleTable::END);

struct Fp8GroupScaleLoad {
    static constexpr int COMMITS = SCALE_COMMITS;
    AScaleTable::Load a;
    BScaleTable::Load b;
    const int &k;
    int k_left;

    __forceinline__ Fp8GroupScaleLoad(const Fp8GroupParams &p, const Tile &tile)
        : a(p.a, tile.row, tile.rows, tile.a_batch, tile.k_first),
          b(p.b, tile.column, tile.columns, tile.b_batch, tile.k_first), k(p.k), k_left(p.k - tile.k_first * STAGE_K) {}

    __forceinline__ void fill(const Stage &stage) {
        b.copy(stage, k_left), a.copy(stage, k_left);
        b.gather(stage, k, k_left), a.gather(stage, k, k_left);
        commit_scales(stage, a.is_gathered() || b.is_gathered());
        k_left -= STAGE_K;
    }
};

// Makes the stage's tables ready for this warpgroup. Their last readers came before the stage was released, and its
// other warps read them after the barrier: both by [barrier].
__forceinline__ void expand_exponents(const Stage &stage, ConsumerWarp warp, int k_left) {
    const AScaleTable::Expansion a(stage, warp, k_left);
    const BScaleTable::Expansion b(stage, warp, k_left);
    a.store();
    b.store();
    if (A_HAS_EXPONENTS || B_HAS_EXPONENTS)
        sync_warpgroup(warp.warpgroup);
}
