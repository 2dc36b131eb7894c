// Writes the rows of a linear's A, in 16 bits or as E4M3 with scales. Constants: TYPE, POWER_OF_TWO.
#pragma once

#include "layer/params.h"
#include "token/team.cuh"

using RowScale = BlockScale<TYPE_E4M3, POWER_OF_TWO>;

// Given each thread's largest magnitude.
inline RowScale scale_of_row(Team &team, float amax) {
    return RowScale(fmaxf(team.largest(amax), AMAX_FLOOR));
}

template <int COUNT>
inline float largest_magnitude(const float (&values)[COUNT], float amax) {
#pragma unroll
    for (const float value : values)
        amax = fmaxf(amax, fabsf(value));
    return amax;
}

// One thread's run of a row, converted once and stored any number of times. SCALE_K is NO_SCALES, ROW_SCALE or a block.
template <int SCALE_K, int COUNT>
struct ConvertedRun {
    static constexpr int VALUE_TYPE = SCALE_K == NO_SCALES ? TYPE : TYPE_E4M3;
    const float scale;
    const OutputRun<VALUE_TYPE, COUNT> run;

    // Whole warps call it, for the shuffles. It changes `values`.
    ConvertedRun(float (&values)[COUNT], const RowScale &of_row) : scale(divide(values, of_row)), run(values) {}

    static float divide(float (&values)[COUNT], const RowScale &of_row) {
        if constexpr (SCALE_K > 0)
            return scale_block<TYPE_E4M3, POWER_OF_TWO, SCALE_K / COUNT>(values).value;
        if constexpr (SCALE_K == ROW_SCALE) {
#pragma unroll
            for (float &value : values)
                value *= of_row.inverse;
        }
        return of_row.value;
    }

    static char *place(const linear_input &to, u32 row, u32 column) {
        return to.values + row * to.row_stride + u64(column) * type_bytes(VALUE_TYPE);
    }

    void store_values(const linear_input &to, u32 row, u32 column, u32 columns) const {
        if (column / INPUT_K_MULTIPLE * INPUT_K_MULTIPLE < columns)
            run.store_aligned(place(to, row, column));
    }

    // `factor` multiplies it.
    void store_scale(const linear_input &to, u32 row, u32 column, u32 columns, float factor = 1) const {
        constexpr u32 SHARED_BY = SCALE_K > 0 ? u32(SCALE_K) : 1U << 31;
        if (SCALE_K != NO_SCALES && column % SHARED_BY == 0 && column < columns)
            store_global(to.scales + column / SHARED_BY * to.scale_stride + row * to.scale_row_stride,
                         __float_as_uint(scale * factor));
    }

    void store(const linear_input &to, u32 row, u32 column, u32 columns, float factor = 1) const {
        store_values(to, row, column, columns);
        store_scale(to, row, column, columns, factor);
    }
};
