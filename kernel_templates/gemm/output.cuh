// Elements of C and D, which are BF16 or FP32 as OUTPUT_BYTES says.
#pragma once
#include "gemm/params.h"
#include "ptx/basics.cuh"

__forceinline__ char *element_at(const OutputView &view, int batch, int row, int column) {
    return (char *)view.data + (batch * view.batch_stride + row * view.row_stride + column) * OUTPUT_BYTES;
}

__forceinline__ float load_element(const char *from) {
    return OUTPUT_BYTES == 4 ? *(const float *)from : unpack_bf16(*(const u16 *)from).x;
}

__forceinline__ float2 load_pair(const char *from) {
    return OUTPUT_BYTES == 4 ? *(const float2 *)from : unpack_bf16(*(const u32 *)from);
}

__forceinline__ void store_element(char *to, float value) {
    if constexpr (OUTPUT_BYTES == 4)
        *(float *)to = value;
    else
        *(u16 *)to = pack_bf16(value, 0);
}

__forceinline__ void store_pair(char *to, float2 values) {
    if constexpr (OUTPUT_BYTES == 4)
        *(float2 *)to = values;
    else
        *(u32 *)to = pack_bf16(values.x, values.y);
}
