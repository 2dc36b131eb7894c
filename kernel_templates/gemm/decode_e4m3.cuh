// The decoder for E4M3 weights, in rows that TMA has swizzled. The hardware converts them to FP16, and they are scaled
// in FP32. A scale for all of K is left to the epilogue.
#pragma once
#include "gemm/block_scales.cuh"
#include "gemm/decoder.cuh"
#include "ptx/mma_e4m3.cuh"

extern const int B_SCALE_TYPE; // From src/ops/gemm/maths.c. FP32, or UE8M0X4, whose word covers a stage.

struct DecodeE4m3 {
    using Params = ScaleWordsParams;
    static constexpr float UNIT = 1;
    static constexpr bool EXPONENTS = B_SCALE_TYPE == TYPE_UE8M0X4;
    // A stage's scales are [WORDS][GRAINS]: no GRAIN of rows straddles two blocks, wherever the tile starts.
    static constexpr int GRAIN = B_SCALE_ROWS < 64 ? B_SCALE_ROWS : 64, GRAINS = TILE_N / GRAIN;
    static constexpr int WORDS = B_SCALE_K == 0 ? 0 : EXPONENTS ? 1 : STAGE_K / B_SCALE_K;
    static_assert(SCALE_BYTES == ceil_div(WORDS * GRAINS, 4) * 16);

    // Scales past K become zeros, as a NaN there would spoil the zeros that TMA gives.
    struct ScaleLoad {
        static constexpr int COMMITS = WORDS > 0 ? SCALE_COMMITS : 0;
        const Params &p;
        const Tile &tile;
        int first_word = tile.k_first * WORDS;

        __forceinline__ void fill(const Stage &stage) {
            const float *matrix = p.scales.data + tile.b_batch * p.scales.batch_stride;
            jitter();
#pragma unroll 1
            for (u32 i = lane_index(); int(i) < WORDS * GRAINS; i += 32) {
                const int row = i % GRAINS * GRAIN, word = first_word + i / GRAINS;
                const u32 bytes = row < tile.columns ? clamp(p.row_bytes - 4 * word, 0, 4) : 0;
                const i64 offset = (tile.column + row) / B_SCALE_ROWS * p.scales.row_stride + word * p.scales.k_stride;
                copy_part_of_word(shared_address(stage.scales_offset()) + 4 * i, matrix + (bytes ? offset : 0), bytes);
            }
            first_word += WORDS;
            commit_scales(stage);
        }
    };

    struct Unit {
        u32 address; // Of the lane's first two codes.
        u32 scales[2][WORDS + 1];
    };

    const u32 codes, scales;

    __forceinline__ explicit DecodeE4m3(ConsumerWarp warp)
        : codes(computed_once(B_OFFSET + swizzle<STRIP_BYTES>(warp.lane_x(0) * STRIP_BYTES + lane_index() % 4 * 2))),
          scales(WORDS > 0 ? computed_once(warp.lane_x(0) / GRAIN * 4) : 0) {}

    __forceinline__ Unit read(const Stage &stage, int pass) const {
        Unit unit = {stage.operands() + codes + pass * 64 * STRIP_BYTES};
        const u32 *words = shared_pointer<u32>(stage.scales_offset() + scales) + pass * 64 / GRAIN;
#pragma unroll
        for (int word = 0; word < WORDS; word++)
            unit.scales[0][word] = words[word * GRAINS], unit.scales[1][word] = words[word * GRAINS + 8 / GRAIN];
        return unit;
    }

    static __forceinline__ float scale_of(const Unit &unit, int chunk, int half) {
        if constexpr (EXPONENTS) {
            const float power = ue8m0_to_float(unit.scales[half][0] >> 8 * chunk & 0xff);
            return fmaf(power, 0, power); // 255 comes as infinity, and means NaN.
        } else {
            return WORDS > 0 ? __uint_as_float(unit.scales[half][chunk * WORDS * CHUNK_K / STAGE_K]) : 1;
        }
    }

    static __forceinline__ void decode(const Unit &unit, int chunk, int half, u32 (&pairs)[4]) {
        const float scale = scale_of(unit, chunk, half);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const u32 address = (unit.address ^ (chunk * CHUNK_K + j / 2 * 16)) + j % 2 * 8 + half * 8 * STRIP_BYTES;
            const u32 halves = e4m3_to_fp16(*pointer_to_shared<u16>(address)).x;
            const float2 values = unpack_pair<TYPE_FP16>(halves);
            pairs[j] =
                A_TYPE == TYPE_FP16 && WORDS == 0 ? halves : pack_pair<A_TYPE>(values.x * scale, values.y * scale);
        }
    }
};
