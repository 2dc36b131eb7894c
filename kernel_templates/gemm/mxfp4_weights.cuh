// A warp's 16 rows of MXFP4 weights in a stage, and the exponents that they are converted against.
#pragma once
#include "gemm/mxfp4_codes.cuh"
#include "gemm/mxfp4_scales.cuh"

constexpr bool B_PACKED = B_TYPE == TYPE_E2M1X2_PACKED;

// In each pass a lane serves two rows, 8 apart: its halves. A stage has four groups of 32 in each row, and a word of
// their exponents.
struct WarpWeights {
    static constexpr int HALF_BYTES = 8 * B_ROW_BYTES;
    const u32 codes_offset, exponents_address, token_scales_address;

    static __forceinline__ u32 first_codes(ConsumerWarp warp) {
        const u32 row = warp.lane_x(0), lane = lane_index();
        return swizzle<B_ROW_BYTES>(B_PACKED ? (row - lane / 4 + lane % 8) * B_ROW_BYTES + lane / 8 * 16
                                             : row * B_ROW_BYTES + lane % 4 * 2);
    }

    __forceinline__ explicit WarpWeights(ConsumerWarp warp)
        : codes_offset(computed_once(B_OFFSET + first_codes(warp))),
          exponents_address(computed_once(shared_address(GEMM_CONTROL_BYTES + 4 * (TILE_M + warp.lane_x(0))))),
          token_scales_address(computed_once(shared_address(GEMM_CONTROL_BYTES + 4 * warp.lane_y(0)))) {}

    // Neighbours are stored swapped. In their own order each would land in the register bank of the product that it
    // scales, and with the sum there too a multiply-add takes three cycles.
    __forceinline__ float2 token_scales(const Stage &stage, int fragment) const {
        if constexpr (A_SCALE_K == 0)
            return {1, 1};
        const float2 pair = pointer_to_shared<float2>(token_scales_address + stage.slot * SCALE_BYTES)[4 * fragment];
        return {pair.y, pair.x};
    }

    __forceinline__ u32 &exponents(const Stage &stage, int pass, int half) const {
        return pointer_to_shared<u32>(exponents_address + stage.slot * SCALE_BYTES)[64 * pass + 8 * half];
    }

    __forceinline__ void read(const Stage &stage, int pass, int half, LaneCodes (&groups)[4]) const {
        const u32 first = stage.operands() + codes_offset + pass * 64 * B_ROW_BYTES;
        u32 words[4];
        if constexpr (B_PACKED)
            load_matrices(words, first + half * HALF_BYTES);
#pragma unroll
        for (int group = 0; group < 4; group++) {
            const u16 *pairs = pointer_to_shared<u16>((first ^ 16 * group) + half * HALF_BYTES);
            groups[group] =
                B_PACKED ? LaneCodes::from_packed(words[group]) : LaneCodes::from_halves(pairs[0], pairs[4]);
        }
    }
};

// A row's sums count in a unit of its own, so that its groups with exponents from `floor` to `floor` + MAX_SHIFT
// convert exactly and share one wgmma sum. The window follows the row's largest exponent so far, but for lone outliers,
// which would leave all the others below it. A unit is a power of two and at most 1, so it changes no rounding, and
// nothing underflows sooner than in FP32. These are the windows of a lane's two rows in one pass.
struct Windows {
    static constexpr int HEADROOM = 4, HIGHEST_FLOOR = 127 - UNSHIFTED;
    static constexpr int FARTHEST_OUTLIER = 24; // The window follows a farther one, which might overflow in its unit.
    static constexpr u32 EACH_BYTE = 0x01010101;
    u32 floors[2] = {}; // In each byte.
    u32 peaks = 0;      // A byte for each half: wide tiles have no register to spare.

    __forceinline__ int floor(int half) const { return floors[half] & 0xff; }
    __forceinline__ float unit(int half) const { return __int_as_float((floor(half) + UNSHIFTED) << 23); }
    __forceinline__ float inverse_unit(int half) const {
        return __int_as_float((127 + HIGHEST_FLOOR - floor(half)) << 23);
    }
    __forceinline__ u32 shifts(int half, u32 exponents) const { return exponents - floors[half]; }

    // Nonzero if any of four packed shifts is outside 0..MAX_SHIFT. Borrows only follow a byte that already failed.
    static __forceinline__ u32 misfits(u32 shifts) { return (shifts | (MAX_SHIFT * EACH_BYTE - shifts)) & 0xf0f0f0f0; }

    // 0xff in the byte of each group in which the lane has a code other than zero.
    static __forceinline__ u32 used_groups(const LaneCodes (&groups)[4]) {
        u32 used = 0;
#pragma unroll
        for (int group = 0; group < 4; group++)
            used |= groups[group].magnitudes != 0 ? 0xffU << 8 * group : 0;
        return used;
    }

    // Zeros are the same under any scale, so the other groups get one that fits.
    __forceinline__ u32 only_of(u32 used, int half, u32 exponents) const {
        return (exponents & used) | (floors[half] & ~used);
    }

