// MXFP4 codes in the order of wgmma's first operand, and their conversion to eight bits.
//
// Of a group of 32, lane t of a quad needs k = 4t..4t+3, its low four, and 16+4t..16+4t+3, its high four. Packed
// weights keep those eight in word t of the group, with each sign already at the top or in the middle of the byte it
// ends up in.
#pragma once
#include "ptx/basics.cuh"

// E5M2 holds the codes under over twice as many scales as E4M3. A code of 0.5 is its least normal value at shift 0, and
// 6 is still finite at MAX_SHIFT. A shift is kept with a bias, so that one below 0 borrows nothing from the next byte.
constexpr int MAX_SHIFT = 26, UNSHIFTED = 13, SHIFT_BIAS = 128;

__forceinline__ u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

struct LaneCodes {
    static constexpr u32 MAGNITUDES = 0x77777777, SIGNS = 0x80808080;
    u32 magnitudes;            // One in each nibble.
    u32 low_signs, high_signs; // At the top of each byte. The other bits mean nothing.

    static __forceinline__ LaneCodes from_packed(u32 word) { return {word & MAGNITUDES, word, word << 4}; }

    // From two pairs of bytes as a checkpoint has them.
    static __forceinline__ LaneCodes from_checkpoint(u32 word) {
        const u32 even = word << 4;
        return {word & MAGNITUDES, pick_bytes(even, word, 0x5140), pick_bytes(even, word, 0x7362)};
    }

    static __forceinline__ LaneCodes from_halves(u32 low, u32 high) { return from_checkpoint(low + (high << 16)); }

    __forceinline__ u32 packed() const { return magnitudes | (low_signs & SIGNS) | (high_signs & SIGNS) >> 4; }

    // From the bytes of the four small magnitudes and of the four large ones.
    __forceinline__ void look_up(u32 small, u32 large, u32 &low, u32 &high) const {
        low = pick_bytes(small, large, magnitudes) | (low_signs & SIGNS);
        high = pick_bytes(small, large, magnitudes >> 16) | (high_signs & SIGNS);
    }

    __forceinline__ void to_e4m3(u32 &low, u32 &high) const { look_up(0x3c383000, 0x4c484440, low, high); }

    // The codes times 2^(shift - UNSHIFTED), exactly. Zeros stay zeros under any shift.
    __forceinline__ void to_e5m2(u32 biased_shift, u32 &low, u32 &high) const {
        constexpr u32 SMALL_STEP = 0x04040400, LARGE_STEP = 0x04040404;
        look_up(biased_shift * SMALL_STEP + (0x0a080400 - SHIFT_BIAS * SMALL_STEP),
                biased_shift * LARGE_STEP + (0x12100e0c - SHIFT_BIAS * LARGE_STEP), low, high);
    }
};

// One group, from a checkpoint's order to the packed one.
__forceinline__ uint4 pack_fp4_group(uint4 group) {
    return {LaneCodes::from_halves(group.x & 0xffff, group.z & 0xffff).packed(),
            LaneCodes::from_halves(group.x >> 16, group.z >> 16).packed(),
            LaneCodes::from_halves(group.y & 0xffff, group.w & 0xffff).packed(),
            LaneCodes::from_halves(group.y >> 16, group.w >> 16).packed()};
}
