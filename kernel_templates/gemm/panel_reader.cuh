// A consumer lane's share of a panel's unit in a stage: the codes, scales and zero points of its two rows, 8 apart.
// They are read with plain loads, and TMA will overwrite them. So each must feed a wgmma, which makes it [done].
#pragma once
#include "gemm/load_panels.cuh"

// From src/ops/gemm/maths.c.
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

struct PanelReader {
    static constexpr int GROUPS = STAGE_K / B_SCALE_K, SCALE_VALUE_BYTES = type_bytes(B_SCALE_TYPE);
    static constexpr int ZERO_POINTS = PANEL_CODE_BYTES + panel_values_bytes(B_SCALE_K, SCALE_VALUE_BYTES);
    static_assert(UNIT_BYTES == ZERO_POINTS + panel_values_bytes(B_SCALE_K, B_HAS_ZERO_POINT));

    using Params = NoParams;
    using ScaleLoad = NoScaleLoad;

    struct Unit {
        Bytes<16> codes[2];
        Bytes<2 * GROUPS * SCALE_VALUE_BYTES> scales;
        Bytes<2 * GROUPS> zero_points;

        // `half` is 0 for the lane's first row.
        __forceinline__ u32 word(int chunk, int half) const { return codes[chunk / 2].words[chunk % 2 * 2 + half]; }
    };

    u32 codes, scales, zero_points; // From a stage's start, for the first pass.

    __forceinline__ explicit PanelReader(ConsumerWarp warp) {
        const u32 row = u32(warp.lane_x(0)) % PANEL_ROWS, value = panel_value_index(row, 0, GROUPS);
        const u32 unit = B_OFFSET + warp.warpgroup * X_PASSES * UNIT_BYTES;
        codes = computed_once(unit + panel_word_offset(row, 0, lane_index() % 4));
        scales = computed_once(unit + PANEL_CODE_BYTES + value * SCALE_VALUE_BYTES);
        zero_points = B_HAS_ZERO_POINT ? computed_once(unit + ZERO_POINTS + value) : 0;
    }

    __forceinline__ Unit read(const Stage &stage, int pass) const {
        const u32 start = stage.operands() + pass * UNIT_BYTES;
        Unit unit;
        unit.codes[0] = *pointer_to_shared<Bytes<16>>(start + codes);
        unit.scales = *pointer_to_shared<decltype(unit.scales)>(start + scales);
        if constexpr (B_HAS_ZERO_POINT)
            unit.zero_points = *pointer_to_shared<decltype(unit.zero_points)>(start + zero_points);
        unit.codes[1] = *pointer_to_shared<Bytes<16>>(start + codes + panel_word_offset(0, 2, 0));
        return unit;
    }
};
