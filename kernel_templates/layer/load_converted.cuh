// The ALoader for a few rows that are activated or quantized on their way in, which spares a launch. The consumers,
// idle until then, convert the block's part of K once: into the stages that the ring starts with, and into shared
// memory of its own, from where the A warp fills later ones. So all of a block's tiles have the same rows and K.
// Constants: those of linear_input.cuh and sums_run.cuh, and SCALE_K, which is NO_SCALES or STAGE_K.
#pragma once
#include "gemm/stages.cuh"
#include "layer/linear_input.cuh"
#include "layer/sums_run.cuh"

struct ConvertingALoader {
    using Params = converting_params;
    static constexpr int COMMITS = 32;
    static constexpr bool USES_STORE_WARP = false;
    static_assert(A_BRINGS_SCALES && SCALE_K == A_SCALE_K && !A_MN_MAJOR && TILE_M <= 32);

    // A run makes 16 bytes of a stage.
    static constexpr int RUN = 16 / type_bytes(A_TYPE), STAGE_RUNS = STAGE_K / RUN, STRIPS = A_ROW_BYTES / STRIP_BYTES;
    static constexpr int THREADS = 32 * CONSUMER_WARPS, BATCH = GATING == GATING_NONE ? 2 : 1;
    // As in mxfp4_weights.cuh.
    static constexpr bool SWAPS_SCALES = B_TYPE == TYPE_E2M1X2_PACKED;

    // Runs are numbered along a stage's row, then down its rows.
    struct Place {
        u32 run, stage, row;

        __forceinline__ Place(const Params &p, u32 index)
            : run(index % STAGE_RUNS), stage(index / STAGE_RUNS / p.rows),
              row(index / STAGE_RUNS - stage * p.rows.value) {}
    };

    static __forceinline__ u32 strip_offset(const Params &p, u32 stage, u32 strip) {
        return p.values_offset + (stage * STRIPS + strip) * p.rows.value * STRIP_BYTES;
    }

    static __forceinline__ void convert(const Params &p, const SumsRun<RUN> &sums, Place at, bool exists) {
        float values[RUN];
        sums.activate(p.activation, values);
        const ConvertedRun<SCALE_K, RUN> converted(values, RowScale(1));
        if (!exists)
            return;
        const u32 *words = converted.run.words;
        const auto store = [&](u32 strip, u32 scales) {
            *shared_pointer<uint4>(strip + swizzle<STRIP_BYTES>(at.row * STRIP_BYTES + at.run % 8 * 16)) = {
                words[0], words[1], words[2], words[3]};
            if (SCALE_K != NO_SCALES && at.run == 0)
                shared_pointer<float>(scales)[at.row ^ SWAPS_SCALES] = converted.scale;
        };
        store(strip_offset(p, at.stage, at.run / 8), p.scales_offset + at.stage * TILE_M * sizeof(float));
        if (at.stage < p.stages)
            store(p.ring_offset + at.stage * OPERAND_BYTES + at.run / 8 * TILE_M * STRIP_BYTES,
                  Stage{at.stage}.scales_offset());
    }

    static __forceinline__ void set_up(const Params &) {}
    static __forceinline__ void await(const Params &, const Tile &) { wait_for_earlier_kernels(); }
    static __forceinline__ void run_in_store_warp(const Params &) {}

    // The results go to the A warp by [barrier], and on to wgmma by [proxy].
    static __forceinline__ void start_in_consumer(const Params &p, ConsumerWarp) {
        const TileReader tiles;
        const TileSize size = tiles.wait();
        if (!size.exists)
            return;
        const u32 count = size.k_count * p.rows.value * STAGE_RUNS, first_k = tiles.tile().k_first * STAGE_K - p.k_lead;
#pragma unroll 1
        for (u32 first = threadIdx.x; first - lane_index() < count; first += BATCH * THREADS) {
            SumsRun<RUN> runs[BATCH];
#pragma unroll
            for (u32 i = 0, index = first; i < BATCH; i++, index += THREADS) {
                const Place at(p, index);
                const u32 column = first_k + at.stage * STAGE_K + at.run * RUN;
                const int available = index < count && column < p.columns ? p.columns - column : 0;
                runs[i].load(p.source + at.row * p.source_stride, column, available, p.columns);
            }
#pragma unroll
            for (u32 i = 0, index = first; i < BATCH && index - lane_index() < count; i++, index += THREADS)
                convert(p, runs[i], Place(p, index), index < count);
        }
        fence_proxy_async();
        meet_once<THREADS + 32, false>();
    }

    static __forceinline__ void load(const Params &p, const ClusterPlace &, const Tile &tile, StageWriter &stages,
                                     bool is_first) {
        const int k_count = uniform(tile.k_count);
        const u32 strip_bytes = p.rows.value * STRIP_BYTES;
        int index = 0;
        if (is_first) {
            meet_once<THREADS + 32, true>();
#pragma unroll 1
            for (; index < min(k_count, int(p.stages)); index++)
                StageRing::commit(stages.acquire().slot);
        }
#pragma unroll 1
        for (; index < k_count; index++) {
            const Stage stage = stages.acquire();
            if (SCALE_K != NO_SCALES && lane_index() < TILE_M)
                shared_pointer<float>(stage.scales_offset())[lane_index()] =
                    shared_pointer<float>(p.scales_offset)[index * TILE_M + lane_index()];
#pragma unroll 1
            for (u32 byte = 16 * lane_index(); byte < strip_bytes; byte += 32 * 16) {
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++)
                    *pointer_to_shared<uint4>(stage.operands() + strip * TILE_M * STRIP_BYTES + byte) =
                        *shared_pointer<uint4>(strip_offset(p, index, strip) + byte);
            }
            // [proxy]
            fence_proxy_async();
            StageRing::commit(stage.slot);
        }
    }
};
