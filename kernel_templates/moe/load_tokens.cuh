// Converts tokens into the buffer, and copies their routing. A thread takes VALUES values. Each block of 128 has
// its full count of threads, and those past the end of a token hold zeros.
// Constants: INPUT_TYPE, TOKEN_TYPE, ID_BYTES, TOPK, HIDDEN, MX_SCALES, VALUES.
#include "moe/params.h"
#include "token/scale.cuh"

static_assert(PARAM_BYTES == sizeof(LoadTokensParams));

constexpr int ROW_THREADS = 128 * MOE_SCALE_BLOCKS(HIDDEN) / VALUES, BLOCK_LANES = (MX_SCALES ? 32 : 128) / VALUES;

inline void copy_routing(const LoadTokensParams &p, u32 token, int slot) {
    const char *id = p.ids + token * p.ids_stride + slot * ID_BYTES;
    const u32 pair = token * TOPK + slot;
    ((i64 *)(p.buffer + p.layout.topk_idx))[pair] = ID_BYTES == 8 ? *(const i64 *)id : *(const int *)id;
    ((float *)(p.buffer + p.layout.topk_weights))[pair] = ((const float *)(p.weights + token * p.weights_stride))[slot];
}

// Whole warps call it.
inline void store_quantized(const LoadTokensParams &p, float (&values)[VALUES], u64 thread, u64 run, bool live,
                            bool has_values) {
    const auto scale = scale_block<TYPE_E4M3, MX_SCALES, BLOCK_LANES>(values);
    if (!live)
        return;
    if (has_values)
        OutputRun<TYPE_E4M3, VALUES>(values).store_aligned(p.buffer + p.layout.x + run * VALUES);
    if (thread % BLOCK_LANES != 0)
        return;
    if constexpr (MX_SCALES)
        store_global<1>(p.buffer + p.layout.x_sf + thread / BLOCK_LANES, has_values ? scale.exponent() : 0);
    else
        store_global(p.buffer + p.layout.x_sf + thread / BLOCK_LANES * 4, __float_as_uint(scale.value));
}

extern "C" __global__ void __launch_bounds__(TOKEN_MAX_THREADS)
    KERNEL_NAME(const __grid_constant__ LoadTokensParams p) {
    using Input = InputRun<INPUT_TYPE, VALUES>;
    const u64 thread = u64{blockIdx.x} * blockDim.x + threadIdx.x;
    const u32 token = thread / ROW_THREADS, part = thread % ROW_THREADS;
    const bool live = token < p.tokens;
    const bool has_values = HIDDEN % 128 == 0 || part * VALUES < HIDDEN;
    begin_kernel();
    Input input = {};
    if (live && has_values)
        input.load_aligned(p.x + token * p.x_stride + part * Input::BYTES);
    for (int slot = part; live && slot < TOPK; slot += ROW_THREADS)
        copy_routing(p, token, slot);

    float values[VALUES];
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        values[i] = input[i];
    const u64 run = thread - u64{token} * (ROW_THREADS - HIDDEN / VALUES);
    if constexpr (TOKEN_TYPE != TYPE_E4M3) {
        if (live && has_values)
            OutputRun<TOKEN_TYPE, VALUES>(values).store_aligned(p.buffer + p.layout.x + run * 2 * VALUES);
    } else {
        store_quantized(p, values, thread, run, live, has_values);
    }
}
