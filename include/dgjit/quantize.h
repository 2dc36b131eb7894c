/* Quantizers, RMSNorm and scale layouts. docs/quantize.md has the arithmetic and limits.
 *
 * The tensors of a call may all have one more, leading dimension G. Scales may have any strides. */
#ifndef DGJIT_QUANTIZE_H
#define DGJIT_QUANTIZE_H

#include "dgjit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    DG_FN_QUANTIZE = 18,
    DG_FN_SWIGLU_QUANTIZE = 19,
    DG_FN_TRANSFORM_SCALES = 20,
    DG_FN_PACK_FP4 = 21,
    DG_FN_RMS_NORM = 23
};

/* Values of `block`: the rows and columns that share a scale. */
enum {
    DG_BLOCK_1X128 = 0,
    DG_BLOCK_1X32 = 1,
    DG_BLOCK_128X1 = 2,
    DG_BLOCK_128X128 = 3,
    DG_BLOCK_1X64 = 4,
    DG_BLOCK_TOKEN = 5, /* A whole row. */
    DG_BLOCK_STATIC = 6 /* A whole matrix or group, under the caller's `static_scale`. */
};

/* Bits of `flags`, for dg_quantize, dg_swiglu_quantize and dg_rms_norm. */
enum {
    DG_QUANTIZE_POWER_OF_TWO = 1, /* Round FP32 scales up to powers of two, as UE8M0 scales always are. */
    DG_SWIGLU_CLAMP = 2,          /* dg_swiglu_quantize only: apply `limit`. */
    DG_QUANTIZE_TIES_TO_EVEN = 4, /* Round E2M1's ties to the even code, as E4M3's always are, not toward zero. */
    DG_RMS_NORM_GEMMA = 8         /* dg_rms_norm only: multiply by 1 + weight. */
};

typedef struct dg_quantize_args {
    uint32_t size, flags;
    dg_tensor input;  /* [M, K], BF16, FP16 or FP32. */
    dg_tensor output; /* E4M3 [M, K] or, for blocks of 1x32, 1x64 and 1x128, E2M1X2 [M, K / 2]. */
    /* FP32 or UE8M0 [ceil(M / block rows), ceil(K / block columns)]. For blocks of one row also UE8M0X4, with a
     * quarter of the columns, rounded up. With DG_BLOCK_STATIC it is optional: FP32 [M, 1], for each row's scale. */
    dg_tensor scales;
    int32_t block, reserved;
    dg_tensor static_scale; /* DG_BLOCK_STATIC only: FP32 [1, 1], or [G, 1, 1] for each group. Read on the GPU. */
    /* DG_BLOCK_TOKEN only: fbgemm's activation_scale_ub, the most that a row's largest magnitude counts as. 0: none. */
    float scale_ub;
    int32_t reserved2;
} dg_quantize_args;

/* MXFP4 is E2M1X2 output with DG_BLOCK_1X32 and power-of-two scales. */
DG_API dg_status dg_quantize(dg_context *context, const dg_quantize_args *args, const dg_queue *queue);

/* Values of dg_swiglu_quantize_args.rows, with what `layout` holds. Other rows are neither read nor written. */
enum {
    DG_ROWS_DENSE = 0,  /* Every row; no layout. */
    DG_ROWS_MASKED = 1, /* input [G, max M, 2 I]; layout [G]: each group's row count. */
    /* input [M, 2 I]; layout [G]: each group's end. A group starts at the previous end, rounded up to `alignment`. */
    DG_ROWS_PREFIX_SUMS = 2
};

typedef struct dg_swiglu_quantize_args {
    uint32_t size, flags;
    dg_tensor input;          /* [M, 2 I], BF16, FP16 or FP32: the gate, then up. */
    dg_tensor output, scales; /* As in dg_quantize_args, with K = I. */
    dg_tensor row_weights;    /* Optional, FP32 [M]. */
    dg_tensor layout;         /* int32, on the GPU, where it is read: it may change between graph replays. */
    int32_t block;            /* Any but those of 128 rows. */
    int32_t rows;
    int32_t alignment;      /* DG_ROWS_PREFIX_SUMS only. 0: 128. */
    float limit;            /* With DG_SWIGLU_CLAMP: 0 or more. */
    dg_tensor static_scale; /* As in dg_quantize_args. With prefix sums, G is the layout's length. */
    float scale_ub;
    int32_t reserved;
} dg_swiglu_quantize_args;

/* Quantizes silu(min(gate, limit)) * clamp(up, -limit, limit) * the row's weight, computed in FP32. */
DG_API dg_status dg_swiglu_quantize(dg_context *context, const dg_swiglu_quantize_args *args, const dg_queue *queue);

typedef struct dg_rms_norm_args {
    uint32_t size, flags;
    dg_tensor input;      /* [M, K], BF16 or FP16, with K up to 32,768. */
    dg_tensor weight;     /* [K], of the input's type, as the next two are. */
    dg_tensor residual;   /* Optional, [M, K]. The input is added to it in place, and that sum is normalized. */
    dg_tensor normalized; /* Optional, [M, K]: the result. May be the input. */
    /* Optional, E4M3: what dg_quantize would make of the result, with any block but those of 128 rows. */
    dg_tensor output, scales, static_scale;
    int32_t block;
    float scale_ub;
    float epsilon; /* 0 or more. */
    int32_t reserved;
} dg_rms_norm_args;

/* x / sqrt(mean(x^2) + epsilon) * weight over each row, computed in FP32, into `normalized`, `output` or both. */
DG_API dg_status dg_rms_norm(dg_context *context, const dg_rms_norm_args *args, const dg_queue *queue);

/* Bits of dg_transform_scales_args.flags. Both concern FP32 scales that UE8M0 cannot hold. */
enum {
    DG_TRANSFORM_SCALES_ROUND_UP = 1, /* Round their magnitudes up to a power of two. */
    DG_TRANSFORM_SCALES_NO_REPORT = 2 /* Only make them NaN: for inputs whose unused rows may hold anything. */
};

typedef struct dg_transform_scales_args {
    uint32_t size, flags;
    dg_tensor input;  /* FP32 or UE8M0 [ceil(M / repeat), B], or UE8M0X4 [ceil(M / repeat), ceil(B / 4)]. */
    dg_tensor output; /* FP32 or UE8M0 [M, B], or UE8M0X4 [M, ceil(B / 4)]. */
    int32_t repeat;   /* Output rows for each input row. 0: 1. */
    int32_t reserved;
} dg_transform_scales_args;

/* Copies scales to other strides, another type, or both. As UE8M0, a scale that is neither 0 nor a positive power of
 * two becomes NaN, and a later call returns DG_EARLIER_FAILURE. The GEMMs read scales fastest with strides (1, M
 * rounded up to 4). */
DG_API dg_status dg_transform_scales(dg_context *context, const dg_transform_scales_args *args, const dg_queue *queue);

typedef struct dg_pack_fp4_args {
    uint32_t size, flags;
    dg_tensor input;  /* E2M1X2 [N, K / 2] or [G, N, K / 2], with K a multiple of 32 and 16-byte aligned rows. */
    dg_tensor output; /* E2M1X2_PACKED, likewise. Either the input's memory and strides, or apart from it. */
} dg_pack_fp4_args;

/* Puts MXFP4 weights in the order that the GEMMs read fastest. Bits move only within each group of 32 values. The
 * scales are fastest as UE8M0X4 with strides (1, N), which dg_transform_scales makes. */
DG_API dg_status dg_pack_fp4(dg_context *context, const dg_pack_fp4_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
