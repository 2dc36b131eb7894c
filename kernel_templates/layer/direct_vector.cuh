// The vector that a block of direct.cuh multiplies its weights by, in shared memory. It is the inputs of the block's
// terms one after another, each padded with zeros to whole units. A value is a 16-bit number times the FP32 factor of
// its 32. E4M3 inputs are held as FP16, which is exact. Constants: TYPE, POWER_OF_TWO, SCALE_K.
#pragma once
#include "layer/linear_input.cuh"
#include "ptx/mma_e4m3.cuh"
#include "ptx/shared.cuh"

constexpr int VECTOR_TYPE = SCALE_K == NO_SCALES ? TYPE : TYPE_FP16;
constexpr int RUN = LAYER_RUN_VALUES, UNIT_RUNS = DIRECT_UNIT_K / RUN, VECTOR_UNIT_BYTES = 2 * DIRECT_UNIT_K;

// Shared memory has one unit of zeros, then the values, then the factors.
struct Vector {
    const u32 units;

    static u32 zeros() { return shared_address(0); }
    static u32 values(u32 unit) { return shared_address(VECTOR_UNIT_BYTES * (1 + unit)); }
    static uint4 &run(u32 index) { return *shared_pointer<uint4>(VECTOR_UNIT_BYTES + index * sizeof(uint4)); }

    // `k` is within the unit.
    float &factor(u32 unit, u32 k) const {
        return shared_pointer<float>(VECTOR_UNIT_BYTES * (1 + units))[unit * (DIRECT_UNIT_K / 32) + k / 32];
    }

    static void clear_zeros() {
        if (threadIdx.x < UNIT_RUNS)
            shared_pointer<uint4>(0)[threadIdx.x] = {};
    }

    static void read(u32 index, float (&values)[RUN]) {
        const uint4 words = run(index);
        const InputRun<TYPE, RUN> held = {{words.x, words.y, words.z, words.w}};
#pragma unroll
        for (int i = 0; i < RUN; i++)
            values[i] = held[i];
    }

    // Quantizes a run where it lies, and sets its factor. Whole warps call it, as for ConvertedRun.
    void finish(u32 index, bool exists, float amax_of_row, float weight) const {
        float scale = 1;
        if constexpr (SCALE_K != NO_SCALES) {
            float values[RUN] = {};
            if (exists)
                read(index, values);
            const ConvertedRun<SCALE_K, RUN> converted(values, RowScale(amax_of_row));
            const uint2 low = e4m3_to_fp16(converted.run.words[0]), high = e4m3_to_fp16(converted.run.words[1]);
            if (exists)
                run(index) = {low.x, low.y, high.x, high.y};
            scale = converted.scale;
        }
        if (exists && index % (32 / RUN) == 0)
            factor(0, index * RUN) = scale * weight;
    }
};
