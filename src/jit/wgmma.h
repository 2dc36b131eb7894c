/* Generates wgmma wrappers, whose operand lists no C++ template can spell:
 *
 *   template <int WIDTH> struct Wgmma;
 *   template <> struct Wgmma<16> {
 *       static __device__ __forceinline__ void issue(float *d, A a, unsigned long long b, bool accumulate);
 *   };
 *
 * `d` is WIDTH / 2 accumulators and `b` a shared-memory descriptor. `a` is a descriptor too or, with a_in_registers,
 * `const unsigned (&a)[4]`. The instruction is m64nWIDTHk32 for E4M3 and m64nWIDTHk16 for BF16. */
#pragma once

#include "base/text.h"
#include "dgjit/core.h"
#include "ops/plan.h"

/* Appends nothing if `count` is 0. Refuses a repeated width and any form that the hardware lacks. */
dg_status wgmma_write_wrappers(const kernel_mma *mmas, int count, text *source);
