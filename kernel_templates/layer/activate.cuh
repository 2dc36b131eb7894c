// Turns the first linear's sums into the second's input. A team takes a row at a time.
// Constants: ACTIVATION, GATING, SCALE_K.
#include "layer/expert_activation.cuh"
#include "layer/linear_input.cuh"

static_assert(sizeof(activate_params) == PARAM_BYTES);

constexpr int RUN = LAYER_RUN_VALUES;

// Whole warps call it. Columns from `columns` on give 0, as every activation does for a gate of 0.
inline void activate_run(const activate_params &p, const char *row, u32 column, u32 columns, float (&values)[RUN]) {
    const int available = int(columns - column);
    const char *const from = row + u64(column) * type_bytes(TYPE) * (GATING == GATING_INTERLEAVED ? 2 : 1);
    InputRun<TYPE, GATING == GATING_INTERLEAVED ? 2 * RUN : RUN> first, ups;
    if constexpr (GATING == GATING_HALVES)
        load_together(first, from, ups, from + u64(p.inter) * type_bytes(TYPE), available);
    else
        first.load(from, GATING == GATING_INTERLEAVED ? 2 * available : available);
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        if constexpr (GATING == GATING_HALVES)
            values[i] = activate_pair(p.activation, first[i], ups[i]);
        else if constexpr (GATING == GATING_INTERLEAVED)
            values[i] = activate_pair(p.activation, first[2 * i], first[2 * i + 1]);
        else
            values[i] = activate_gate(p.activation, first[i]);
    }
}

// A row that is longer than its team is taken from its end. With one scale, all but its start is computed twice.
inline void activate_row(const activate_params &p, Team &team, u32 row, u32 columns) {
    const char *const sums = p.sums + row * p.sums_stride;
    const int width = team.size * RUN, own = team.rank * RUN, last = (p.pieces - 1) * width;
    float values[RUN];
    if constexpr (SCALE_K == ROW_SCALE) {
        float amax = 0;
#pragma unroll 1
        for (int first = last; first >= 0; first -= width) {
            activate_run(p, sums, first + own, columns, values);
            amax = largest_magnitude(values, amax);
        }
        const RowScale of_row = scale_of_row(team, amax);
#pragma unroll 1
        for (int first = 0; first <= last; first += width) {
            if (first > 0)
                activate_run(p, sums, first + own, columns, values);
            ConvertedRun<SCALE_K, RUN>(values, of_row).store(p.output, row, first + own, columns);
        }
    } else {
#pragma unroll 1
        for (int first = last; first >= 0; first -= width) {
            activate_run(p, sums, first + own, columns, values);
            ConvertedRun<SCALE_K, RUN>(values, RowScale(1)).store(p.output, row, first + own, columns);
        }
    }
}

extern "C" __global__ void __launch_bounds__(ROW_MAX_THREADS, 3)
    KERNEL_NAME(const __grid_constant__ activate_params p) {
    Team team(p.team_size);
    u32 row = team.first_row();
    const u32 teams = team.teams_in_grid();
    begin_kernel();
    // A warp that leaves the loop ends, so no barrier awaits it.
    for (const u32 end = p.rows_in_use ? *p.rows_in_use : p.rows; __any_sync(ALL_LANES, row < end); row += teams)
        activate_row(p, team, row, row < end ? p.inter : 0);
}
