// Quantizes blocks of one row, with or without SwiGLU before. A thread holds VALUES values, and blockIdx.y is the
// group. Constants: INPUT_TYPE, OUTPUT_TYPE, SCALE_TYPE, POWER_OF_TWO, E2M1_TO_EVEN, BLOCK_VALUES, VALUES, SWIGLU,
// WEIGHTED, ROWS, STATIC_SCALE. With a static scale, a block is just one thread's values.
#include "common/activation.cuh"
#include "token/row_layout.cuh"
#include "token/scale.cuh"

static_assert(sizeof(quantize_params) == PARAM_BYTES);

constexpr int BLOCK_LANES = BLOCK_VALUES / VALUES;
using Input = InputRun<INPUT_TYPE, VALUES>;
using Output = OutputRun<OUTPUT_TYPE, VALUES, E2M1_TO_EVEN>;

// One thread's part of a block.
struct Part {
    u32 row, block, column;
    const char *input;

    Part(const quantize_params &p, u32 flat_block)
        : row(flat_block / p.row_blocks), block(flat_block % p.row_blocks),
          column(block * BLOCK_VALUES + threadIdx.x % BLOCK_LANES * VALUES),
          input(p.input + blockIdx.y * p.input_strides[0] + row * p.input_strides[1] +
                static_cast<u64>(column) * Input::VALUE_BYTES) {}

    const char *up(const quantize_params &p) const { return input + static_cast<u64>(p.columns) * Input::VALUE_BYTES; }
};

inline void load_values(const quantize_params &p, const Part &part, int available, float (&values)[VALUES]) {
    Input first;
    if constexpr (SWIGLU) {
        const float weight = load_row_weight(p, part.row, WEIGHTED && available > 0);
        Input second;
        load_together(first, part.input, second, part.up(p), available);
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            values[i] = swiglu(first[i], second[i], p.limit) * weight;
    } else {
        first.load(part.input, available);
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            values[i] = first[i];
    }
}

inline void store_values(const quantize_params &p, const Part &part, int available, const float (&values)[VALUES]) {
    char *const row = p.output + blockIdx.y * p.output_strides[0] + part.row * p.output_strides[1];
    Output(values).store(row + part.column / VALUES * Output::BYTES, available);
}

// Loads, scales and stores a thread's part. Whole warps call it, for the shuffles; lanes that are not `live` touch no
// memory. `group` picks the static scale.
inline void quantize_part(const quantize_params &p, const Part &part, bool live, u32 group) {
    const int available = live ? static_cast<int>(p.columns - part.column) : 0;
    const float given_scale = STATIC_SCALE && live ? load_static_scale(p, group) : 1.0F;
    float values[VALUES];
    load_values(p, part, available, values);
    if constexpr (STATIC_SCALE) {
        const float inverse = __frcp_rn(given_scale);
#pragma unroll
        for (float &value : values)
            value *= inverse;
        store_values(p, part, available, values);
        if (live && part.block == 0)
            copy_static_scale(p, part.row, given_scale);
    } else {
        const auto scale = scale_block<OUTPUT_TYPE, POWER_OF_TWO, BLOCK_LANES>(values);
        store_values(p, part, available, values);
        if (live && threadIdx.x % BLOCK_LANES == 0)
            store_scale<SCALE_TYPE>(p.scales, blockIdx.y, part.row, part.block, p.row_blocks, scale);
    }
}

extern "C" __global__ void __launch_bounds__(TOKEN_MAX_THREADS) KERNEL_NAME(const __grid_constant__ quantize_params p) {
    const u32 cta_blocks = blockDim.x / BLOCK_LANES;
    u32 flat_block = blockIdx.x * cta_blocks + threadIdx.x / BLOCK_LANES;
    if constexpr (ROWS == TOKEN_ROWS_MASKED) {
        // A grid-stride loop over the rows in use. The grid is small, since most rows are usually unused.
        begin_kernel();
        const u32 end = masked_row_count(p) * p.row_blocks;
        for (; __any_sync(ALL_LANES, flat_block < end); flat_block += gridDim.x * cta_blocks)
            quantize_part(p, Part(p, flat_block), flat_block < end, blockIdx.y);
    } else {
        const Part part(p, flat_block);
        bool live = part.row < p.rows;
        if (ROWS == TOKEN_ROWS_DENSE && live && part.column < p.columns) {
            prefetch_line(part.input);
            if constexpr (SWIGLU)
                prefetch_line(part.up(p));
            if (STATIC_SCALE && flat_block == 0)
                prefetch_line(p.static_scale + blockIdx.y * p.static_scale_stride);
        }
        begin_kernel();
        u32 group = blockIdx.y;
        if constexpr (ROWS == TOKEN_ROWS_PREFIX_SUMS) {
            live = live && find_group(p, part.row, group);
            if (!__any_sync(ALL_LANES, live))
                return;
        }
        quantize_part(p, part, live, group);
    }
}
