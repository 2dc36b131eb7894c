// Which of a checkpoint's columns and groups a panel's packed ones hold, and the factors that weights/panels.h gives
// their scales.
#pragma once
#include "weights/pack_common.cuh"
#include "weights/panels.h"

constexpr int NONE = -1;

__forceinline__ int *order_of(const pack_params &p) {
    return (int *)(packed_matrix(p) + p.order_at);
}

__forceinline__ float *channel_scales_of(const pack_params &p) {
    return (float *)(packed_matrix(p) + p.scales_at);
}

// An order that holds no column at all is how weights/pack_order.cuh says that `group_index` was bad.
__forceinline__ bool order_failed(const pack_params &p) {
    return p.is_indexed && p.k > 0 && order_of(p)[0] == NONE;
}

__forceinline__ int source_column(const pack_params &p, int packed_column) {
    if (packed_column >= p.packed_k)
        return NONE;
    const int column = p.is_indexed ? order_of(p)[packed_column] : packed_column - p.lead;
    return u32(column) < u32(p.k) ? p.first_k + column : NONE;
}

__forceinline__ int group_index_of(const pack_params &p, int column) {
    return *(const int *)element_of(p.group_index, 0, column);
}

// A packed group's weights come first in it, unless it holds the lead.
__forceinline__ int source_group(const pack_params &p, int packed_group) {
    const int column = source_column(p, max(packed_group * p.packed_block_k, p.lead));
    if (column == NONE)
        return NONE;
    if (p.is_indexed)
        return group_index_of(p, column);
    return p.block_k & (p.block_k - 1) ? column / p.block_k : column >> (__ffs(p.block_k) - 1);
}

// From -149 to 127.
__forceinline__ float power_of_two(int exponent) {
    return __uint_as_float(exponent < -126 ? 1u << (exponent + 149) : u32(exponent + 127) << 23);
}

__forceinline__ int exponent_of(float power) {
    const u32 bits = __float_as_uint(power);
    return bits >> 23 ? int(bits >> 23) - 127 : __ffs(bits) - 150;
}

// The exponent of a row's channel scale is E or B plus these.
constexpr int BF16_CHANNEL_SHIFT = 6, UE8M0_CHANNEL_SHIFT = -128;
