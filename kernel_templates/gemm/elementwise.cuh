// What becomes of each finished sum: D = ACTIVATION(sum x row scale x alpha x column scale + bias) + C. Whole tiles,
// split tiles and the helper kernels that write D all come through here. It uses no wgmma and no shared memory.
// Constants: OUTPUT_TYPE, AFFINE and HAS_C, as in constants.cuh. ACTIVATION names a function of common/activation.cuh.
#pragma once
#include "common/activation.cuh"
#include "common/elements.cuh"
#include "gemm/params.h"

constexpr int OUTPUT_BYTES = type_bytes(OUTPUT_TYPE);

__forceinline__ char *element_at(const OutputView &view, int batch, int row, int column) {
    return (char *)view.data + (batch * view.batch_stride + row * view.row_stride + column) * OUTPUT_BYTES;
}

struct alignas(8) ColumnTerms {
    float scale, bias;
};

// Which terms there are, and the bias's type, are run-time values. They cost time only where they are loaded, and so
// need no kernels of their own.
__forceinline__ float load_term(const VectorView &view, int type, int batch, int index, float if_absent) {
    return AFFINE && view.data ? load_any_float(view.data, type, batch * view.batch_stride + index * view.stride)
                               : if_absent;
}

__forceinline__ float load_row_factor(const OutputParams &p, int batch, int row) {
    return p.alpha * load_term(p.row_scales, TYPE_FP32, batch, row, 1);
}

__forceinline__ ColumnTerms load_column_terms(const OutputParams &p, int batch, int column) {
    return {load_term(p.column_scales, TYPE_FP32, batch, column, 1), load_term(p.bias, p.bias_type, batch, column, 0)};
}

// All but C. The roundings are spelled out, so that an element gets the same bits on every path.
__forceinline__ float finish_sum(float sum, float row_factor, ColumnTerms column) {
    return ACTIVATION(AFFINE ? __fmaf_rn(__fmul_rn(sum, row_factor), column.scale, column.bias) : sum);
}

// Never fused with a multiplication in the activation, for the same reason.
__forceinline__ float4 add_rounded(float4 a, float4 b) {
    return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y), __fadd_rn(a.z, b.z), __fadd_rn(a.w, b.w)};
}

// Two adjacent elements of D, for kernels that read C and the terms straight from global memory. Making one starts
// those loads.
struct OutputPair {
    char *to;
    float row_factor;
    ColumnTerms left, right;
    float2 c = {};

    OutputPair() = default;

    __forceinline__ OutputPair(const OutputParams &p, int batch, int row, int column)
        : to(element_at(p.d, batch, row, column)), row_factor(load_row_factor(p, batch, row)),
          left(load_column_terms(p, batch, column)), right(load_column_terms(p, batch, column + 1)) {
        if constexpr (HAS_C)
            c = load_pair<OUTPUT_TYPE>(element_at(p.c, batch, row, column));
    }

    __forceinline__ void store(float2 sums) const {
        const float2 values = {finish_sum(sums.x, row_factor, left), finish_sum(sums.y, row_factor, right)};
        store_pair<OUTPUT_TYPE>(to, HAS_C ? float2{__fadd_rn(values.x, c.x), __fadd_rn(values.y, c.y)} : values);
    }
};
