// The warp-wide TF32 product of a 16 x 8 and an 8 x 8 matrix, all in registers.
#pragma once
#include "ptx/basics.cuh"

// To nearest even. The tensor cores alone would truncate.
__forceinline__ u32 round_to_tf32(u32 bits) {
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

// Lane l holds two values of K for rows l / 4 (`upper`) and l / 4 + 8 (`lower`) of A, and the same two for row l / 4
// of B. Its sums are columns 2 (l % 4) and the next of the upper row, then of the lower.
__forceinline__ void mma_tf32(float (&sums)[4], float2 upper, float2 lower, u32 b_first, u32 b_second) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(upper.x)), "r"(__float_as_uint(lower.x)), "r"(__float_as_uint(upper.y)),
          "r"(__float_as_uint(lower.y)), "r"(b_first), "r"(b_second));
}
