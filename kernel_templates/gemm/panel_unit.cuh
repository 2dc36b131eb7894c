// A lane's share of a panel's unit, in registers: the codes, scales and zero points of its two rows, 8 apart.
// Constants: B_SCALE_K, as in constants.cuh, and these two.
#pragma once
#include "common/elements.cuh"
#include "weights/panels.h"

extern const int B_SCALE_TYPE;
extern const int B_HAS_ZERO_POINT;

// COUNT adjacent bytes, aligned to their count, in one load.
template <int COUNT>
struct alignas(COUNT) Bytes {
    u32 words[COUNT / 4];
};

template <>
struct Bytes<2> {
    u16 words[1];
};

// Of bytes that alternate between two rows, those of `group`, each in the low byte of a half.
template <int COUNT>
__forceinline__ u32 spread_pair(const Bytes<COUNT> &bytes, int group) {
    return __byte_perm(bytes.words[group / 2], 0, group % 2 ? 0x4342 : 0x4140);
}

struct PanelUnit {
    static constexpr int GROUPS = PANEL_UNIT_K / B_SCALE_K, SCALE_VALUE_BYTES = type_bytes(B_SCALE_TYPE);
    static constexpr int ZERO_POINTS = PANEL_CODE_BYTES + panel_values_bytes(B_SCALE_K, SCALE_VALUE_BYTES);
    static constexpr int BYTES = ZERO_POINTS + panel_values_bytes(B_SCALE_K, B_HAS_ZERO_POINT);

    // Where a lane's share lies, from the unit's start.
    struct Offsets {
        u32 codes, scales, zero_points;
    };

    Bytes<16> codes[2];
    Bytes<2 * GROUPS * SCALE_VALUE_BYTES> scales;
    Bytes<2 * GROUPS> zero_points;

    // `row` is the lane's first in the panel.
    static __forceinline__ Offsets offsets_of(u32 row) {
        const u32 value = panel_value_index(row, 0, GROUPS);
        return {u32(panel_word_offset(row, 0, lane_index() % 4)), PANEL_CODE_BYTES + value * SCALE_VALUE_BYTES,
                ZERO_POINTS + value};
    }

    // Calls load(member, offset) for each member.
    template <class Load>
    __forceinline__ void read(const Offsets &at, Load load) {
        load(codes[0], at.codes);
        load(scales, at.scales);
        if constexpr (B_HAS_ZERO_POINT)
            load(zero_points, at.zero_points);
        load(codes[1], at.codes + panel_word_offset(0, 2, 0));
    }

    // `half` is 0 for the lane's first row.
    __forceinline__ u32 word(int chunk, int half) const { return codes[chunk / 2].words[chunk % 2 * 2 + half]; }
};
