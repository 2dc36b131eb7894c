// A warp's 16 rows of MXFP4 weights in a stage, and the exponents that they are converted against.
#pragma once
#include "gemm/mxfp4_codes.cuh"
#include "gemm/mxfp4_scales.cuh"
#include "ptx/mma_e4m3.cuh"

constexpr bool B_PACKED = B_TYPE == TYPE_E2M1X2_PACKED;

// A lane's part of one row of a stage: a word of codes for each group, and the groups' biased shifts, a byte each.
struct LaneRow {
    u32 words[4], shifts;

    static __forceinline__ LaneCodes codes(u32 word) {
        return B_PACKED ? LaneCodes::from_packed(word) : LaneCodes::from_checkpoint(word);
    }

    // 0xff in the byte of each group in which the lane has a code other than zero. Such magnitudes carry into the top
    // bit, which prmt spreads.
    __forceinline__ u32 used_groups() const {
        const auto carried = [&](int group) { return codes(words[group]).magnitudes + 0x7fffffff; };
        return pick_bytes(pick_bytes(carried(0), carried(1), 0xfb), pick_bytes(carried(2), carried(3), 0xfb), 0x5410);
    }
};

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

    __forceinline__ u32 exponents(const Stage &stage, int pass, int half) const {
        return pointer_to_shared<u32>(exponents_address + stage.slot * SCALE_BYTES)[64 * pass + 8 * half];
    }

    __forceinline__ void read(const Stage &stage, int pass, int half, u32 (&words)[4]) const {
        const u32 first = stage.operands() + codes_offset + pass * 64 * B_ROW_BYTES;
        if constexpr (B_PACKED) {
            load_matrices(words, first + half * HALF_BYTES);
        } else {
#pragma unroll
            for (int group = 0; group < 4; group++) {
                const u16 *pairs = pointer_to_shared<u16>((first ^ 16 * group) + half * HALF_BYTES);
                words[group] = pairs[0] + (pairs[4] << 16);
            }
        }
    }
};

// A row's sums count in a unit of its own, so that its groups with exponents from `floor` to `floor` + MAX_SHIFT
// convert exactly and share one wgmma sum. The window stays until a group misses it. A unit is a power of two and at
// most 1, so it changes no rounding, and nothing underflows sooner than in FP32. These are the windows of a lane's two
// rows in one pass.
struct Windows {
    static constexpr int HIGHEST_FLOOR = 127 - UNSHIFTED;
    static constexpr int REACH = 50; // From the floor to the row's peak, at most, or the sums might overflow.
    static constexpr u32 EACH_BYTE = 0x01010101, TOP_BITS = 0x80808080;
    u32 offsets[2] = {SHIFT_BIAS * EACH_BYTE, SHIFT_BIAS *EACH_BYTE}; // From exponents to biased shifts.
    u32 peaks = 0; // The highest exponent that each half may have had, a byte each: wide tiles have no spare register.

    __forceinline__ int floor(int half) const { return SHIFT_BIAS - (offsets[half] & 0xff); }
    __forceinline__ float unit(int half) const { return __int_as_float((floor(half) + UNSHIFTED) << 23); }
    __forceinline__ float inverse_unit(int half) const {
        return __int_as_float((127 + HIGHEST_FLOOR - floor(half)) << 23);
    }
    __forceinline__ u32 shifts(int half, u32 exponents) const { return exponents + offsets[half]; }
    __forceinline__ u32 exponents(int half, u32 shifts) const { return shifts - offsets[half]; }

    // The top bit of each byte whose shift is outside 0..MAX_SHIFT. Carries only follow a byte that already failed.
    static __forceinline__ u32 misfits(u32 shifts) {
        return ~(shifts & (shifts + (255 - SHIFT_BIAS - MAX_SHIFT) * EACH_BYTE)) & TOP_BITS;
    }

    // Those that matter. Zeros do only if their shift has carried into the next.
    __forceinline__ u32 harmful_misfits(int half, const LaneRow &row) const {
        return misfits(row.shifts) & (row.used_groups() | (exponents(half, row.shifts) & ~row.shifts));
    }

    // Gives all but the `kept` groups a shift that fits.
    __forceinline__ u32 shifts_of(u32 kept, int half, u32 exponents) const {
        return shifts(half, (exponents & kept) | (floor(half) * EACH_BYTE & ~kept));
    }

    // The exponents of some groups of a stage.
    struct Span {
        int lowest = 255, second = 0, top = 0;

        __forceinline__ Span(u32 groups, u32 exponents) {
#pragma unroll
            for (int group = 0; group < 4; group++) {
                const int exponent = pick_bytes(exponents & groups, 0, 0x4440 + group);
                lowest = min(lowest, int(pick_bytes(exponents | ~groups, 0, 0x4440 + group)));
                second = max(second, min(top, exponent)), top = max(top, exponent);
            }
        }

        // Of a window with all of them in its middle. If none holds all, the second highest is no lone outlier.
        __forceinline__ int floor() const {
            return (top - lowest <= MAX_SHIFT ? top + lowest - MAX_SHIFT : 2 * second - MAX_SHIFT) >> 1;
        }
    };

