// Weights in panels, for direct.cuh. A slab is a warp's quarter of a panel, and mma's first operand has wgmma's layout,
// so the GEMMs' CODES serve. Every column of mma's second operand is the vector. Constants: those of panel_unit.cuh.
#pragma once
#include "layer/direct_vector.cuh"
#include "ptx/copy.cuh"
#include POLICY(CODES)

struct PanelWeights {
    using Unit = PanelUnit;
    static constexpr int SLABS = PANEL_ROWS / DIRECT_SLAB_ROWS, ADJACENT_ROWS = DIRECT_SLAB_ROWS;
    // A slot has the slab's part of each of a unit's codes, scales and zero points.
    static constexpr int SCALES = PANEL_CODE_BYTES / SLABS, ZERO_POINTS = Unit::ZERO_POINTS / SLABS,
                         SLOT_BYTES = Unit::BYTES / SLABS;
    static constexpr bool HAS_CHANNEL_SCALES = true;

    // As RowWeights::Source.
    struct Source {
        u32 codes, values;

        Source(const direct_linear &linear, uint2 rows) {
            const u32 slab = rows.x / DIRECT_SLAB_ROWS;
            const u32 panel = slab / SLABS * linear.k_blocks * Unit::BYTES;
            const u32 quarter = slab % SLABS, in_slot = SCALES + 16 * lane_index();
            codes = panel + quarter * SCALES + 16 * lane_index();
            values = panel + (in_slot < ZERO_POINTS
                                  ? PANEL_CODE_BYTES + quarter * (ZERO_POINTS - SCALES) + in_slot - SCALES
                                  : Unit::ZERO_POINTS + quarter * (SLOT_BYTES - ZERO_POINTS) + in_slot - ZERO_POINTS);
        }

        void pin() { codes = computed_once(codes), values = computed_once(values); }

        void copy(u32 slot, const char *matrix, u32 k_block) const {
            const u32 to = slot + 16 * lane_index(), offset = k_block * Unit::BYTES;
            stream_quad(to, matrix + (codes + offset));
            stream_quad(to + SCALES / 2, matrix + (codes + offset) + SCALES / 2);
            if (SCALES + 16 * lane_index() < SLOT_BYTES)
                stream_quad(to + SCALES, matrix + (values + offset));
        }
    };

    static Unit read(u32 slot) {
        const Unit::Offsets at = Unit::offsets_of(lane_index() / 4);
        Unit unit;
        unit.read({at.codes, at.scales - PANEL_CODE_BYTES + SCALES, at.zero_points - Unit::ZERO_POINTS + ZERO_POINTS},
                  [&]<class T>(T &member, u32 offset) { member = *pointer_to_shared<T>(slot + offset); });
        return unit;
    }

    // As RowWeights::multiply. Each lane of a quad has the whole products, and so gives a quarter.
    template <class Codes = CODES>
    static float2 multiply(const Unit &unit, const Vector &vector, u32 index) {
        float sums[2][4] = {};
#pragma unroll
        for (int chunk = 0; chunk < PANEL_UNIT_K / PANEL_CHUNK_K; chunk++) {
            const u32 values = Vector::values(index) + 2 * PANEL_CHUNK_K * chunk;
            if constexpr (SCALE_K == NO_SCALES) {
                u32 upper[4], lower[4], pairs[4];
                Codes::decode(unit, chunk, 0, upper);
                Codes::decode(unit, chunk, 1, lower);
                load_matrices(pairs, values + lane_index() / 8 * 16);
#pragma unroll
                for (int j = 0; j < 4; j += 2)
                    mma_16_bit<TYPE>(sums[j / 2], {upper[j], upper[j + 1]}, {lower[j], lower[j + 1]},
                                     {pairs[j], pairs[j + 1]});
            } else {
#pragma unroll
                for (int nibble = 0; nibble < 2; nibble++)
                    mma_16_bit<TYPE_FP16>(sums[nibble], e4m3_to_fp16(Codes::to_e4m3(unit.word(chunk, 0) >> 4 * nibble)),
                                          e4m3_to_fp16(Codes::to_e4m3(unit.word(chunk, 1) >> 4 * nibble)),
                                          *pointer_to_shared<uint2>(values + 32 * nibble + lane_index() % 4 * 8));
            }
        }
        float2 scales;
        if constexpr (SCALE_K == NO_SCALES)
            scales = {Codes::UNIT, Codes::UNIT};
        else
            scales = Codes::scales_of(unit);
        const float factor = vector.factor(index, 0) / 4;
        return {(sums[0][0] + sums[1][0]) * scales.x * factor, (sums[0][2] + sums[1][2]) * scales.y * factor};
    }
};
