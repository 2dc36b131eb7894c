// The decoder for weights in panels. It reads a lane's share of a stage, and leaves the arithmetic to the CODES.
// It reads with plain loads, and TMA will overwrite those bytes. So each must feed a wgmma, which makes it [done].
#pragma once
#include "gemm/load_panels.cuh"
#include POLICY(CODES) // decode_e2m1.cuh, decode_uint4.cuh, decode_int4_to_e4m3.cuh

struct PanelReader : CODES {
    using Params = NoParams;
    using ScaleLoad = NoScaleLoad;
    using Unit = PanelUnit;
    static_assert(UNIT_BYTES == Unit::BYTES);

    Unit::Offsets at; // From a stage's start, for the first pass.

    __forceinline__ explicit PanelReader(ConsumerWarp warp) : at(Unit::offsets_of(u32(warp.lane_x(0)) % PANEL_ROWS)) {
        const u32 unit = B_OFFSET + warp.warpgroup * X_PASSES * UNIT_BYTES;
        at = {computed_once(unit + at.codes), computed_once(unit + at.scales),
              B_HAS_ZERO_POINT ? computed_once(unit + at.zero_points) : 0};
    }

    __forceinline__ Unit read(const Stage &stage, int pass) const {
        Unit unit;
        unit.read(at, [&]<class T>(T &member, u32 offset) {
            member = *pointer_to_shared<T>(stage.operands() + pass * UNIT_BYTES + offset);
        });
        return unit;
    }
};
