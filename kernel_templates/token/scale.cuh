// Block scales: how they are found, encoded and stored.
#pragma once

#include "token/run.cuh"

// The least that a block's largest magnitude (amax) counts as, so that a block of zeros has a scale to divide by.
constexpr float AMAX_FLOOR = 1e-4F;
constexpr u32 UE8M0_INFINITE = 255;

// The larger of two magnitudes in a block of TYPE. For E4M3 it ignores NaN, which the element's own code carries. E2M1
// has no such code, so there NaN wins, and the scale carries it.
template <int TYPE>
inline float larger_magnitude(float a, float b) {
    return TYPE == TYPE_E2M1X2 ? max_or_nan(a, b) : fmaxf(a, b);
}

// The maximum over each aligned group of LANES lanes. A whole warp reduces the bits as integers, which for positive
// floats have the same order, with NaN largest.
template <int LANES, int TYPE = TYPE_E4M3>
inline float max_over_lanes(float amax) {
    if constexpr (LANES == 32)
        return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(amax)));
    else if constexpr (LANES > 1)
        return max_over_lanes<LANES / 2, TYPE>(
            larger_magnitude<TYPE>(amax, __shfl_xor_sync(ALL_LANES, amax, LANES / 2)));
    else
        return amax;
}

// Rounds |value| up to a power of two, and returns its UE8M0 byte; 255 for NaN.
inline u32 ceil_to_ue8m0(float value) {
    const u32 bits = __float_as_uint(value) & 0x7FFFFFFF;
    return bits <= 1 << 22 ? 0 : min((bits + 0x7FFFFF) >> 23, UE8M0_INFINITE);
}

// The scale of a block of TYPE, which is E4M3 or E2M1X2.
template <int TYPE, bool ROUND_UP>
struct BlockScale {
    float value, inverse;

    explicit BlockScale(float amax) {
        constexpr bool E4M3 = TYPE == TYPE_E4M3;
        if constexpr (ROUND_UP) {
            // Round amax / 448, or amax / 6, up to a power of two by integer addition. 448 is 1.75 * 2^8 and 6 is
            // 1.5 * 2^2, so the rounded quotient passes a power of two exactly when amax's significand passes theirs.
            constexpr u32 CARRY = E4M3 ? 0x1FFFFF : 0x3FFFFF, SHIFT = E4M3 ? 8 : 2, INFINITE = UE8M0_INFINITE << 23;
            const u32 bits = __float_as_uint(amax);
            const u32 power = (bits + CARRY - (SHIFT << 23)) & INFINITE;
            value = __uint_as_float(bits == INFINITE ? INFINITE : power);
            inverse = bits == INFINITE ? 0x1p-128F : __uint_as_float((254 << 23) - power);
        } else {
            value = __fdiv_rn(amax, E4M3 ? 448.0F : 6.0F);
            inverse = __frcp_rn(value);
        }
        if (!E4M3 && __float_as_uint(amax) > UE8M0_INFINITE << 23)
            value = inverse = amax; // NaN, whose exponent is 255 too.
    }

    u32 exponent() const { return __float_as_uint(value) >> 23; }
};

// The largest magnitude in a block that LANES lanes hold, or else `least`.
template <int TYPE, int LANES, int COUNT>
inline float block_amax(const float (&values)[COUNT], float least) {
    float amax[2] = {least, least}; // Two chains halve the latency.
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        amax[i % 2] = larger_magnitude<TYPE>(amax[i % 2], fabsf(values[i]));
    return max_over_lanes<LANES, TYPE>(larger_magnitude<TYPE>(amax[0], amax[1]));
}

// The scale of such a block. Divides `values` by it.
template <int TYPE, bool ROUND_UP, int LANES, int COUNT>
inline BlockScale<TYPE, ROUND_UP> scale_block(float (&values)[COUNT], float least_amax = AMAX_FLOOR) {
    const BlockScale<TYPE, ROUND_UP> scale(block_amax<TYPE, LANES>(values, least_amax));
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        values[i] *= scale.inverse;
    return scale;
}

template <int TYPE>
inline char *scale_address(const scale_view &view, u32 group, u32 row, u32 block) {
    char *const start = view.data + group * view.group_stride + row * view.row_stride;
    if constexpr (TYPE == TYPE_UE8M0X4)
        return start + block / 4 * view.block_stride + block % 4;
    else
        return start + block * view.block_stride;
}

// Stores one block's scale. The last block of a row also clears the rest of its UE8M0X4 word.
template <int TYPE, typename Scale>
inline void store_scale(const scale_view &view, u32 group, u32 row, u32 block, u32 row_blocks, const Scale &scale) {
    char *const to = scale_address<TYPE>(view, group, row, block);
    if constexpr (TYPE == TYPE_FP32)
        store_global(to, __float_as_uint(scale.value));
    else
        store_global<1>(to, scale.exponent());
    if (TYPE == TYPE_UE8M0X4 && block + 1 == row_blocks) {
#pragma unroll
        for (u32 i = 1; i < 4; i++)
            if (block % 4 + i < 4)
                store_global<1>(to + i, 0U);
    }
}

inline float load_static_scale(const quantize_params &p, u32 group) {
    return __uint_as_float(load_global(p.static_scale + group * p.static_scale_stride));
}

// Gives a row its static scale, if the caller wants one for each row.
inline void copy_static_scale(const quantize_params &p, u32 row, float scale) {
    if (p.scales.data)
        store_global(scale_address<TYPE_FP32>(p.scales, blockIdx.y, row, 0), __float_as_uint(scale));
}
