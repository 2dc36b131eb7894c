// Math for MXFP4 weights and E4M3 activations. Weights are widened to E4M3 in registers, with their groups' exponents
// folded in, and feed wgmma from there. As in math_fp8.cuh, every K block is then scaled into FP32 registers.
#pragma once
#include "gemm/fp4_scale_load.cuh"
#include "gemm/fp4_weights.cuh"
#include "gemm/widths.cuh"

struct Math {
    static constexpr bool HAS_SCALES = true;
    static_assert(SWAPPED && X_PASSES == 1 && B_ROW_BYTES == 64 && SCALE_BYTES == 4 * (TILE_M + TILE_N));
    using ScaleLoad = Fp4ScaleLoad;

    StageReader &stages;
    const MathWarp warp;
    Accumulator &sum;
    const WarpWeights weights{warp};
    Window windows[2];

    // Waits for the product of the tokens from `first_unit` on, and adds it to the sum.
    template <int WIDTH>
    __forceinline__ void finish(float *part, const Stage &stage, int first_unit, bool last) {
        // Scales are read while the wgmma runs, unless they would not fit beside the sums.
        constexpr int UNITS = WIDTH / 8;
        constexpr bool READ_EARLY = MATH_REGISTERS == 0 || 4 * Y_UNITS + 6 * UNITS + 56 <= MATH_REGISTERS;
        float2 scales[UNITS];
        const auto read_scales = [&] {
#pragma unroll
            for (int i = 0; i < UNITS; i++)
                scales[i] = weights.token_scales(stage, first_unit + i);
        };
        if (last)
            stages.look_ahead();
        if (READ_EARLY)
            read_scales();
        wgmma_wait<0>();
        pin_registers<4 * UNITS>(part);
        if (!READ_EARLY)
            read_scales();
        if (READ_EARLY && last)
            stages.release(stage);
#pragma unroll
        for (int i = 0; i < 4 * UNITS; i++)
            sum.values[0][4 * first_unit + i] += part[i] * (i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y);
        if (!READ_EARLY && last)
            stages.release(stage);
    }

    // Consumes stages until one does not fit the windows, and returns how many are left.
    template <int WIDTH>
    __forceinline__ int consume_fitting(int left) {
#pragma unroll 1
        for (; left > 0; left--) {
            const Stage stage = stages.peek();
            LaneCodes codes[2][4];
            u32 shifts[2];
#pragma unroll
            for (int half = 0; half < 2; half++)
                shifts[half] = windows[half].shifts(weights.exponents(stage, half));
#pragma unroll
            for (int half = 0; half < 2; half++)
                weights.read(stage, half, codes[half]);
            if (__any_sync(ALL_LANES, Window::misfits(shifts[0]) | Window::misfits(shifts[1])))
                break;
            stages.take_peeked();

            u32 widened[4][4];
#pragma unroll
            for (int group = 0; group < 4; group++) {
#pragma unroll
                for (int half = 0; half < 2; half++)
                    codes[half][group].widen(pick_bytes(shifts[half], 0, 0x4440 + group), widened[group][half],
                                             widened[group][half + 2]);
                pin_registers<4>(widened[group]);
            }
#pragma unroll
            for (int pass = 0; pass < Y_PASSES; pass++) {
                float part[WIDTH / 2];
                wgmma_begin();
#pragma unroll
                for (int group = 0; group < 4; group++)
                    Wgmma<WIDTH>::issue(part, widened[group], stage.descriptor(Y_OFFSET + group * 32, pass * WIDTH),
                                        group > 0);
                wgmma_commit();
                finish<WIDTH>(part, stage, pass * WIDTH / 8, pass == Y_PASSES - 1);
            }
        }
        return left;
    }

    __forceinline__ void run(int left, int y_count) {
        const Stage first = stages.peek();
#pragma unroll
        for (int half = 0; half < 2; half++)
            windows[half].move_to(weights.exponents(first, half));
#pragma unroll 1
        for (;;) {
            with_width_for(ceil_div(y_count, Y_PASSES),
                           [&](auto width) { left = consume_fitting<decltype(width)::value>(left); });
            if (left == 0)
                break;
            Refit{stages.peek(), warp, weights, windows, sum}.run();
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            sum.scale_row(0, half, windows[half].unit());
    }

    static __forceinline__ void multiply(StageReader &stages, MathWarp warp, int k_count, int y_count,
                                         Accumulator &sum) {
        if (k_count > 0)
            Math{stages, warp, sum}.run(k_count, y_count);
    }
};
