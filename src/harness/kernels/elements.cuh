// Reading and writing elements whose type is known only at run time.

__device__ float load_element(const void *from, long long index, int type) {
    if (type == ELEMENT_FP32)
        return static_cast<const float *>(from)[index];
    if (type == ELEMENT_BF16)
        return __uint_as_float(unsigned(static_cast<const unsigned short *>(from)[index]) << 16);
    unsigned short half;
    if (type == ELEMENT_FP16) {
        half = static_cast<const unsigned short *>(from)[index];
    } else {
        const unsigned short byte = static_cast<const unsigned char *>(from)[index];
        unsigned halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(byte));
        half = halves & 0xFFFF;
    }
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

__device__ unsigned encode_element(float value, int type) {
    if (type == ELEMENT_FP32)
        return __float_as_uint(value);
    unsigned short bits;
    if (type == ELEMENT_BF16)
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    else if (type == ELEMENT_FP16)
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    else
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

constexpr unsigned POISON_BITS = 0xFFFFFFFF;

__device__ void store_bits(void *to, long long index, int type, unsigned bits) {
    if (type == ELEMENT_FP32)
        static_cast<unsigned *>(to)[index] = bits;
    else if (type == ELEMENT_E4M3)
        static_cast<unsigned char *>(to)[index] = bits;
    else
        static_cast<unsigned short *>(to)[index] = bits;
}

// Calls visit(row, column) for all of a matrix, spread over the warps along the grid's x.
template <typename Visit>
__device__ void for_each_element(long long rows, long long columns, Visit visit) {
    constexpr long long WARPS = HARNESS_THREADS / 32;
    const long long runs_in_row = (columns + HARNESS_RUN - 1) / HARNESS_RUN;
    for (long long run = blockIdx.x * WARPS + threadIdx.x / 32; run < rows * runs_in_row; run += gridDim.x * WARPS) {
        const long long row = run / runs_in_row, first = run % runs_in_row * HARNESS_RUN;
        const long long end = min(first + HARNESS_RUN, columns);
        for (long long column = first + threadIdx.x % 32; column < end; column += 32)
            visit(row, column);
    }
}
