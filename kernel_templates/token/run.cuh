// Vector loads and stores of a run: the consecutive values of a row that one thread holds.
#pragma once

#include "common/elements.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/scalar_math.cuh"
#include "token/params.h"

// The widest access that divides `bytes`.
constexpr int access_bytes(int bytes, int limit = 16) {
    return (bytes & -bytes) < limit ? bytes & -bytes : limit;
}

inline bool is_aligned(const void *address, int bytes) {
    return (reinterpret_cast<u64>(address) & (bytes - 1)) == 0;
}

// An int32 or an int64.
template <int BYTES>
inline i64 load_index(const char *from) {
    u32 words[2];
    load_global<BYTES>(from, words);
    if constexpr (BYTES == 8)
        return static_cast<u64>(words[1]) << 32 | words[0];
    else
        return static_cast<int>(words[0]);
}

// COUNT values of FP32, BF16 or FP16 in registers. They are converted only when read, so that several runs' loads can
// be in flight.
template <int TYPE, int COUNT, bool STREAM = false>
struct InputRun {
    static constexpr int VALUE_BYTES = type_bytes(TYPE);
    static constexpr int BYTES = COUNT * VALUE_BYTES;
    static constexpr int ACCESS = access_bytes(BYTES);
    static constexpr int WORDS = (BYTES + 3) / 4;
    u32 words[WORDS];

    void load_aligned(const char *from) {
        if constexpr (ACCESS < 4) {
            load_each(from, COUNT);
        } else {
#pragma unroll
            for (int offset = 0; offset < BYTES; offset += ACCESS)
                load_global<ACCESS, STREAM>(from + offset, words + offset / 4);
        }
    }

    static bool is_whole(const char *from, int available) {
        return available >= COUNT && is_aligned(from, ACCESS);
    }

    // Values from `available` on are not read, and become 0.
    void load(const char *from, int available) {
        if (is_whole(from, available))
            load_aligned(from);
        else
            load_each(from, available);
    }

    void load_each(const char *from, int available) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int offset = i * VALUE_BYTES;
            const u32 bits = i < available ? load_global<VALUE_BYTES>(from + offset) : 0;
            words[offset / 4] = offset % 4 == 0 ? bits : words[offset / 4] | bits << 16;
        }
    }

    void unpack(float (&values)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            values[i] = (*this)[i];
    }

    float operator[](int i) const {
        if constexpr (TYPE == TYPE_FP32)
            return __uint_as_float(words[i]);
        else if constexpr (TYPE == TYPE_BF16)
            return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
        else
            return fp16_to_float(words[i / 2] >> (i % 2 * 16));
    }
};

// The whole warp calls it after loads that should all be in flight at once. ptxas would put some off to save registers.
inline void keep_loads_together() {
    __syncwarp();
}

// Loads two runs in that way.
template <typename First, typename Second>
inline void load_together(First &first, const char *first_from, Second &second, const char *second_from,
                          int available) {
    if (First::is_whole(first_from, available) && Second::is_whole(second_from, available)) {
        first.load_aligned(first_from);
        second.load_aligned(second_from);
    } else {
        first.load_each(first_from, available);
        second.load_each(second_from, available);
    }
    keep_loads_together();
}

// The code of the E2M1 number nearest to |value|, with ties toward zero.
inline u32 e2m1_magnitude_toward_zero(float value) {
    const float eighth = fminf(0.125F * fabsf(value), 0.75F);
    // At 2^-126 times its size, E2M1 is the start of FP32, subnormals included. Rounding up keeps near-ties from ties.
    const u32 bits = __float_as_uint(__fmul_ru(eighth, 0x1p-123F));
    return (bits + (1 << 21) - 1) >> 22;
}

// The same with ties to even. The code of x is the least of 2 x, x + 2 and x / 2 + 4, rounded to a whole number. A
// multiply-add does that rounding if it counts in FP32's least subnormal, and its bits are then the number.
inline u32 e2m1_magnitude_to_even(float value) {
    constexpr float ONE = 0x1p-149F, TWO = 0x1p-148F, FOUR = 0x1p-147F;
    const float half = fminf(0.5F * fabsf(value), 3.0F);
    return __float_as_uint(fminf(__fmul_rn(half, FOUR), fminf(fmaf(half, TWO, TWO), fmaf(half, ONE, FOUR))));
}

// The four-bit E2M1 code of a value. Zero has no sign. NaN becomes 6, not 0, since the GEMMs pass over a group of zeros
// even if its scale is NaN.
template <bool TIES_TO_EVEN>
inline u32 e2m1_code(float value) {
    const u32 code = TIES_TO_EVEN ? e2m1_magnitude_to_even(value) : e2m1_magnitude_toward_zero(value);
    return value < -0.25F ? code | 8 : code;
}

// COUNT values, an even number, converted to E4M3, E2M1X2, BF16 or FP16. Only E2M1X2 has a choice at ties.
template <int TYPE, int COUNT, bool TO_EVEN = false>
struct OutputRun {
    static constexpr int BITS = TYPE == TYPE_E2M1X2 ? 4 : 8 * type_bytes(TYPE);
    static constexpr int BYTES = COUNT * BITS / 8;
    u32 words[(BYTES + 3) / 4];

    explicit OutputRun(const float (&values)[COUNT]) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 2) {
            const u32 pair = TYPE == TYPE_E4M3 ? pack_e4m3(values[i], values[i + 1])
                             : BITS == 16      ? pack_pair<TYPE>(values[i], values[i + 1])
                                               : e2m1_code<TO_EVEN>(values[i]) | e2m1_code<TO_EVEN>(values[i + 1]) << 4;
            const int word = i * BITS / 32, shift = i * BITS % 32;
            words[word] = shift == 0 ? pair : words[word] | pair << shift;
        }
    }

    // `to` is a multiple of ALIGNMENT, which is at least 4, or of BYTES.
    template <int ALIGNMENT = 16>
    void store_aligned(char *to) const {
        constexpr int ACCESS = access_bytes(BYTES, ALIGNMENT);
#pragma unroll
        for (int offset = 0; offset < BYTES; offset += ACCESS)
            store_global<ACCESS>(to + offset, words + offset / 4);
    }

    // Values from `wanted` on are not written.
    void store(char *to, int wanted) const {
        if (wanted >= COUNT && is_aligned(to, access_bytes(BYTES)))
            return store_aligned(to);
#pragma unroll
        for (int offset = 0; offset < BYTES; offset++)
            if (offset * 8 / BITS < wanted)
                store_global<1>(to + offset, words[offset / 4] >> (offset % 4 * 8));
    }
};

// Waits for earlier kernels, then lets the next one launch. The other order would let a whole chain of kernels pile up
// on the SMs and unbalance them.
inline void begin_kernel() {
    wait_for_earlier_kernels();
    let_next_kernel_start();
}
