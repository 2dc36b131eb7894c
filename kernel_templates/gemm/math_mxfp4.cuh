// Math for MXFP4 weights and E4M3 activations. Weights are converted to E5M2 in registers, with their groups' exponents
// folded in, and feed wgmma from there. As in math_fp8.cuh, products start from zero and are promoted into FP32.
//
// Where A has a scale for each K block, every block is promoted. Otherwise every RUN_STAGES are. A product with a 4-bit
// weight has two bits fewer than one of two E4M3 values, so wgmma's 13 fraction bits last for four times the K.
#pragma once
#include "gemm/mxfp4_weights.cuh"

struct MathMxfp4 {
    using Params = Mxfp4ScaleParams;
    static constexpr bool IN_RUNS = A_SCALE_K == 0;
    static constexpr int RUN_STAGES = 4;
    static_assert(SWAPPED && (Y_PASSES == 1 || (X_PASSES == 1 && !IN_RUNS)) && X_PASSES <= 2 && STAGE_K == 128 &&
                  SCALE_BYTES == 4 * (TILE_M + TILE_N));
    using ScaleLoad = Mxfp4ScaleLoad;

    StageReader &stages;
    const ConsumerWarp warp;
    Accumulator &sum;
    const WarpWeights weights{warp};
    Windows windows[X_PASSES];
    Accumulator unpromoted; // IN_RUNS: the run's products so far. They, and not the sums, are in the windows' units.
    bool in_run = false;

    // One pass's weights of a stage.
    struct LaneWeights {
        LaneRow rows[2];
        u32 converted[4][4];

        __forceinline__ void convert(int group) {
#pragma unroll
            for (int half = 0; half < 2; half++)
                LaneRow::codes(rows[half].words[group])
                    .to_e5m2(pick_bytes(rows[half].shifts, 0, 0x4440 + group), converted[group][half],
                             converted[group][half + 2]);
            pin_registers<4>(converted[group]);
        }
    };
    using StageWeights = LaneWeights[X_PASSES];

    // Multiplies a stage's weights by WIDTH tokens at a time, and adds the products to the sum.
    //
    // A warp stalls at a wgmma until its registers are read, and a load of shared memory between two holds up the
    // second. So the first product's scales are requested during the conversion. Scales for which there are no
    // registers follow the wait.
    template <int WIDTH>
    __forceinline__ void multiply_stage(const Stage &stage, StageWeights &held) {
        constexpr int FRAGMENTS = WIDTH / 8, PRODUCTS = X_PASSES * Y_PASSES;
        constexpr int REGISTERS = CONSUMER_REGISTERS != 0 ? CONSUMER_REGISTERS : 2048 / (WARPS * BLOCKS_PER_SM);
        constexpr int EARLY_FRAGMENTS = (REGISTERS - 4 * X_PASSES * Y_FRAGMENTS - 4 * FRAGMENTS - 44) / 2;
        // The next stage is tested during the last conversion. With two products along Y that measured 7% slower.
        constexpr bool LOOKS_EARLY = Y_PASSES == 1;
        float2 scales[FRAGMENTS];
#pragma unroll
        for (int product = 0; product < PRODUCTS; product++) {
            const int pass = product / Y_PASSES, first_fragment = product % Y_PASSES * FRAGMENTS;
            const bool converts_last = product == X_PASSES - 1;
            const auto read_scales = [&](bool early) {
#pragma unroll
                for (int i = 0; i < FRAGMENTS && pass == 0; i++)
                    if ((i < EARLY_FRAGMENTS) == early)
                        scales[i] = weights.token_scales(stage, first_fragment + i);
            };
            if (converts_last && LOOKS_EARLY)
                stages.look_ahead();
#pragma unroll
            for (int group = 0; group < 4 && first_fragment == 0; group++)
                held[pass].convert(group);
            if (product == 0)
                read_scales(true);
            float part[4 * FRAGMENTS];
            wgmma_begin();
#pragma unroll
            for (int group = 0; group < 4; group++)
                Wgmma<WIDTH>::issue(part, held[pass].converted[group],
                                    stage.descriptor(Y_OFFSET + group * 32, 8 * first_fragment), group > 0);
            wgmma_commit();

            if (product > 0)
                read_scales(true);
            if (converts_last && !LOOKS_EARLY)
                stages.look_ahead();
            if (converts_last)
                read_ahead(stage, held);
            wgmma_wait<0>();
            pin_registers<4 * FRAGMENTS>(part);
            read_scales(false);
            if (product == PRODUCTS - 1)
                stages.release(stage);
#pragma unroll
            for (int i = 0; i < 4 * FRAGMENTS; i++)
                sum.values[pass][4 * first_fragment + i] += part[i] * (i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y);
        }
    }

