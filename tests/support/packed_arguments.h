/* Packed weights for support/arguments.h: the right sizes, and no data. */
#pragma once

#include "ops/weights/layout.h"
#include "support/arguments.h"

static const dg_weights_format fp8 = {.codes = DG_E4M3, .scales = DG_FP32, .block = {128, 128}},
                               channels = {.codes = DG_E4M3, .scales = DG_FP32, .block = {1, DG_WHOLE}},
                               mxfp4 = {.codes = DG_E2M1X2, .scales = DG_UE8M0, .block = {1, 32}},
                               int4 = {.codes = DG_UINT4X2, .scales = DG_BF16, .block = {1, 128}},
                               bf16 = {.codes = DG_BF16};

static inline dg_weights_format with_flags(dg_weights_format format, int32_t flags) {
    format.flags = flags;
    return format;
}

/* No experts: a single matrix. */
static inline dg_weights weights_of(dg_weights_format format, int64_t experts, int32_t n, int32_t k) {
    format.version = DG_WEIGHTS_VERSION;
    format.n = n;
    format.k = format.packed_k = k;
    const int64_t bytes = weights_layout_of(&format).bytes;
    return (dg_weights){experts ? TENSOR(DG_UINT8, experts, bytes) : TENSOR(DG_UINT8, bytes), format};
}
