// The gate's scores, and keys that sort as they do. A warp serves one token, and each lane holds VALUES
// experts. Constants: EXPERTS, SCORE.
#pragma once
#include "common/activation.cuh"
#include "token/params.h"

constexpr int VALUES = (EXPERTS + 31) / 32;

// An expert's rank is its score plus its bias, and its key is an unsigned integer that sorts as the rank does. These
// two, for an expert that does not compete and for NaN, are below the key of any number.
constexpr u32 KEY_ABSENT = 0, KEY_NAN = 1;

// The rank is a sum, so any NaN has the bits 0x7FFFFFFF, which adding 2 carries from the top to the bottom.
inline u32 key_of_sum(float a, float b) {
    const u32 bits = __float_as_uint(__fadd_rn(a, b));
    return (bits ^ (static_cast<int>(bits) >> 31 | 0x80000000)) + 2;
}

inline float rank_of(u32 key) {
    const u32 ordered = key - 2;
    return __uint_as_float(ordered >> 31 ? ordered ^ 0x80000000 : ~ordered);
}

// Sums over each aligned group of LANES lanes. It is a butterfly, so all of them get the same bits.
template <int LANES>
inline float sum_over_lanes(float value) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// Softmax over the warp's values, in place. NaN stays NaN and is left out of the sum. Infinite maxima share the whole
// weight.
inline void softmax(float (&values)[VALUES], int available) {
    u32 top_key = KEY_NAN;
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        top_key = max(top_key, i < available ? key_of_sum(values[i], 0) : KEY_ABSENT);
    const float top = rank_of(__reduce_max_sync(ALL_LANES, top_key));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
        values[i] = exp_of_minus(values[i] == top ? 0.0F : bounded_magnitude(top - values[i]));
        sum += i < available ? fmaxf(values[i], 0.0F) : 0.0F;
    }
    const float inverse = reciprocal_approx(sum_over_lanes<32>(sum));
#pragma unroll
    for (float &value : values)
        value = __fmul_rn(value, inverse);
}

// e^x, for |x| <= 80. It needs none of exp_of_minus's care for huge arguments and subnormal results.
inline float moderate_exp(float x) {
    const float exponent = __fmul_rn(x, 1.44269502F);
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return fmaf(power, fmaf(exponent, -0.693147182F, x), power);
}

inline float moderate_score(float logit) {
    if (SCORE == SCORE_SIGMOID)
        return reciprocal_approx(1.0F + moderate_exp(-logit));
    const float tail = moderate_exp(-fabsf(logit));
    return sqrt_approx(fmaf(tail, log1p_ratio(tail), fmaxf(logit, 0.0F)));
}

// Turns logits into scores. Nearly every row has only moderate ones, which take half as many instructions.
inline void score(float (&values)[VALUES], int available) {
    if (SCORE == SCORE_SOFTMAX)
        return softmax(values, available);
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        squares[i % 2] = fmaf(values[i], values[i], squares[i % 2]);
    if (__builtin_expect(__all_sync(ALL_LANES, squares[0] + squares[1] <= 80 * 80), true)) {
#pragma unroll
        for (float &value : values)
            value = moderate_score(value);
    } else {
#pragma unroll
        for (float &value : values)
            value = SCORE == SCORE_SIGMOID ? sigmoid(value) : sqrt_softplus(value);
    }
}