    // Adds a stage's products to the run, and promotes that if it `ends`.
    template <int WIDTH>
    __forceinline__ void extend_run(const Stage &stage, StageWeights &held, bool ends) {
#pragma unroll
        for (int i = 0; i < 4 * X_PASSES; i++) {
            const int group = i / X_PASSES, pass = i % X_PASSES;
            held[pass].convert(group);
            wgmma_begin();
            Wgmma<WIDTH>::issue(unpromoted.values[pass], held[pass].converted[group],
                                stage.descriptor(Y_OFFSET + group * 32), group > 0 || in_run);
        }
        wgmma_commit();
        stages.look_ahead();
        read_ahead(stage, held);
        wgmma_wait<0>();
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++)
            pin_registers<WIDTH / 2>(unpromoted.values[pass]);
        stages.release(stage);
        in_run = !ends;
        if (in_run)
            return;
#pragma unroll
        for (int i = 0; i < X_PASSES * WIDTH / 2; i++) {
            const int pass = i % X_PASSES, value = i / X_PASSES;
            float &total = sum.values[pass][value];
            total = fmaf(unpromoted.values[pass][value], windows[pass].unit(value % 4 / 2), total);
        }
    }

    template <class Visit>
    static __forceinline__ void for_each_row(Visit visit) {
#pragma unroll
        for (int row = 0; row < 2 * X_PASSES; row++)
            visit(row / 2, row % 2);
    }

    __forceinline__ void read(const Stage &stage, StageWeights &held) const {
        for_each_row([&](int pass, int half) {
            held[pass].rows[half].shifts = windows[pass].shifts(half, weights.exponents(stage, pass, half));
        });
        for_each_row([&](int pass, int half) { weights.read(stage, pass, half, held[pass].rows[half].words); });
    }

    // Requests the next stage's weights, so that their latency passes under a wgmma. If it is not yet full, this
    // stage's are read again, and never used.
    __forceinline__ void read_ahead(const Stage &stage, StageWeights &held) const {
        read(stages.next_or(stage), held);
    }

    static __forceinline__ u32 misfits(const StageWeights &held) {
        u32 misfits = 0;
        for_each_row([&](int pass, int half) { misfits |= Windows::misfits(held[pass].rows[half].shifts); });
        return misfits;
    }

    // Whether at most zeros lie outside the windows, as in pruned or padded weights.
    __forceinline__ bool only_zeros_misfit(const StageWeights &held) const {
        u32 harmful = 0;
        for_each_row(
            [&](int pass, int half) { harmful |= windows[pass].harmful_misfits(half, held[pass].rows[half]); });
        return !__any_sync(ALL_LANES, harmful);
    }

    // Consumes the stage that is `held`, then others until one does not fit the windows. Returns how many are left.
    // A warp's own latencies bound this loop, so all that is unusual shares one vote and one branch.
    template <int WIDTH>
    __forceinline__ int consume_fitting(StageWeights &held, int left) {
#pragma unroll 1
        for (;;) {
            if constexpr (IN_RUNS)
                extend_run<WIDTH>(stages.take_peeked(), held, u32(left) % RUN_STAGES == 1);
            else
                multiply_stage<WIDTH>(stages.take_peeked(), held);
            left--;
            if (__builtin_expect(!__any_sync(ALL_LANES, (misfits(held) != 0) | !stages.next_is_full | (left == 0)), 1))
                continue;
            if (left == 0)
                return 0;
            if (!stages.next_is_full) {
                read(stages.peek(), held);
                if (!__any_sync(ALL_LANES, misfits(held)))
                    continue;
            }
            if (!only_zeros_misfit(held))
                return left;
        }
    }

    __forceinline__ void run(const Params &p, const Tile &tile, int left, int y_count) {
        const Stage first = stages.peek();
        for_each_row([&](int pass, int half) { windows[pass].start(half, weights.exponents(first, pass, half)); });
        StageWeights held;
        read(first, held);
#pragma unroll 1
        do {
            const Stage stage = stages.peek();
            for_each_row([&](int pass, int half) {
                LaneRow &row = held[pass].rows[half];
                const Refit refit{stage, {p, tile, left}, warp, weights, y_count, pass, half, windows[pass], row, sum};
                refit.run(IN_RUNS ? unpromoted : sum);
            });
            with_width_for(ceil_div(y_count, Y_PASSES),
                           [&](auto width) { left = consume_fitting<decltype(width)::value>(held, left); });
        } while (left > 0);
        if constexpr (!IN_RUNS)
            for_each_row([&](int pass, int half) { sum.scale_row(pass, half, windows[pass].unit(half)); });
    }

    static __forceinline__ void multiply(const Params &p, const Tile &tile, StageReader &stages, ConsumerWarp warp,
                                         TileSize size, Accumulator &sum) {
        if (size.k_count > 0)
            MathMxfp4{stages, warp, sum}.run(p, tile, size.k_count, size.y_count());
    }
};
