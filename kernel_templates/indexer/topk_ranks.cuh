// How top-k orders logits. A rank is an unsigned integer that is larger for a better logit, and is taken apart into
// digits of 8 bits. Its low digits are the key, which is exact. Its high digits are the grade, a rising function of the
// logit that is fitted to a sample of the row, so that the first digit already parts all but a few logits from the k-th
// best. A poor sample costs time, but cannot change the order.
#pragma once
#include "common/elements.cuh"

constexpr int LOGIT_BYTES = type_bytes(INPUT_TYPE), KEY_BITS = 8 * LOGIT_BYTES;
constexpr int GRADE_BITS = INPUT_TYPE == TYPE_FP32 ? 24 : 8, RANK_BITS = GRADE_BITS + KEY_BITS;
constexpr int BINS = 256;

// -0 and 0 have one key, and NaN has the lowest.
__forceinline__ u32 key_of(u32 logit) {
    constexpr u32 SIGN = 1U << (KEY_BITS - 1);
    constexpr u32 INFINITE = INPUT_TYPE == TYPE_FP32 ? 0x7f800000 : INPUT_TYPE == TYPE_BF16 ? 0x7f80 : 0x7c00;
    const u32 magnitude = logit & (SIGN - 1);
    return magnitude > INFINITE ? 0 : logit & SIGN ? SIGN - magnitude : SIGN + magnitude;
}

// Maps logits linearly to floats from 2 to below 32, whose low 25 bits are the grade. So the steps widen toward the
// top, where logits are few. NaN gets the lowest grade.
struct alignas(8) Grader {
    float scale, offset;

    __forceinline__ u32 float_bits(float logit) const {
        return __float_as_uint(__fmaf_rn(__saturatef(__fmaf_rn(logit, scale, offset)), 29.999F, 2.0F));
    }

    // The first digit, plus DIGIT_BIAS.
    static constexpr u32 DIGIT_BIAS = 0x40000000 >> 17;
    __forceinline__ u32 biased_digit(float logit) const { return float_bits(logit) >> 17; }

    // `grade_mask` has the bits of the grade that count.
    __forceinline__ u64 rank_of(u32 logit, u32 grade_mask) const {
        const u32 grade = float_bits(element_to_float<INPUT_TYPE>(logit)) >> (25 - GRADE_BITS) & grade_mask;
        return u64{grade} << KEY_BITS | key_of(logit);
    }
};

// Where in a row a lane takes its sample: somewhere in its own 32nd, so that no period in the row biases them all.
__forceinline__ int sample_position(u32 length) {
    const u32 step = length / 32;
    return lane_index() * step + __umulhi((lane_index() + 1) * 0x9e3779b1, step);
}

// The whole warp calls it, each lane with its sample. `share` of the row's logits win. Grades start at a sample that
// wins in about one row of a million, and their first quarter ends at one that is likely to win.
__forceinline__ Grader fit_grader(u32 sample, float share) {
    const float expected = 32 * share;
    const int safe_place = int(expected + 4.5F * sqrt_approx(expected * fmaxf(1 - share, 0.0F)) + 3);
    const float value = element_to_float<INPUT_TYPE>(sample);
    const u32 distinct = (key_of(sample) << (32 - KEY_BITS) >> 1 & ~31U) | lane_index();
    u32 better[2] = {}; // Two chains halve the latency.
#pragma unroll
    for (int lane = 0; lane < 32; lane++)
        better[lane % 2] += (distinct - __shfl_sync(ALL_LANES, distinct, lane)) >> 31;
    const int place = better[0] + better[1];
    const auto value_at = [&](int wanted) {
        return __shfl_sync(ALL_LANES, value, 31 - __clz(__ballot_sync(ALL_LANES, place == wanted)));
    };

    // Masked logits say nothing about the others. If too few samples are left, grades start well below them all.
    const int unmasked = __popc(__ballot_sync(ALL_LANES, value > -1e30F));
    const bool reaches = safe_place < unmasked;
    const float high = value_at(reaches ? int(expected / 2) : 0);
    const float low = value_at(reaches ? safe_place : max(unmasked - 1, 0));
    const float start = reaches ? low : low - 2 * (high - low);
    const float scale = reciprocal_approx(15 * (high - start)), offset = -start * scale;
    const bool rises = scale > 0 && scale < 1e38F && fabsf(offset) < 1e38F;
    return rises ? Grader{scale, offset} : Grader{1.0F / 1024, 1.0F / 30};
}