    __forceinline__ void move_to(int half, u32 exponents) {
        int lowest = 255, top = peaks >> 8 * half & 0xff, others = top;
#pragma unroll
        for (int group = 0; group < 4; group++) {
            const int exponent = exponents >> 8 * group & 0xff;
            lowest = min(lowest, exponent), others = max(others, min(top, exponent)), top = max(top, exponent);
        }
        const int peak = top - others > MAX_SHIFT - HEADROOM && top - others <= FARTHEST_OUTLIER ? others : top;
        peaks = pick_bytes(peaks, peak, half == 0 ? 0x3214 : 0x3240);
        floors[half] =
            clamp(clamp(lowest, peak - MAX_SHIFT, peak - MAX_SHIFT + HEADROOM), 0, HIGHEST_FLOOR) * EACH_BYTE;
    }
};

// The slow path, for a stage with exponents outside the windows. It moves the windows, adds each group that still does
// not fit with an instruction that needs no other warp, and clears that group in the stage, which then takes the fast
// path.
template <int PASS>
struct Refit {
    const Stage stage;
    const GroupScales scales;
    const ConsumerWarp warp;
    const WarpWeights &weights;
    Windows &windows;
    Accumulator &sum;

    // Moves only the windows that this stage does not fit. A row's bits then depend on no other row, such as one past
    // N, whose exponents are whatever the stage held before. Returns a bit for each group that still does not fit.
    template <class Rescale>
    __forceinline__ u32 move_windows(Rescale rescale) const {
        u32 outside = 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            LaneCodes groups[4];
            weights.read(stage, PASS, half, groups);
            u32 used = Windows::used_groups(groups);
            used |= __shfl_xor_sync(ALL_LANES, used, 1);
            used |= __shfl_xor_sync(ALL_LANES, used, 2);
            const int old_floor = windows.floor(half);
            const u32 exponents = windows.only_of(used, half, weights.exponents(stage, PASS, half));
            if (Windows::misfits(windows.shifts(half, exponents)))
                windows.move_to(half, exponents);
            rescale(half, __int_as_float((127 + old_floor - windows.floor(half)) << 23));
#pragma unroll
            for (int group = 0; group < 4; group++)
                if (used >> 8 * group & 1 && (exponents >> 8 * group & 0xff) - windows.floor(half) > MAX_SHIFT)
                    outside |= 1 << group;
        }
        return __reduce_or_sync(ALL_LANES, outside);
    }

    __forceinline__ void add_product(int group, const u32 (&converted)[4], const float (&factors)[2]) const {
        const u32 first =
            stage.operands() + swizzle<A_ROW_BYTES>(lane_index() / 4 * A_ROW_BYTES + group * 32 + lane_index() % 4 * 4);
#pragma unroll
        for (int fragment = 0; fragment < Y_FRAGMENTS; fragment++) {
            const float4 part = warp_multiply_e4m3(converted, pointer_to_shared<u32>(first)[fragment * 2 * A_ROW_BYTES],
                                                   pointer_to_shared<u32>(first ^ 16)[fragment * 2 * A_ROW_BYTES]);
            const float2 y = weights.token_scales(stage, fragment);
            sum.add_to_fragment(PASS, fragment,
                                {part.x * y.x * factors[0], part.y * y.y * factors[0], part.z * y.x * factors[1],
                                 part.w * y.y * factors[1]});
        }
    }

    __forceinline__ void take_out(int group) const {
        u32 converted[4] = {};
        float factors[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            u8 &exponent = ((u8 *)&weights.exponents(stage, PASS, half))[group];
            u16 *pairs =
                pointer_to_shared<u16>(stage.operands() + B_OFFSET +
                                       swizzle<B_ROW_BYTES>((warp.lane_x(PASS) + 8 * half) * B_ROW_BYTES + 16 * group));
            u16 &low = pairs[lane_index() % 4 * (B_PACKED ? 2 : 1)], &high = (&low)[B_PACKED ? 1 : 4];
            const LaneCodes codes =
                B_PACKED ? LaneCodes::from_packed(low | u32{high} << 16) : LaneCodes::from_halves(low, high);
            const int shift = exponent - windows.floor(half);
            const bool misfit = u32(shift) > MAX_SHIFT;
            // A group of zeros adds nothing, whatever its scale: those past K or N may hold anything.
            const u32 nonzero = __ballot_sync(ALL_LANES, codes.magnitudes != 0) >> (lane_index() & ~3) & 0xf;
            __syncwarp();
            if (misfit) {
                low = high = 0;
                if (lane_index() % 4 == 0)
                    exponent = windows.floor(half);
            }
            if (misfit && nonzero) {
                codes.convert(UNSHIFTED, converted[half], converted[half + 2]);
                factors[half] = scales.value(shift + windows.floor(half), warp.lane_x(PASS) + 8 * half, group) *
                                (A_SCALE_K == 0 ? 1 : windows.inverse_unit(half));
            }
        }
        if (__any_sync(ALL_LANES, factors[0] != 0 || factors[1] != 0))
            add_product(group, converted, factors);
    }

    // Calls rescale(half, factor) for the sums of each of the lane's rows, whose unit may have changed.
    template <class Rescale>
    __forceinline__ void run(Rescale rescale) const {
        u32 groups = move_windows(rescale);
        if (groups == 0)
            return;
#pragma unroll 1
        for (; groups != 0; groups &= groups - 1)
            take_out(__ffs(groups) - 1);
        // The cleared groups are later overwritten by TMA, [proxy], and first read by other lanes, [barrier].
        fence_proxy_async();
        __syncwarp();
    }
};
