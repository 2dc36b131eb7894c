// Quantizes each token's row into its slot of a paged cache, after any RoPE. A thread holds VALUES values of one row.
// Constants: FORMAT, INPUT_TYPE, INDEX_BYTES, CACHE_ALIGNMENT, VALUES, HAS_ROPE, PAGE_IS_POWER_OF_TWO.
#include "ptx/mma_e4m3.cuh"
#include "ptx/report_fault.cuh"
#include "token/kv_formats.h"
#include "token/scale.cuh"

static_assert(sizeof(kv_store_params) == PARAM_BYTES);

constexpr kv_format ALL_FORMATS[] = KV_FORMATS, CACHE = ALL_FORMATS[FORMAT];
constexpr int CODED_VALUES = CACHE.coded_values, BLOCK_VALUES = CACHE.block_values, SCALE_TYPE = CACHE.scale_type;
constexpr bool IS_FP4 = CACHE.code_type == TYPE_E2M1X2, IS_INTERLEAVED = CACHE.page_multiple == 0;
constexpr int CODE_BYTES = IS_FP4 ? CODED_VALUES / 2 : CODED_VALUES, SCALE_BYTES = CACHE.scale_bytes;
constexpr int SLOT_STRIDE = CACHE.slot_bytes - (IS_INTERLEAVED ? 0 : SCALE_BYTES);

// A row takes a power of two of threads. If that leaves the tail out, the first threads take it as well.
constexpr bool TAIL_IS_EXTRA = FORMAT == FORMAT_V32;
constexpr int THREAD_VALUES = CACHE.row_values - TAIL_IS_EXTRA * KV_TAIL_VALUES, ROW_THREADS = THREAD_VALUES / VALUES;
constexpr int TAIL_COLUMN = TAIL_IS_EXTRA ? 0 : THREAD_VALUES - KV_TAIL_VALUES;

using Input = InputRun<INPUT_TYPE, VALUES, true>; // A streaming load leaves L2 to the cache.
using Angles = InputRun<TYPE_FP32, VALUES>;

// Multiplies neighbours, as complex numbers, by a cosine and a sine. Every step rounds as separate kernels would.
inline void rotate(float (&values)[VALUES], const Angles &angles) {
    const auto rounded = [](float value) { return element_to_float<INPUT_TYPE>(float_to_element<INPUT_TYPE>(value)); };
#pragma unroll
    for (int i = 0; i < VALUES; i += 2) {
        const float real = values[i], imaginary = values[i + 1];
        values[i] = rounded(__fmul_rn(real, angles[i]) - __fmul_rn(imaginary, angles[i + 1]));
        values[i + 1] = rounded(__fmul_rn(real, angles[i + 1]) + __fmul_rn(imaginary, angles[i]));
    }
}

// Each returns a block's codes, and sets `scale` to the bits of its scale.
inline OutputRun<TYPE_E4M3, VALUES> quantize_to_e4m3(float (&values)[VALUES], u32 &scale) {
    constexpr bool POWER_OF_TWO = FORMAT != FORMAT_INDEXER;
    // In the newer formats it is the scale, not amax, that is at least 1e-4. Rounded up, that is 2^-13.
    constexpr float LEAST_AMAX = FORMAT <= FORMAT_INDEXER ? AMAX_FLOOR : 448 * 0x1p-13F;
    const auto found = scale_block<TYPE_E4M3, POWER_OF_TWO, BLOCK_VALUES / VALUES>(values, LEAST_AMAX);
    scale = SCALE_TYPE == TYPE_FP32 ? __float_as_uint(found.value) : found.exponent();
    return OutputRun<TYPE_E4M3, VALUES>(values);
}

// Unlike MXFP4's, these codes keep the sign of zero. A block that is not finite gets a scale of NaN, and zeros.
inline OutputRun<TYPE_E2M1X2, VALUES> quantize_to_e2m1(float (&values)[VALUES], u32 &scale) {
    constexpr u32 E4M3_NAN = 0x7F;
    const float amax = block_amax<TYPE_E2M1X2, BLOCK_VALUES / VALUES>(values, 0);
    const bool is_finite = amax <= 0x1.fffffep127F;
    scale = is_finite ? pack_e4m3(fmaxf(__fdiv_rn(amax, 6), 0x1p-9F), 0) : E4M3_NAN;
    const float divisor = fp16_to_float(e4m3_to_fp16(scale).x);
    OutputRun<TYPE_E2M1X2, VALUES> codes({});
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
        const u32 code = e2m1_magnitude_to_even(__fdiv_rn(values[i], divisor));
        codes.words[i / 8] |= is_finite ? (code | __float_as_uint(values[i]) >> 31 << 3) << i % 8 * 4 : 0;
    }
    return codes;
}