    __forceinline__ void set_floor(int half, int floor) {
        offsets[half] = (SHIFT_BIAS - clamp(floor, 0, HIGHEST_FLOOR)) * EACH_BYTE;
    }

    __forceinline__ void start(int half, u32 exponents) {
        set_floor(half, Span(~0U, exponents).floor());
    }

    __forceinline__ void move_to(int half, const Span &span) {
        const int peak = max(max(int(peaks >> 8 * half & 0xff), span.top), floor(half) + MAX_SHIFT);
        peaks = pick_bytes(peaks, peak, half == 0 ? 0x3214 : 0x3240);
        set_floor(half, max(span.floor(), peak - REACH));
    }
};

// The slow path, for a stage with exponents outside the windows, in one of the lane's rows. It moves the window, adds
// each group that still does not fit with an instruction that needs no other warp, and clears that group in the
// registers, which then take the fast path.
struct Refit {
    const Stage stage;
    const GroupScales scales;
    const ConsumerWarp warp;
    const WarpWeights &weights;
    const int token_count, pass, half;
    Windows &windows;
    LaneRow &row;
    Accumulator &sum;

    // Moves only a window that this stage does not fit. A row's bits then depend on no other row, such as one past N,
    // whose exponents are whatever the stage held before. Zeros add nothing, whatever their scale: those past K or N
    // may have any.
    __forceinline__ void move_window(Accumulator &in_units) const {
        u32 used = row.used_groups();
        used |= __shfl_xor_sync(ALL_LANES, used, 1);
        used |= __shfl_xor_sync(ALL_LANES, used, 2);
        const int old_floor = windows.floor(half);
        const u32 exponents = windows.exponents(half, row.shifts);
        if (Windows::misfits(windows.shifts_of(used, half, exponents)))
            windows.move_to(half, {used, exponents});
        row.shifts = windows.shifts_of(used, half, exponents);
        in_units.scale_row(pass, half, __int_as_float((127 + old_floor - windows.floor(half)) << 23));
    }

    // The group's codes are the instruction's upper rows. The lower ones' results are not used, and they get values of
    // their own only because ptxas would copy shared ones for every instruction.
    __forceinline__ void add_product(int group, u32 word, float factor) const {
        // Fragments between two branches. With more, ptxas loads so far ahead that it spills.
        constexpr int BATCH = A_SCALE_K == 0 ? 2 : 8;
        u32 low, high;
        LaneRow::codes(word).to_e4m3(low, high);
        const uint2 upper[] = {e4m3_to_fp16(low), e4m3_to_fp16(high)};
        const uint2 lower[] = {e4m3_to_fp16(word), e4m3_to_fp16(row.shifts)};
        const u32 lane = lane_index(), token = (Y_FRAGMENTS > 1 ? lane / 16 * 8 : 0) + lane % 8;
        const u32 first = stage.operands() + swizzle<A_ROW_BYTES>(token * A_ROW_BYTES + group * 32 + (lane & 8) * 2);
        u32 tokens[4];
#pragma unroll
        for (int fragment = 0; fragment < Y_FRAGMENTS; fragment++) {
            if (fragment > 0 && fragment % BATCH == 0 && 8 * fragment >= token_count)
                break;
            if (fragment % 2 == 0)
                load_matrices(tokens, first + fragment * 8 * A_ROW_BYTES);
            float part[4] = {};
#pragma unroll
            for (int i = 0; i < 2; i++)
                mma_16_bit<TYPE_FP16>(part, upper[i], lower[i], e4m3_to_fp16(tokens[fragment % 2 * 2 + i]));
            const float2 y = weights.token_scales(stage, fragment);
            float *to = sum.values[pass] + 4 * fragment + 2 * half;
            to[0] += part[0] * y.x * factor, to[1] += part[1] * y.y * factor;
        }
        fence_proxy_async(); // TMA will overwrite the tokens: [proxy].
    }

    __forceinline__ void take_out(int group) const {
        const u32 exponents = windows.exponents(half, row.shifts), exponent = exponents >> 8 * group & 0xff;
        const u32 taken = exponent - windows.floor(half) > MAX_SHIFT ? 0xff << 8 * group : 0;
        u32 word = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 mask = pick_bytes(taken, 0, 0x1111 * i);
            word |= row.words[i] & mask, row.words[i] &= ~mask;
        }
        row.shifts = windows.shifts_of(~taken, half, exponents);
        const float unit = A_SCALE_K == 0 ? 1 : windows.inverse_unit(half);
        add_product(group, word, taken ? scales.value(exponent, warp.lane_x(pass) + 8 * half, group) * unit : 0);
    }

    // `in_units` are the sums that count in the window's unit.
    __forceinline__ void run(Accumulator &in_units) const {
        if (!__any_sync(ALL_LANES, Windows::misfits(row.shifts)))
            return;
        move_window(in_units);
#pragma unroll 1
        while (const u32 misfits = __reduce_or_sync(ALL_LANES, Windows::misfits(row.shifts)))
            take_out((__ffs(misfits) - 1) / 8);
    }
};
