// Decodes the panels of INT4 weights for E4M3 activations: exactly, and leaving the scales for the sums.
#pragma once
#include "gemm/panel_unit.cuh"

struct DecodeInt4ToE4m3 {
    // E4M3's bytes 0 to 16 are that many times 2^-9. A nibble is twice its value's magnitude, less one if negative.
    static __forceinline__ u32 to_e4m3(u32 low_nibbles) {
        return (low_nibbles & 0x01010101) * 0x81 + (low_nibbles & 0x0f0f0f0f);
    }

    // Of both rows, with the 2^8 that the codes lack, and without what weights/panels.h gave them.
    static __forceinline__ float2 scales_of(const PanelUnit &unit) {
        constexpr float FACTOR = B_SCALE_TYPE == TYPE_BF16 ? 0x1p-125F : 0x1p8F;
        const float2 stored = unpack_pair<B_SCALE_TYPE>(unit.scales.words[0]);
        return {stored.x * FACTOR, stored.y * FACTOR};
    }
};
