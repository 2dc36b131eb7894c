// A thread's run of a linear's results, and what the activation makes of it. Constants: TYPE, GATING.
#pragma once
#include "layer/expert_activation.cuh"
#include "token/run.cuh"

// Of the sums behind one activated value.
constexpr int COLUMN_BYTES = type_bytes(TYPE) * (GATING == GATING_INTERLEAVED ? 2 : 1);

template <int RUN>
struct SumsRun {
    InputRun<TYPE, GATING == GATING_INTERLEAVED ? 2 * RUN : RUN> first, ups;

    // Whole warps call it. Values from `available` on give 0, as every activation does for a gate of 0.
    void load(const char *row, u32 column, int available, u32 inter) {
        const char *const from = row + u64(column) * COLUMN_BYTES;
        if constexpr (GATING == GATING_HALVES)
            load_together(first, from, ups, from + u64(inter) * type_bytes(TYPE), available);
        else
            first.load(from, GATING == GATING_INTERLEAVED ? 2 * available : available);
    }

    void activate(const activation_params &p, float (&values)[RUN]) const {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            if constexpr (GATING == GATING_HALVES)
                values[i] = activate_pair(p, first[i], ups[i]);
            else if constexpr (GATING == GATING_INTERLEAVED)
                values[i] = activate_pair(p, first[2 * i], first[2 * i + 1]);
            else
                values[i] = activate_gate(p, first[i]);
        }
    }
};
