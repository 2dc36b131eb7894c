// Math for E4M3 operands of which one has a scale for each 32 or 64 of K. Each such group starts from zero, and is
// added into FP32 registers times the product of its two scales. Every tile does that for one group after another, with
// the same two roundings, so a row's bits do not depend on the tile.
//
// Adding a group of 32 takes the FP32 units as long as multiplying it takes the tensor cores, and twice as long if both
// operands have a scale for each row. So the loop keeps the next product running while it adds one.
#pragma once
#include "gemm/fp8_group_scales.cuh"

struct MathFp8Groups {
    using Params = Fp8GroupParams;
    using ScaleLoad = Fp8GroupScaleLoad;
    static constexpr int GROUP_K =
        AScaleTable::COLUMN_K < BScaleTable::COLUMN_K ? AScaleTable::COLUMN_K : BScaleTable::COLUMN_K;
    static_assert(STAGE_K == 128 && (GROUP_K == 32 || GROUP_K == 64) && !B_HAS_GAP);

    // Each group is cut into PIECES products of 64 x MMA_WIDTH. They are issued and awaited in batches, of which DEPTH
    // run at once. Narrow ones take less time than a wait, so there a whole stage is one batch.
    static constexpr int PIECES = X_PASSES * Y_PASSES, PRODUCTS = STAGE_K / GROUP_K * PIECES;
    static constexpr int BATCH = MATH_LOOP == LOOP_WHOLE_STAGE ? PRODUCTS : 1, BATCHES = PRODUCTS / BATCH;
    static constexpr int DEPTH = MATH_LOOP == LOOP_IN_PAIRS ? 2 : 1;

    // One stage's work. Its loops unroll, so a product's scales take registers only until it is added.
    template <int WIDTH, class X, class Y>
    struct StageProducts {
        static constexpr int PART = WIDTH / 2;
        const Stage stage;
        const ConsumerWarp warp;
        const int lane_x;
        float parts[DEPTH][BATCH * PART];
        ProductScales<WIDTH> scales[PRODUCTS];

        __forceinline__ StageProducts(Stage stage, ConsumerWarp warp, int lane_x)
            : stage(stage), warp(warp), lane_x(lane_x) {}

        __forceinline__ float *part(int product) { return parts[product / BATCH % DEPTH] + product % BATCH * PART; }

        __forceinline__ void issue(int batch) {
            wgmma_begin();
#pragma unroll
            for (int i = batch * BATCH; i < (batch + 1) * BATCH; i++)
                issue_e4m3<WIDTH, GROUP_K / 32>(part(i), stage, warp, i % PIECES, i / PIECES * GROUP_K / 32);
            wgmma_commit();
        }

        // What the product before has read is not read again.
        __forceinline__ void read_scales(int batch) {
#pragma unroll
            for (int i = batch * BATCH; i < (batch + 1) * BATCH; i++) {
                const int k = i / PIECES * GROUP_K, x_pass = i % PIECES / Y_PASSES;
                const bool same_group = i % PIECES > 0;
                if (i > 0)
                    scales[i] = scales[i - 1];
                const float *x = X::column(stage, warp, k) + lane_x + x_pass * 64 / X::GRAIN;
                if (X_PASSES > 1 || (!same_group && k % X::COLUMN_K == 0))
                    scales[i].x = X::EXISTS ? float2{x[0], x[8 / X::GRAIN]} : float2{1, 1};
                if (Y_PASSES > 1 || (!same_group && k % Y::COLUMN_K == 0))
                    scales[i].template read_y<Y::EXISTS ? Y::GRAIN : 0>(Y::column(stage, warp, k), warp, i % Y_PASSES);
            }
        }

        template <int PENDING>
        __forceinline__ void finish(int batch, StageReader &stages, bool more, Accumulator &sum) {
            const auto add = [&] {
#pragma unroll
                for (int i = batch * BATCH; i < (batch + 1) * BATCH; i++)
                    scales[i].add_scaled(sum, i % PIECES, part(i));
                    // Or the compiler puts the additions off, and keeps a copy of the product for them.
#pragma unroll
                for (int pass = 0; pass < X_PASSES; pass++)
                    pin_registers<4 * Y_FRAGMENTS>(sum.values[pass]);
            };
            promote<PENDING, true, BATCH * PART>(
                stages, parts[batch % DEPTH], batch == BATCHES - 1, [] {}, add,
                [&] { release_and_await_next(stages, stage, more); });
        }

        // All products end within the stage: ptxas serializes wgmmas whose results cross a loop's back edge.
        __forceinline__ void run(StageReader &stages, int k_left, bool more, Accumulator &sum) {
#pragma unroll
            for (int batch = 0; batch < DEPTH; batch++)
                issue(batch);
            expand_exponents(stage, warp, k_left);
#pragma unroll
            for (int batch = 0; batch < DEPTH; batch++)
                read_scales(batch);
#pragma unroll
            for (int batch = 0; batch < BATCHES - 1; batch++) {
                finish<DEPTH - 1>(batch, stages, more, sum);
                if (batch + DEPTH < BATCHES) {
                    issue(batch + DEPTH);
                    read_scales(batch + DEPTH);
                }
            }
            finish<0>(BATCHES - 1, stages, more, sum);
        }
    };

    template <class X, class Y>
    static __forceinline__ void multiply_as(int k_left, StageReader &stages, ConsumerWarp warp, TileSize size,
                                            Accumulator &sum) {
        const int lane_x = computed_once(warp.lane_x(0) / X::GRAIN);
        if (size.k_count > 0)
            stages.peek();
        with_width_for(size.y_count(), [&](auto width) {
#pragma unroll 1
            for (int left = size.k_count; left > 0; left--, k_left -= STAGE_K)
                StageProducts<decltype(width)::value, X, Y>(stages.take_peeked(), warp, lane_x)
                    .run(stages, k_left, left > 1, sum);
        });
    }

    static __forceinline__ void multiply(const Params &p, const Tile &tile, StageReader &stages, ConsumerWarp warp,
                                         TileSize size, Accumulator &sum) {
        const int k_left = uniform(p.k - tile.k_first * STAGE_K);
        if constexpr (SWAPPED)
            multiply_as<BScaleTable, AScaleTable>(k_left, stages, warp, size, sum);
        else
            multiply_as<AScaleTable, BScaleTable>(k_left, stages, warp, size, sum);
    }
};
