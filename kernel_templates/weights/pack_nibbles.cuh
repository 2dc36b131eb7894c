// Moves 4-bit codes between orders, in registers.
#pragma once
#include "ptx/basics.cuh"
#include "weights/panels.h"

constexpr u32 EACH_NIBBLE = 0x11111111, NIBBLE_SIGNS = 0x88888888, LOW_NIBBLES = 0x0f0f0f0f;

// Byte t of the result has nibble 2t, or 2t + 1, of `low` and then of `high`.
__forceinline__ u32 even_nibbles(u32 low, u32 high) {
    return (low & LOW_NIBBLES) | (high << 4 & ~LOW_NIBBLES);
}

__forceinline__ u32 odd_nibbles(u32 low, u32 high) {
    return (low >> 4 & LOW_NIBBLES) | (high & ~LOW_NIBBLES);
}

// Word t of the result has byte t of each.
__forceinline__ uint4 transpose_bytes(u32 a, u32 b, u32 c, u32 d) {
    const u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
    const u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
    return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
            __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

// Nibble i of word j becomes nibble j of word i.
__forceinline__ void transpose_nibbles(u32 (&w)[8]) {
    const uint4 even = transpose_bytes(even_nibbles(w[0], w[1]), even_nibbles(w[2], w[3]), even_nibbles(w[4], w[5]),
                                       even_nibbles(w[6], w[7]));
    const uint4 odd = transpose_bytes(odd_nibbles(w[0], w[1]), odd_nibbles(w[2], w[3]), odd_nibbles(w[4], w[5]),
                                      odd_nibbles(w[6], w[7]));
    w[0] = even.x, w[2] = even.y, w[4] = even.z, w[6] = even.w;
    w[1] = odd.x, w[3] = odd.y, w[5] = odd.z, w[7] = odd.w;
}

// Each of the low 8 bits fills a nibble.
__forceinline__ u32 nibble_mask(u32 bits) {
    bits = ((bits & 255) | (bits & 255) << 12) & 0x000f000f;
    bits = (bits | bits << 6) & 0x03030303;
    return ((bits | bits << 3) & EACH_NIBBLE) * 15;
}

// The next three take a chunk in the order of K, and give its four lanes' words as weights/panels.h has them.
__forceinline__ uint4 int4_lane_words(uint4 chunk) {
    return transpose_bytes(even_nibbles(chunk.x, chunk.y), even_nibbles(chunk.z, chunk.w),
                           odd_nibbles(chunk.x, chunk.y), odd_nibbles(chunk.z, chunk.w));
}

__forceinline__ uint4 e2m1_lane_words(uint4 chunk) {
    const auto place = [](u32 word) {
        const auto move = [word](int from, int to, u32 field) {
            return (to > from ? word << (to - from) : word >> (from - to)) & field * 0x10001 << to;
        };
        u32 placed = 0;
#pragma unroll
        for (int j = 0; j < 4; j++)
            placed |= move(4 * j, panel_magnitude_bit(j), 7) | move(4 * j + 3, panel_sign_bit(j), 1);
        return placed;
    };
    const uint4 words = int4_lane_words(chunk);
    return {place(words.x), place(words.y), place(words.z), place(words.w)};
}

__forceinline__ uint4 int4_for_e4m3_lane_words(uint4 chunk) {
    // A code under 8 is negative, and -2q - 1 is the complement of 2q.
    const auto fold = [](u32 word) { return (word & ~NIBBLE_SIGNS) << 1 ^ (~word >> 3 & EACH_NIBBLE) * 15; };
    const u32 x = fold(chunk.x), y = fold(chunk.y), z = fold(chunk.z), w = fold(chunk.w);
    return {__byte_perm(even_nibbles(x, z), odd_nibbles(x, z), 0x5140),
            __byte_perm(even_nibbles(x, z), odd_nibbles(x, z), 0x7362),
            __byte_perm(even_nibbles(y, w), odd_nibbles(y, w), 0x5140),
            __byte_perm(even_nibbles(y, w), odd_nibbles(y, w), 0x7362)};
}
