// Sizes of element types, and conversions between FP32 and the 16-bit ones.
#pragma once
#include "common/types.h"
#include "ptx/scalar_math.cuh"

constexpr int type_bytes(int type) {
    return type == TYPE_FP32 ? 4 : type == TYPE_BF16 || type == TYPE_FP16 ? 2 : 1;
}

// Rounds two values to nearest even, as BF16 or FP16. What is too large for the type becomes infinite.
template <int TYPE>
__forceinline__ u32 pack_pair(float low, float high) {
    return TYPE == TYPE_FP16 ? pack_fp16(low, high) : pack_bf16(low, high);
}

template <int TYPE>
__forceinline__ float2 unpack_pair(u32 packed) {
    return TYPE == TYPE_FP16 ? float2{fp16_to_float(packed), fp16_to_float(packed >> 16)} : unpack_bf16(packed);
}

// Converts one FP32, BF16 or FP16 element, which is in the low bits of a word.
template <int TYPE>
__forceinline__ float element_to_float(u32 bits) {
    return TYPE == TYPE_FP32 ? __uint_as_float(bits) : unpack_pair<TYPE>(bits).x;
}

template <int TYPE>
__forceinline__ u32 float_to_element(float value) {
    return TYPE == TYPE_FP32 ? __float_as_uint(value) : pack_pair<TYPE>(value, 0);
}

// Loads and stores of one element or two adjacent ones, of FP32, BF16 or FP16.
template <int TYPE>
__forceinline__ float load_element(const char *from) {
    return TYPE == TYPE_FP32 ? *(const float *)from : element_to_float<TYPE>(*(const u16 *)from);
}

// The same where the type is known only at run time.
__forceinline__ float load_any_float(const void *array, int type, i64 index) {
    const char *from = (const char *)array + index * type_bytes(type);
    return type == TYPE_FP32   ? load_element<TYPE_FP32>(from)
           : type == TYPE_BF16 ? load_element<TYPE_BF16>(from)
                               : load_element<TYPE_FP16>(from);
}

template <int TYPE>
__forceinline__ float2 load_pair(const char *from) {
    return TYPE == TYPE_FP32 ? *(const float2 *)from : unpack_pair<TYPE>(*(const u32 *)from);
}

template <int TYPE>
__forceinline__ void store_element(char *to, float value) {
    if constexpr (TYPE == TYPE_FP32)
        *(float *)to = value;
    else
        *(u16 *)to = float_to_element<TYPE>(value);
}

template <int TYPE>
__forceinline__ void store_pair(char *to, float2 values) {
    if constexpr (TYPE == TYPE_FP32)
        *(float2 *)to = values;
    else
        *(u32 *)to = pack_pair<TYPE>(values.x, values.y);
}
