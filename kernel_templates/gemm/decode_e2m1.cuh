// Decodes the E2M1 codes of MXFP4 and NVFP4, in panels. A code's bits become the sign, the lowest two exponent
// bits and the first fraction bit of a 16-bit float. That is its value times 2^-126, or 2^-14 in FP16, and subnormal
// just where the code is.
#pragma once
#include "gemm/panel_unit.cuh"
#include "ptx/half_math.cuh"

struct DecodeE2m1 {
    static constexpr float UNIT = 1;
    static constexpr int FRACTION_BITS = A_TYPE == TYPE_FP16 ? 10 : 7;

    static __forceinline__ u32 shifted(u32 word, int left) { return left >= 0 ? word << left : word >> -left; }

    static __forceinline__ u32 tiny_values(u32 word, int j) {
        constexpr u32 MAGNITUDES = in_both_halves(7 << (FRACTION_BITS - 1)), SIGNS = in_both_halves(0x8000);
        const int magnitude_shift = FRACTION_BITS - 1 - panel_magnitude_bit(j), sign_shift = 15 - panel_sign_bit(j);
        if (magnitude_shift == sign_shift)
            return shifted(word, sign_shift) & (MAGNITUDES | SIGNS);
        return mask_and_set(shifted(word, magnitude_shift), MAGNITUDES, shifted(word, sign_shift) & SIGNS);
    }

    // Of both rows. FP16 has only the top 31 of BF16's exponents, and under them every weight rounds to zero.
    static __forceinline__ u32 scale_pair(const PanelUnit &unit, int group) {
        constexpr u32 BELOW_FP16 = in_both_halves(224);
        const u32 bytes = spread_pair(unit.scales, group);
        if constexpr (B_SCALE_TYPE == TYPE_E4M3)
            return (bytes << (FRACTION_BITS - 3)) + (A_TYPE == TYPE_FP16 ? 0 : BELOW_FP16 << FRACTION_BITS);
        else
            return (A_TYPE == TYPE_FP16 ? max_of_halves(bytes, BELOW_FP16) - BELOW_FP16 : bytes) << FRACTION_BITS;
    }

    static __forceinline__ void decode(const PanelUnit &unit, int chunk, int half, u32 (&pairs)[4]) {
#pragma unroll
        for (int j = 0; j < 4; j++)
            pairs[j] = multiply_pairs<A_TYPE>(
                tiny_values(unit.word(chunk, half), j),
                repeat_half(scale_pair(unit, (chunk * PANEL_CHUNK_K + 8 * j) / B_SCALE_K), half));
    }
};
