// Arithmetic on pairs of BF16 or FP16 values in one register, rounded to nearest even.
#pragma once
#include "common/types.h"
#include "ptx/basics.cuh"

template <int TYPE>
__forceinline__ u32 multiply_pairs(u32 a, u32 b) {
    if constexpr (TYPE == TYPE_FP16)
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else
        asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

template <int TYPE>
__forceinline__ u32 subtract_pairs(u32 a, u32 b) {
    if constexpr (TYPE == TYPE_FP16)
        asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else
        asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

template <int TYPE>
__forceinline__ u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
    if constexpr (TYPE == TYPE_FP16)
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

__forceinline__ constexpr u32 in_both_halves(u32 bits) {
    return bits * 0x10001;
}

// The low half twice, or the high one. It costs nothing as an operand of the arithmetic above.
__forceinline__ u32 repeat_half(u32 pair, int half) {
    if (half == 0)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    else
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    return pair;
}

// As unsigned integers.
__forceinline__ u32 max_of_halves(u32 a, u32 b) {
    asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// (bits & mask) | set. Given two constants, the compiler would spend two instructions on it.
__forceinline__ u32 mask_and_set(u32 bits, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
    return bits;
}
