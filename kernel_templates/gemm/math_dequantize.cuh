// Math for quantized weights and BF16 or FP16 activations. The DECODER makes weights of A's type in registers, from
// where they feed wgmma, which accumulates the whole of K. Each chunk is decoded while the one before is multiplied.
#pragma once
#include "gemm/decoder.cuh"
#include POLICY(DECODER) // panel_reader.cuh, decode_e4m3.cuh

struct MathDequantize {
    using Decoder = DECODER;
    using Params = Decoder::Params;
    using ScaleLoad = Decoder::ScaleLoad;
    static constexpr int CHUNKS = STAGE_K / CHUNK_K, STRIP_K = STRIP_BYTES / 2;
    static constexpr bool DECODES_AHEAD = MATH_LOOP == LOOP_SCALES_AHEAD;
    static_assert(IsDecoder<Decoder> && SWAPPED && Y_PASSES == 1);

    // What a lane has read of a stage, and the first operands of one chunk's wgmmas.
    struct Weights {
        Decoder::Unit units[X_PASSES];
        u32 operands[X_PASSES][2][4];

        __forceinline__ void decode(int chunk) {
#pragma unroll
            for (int row = 0; row < 2 * X_PASSES; row++) {
                u32 pairs[4];
                Decoder::decode(units[row / 2], chunk, row % 2, pairs);
                pin_registers<4>(pairs);
#pragma unroll
                for (int j = 0; j < 4; j++)
                    operands[row / 2][j / 2][j % 2 * 2 + row % 2] = pairs[j];
            }
        }

        __forceinline__ void start(const Decoder &decoder, const Stage &stage) {
#pragma unroll
            for (int pass = 0; pass < X_PASSES; pass++)
                units[pass] = decoder.read(stage, pass);
            decode(0);
        }

        template <int WIDTH>
        __forceinline__ void issue(const Stage &stage, int chunk, Accumulator &sum) const {
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < 2 * X_PASSES; i++) {
                const int pass = i % X_PASSES, k = chunk * CHUNK_K + i / X_PASSES * 16;
                Wgmma<WIDTH>::issue(sum.values[pass], operands[pass][i / X_PASSES],
                                    stage.descriptor(Y_OFFSET + k % STRIP_K * 2, k / STRIP_K * TILE_M), true);
            }
            wgmma_commit();
        }
    };

    // No wgmma crosses the loop's back edge, or ptxas would serialize them all. A stage is released once its last has
    // ended, and so the plain loads of its weights are [done].
    template <int WIDTH>
    static __forceinline__ void multiply_stages(StageReader &stages, const Decoder &decoder, int k_count,
                                                Accumulator &sum) {
        Weights weights;
        if (DECODES_AHEAD && k_count > 0)
            weights.start(decoder, stages.peek());
#pragma unroll 1
        for (; k_count > 0; k_count--) {
            const Stage stage = DECODES_AHEAD ? stages.take_peeked() : stages.take();
            if constexpr (!DECODES_AHEAD)
                weights.start(decoder, stage);
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                if (chunk > 0)
                    weights.decode(chunk);
                if (chunk == CHUNKS - 1)
                    stages.look_ahead();
                weights.issue<WIDTH>(stage, chunk, sum);
                // This frees the operands of the chunk before.
                if (chunk > 0 && (X_PASSES > 1 || (DECODES_AHEAD && chunk == CHUNKS - 1)))
                    wgmma_wait<1>();
            }
            // After the last stage it decodes that again, which spares a branch.
            if constexpr (DECODES_AHEAD)
                weights.start(decoder, k_count > 1 ? stages.peek() : stage);
            wgmma_wait<0>();
#pragma unroll
            for (int pass = 0; pass < X_PASSES; pass++)
                pin_registers<WIDTH / 2>(sum.values[pass]);
            stages.release(stage);
        }
    }

    static __forceinline__ void multiply(const Params &, const Tile &, StageReader &stages, ConsumerWarp warp,
                                         TileSize size, Accumulator &sum) {
        const Decoder decoder(warp);
        with_width_for(size.y_count(), [&](auto width) {
            multiply_stages<decltype(width)::value>(stages, decoder, size.k_count, sum);
        });
        if constexpr (Decoder::UNIT != 1)
#pragma unroll
            for (int row = 0; row < 2 * X_PASSES; row++)
                sum.scale_row(row / 2, row % 2, Decoder::UNIT);
    }
};
