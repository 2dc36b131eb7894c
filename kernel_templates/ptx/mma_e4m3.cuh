// The warp-wide product of a 16 x 16 and an 8 x 16 matrix of 16-bit or E4M3 values, all in registers, with FP32 sums.
#pragma once
#include "common/types.h"
#include "ptx/basics.cuh"

// Four E4M3 values to two pairs of FP16, which is exact.
__forceinline__ uint2 e4m3_to_fp16(u32 values) {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(values));
    return pairs;
}

// Lane l holds four converted values of K for rows l / 4 (`upper`) and l / 4 + 8 (`lower`) of A, and the same four for
// row l / 4 of B. Its sums are columns 2 (l % 4) and the next of the upper row, then of the lower.
template <int TYPE>
__forceinline__ void mma_16_bit(float (&sums)[4], uint2 upper, uint2 lower, uint2 b) {
#define MMA_OF(type)                                                                                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"    \
        " {%0, %1, %2, %3};"                                                                                           \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                   \
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y))
    if constexpr (TYPE == TYPE_FP16)
        MMA_OF("f16");
    else
        MMA_OF("bf16");
#undef MMA_OF
}
