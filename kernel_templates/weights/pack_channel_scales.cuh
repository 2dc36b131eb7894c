// Writes the channel scales of a part's rows in panels. weights/pack_panels.cuh then fits each row's scales to them.
#include "weights/pack_groups.cuh"

constexpr int ROW_THREADS = PACK_THREADS / PACK_CHANNEL_ROWS;

// `largest` is the highest exponent field of the row's finite scales.
__forceinline__ float channel_scale(const pack_params &p, int largest) {
    if (order_failed(p))
        return __uint_as_float(FP32_NAN);
    if (p.scale_type == TYPE_BF16)
        return power_of_two(clamp(largest - 127, -126, 121) + BF16_CHANNEL_SHIFT);
    if (p.scale_type == TYPE_UE8M0)
        return power_of_two(largest + UE8M0_CHANNEL_SHIFT);
    if (p.scale_type == TYPE_FP16)
        return 1;
    const float tensor_scale = p.tensor_scale.data ? *(const float *)element_of(p.tensor_scale, 0, 0) : 1;
    return p.divides ? __fdiv_rn(128, tensor_scale) : 128 * tensor_scale;
}

extern "C" __global__ void __launch_bounds__(PACK_THREADS) KERNEL_NAME(const __grid_constant__ pack_params p) {
    __shared__ int found[PACK_CHANNEL_ROWS][ROW_THREADS + 1];
    const bool rows_first = is_transposed(p.scales);
    const int row = rows_first ? threadIdx.x % PACK_CHANNEL_ROWS : threadIdx.x / ROW_THREADS;
    const int thread = rows_first ? threadIdx.x / PACK_CHANNEL_ROWS : threadIdx.x % ROW_THREADS;
    const int packed_row = p.first_packed_row + blockIdx.x * PACK_CHANNEL_ROWS + row;
    wait_for_earlier_kernels();

    int largest = 0;
    if (has_row(p, packed_row) && (p.scale_type == TYPE_BF16 || p.scale_type == TYPE_UE8M0)) {
#pragma unroll 4
        for (int packed_group = thread; packed_group < p.packed_groups; packed_group += ROW_THREADS) {
            const int group = source_group(p, packed_group);
            const u32 bits = group == NONE ? 0 : scale_bits(p, source_row(p, packed_row), group);
            const int exponent = p.scale_type == TYPE_BF16 ? bits >> 7 & 255 : bits;
            largest = max(largest, exponent == 255 ? 0 : exponent);
        }
    }
    found[row][thread] = largest;
    sync_block(); // [barrier]
    if (thread == 0 && writes_row(p, packed_row)) {
        for (int other = 1; other < ROW_THREADS; other++)
            largest = max(largest, found[row][other]);
        channel_scales_of(p)[packed_row] = has_row(p, packed_row) ? channel_scale(p, largest) : 0;
    }
    clear_gap(p, p.codes_end, p.scales_at);
}
