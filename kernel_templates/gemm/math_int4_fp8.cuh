// Math for INT4 weights in panels and E4M3 activations. Codes become E4M3 in registers, exactly. As in math_fp8.cuh,
// every 128 of K then start from zero, and are added into FP32 registers, times their rows' scales.
#pragma once
#include "gemm/block_scales.cuh"
#include "gemm/panel_reader.cuh"

struct MathInt4Fp8 {
    using Params = PanelReader::Params;
    using ScaleLoad = PanelReader::ScaleLoad;
    static_assert(SWAPPED && B_SCALE_K == STAGE_K && A_SCALE_K == 0);

    template <int WIDTH>
    static __forceinline__ void multiply_stage(StageReader &stages, const PanelReader &reader, u32 first_four_bytes,
                                               Accumulator &sum) {
        const Stage stage = stages.take();
#pragma unroll
        for (int pass = 0; pass < X_PASSES; pass++) {
            const PanelReader::Unit unit = reader.read(stage, pass);
            u32 operands[4][4];
#pragma unroll
            for (int chunk = 0; chunk < 4; chunk++) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    operands[chunk][i] = PanelReader::to_e4m3(unit.word(chunk, i % 2) >> i / 2 * 4);
                // This takes nothing of the scales. But it makes wgmma depend on their load, which is then [done].
                if (chunk == 0)
                    operands[0][0] = __byte_perm(operands[0][0], unit.scales.words[0], first_four_bytes);
                pin_registers<4>(operands[chunk]);
            }
            const float2 scales = PanelReader::scales_of(unit);
#pragma unroll
            for (int part = 0; part < Y_PASSES; part++) {
                float product[WIDTH / 2], *to = sum.values[pass] + part * WIDTH / 2;
                wgmma_begin();
#pragma unroll
                for (int chunk = 0; chunk < 4; chunk++)
                    Wgmma<WIDTH>::issue(product, operands[chunk], stage.descriptor(Y_OFFSET + chunk * 32, part * WIDTH),
                                        chunk > 0);
                wgmma_commit();
                promote<0, true, WIDTH / 2>(
                    stages, product, pass == X_PASSES - 1 && part == Y_PASSES - 1, [] {},
                    [&] {
#pragma unroll
                        for (int i = 0; i < WIDTH / 2; i++)
                            to[i] = fmaf(product[i], i % 4 < 2 ? scales.x : scales.y, to[i]);
                    },
                    [&] { stages.release(stage); });
            }
        }
    }

    static __forceinline__ void multiply(const Params &, const Tile &, StageReader &stages, ConsumerWarp warp,
                                         TileSize size, Accumulator &sum) {
        const PanelReader reader(warp);
        const u32 first_four_bytes = computed_once(0x3210);
        with_width_for(ceil_div(size.y_count(), Y_PASSES), [&](auto width) {
#pragma unroll 1
            for (int left = size.k_count; left > 0; left--)
                multiply_stage<decltype(width)::value>(stages, reader, first_four_bytes, sum);
        });
    }
};
