// Weights in rows, for direct.cuh: 16-bit, E4M3, or MXFP4 in dg_pack_fp4's order.
// Constants: B_TYPE, B_SCALE_TYPE, B_SCALE_K and B_SCALE_ROWS, as in gemm/constants.cuh.
//
// A lane takes pieces of 16 adjacent bytes, and mma's order of K does not matter as long as the vector follows it.
// Lane t of a quad meets the vector only in column 2t, whose sums are its own. So each piece may have its own scale.
#pragma once
#include "gemm/mxfp4_codes.cuh"
#include "layer/direct_vector.cuh"
#include "ptx/copy.cuh"

struct RowWeights {
    static constexpr bool FP4 = B_TYPE == TYPE_E2M1X2_PACKED, EXPONENTS = B_SCALE_TYPE == TYPE_UE8M0X4;
    static constexpr int PIECE_K = FP4 ? 32 : 16 / type_bytes(B_TYPE), PIECES = DIRECT_UNIT_K / (4 * PIECE_K);
    // Each half of a slab may start at any multiple of 8 rows.
    static constexpr int ADJACENT_ROWS = DIRECT_SLAB_ROWS / 2;
    // A unit has a word of exponents for each row. Or the halves take turns, with a scale for each square block.
    static constexpr int SCALE_WORDS = B_SCALE_K == 0 ? 0
                                       : EXPONENTS    ? DIRECT_SLAB_ROWS
                                                      : 2 * DIRECT_UNIT_K / B_SCALE_K;
    // A slot has each lane's pieces of its two rows, then the scales.
    static constexpr int PIECE_BYTES = 32 * 16, SCALES = 2 * PIECES * PIECE_BYTES;
    static constexpr int SLOT_BYTES = SCALES + ceil_div(SCALE_WORDS, 8) * 32;
    static constexpr bool HAS_CHANNEL_SCALES = B_TYPE == TYPE_E4M3 && B_SCALE_K == 0;
    // With 16-bit inputs a weight is scaled and then rounded, as in the GEMMs.
    static constexpr bool SCALES_WEIGHTS = SCALE_K == NO_SCALES;

    static u32 piece_k(int piece) { return (4 * piece + lane_index() % 4) * PIECE_K; }

    // Where a slot has a row's `index`-th 16 bytes. Neither a copy nor `read` meets a bank conflict.
    static u32 piece_offset(u32 row, u32 index) {
        return (index / 4 * 2 + row / 8) * PIECE_BYTES + ((row % 8 ^ index / 4 % 2) * 4 + index % 4) * 16;
    }

    // What a lane copies of a slab, as offsets in any of a linear's matrices. A copy takes whole lines where it can.
    // Rows past N repeat the last. Pieces past a row's end and scales past K become zeros.
    struct Source {
        static constexpr int ROW_PIECES = 4 * PIECES, COPY_ROWS = 32 / ROW_PIECES;
        u32 first_rows[2], last_row, row_bytes, scales, scale_step, scale_blocks;

        Source(const direct_linear &linear, uint2 slab) : row_bytes(linear.row_bytes) {
            const auto row = [&](u32 half, u32 in_half) {
                return min((half ? slab.y : slab.x) + in_half, linear.n - 1);
            };
            const u32 lane = lane_index();
            first_rows[0] = row(0, lane / ROW_PIECES) * row_bytes;
            first_rows[1] = row(1, lane / ROW_PIECES) * row_bytes;
            last_row = (linear.n - 1) * row_bytes;
            scales =
                linear.scales + 4 * (EXPONENTS ? row(lane / 8, lane % 8)
                                               : row(lane % 2, 0) / B_SCALE_ROWS * linear.scale_row_stride + lane / 2);
            scale_step = 4 * (EXPONENTS ? linear.scale_column_stride : SCALE_WORDS / 2);
            scale_blocks = ceil_div(max(linear.k - int(EXPONENTS ? 0 : lane / 2 * B_SCALE_K), 0), DIRECT_UNIT_K);
        }

        // Keeps the compiler from putting that work off.
        void pin() {
            first_rows[0] = computed_once(first_rows[0]), first_rows[1] = computed_once(first_rows[1]);
            scales = computed_once(scales);
        }