template <bool FP4>
inline auto quantize(float (&values)[VALUES], u32 &scale) {
    if constexpr (FP4)
        return quantize_to_e2m1(values, scale);
    else
        return quantize_to_e4m3(values, scale);
}

// Keeps an address from being worked out at its store, which would add to the time after the scale is known.
inline char *ready_now(char *address) {
    asm volatile("" : "+l"(address));
    return address;
}

extern "C" __global__ void __launch_bounds__(TOKEN_MAX_THREADS) KERNEL_NAME(const __grid_constant__ kv_store_params p) {
    const u32 own_token = blockIdx.x * (blockDim.x / ROW_THREADS) + threadIdx.x / ROW_THREADS;
    const u32 token = min(own_token, p.tokens - 1); // Spare lanes still take part in shuffles.
    const u32 column = threadIdx.x % ROW_THREADS * VALUES, tail_column = column - TAIL_COLUMN;
    const bool has_tail = tail_column < KV_TAIL_VALUES;
    const char *const input = p.input + token * p.input_stride + column * type_bytes(INPUT_TYPE);
    const char *const index = p.indices + token * p.index_stride;
    prefetch_line(input);
    prefetch_line(index);
    begin_kernel();

    // Load the row before its index is known, so that the two latencies overlap. A negative index is huge as unsigned.
    Input run, extra = {};
    Angles angles = {};
    run.load_aligned(input);
    if (TAIL_IS_EXTRA && has_tail)
        extra.load_aligned(p.tail + token * p.tail_stride + column * type_bytes(INPUT_TYPE));
    if (HAS_ROPE && has_tail)
        angles.load_aligned(p.rope + token * p.rope_stride + tail_column * sizeof(float));
    const u64 slot = load_index<INDEX_BYTES>(index);
    const u32 page_index =
        PAGE_IS_POWER_OF_TWO ? slot >> p.page_shift : u64{u32(slot)} * p.page_inverse >> p.page_shift;
    const u32 offset = PAGE_IS_POWER_OF_TWO ? slot & (p.page_size - 1) : slot - page_index * p.page_size;
    const bool stores = slot < p.slots && own_token == token, is_coded = column < CODED_VALUES;
    char *const page = p.cache + page_index * p.page_stride;
    const u32 slot_at = offset * SLOT_STRIDE, codes_at = slot_at + (IS_FP4 ? column / 2 : column);
    const u32 tail_at = slot_at + SLOT_STRIDE - 2 * KV_TAIL_VALUES + 2 * tail_column;
    const u32 scales_at = IS_INTERLEAVED ? slot_at + CODE_BYTES : p.page_size * SLOT_STRIDE + offset * SCALE_BYTES;
    char *const to = ready_now(page + (is_coded ? codes_at : tail_at));
    char *const scale_to = ready_now(page + (scales_at + column / BLOCK_VALUES * type_bytes(SCALE_TYPE)));

    float values[VALUES], extra_values[VALUES];
    run.unpack(values);
    extra.unpack(extra_values);
    float(&tail)[VALUES] = TAIL_IS_EXTRA ? extra_values : values;
    if (HAS_ROPE && has_tail)
        rotate(tail, angles);
    const OutputRun<TYPE_BF16, VALUES> plain(tail);
    u32 scale;
    const auto codes = quantize<IS_FP4>(values, scale);
    if (stores && has_tail && CODED_VALUES < CACHE.row_values)
        plain.store_aligned<CACHE_ALIGNMENT>(TAIL_IS_EXTRA ? page + tail_at : to);
    if (stores && is_coded)
        codes.store_aligned<CACHE_ALIGNMENT>(to);
    if (stores && is_coded && column % BLOCK_VALUES == 0)
        store_global<type_bytes(SCALE_TYPE)>(scale_to, scale);
    if (__builtin_expect(static_cast<i64>(slot) >= static_cast<i64>(p.slots), false) && column == 0)
        post_fault(p.faults, FAULT_KV_SLOT, {{slot, p.slots, token}});
}
