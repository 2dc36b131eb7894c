// Turns a linear's sums into the next one's input, or with EXPERT_IDENTITY only converts rows. A block has a few
// adjacent rows, and a team takes one at a time. Unless a row has one scale, the blocks along y may share its pieces.
// Constants: EXPERT_ACTIVATION, GATING, SCALE_K, TO_CALLER.
#include "layer/follow.cuh"
#include "layer/linear_input.cuh"
#include "layer/sums_run.cuh"

static_assert(sizeof(activate_params) == PARAM_BYTES);

constexpr int RUN = LAYER_RUN_VALUES;

inline void activate_run(const activate_params &p, const char *row, u32 column, u32 columns, float (&values)[RUN]) {
    SumsRun<RUN> sums;
    sums.load(row, column, int(columns - column), p.inter);
    sums.activate(p.activation, values);
}

// A caller's rows have no padding, and may start anywhere.
inline void store_run(const activate_params &p, const ConvertedRun<SCALE_K, RUN> &converted, u32 row, u32 column,
                      u32 columns) {
    if constexpr (TO_CALLER)
        converted.run.store(converted.place(p.output, row, column), int(columns - column));
    else
        converted.store_values(p.output, row, column, columns);
    converted.store_scale(p.output, row, column, columns);
}

// The lanes that read a line have all used it: [barrier].
inline void discard_run(const activate_params &p, const char *row, u32 column, u32 columns) {
    __syncwarp();
    if (!p.discards || column >= columns || column * COLUMN_BYTES % LINE_BYTES != 0)
        return;
    discard_line(row + u64(column) * COLUMN_BYTES);
    if constexpr (GATING == GATING_HALVES)
        discard_line(row + u64(p.inter + column) * COLUMN_BYTES);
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
            store_run(p, {values, of_row}, row, first + own, columns);
            discard_run(p, sums, first + own, columns);
        }
    } else {
#pragma unroll 1
        for (int first = last - blockIdx.y * width; first >= 0; first -= gridDim.y * width) {
            activate_run(p, sums, first + own, columns, values);
            store_run(p, {values, RowScale(1)}, row, first + own, columns);
            discard_run(p, sums, first + own, columns);
        }
    }
}

inline void await_rows(const activate_params &p, u32 first, u32 rows) {
    const u32 counter = first / PROGRESS_ROWS, columns = p.inter * (GATING == GATING_NONE ? 1 : 2);
    await_progress(p.progress + counter, min(rows - counter * PROGRESS_ROWS, u32{PROGRESS_ROWS}) * columns);
}

extern "C" __global__ void __launch_bounds__(ROW_MAX_THREADS, 3)
    KERNEL_NAME(const __grid_constant__ activate_params p) {
    Team team(p.team_size);
    // The next linear's weights depend on neither this kernel nor the one before, so it can request them already.
    if (p.next_starts_early)
        let_next_kernel_start();
    const u32 first = blockIdx.x * p.block_rows, rows = p.rows_in_use ? load_settled(p.rows_in_use) : p.rows;
    const u32 end = min(first + p.block_rows, rows);
    if (!p.progress)
        wait_for_earlier_kernels();
    else if (first < end)
        await_rows(p, first, rows);
    let_next_kernel_start();
    // A warp that leaves the loop ends, so no barrier awaits it. The first leaves last.
    for (u32 row = first + team.index; __any_sync(ALL_LANES, row < end); row += blockDim.x / p.team_size)
        activate_row(p, team, row, row < end ? p.inter : 0);
    end_following();
}
