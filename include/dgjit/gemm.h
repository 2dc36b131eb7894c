/* Matrix products, D = activation(alpha A B^T + bias) + C, for compute capability 9.0. docs/gemm.md has the layouts and
 * limits. */
#ifndef DGJIT_GEMM_H
#define DGJIT_GEMM_H

#include "dgjit/weights.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_GEMM = 1, DG_FN_BATCH_REDUCE_GEMM = 2, DG_FN_BATCHED_GEMM = 3, DG_FN_GROUPED_GEMM = 4 };

/* Values of dg_epilogue.activation. RELU2 is the square of RELU. */
enum {
    DG_ACTIVATION_IDENTITY = 0,
    DG_ACTIVATION_RELU = 1,
    DG_ACTIVATION_RELU2 = 2,
    DG_ACTIVATION_SILU = 3,
    DG_ACTIVATION_GELU = 4,
    DG_ACTIVATION_GELU_TANH = 5
};

/* A bit of `flags`, in both argument structs: multiply by dg_epilogue.alpha. Without it, alpha must be left 0. */
enum { DG_GEMM_ALPHA = 4 };

/* A bit for dg_gemm alone: no kernel that may still run writes B or its scales. With PDL they are then loaded while the
 * kernel before runs. */
enum { DG_GEMM_CONSTANT_WEIGHTS = 8 };

/* What happens to the FP32 sums before C is added and they are rounded. All zeros: nothing. */
typedef struct dg_epilogue {
    dg_tensor bias; /* Optional. FP32, BF16 or FP16 [N] or, for batches and groups, one row for each. */
    float alpha;
    int32_t activation;
} dg_epilogue;

typedef struct dg_gemm_args {
    uint32_t size, flags;
    dg_tensor a;       /* [M, K], E4M3, BF16 or FP16. 16-bit types may also be M-major. */
    dg_tensor a_scale; /* E4M3 only: FP32 [M, ceil(K / 128)], fastest column-major; or [M, 1] or [1, 1]. */
    dg_tensor b;       /* [N, K], of A's type; 16-bit types may also be N-major. Or quantized, as below. */
    dg_tensor b_scale; /* For E4M3: FP32 [ceil(N / 128), ceil(K / 128)], [N, ceil(K / 128)], [N, 1] or [1, 1]. */
    dg_tensor c;       /* Optional, of D's type and shape. May be D. */
    dg_tensor d;       /* [M, N], BF16, FP16 or FP32. */
    /* dg_gemm only. Each left + right columns of the product are written with `mid` untouched columns between the two
     * parts, so D has N / (left + right) * (left + mid + right) columns. */
    int32_t head_left, head_mid, head_right, reserved;
    dg_scale_block a_block, b_block;
    dg_epilogue epilogue;
    dg_weights weights; /* From dg_pack_weights, in place of `b`, `b_scale` and `b_block`. Not for batches. */
} dg_gemm_args;

/* With two E4M3 operands, here and for groups of rows, `a_scale` may also be FP32 for blocks of 1 x 64 or 1 x 32, and
 * `b_scale` for 64 x 64 or 32 x 32. Either may be MXFP8's: UE8M0 [rows, ceil(K / 32)] or UE8M0X4
 * [rows, ceil(K / 128)]. */

/* A BF16 or FP16 A also takes a plain E4M3 `b`, here and for groups of rows. Its `b_scale` is FP32 for blocks of
 * 128 x 128, 64 x 64 or 32 x 32, [N, 1] or [1, 1], or UE8M0X4 [N, ceil(K / 128)]. 4-bit weights must be packed. */

/* MXFP4 weights with an E4M3 A, here and for groups of rows: `b` is E2M1X2 or E2M1X2_PACKED [N, K / 2]. `b_scale` has a
 * power of two for each 32 of K: UE8M0 or FP32 [N, K / 32], or UE8M0X4 [N, ceil(K / 128)]. `a_scale` may then also have
 * one for each 32, as UE8M0 or UE8M0X4. See docs/fp4.md. */
DG_API dg_status dg_gemm(dg_context *context, const dg_gemm_args *args, const dg_queue *queue);

/* bmk,bnk->mn: the product for D [M, N] is the sum over s of A[s] B[s]^T, with 16-bit A [S, M, K] and B [S, N, K].
 * To add to D, pass it as C too. */
DG_API dg_status dg_batch_reduce_gemm(dg_context *context, const dg_gemm_args *args, const dg_queue *queue);

/* D[h] is the product of A[h] and B[h]: every tensor has one more, leading dimension, of any stride. */
DG_API dg_status dg_batched_gemm(dg_context *context, const dg_gemm_args *args, const dg_queue *queue);

/* Values of dg_grouped_gemm_args.grouping, with what `layout` holds. B is [G, N, K] unless noted. */
enum {
    /* A [M, K], D [M, N]; layout [M]: each row's group, or -1 for padding. The ids may come in any order. */
    DG_GROUP_BY_IDS = 0,
    /* The same; layout [G]: each group's end. A group starts at the previous end, rounded up to `alignment`. */
    DG_GROUP_BY_PREFIX_SUMS = 1,
    /* The same; layout [G + 1]: each group's first row, then the end. No alignment. */
    DG_GROUP_BY_OFFSETS = 2,
    /* A [G, max M, K], D [G, max M, N]; layout [G]: each group's row count. */
    DG_GROUP_MASKED = 3,
    /* FP32 D [G, M, N]; layout [G]: the size of each group's slice of K. 16-bit: A [sum K, M], B [sum K, N].
     * E4M3: flat arrays of [M, K_g] and [N, K_g] blocks, with scales [M, S] and [N, S], in which each group has
     * ceil(K_g / 128) columns. If S is too small for that, D is NaN. */
    DG_GROUP_ALONG_K = 4
};

/* Bits of dg_grouped_gemm_args.flags. */
enum {
    /* Leave the padding rows of D between a group's end and the next multiple of `alignment` alone, not zeroed. */
    DG_GROUPED_KEEP_PADDING = 1,
    /* DG_GROUP_BY_IDS only: zero every padding row of D, however far it lies from a group. */
    DG_GROUPED_ZERO_ALL_PADDING = 2
};

typedef struct dg_grouped_gemm_args {
    uint32_t size, flags;
    dg_tensor a, a_scale, b, b_scale; /* As in dg_gemm_args. A scale has its operand's leading dimensions. */
    dg_tensor c;                      /* DG_GROUP_ALONG_K only. Optional, and may be D. */
    dg_tensor d;
    dg_tensor layout; /* int32, on the GPU, where it is read: it may change between graph replays. */
    int32_t grouping;
    int32_t alignment;  /* A multiple of 16 up to 256. 0: 128. */
    int32_t expected_m; /* Typical rows in a group. Changes only speed. 0: unknown. */
    int32_t reserved;
    dg_scale_block a_block, b_block;
    dg_epilogue epilogue;
    dg_weights weights;
} dg_grouped_gemm_args;

DG_API dg_status dg_grouped_gemm(dg_context *context, const dg_grouped_gemm_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
