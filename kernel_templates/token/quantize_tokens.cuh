// Quantizes each row to E4M3 under one scale, with or without SwiGLU before. Each thread of the row's team holds RUNS
// runs. With LONG_ROWS a row has more, and the rest of it is read twice.
// Constants: INPUT_TYPE, SCALE_TYPE, POWER_OF_TWO, RUNS, LONG_ROWS, SWIGLU, WEIGHTED, ROWS.
#include "common/activation.cuh"
#include "token/row_layout.cuh"
#include "token/team.cuh"

static_assert(sizeof(quantize_params) == PARAM_BYTES);

inline const char *up_of(const quantize_params &p, const char *gate) {
    return gate + static_cast<u64>(p.columns) * type_bytes(INPUT_TYPE);
}

// The values to quantize: the input as it is, or SwiGLU's FP32 results.
template <int COUNT>
inline auto load_share(const quantize_params &p, const char *input, const Columns &columns, float weight) {
    Share<INPUT_TYPE, COUNT> first;
    first.load(input, columns);
    if constexpr (SWIGLU) {
        Share<INPUT_TYPE, COUNT> up;
        up.load(up_of(p, input), columns);
        Share<TYPE_FP32, COUNT> results;
#pragma unroll
        for (int r = 0; r < COUNT; r++)
#pragma unroll
            for (int i = 0; i < TEAM_RUN_VALUES; i++)
                results.runs[r].words[i] = __float_as_uint(swiglu(first.runs[r][i], up.runs[r][i], p.limit) * weight);
        return results;
    } else {
        return first;
    }
}

// Whole warps call it, for the shuffles; teams that are not `live` touch no global memory.
inline void quantize_row(const quantize_params &p, Team &team, u32 row, bool live) {
    const Columns columns = team.columns(p, live);
    const char *const input = row_address(p.input, p.input_strides, row);
    const float weight = load_row_weight(p, row, WEIGHTED && live);
    float amax = 0;
    for (Columns rest = columns.from_run(RUNS); LONG_ROWS && rest.remaining > 0; rest = rest.from_run(2))
        amax = fmaxf(amax, load_share<2>(p, input, rest, weight).amax());
    const auto held = load_share<RUNS>(p, input, columns, weight);
    const float inverse = scale_row<SCALE_TYPE, POWER_OF_TWO>(p, team, row, live, fmaxf(amax, held.amax()));

    char *const output = row_address(p.output, p.output_strides, row);
    held.store_scaled(output, columns, inverse);
    for (Columns rest = columns.from_run(RUNS); LONG_ROWS && rest.remaining > 0; rest = rest.from_run(2))
        load_share<2>(p, input, rest, weight).store_scaled(output, rest, inverse);
}

extern "C" __global__ void __launch_bounds__(TEAM_MAX_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ quantize_params p) {
    Team team(p);
    u32 row = team.first_row();
    if constexpr (ROWS == TOKEN_ROWS_MASKED) {
        // A grid-stride loop over the rows in use, as for blocks. A warp that leaves it ends, so no barrier awaits it.
        begin_kernel();
        for (const u32 end = masked_row_count(p); __any_sync(ALL_LANES, row < end); row += team.teams_in_grid())
            quantize_row(p, team, row, row < end);
    } else {
        bool live = row < p.rows;
        if constexpr (ROWS == TOKEN_ROWS_DENSE) {
            const char *const input = row_address(p.input, p.input_strides, row);
            Share<INPUT_TYPE, RUNS>::prefetch(input, team.columns(p, live));
            if constexpr (SWIGLU)
                Share<INPUT_TYPE, RUNS>::prefetch(up_of(p, input), team.columns(p, live));
        }
        begin_kernel();
        if constexpr (ROWS == TOKEN_ROWS_PREFIX_SUMS) {
            u32 group;
            live = live && find_group(p, row, group);
            if (!__any_sync(ALL_LANES, live))
                return;
        }
        quantize_row(p, team, row, live);
    }
}
