// What the kernels that pack weights share: where a part's inputs are. A grid's y counts the experts.
#pragma once
#include "common/elements.cuh"
#include "weights/pack_params.h"

static_assert(PARAM_BYTES == sizeof(pack_params));

constexpr u32 FP32_NAN = 0x7fffffff;

__forceinline__ const char *element_of(const pack_input &input, int row, int column) {
    return input.data + blockIdx.y * input.expert_stride + row * input.row_stride + column * input.column_stride;
}

// Whether neighbouring rows lie closer than neighbouring columns, so that a warp's lanes should take rows.
__forceinline__ bool is_transposed(const pack_input &input) {
    return input.row_stride != 0 && input.row_stride < input.column_stride;
}

__forceinline__ char *packed_matrix(const pack_params &p) {
    return p.output + blockIdx.y * p.output_stride;
}

__forceinline__ bool has_row(const pack_params &p, int packed_row) {
    return u32(packed_row - p.first_packed_row) < u32(p.rows);
}

__forceinline__ bool writes_row(const pack_params &p, int packed_row) {
    return packed_row >= p.first_packed_row && packed_row < p.end_packed_row;
}

__forceinline__ int source_row(const pack_params &p, int packed_row) {
    return packed_row - p.first_packed_row + p.first_row;
}

__forceinline__ u32 scale_bits(const pack_params &p, int row, int group) {
    const char *scale = element_of(p.scales, row, group);
    const int bytes = type_bytes(p.scale_type);
    return bytes == 1 ? *(const u8 *)scale : bytes == 2 ? *(const u16 *)scale : *(const u32 *)scale;
}

// Zeroes the gap between two sections of a matrix. Both ends are at whole words.
__forceinline__ void clear_gap(const pack_params &p, i64 start, i64 end) {
    if (p.is_last && blockIdx.x == 0)
        for (i64 at = start + 4 * threadIdx.x; at < end; at += 4 * blockDim.x)
            *(u32 *)(packed_matrix(p) + at) = 0;
}