        void copy(u32 slot, const char *matrix, u32 k_block) const {
            const u32 index = lane_index() % ROW_PIECES, byte = (k_block * ROW_PIECES + index) * 16;
            const char *const column = matrix + min(byte, row_bytes - 16);
#pragma unroll
            for (int row = 0; row < DIRECT_SLAB_ROWS; row += COPY_ROWS)
                stream_quad(slot + piece_offset(lane_index() / ROW_PIECES, index) + piece_offset(row, 0),
                            column + min(first_rows[row / 8] + row % 8 * row_bytes, last_row), byte < row_bytes);
            if (lane_index() < SCALE_WORDS)
                copy_part_of_word(slot + SCALES + 4 * lane_index(),
                                  matrix + (k_block < scale_blocks ? scales + k_block * scale_step : 0),
                                  k_block < scale_blocks ? 4 : 0);
        }
    };

    struct Unit {
        uint4 codes[PIECES][2];
        u32 scales[PIECES][2];
    };

    static Unit read(u32 slot) {
        const u32 *words = pointer_to_shared<u32>(slot + SCALES);
        Unit unit;
#pragma unroll
        for (int i = 0; i < 2 * PIECES; i++) {
            unit.codes[i / 2][i % 2] =
                *pointer_to_shared<uint4>(slot + i * PIECE_BYTES + 16 * (lane_index() ^ i / 2 % 2 * 4));
            if constexpr (SCALE_WORDS > 0)
                unit.scales[i / 2][i % 2] =
                    words[EXPONENTS ? lane_index() / 4 + i % 2 * 8
                                    : piece_k(i / 2) * (SCALE_WORDS / 2) / DIRECT_UNIT_K * 2 + i % 2];
        }
        return unit;
    }

    static float scale_of(const Unit &unit, int piece, int half) {
        if constexpr (SCALE_WORDS == 0)
            return 1;
        const u32 word = unit.scales[piece][half];
        const float power = ue8m0_to_float(word >> piece_k(piece) / 32 * 8 & 0xff);
        return EXPONENTS ? fmaf(power, 0, power) : __uint_as_float(word); // 255 comes as infinity, and means NaN.
    }

    static u32 scale_pair(u32 halves, float scale) {
        const float2 values = unpack_pair<TYPE_FP16>(halves);
        return VECTOR_TYPE == TYPE_FP16 && (!SCALES_WEIGHTS || SCALE_WORDS == 0)
                   ? halves
                   : pack_pair<VECTOR_TYPE>(values.x * scale, values.y * scale);
    }

    // The piece's `index`-th four weights.
    static uint2 four_weights(const Unit &unit, int piece, int half, int index) {
        const uint4 &words = unit.codes[piece][half];
        const u32 codes[] = {words.x, words.y, words.z, words.w};
        if constexpr (type_bytes(B_TYPE) == 2)
            return {codes[2 * index], codes[2 * index + 1]};
        u32 bytes[2] = {codes[index % 4]};
        if constexpr (FP4)
            LaneCodes::from_packed(codes[index % 4]).to_e4m3(bytes[0], bytes[1]);
        const uint2 pairs = e4m3_to_fp16(bytes[index / 4]);
        const float scale = scale_of(unit, piece, half);
        return {scale_pair(pairs.x, scale), scale_pair(pairs.y, scale)};
    }

    // The lane's part of its two rows' products with the vector's unit `index`.
    static float2 multiply(const Unit &unit, const Vector &vector, u32 index) {
        const u32 values = lane_index() / 4 == 2 * (lane_index() % 4) ? Vector::values(index) : Vector::zeros();
        float2 result = {};
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++) {
            float sums[4] = {};
#pragma unroll
            for (int i = 0; i < PIECE_K / 4; i += 2) {
                const uint4 eight = *pointer_to_shared<uint4>(values + 2 * piece_k(piece) + 8 * i);
                mma_16_bit<VECTOR_TYPE>(sums, four_weights(unit, piece, 0, i), four_weights(unit, piece, 1, i),
                                        {eight.x, eight.y});
                mma_16_bit<VECTOR_TYPE>(sums, four_weights(unit, piece, 0, i + 1), four_weights(unit, piece, 1, i + 1),
                                        {eight.z, eight.w});
            }
            const float factor = vector.factor(index, piece_k(piece));
            result.x = fmaf(sums[0], factor * (SCALES_WEIGHTS ? 1 : scale_of(unit, piece, 0)), result.x);
            result.y = fmaf(sums[2], factor * (SCALES_WEIGHTS ? 1 : scale_of(unit, piece, 1)), result.y);
        }
        return result;
    }
};
