// Decodes INT4 weights in panels: each is its code, from 0 to 15, less its zero point, times its scale.
//
// Both nibbles of a byte are masked where they lie, so the high one counts 16-fold. As a BF16 either is then its value
// times 2^-133, the spacing of the subnormals and of the first binade. In FP16 it is added to 1024 or to 64.
#pragma once
#include "gemm/panel_unit.cuh"
#include "ptx/half_math.cuh"

struct DecodeUint4 {
    static constexpr bool NORMALIZED = B_SCALE_TYPE == TYPE_BF16; // See weights/panels.h.
    static constexpr float UNIT = A_TYPE == TYPE_FP16 && NORMALIZED ? 0x1p-17F : 1;

    // What one pair of codes needs. Each member has a half for each of the lane's rows.
    struct Group {
        u32 scales, zero_points;
        int half;
        bool high; // The nibble.

        __forceinline__ u32 own(u32 both) const { return repeat_half(both, half); }
        __forceinline__ u32 mask() const { return in_both_halves(high ? 0xf0 : 0xf); }
        __forceinline__ u32 placed_zero_points() const { return zero_points * (high ? 16 : 1); }

        __forceinline__ u32 to_fp16(u32 bits) const {
            const u32 base = in_both_halves(high ? 0x5400 : 0x6400);
            const float2 wide = unpack_bf16(scales);
            const u32 factors = NORMALIZED ? pack_pair<TYPE_FP16>(wide.x * 0x1p-116F, wide.y * 0x1p-116F) : scales;
            return multiply_pairs<TYPE_FP16>(
                subtract_pairs<TYPE_FP16>(mask_and_set(bits, mask(), base), own(base + placed_zero_points())),
                own(factors));
        }

        // 8 times a scale is exact, so one multiply-add does it. No other zero point is a power of two.
        __forceinline__ u32 to_bf16(u32 bits) const {
            constexpr u32 SIXTEENTH = in_both_halves(0x3d80), MINUS_TINY_EIGHT = in_both_halves(0x8008);
            const u32 factor = own(high ? multiply_pairs<TYPE_BF16>(scales, SIXTEENTH) : scales);
            if constexpr (B_HAS_ZERO_POINT)
                return multiply_pairs<TYPE_BF16>(subtract_pairs<TYPE_BF16>(bits & mask(), own(placed_zero_points())),
                                                 factor);
            else
                return multiply_add_pairs<TYPE_BF16>(bits & mask(), factor,
                                                     own(multiply_pairs<TYPE_BF16>(scales, MINUS_TINY_EIGHT)));
        }

        // An FP16 scale is the sum of two BF16s, of which the smaller times a code is exact.
        __forceinline__ u32 to_bf16_with_fp16_scale(u32 bits) const {
            constexpr u32 TWO_TO_127 = in_both_halves(0x7f00), TWO_TO_123 = in_both_halves(0x7d00);
            const u32 offsets = multiply_pairs<TYPE_BF16>(zero_points, TWO_TO_127 | in_both_halves(0x8000));
            const u32 sixty_fourths =
                multiply_add_pairs<TYPE_BF16>(bits & mask(), high ? TWO_TO_123 : TWO_TO_127, own(offsets));
            const float2 wide = unpack_pair<TYPE_FP16>(scales);
            const u32 large = pack_bf16(64 * wide.x, 64 * wide.y);
            const u32 small = pack_bf16(64 * wide.x - unpack_bf16(large).x, 64 * wide.y - unpack_bf16(large).y);
            return multiply_add_pairs<TYPE_BF16>(sixty_fourths, own(large),
                                                 multiply_pairs<TYPE_BF16>(sixty_fourths, own(small)));
        }
    };

    static __forceinline__ void decode(const PanelUnit &unit, int chunk, int half, u32 (&pairs)[4]) {
        const int index = chunk * PANEL_CHUNK_K / B_SCALE_K;
        const u32 zero_points = B_HAS_ZERO_POINT ? spread_pair(unit.zero_points, index) : in_both_halves(8);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const Group group = {unit.scales.words[index], zero_points, half, j % 2 == 1};
            const u32 bits = unit.word(chunk, half) >> j / 2 * 8;
            if constexpr (A_TYPE == TYPE_FP16)
                pairs[j] = group.to_fp16(bits);
            else if constexpr (NORMALIZED)
                pairs[j] = group.to_bf16(bits);
            else
                pairs[j] = group.to_bf16_with_fp16_scale(bits);
        }
    }
};
