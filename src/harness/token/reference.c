/* Number formats and block scales. */
#include "harness/token/reference.h"

#include <math.h>

typedef struct {
    int fraction_bits, exponent_bits;
    uint32_t overflow; /* What larger magnitudes become: infinity, or the largest number. */
} float_format;

static const float_format formats[] = {
    [DG_FP32] = {23, 8, 0x7F800000}, [DG_BF16] = {7, 8, 0x7F80}, [DG_FP16] = {10, 5, 0x7C00}, [DG_E4M3] = {3, 4, 0x7E}};

static int least_exponent(const float_format *format) {
    return 2 - (1 << (format->exponent_bits - 1));
}

uint32_t reference_encode_e2m1(float value, bool ties_to_even) {
    static const double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const double size = isnan(value) ? 6 : fminf(fabsf(value), 6);
    uint32_t nearest = 0;
    for (uint32_t code = 1; code < 8; code++) {
        const double gain = fabs(size - magnitudes[nearest]) - fabs(size - magnitudes[code]);
        if (gain > 0 || (gain == 0 && ties_to_even && code % 2 == 0))
            nearest = code;
    }
    return nearest != 0 && value < 0 ? nearest + 8 : nearest;
}

uint32_t reference_encode(int64_t dtype, float value) {
    if (dtype == DG_E2M1X2)
        return reference_encode_e2m1(value, false);
    const float_format *format = &formats[dtype];
    const uint32_t sign_bit = 1U << (format->fraction_bits + format->exponent_bits);
    const uint32_t sign = signbit(value) ? sign_bit : 0;
    if (isnan(value))
        return sign_bit - 1;
    if (isinf(value))
        return sign | format->overflow;
    const int least = least_exponent(format);
    const int exponent = value == 0 || ilogbf(value) < least ? least : ilogbf(value);
    /* The significand's leading 1 adds to the exponent field, as does a carry out of the rounding. */
    const uint32_t steps = (uint32_t)nearbyint(ldexp(fabsf(value), format->fraction_bits - exponent));
    const uint32_t bits = ((uint32_t)(exponent - least) << format->fraction_bits) + steps;
    return sign | (bits < format->overflow ? bits : format->overflow);
}

float reference_decode(int64_t dtype, uint32_t bits) {
    if (dtype == DG_UE8M0)
        return ldexpf(1, (int)bits - 127);
    const float_format *format = &formats[dtype];
    const uint32_t one = 1U << format->fraction_bits, top_field = (1U << format->exponent_bits) - 1;
    const uint32_t fraction = bits % one, field = bits / one & top_field;
    float size = fraction ? NAN : INFINITY;
    /* E4M3 has no infinity: its top field holds numbers too, all but the last. */
    if (field < top_field || (dtype == DG_E4M3 && fraction < one - 1))
        size = ldexpf((float)(field ? one + fraction : fraction),
                      least_exponent(format) + (field ? (int)field - 1 : 0) - format->fraction_bits);
    return bits / one > top_field ? -size : size;
}

uint32_t reference_ceil_ue8m0(float value) {
    if (!isfinite(value))
        return 255;
    if (fabsf(value) <= 0x1p-127F)
        return 0;
    int exponent;
    const float fraction = frexpf(fabsf(value), &exponent);
    return (uint32_t)(127 + exponent - (fraction == 0.5F));
}

float reference_amax(const float *values, int64_t count) {
    float amax = 0;
    for (int64_t i = 0; i < count; i++)
        if (fabsf(values[i]) > amax)
            amax = fabsf(values[i]);
    return amax;
}

float reference_scale(int64_t dtype, bool power_of_two, float amax) {
    const float scale = fmaxf(amax, 1e-4F) / (dtype == DG_E4M3 ? 448.0F : 6.0F);
    return power_of_two ? reference_decode(DG_UE8M0, reference_ceil_ue8m0(scale)) : scale;
}

float reference_block_scale(int64_t dtype, bool power_of_two, const float *values, int64_t count) {
    for (int64_t i = 0; i < count && dtype == DG_E2M1X2; i++)
        if (isnan(values[i]))
            return NAN;
    return reference_scale(dtype, power_of_two, reference_amax(values, count));
}

float reference_inverse(bool power_of_two, float scale) {
    return power_of_two && !isnan(scale) ? ldexpf(1, 127 - (int)reference_ceil_ue8m0(scale)) : 1 / scale;
}

float reference_swiglu(float gate, float up, float limit, float weight, double error) {
    const double x = gate > limit ? limit : gate;
    const float clamped_up = up > limit ? limit : up < -limit ? -limit : up;
    return (float)(x / (1 + exp(-x)) * (1 + error)) * clamped_up * weight;
}
