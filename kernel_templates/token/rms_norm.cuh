// Adds a residual, applies RMSNorm and quantizes to E4M3, with a row in its team's registers throughout. Each stage
// takes the 16-bit values that the one before would store, so the bits are those of separate calls.
// Constants: INPUT_TYPE, RUNS, RESIDUAL, NORMALIZED, SCALING, SCALE_TYPE, POWER_OF_TWO, BLOCK_VALUES.
#include "token/team.cuh"

static_assert(sizeof(rms_norm_params) == PARAM_BYTES);

using Row = Share<INPUT_TYPE, RUNS>;
using Values = float[TEAM_RUN_VALUES];
// The weights are requested with the rest, unless the registers cannot hold all three.
constexpr bool WEIGHTS_FIRST = RUNS <= 2;

// Rounds `values` into a run of `share`. With STORE, also into that run of the row at `to`.
template <bool STORE>
inline void replace_run(Row &share, int run, const Values &values, char *to, const Columns &columns) {
    const OutputRun<INPUT_TYPE, TEAM_RUN_VALUES> rounded(values);
#pragma unroll
    for (int i = 0; i < Row::Run::WORDS; i++)
        share.runs[run].words[i] = rounded.words[i];
    if (STORE && columns.available(run) > 0)
        rounded.store(Row::run_address(to, columns, run), columns.available(run));
}

inline void add_residual(Row &share, const Row &residual, char *to, const Columns &columns) {
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        Values sums;
#pragma unroll
        for (int i = 0; i < TEAM_RUN_VALUES; i++)
            sums[i] = share.runs[r][i] + residual.runs[r][i];
        replace_run<true>(share, r, sums, to, columns);
    }
}

inline float sum_of_squares(const Row &share) {
    float sums[2] = {}; // Two chains halve the latency.
#pragma unroll
    for (const Row::Run &run : share.runs)
#pragma unroll
        for (int i = 0; i < TEAM_RUN_VALUES; i++)
            sums[i % 2] = fmaf(run[i], run[i], sums[i % 2]);
    return sums[0] + sums[1];
}

inline void normalize(const rms_norm_params &p, Row &share, Row &weights, float squares, u32 row,
                      const Columns &columns) {
    const float inverse_rms = __frsqrt_rn(fmaf(squares, p.inverse_columns, p.epsilon));
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        if constexpr (!WEIGHTS_FIRST)
            weights.runs[r].load(Row::run_address(p.weight, columns, r), columns.available(r));
        Values values;
#pragma unroll
        for (int i = 0; i < TEAM_RUN_VALUES; i++)
            values[i] = share.runs[r][i] * inverse_rms * (weights.runs[r][i] + p.weight_offset);
        replace_run<NORMALIZED>(share, r, values, row_address(p.normalized, p.normalized_strides, row), columns);
    }
}

// A team is a whole number of blocks wide, so the lanes of a block hold it in the same run.
inline void quantize_blocks(const quantize_params &p, const Row &share, u32 row, const Columns &columns) {
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
        Values values;
#pragma unroll
        for (int i = 0; i < TEAM_RUN_VALUES; i++)
            values[i] = share.runs[r][i];
        const auto scale = scale_block<TYPE_E4M3, POWER_OF_TWO, BLOCK_VALUES / TEAM_RUN_VALUES>(values);
        if (columns.available(r) <= 0)
            continue;
        const u32 column = columns.of_run(r);
        OutputRun<TYPE_E4M3, TEAM_RUN_VALUES>(values).store(row_address(p.output, p.output_strides, row) + column,
                                                            columns.available(r));
        if (column % BLOCK_VALUES == 0)
            store_scale<SCALE_TYPE>(p.scales, blockIdx.y, row, column / BLOCK_VALUES, p.row_blocks, scale);
    }
}

extern "C" __global__ void __launch_bounds__(TEAM_MAX_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ rms_norm_params p) {
    const quantize_params &q = p.quantize;
    Team team(q);
    const u32 row = team.first_row();
    const bool live = row < q.rows;
    const Columns columns = team.columns(q, live);
    const char *const input = row_address(q.input, q.input_strides, row);
    char *const residual_row = row_address(p.residual, p.residual_strides, row);
    Row::prefetch(input, columns);
    if constexpr (RESIDUAL)
        Row::prefetch(residual_row, columns);
    if (row == 0)
        Row::prefetch(p.weight, columns);
    begin_kernel();

    Row share, residual, weights;
    share.load(input, columns);
    if constexpr (RESIDUAL)
        residual.load(residual_row, columns);
    if constexpr (WEIGHTS_FIRST)
        weights.load(p.weight, columns);
    const float given_scale = SCALING == SCALING_STATIC ? load_static_scale(q, blockIdx.y) : 1.0F;
    if constexpr (RESIDUAL)
        add_residual(share, residual, residual_row, columns);
    const float squares = team.sum(sum_of_squares(share));
    normalize(p, share, weights, squares, row, columns);

    char *const output = row_address(q.output, q.output_strides, row);
    if constexpr (SCALING == SCALING_BLOCKS) {
        quantize_blocks(q, share, row, columns);
    } else if constexpr (SCALING == SCALING_TOKEN) {
        share.store_scaled(output, columns, scale_row<SCALE_TYPE, POWER_OF_TWO>(q, team, row, live, share.amax()));
    } else if constexpr (SCALING == SCALING_STATIC) {
        share.store_scaled(output, columns, __frcp_rn(given_scale));
        if (live && team.rank == 0)
            copy_static_scale(q, row, given_scale);
    }
}
