/* Packed weights: a layer's tensors, as a checkpoint has them, in the order that the GEMMs read fastest.
 * docs/weights.md has the formats and limits. */
#ifndef DGJIT_WEIGHTS_H
#define DGJIT_WEIGHTS_H

#include "dgjit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_PACK_WEIGHTS = 22 };

/* The rows and the K that share one of an operand's scales. All zeros: as the scales' shape says. */
enum { DG_WHOLE = -1 /* All rows, or all of K. */ };
typedef struct dg_scale_block {
    int32_t rows, k;
} dg_scale_block;

enum { DG_WEIGHTS_VERSION = 1 };

/* Bits of dg_weights_format.flags. */
enum {
    DG_WEIGHTS_ZERO_POINTS = 1,
    DG_WEIGHTS_REORDERED = 2, /* They hold an order of K, which a GEMM first applies to A. */
    DG_WEIGHTS_FOR_E4M3 = 4   /* 4-bit codes in the order for E4M3 activations, and not for 16-bit ones. */
};

/* What packed bytes mean. dg_packed_format fills it in. It holds no address, and may be stored with them. */
typedef struct dg_weights_format {
    int32_t version, flags;
    int32_t n, k;          /* A GEMM's N and K. */
    int32_t codes, scales; /* Their dtypes. */
    dg_scale_block block;
    int32_t k_lead, packed_k; /* A packed row has `packed_k` columns, of which the first `k_lead` are zeros. */
} dg_weights_format;

typedef struct dg_weights {
    dg_tensor data; /* UINT8 [bytes] or, for groups, [G, bytes]. Each matrix starts at a multiple of 16 bytes. */
    dg_weights_format format;
} dg_weights;

/* Values of dg_pack_weights_args.layout. g is the K that shares a scale. Divisions round up, and inputs may have any
 * strides.
 *
 *   Codes   Scales                       For each
 *   E4M3    FP32, BF16, FP16 or UE8M0    Tensor, row, or square of 128, 64 or 32; UE8M0 also for 1 x 32
 *   E2M1    UE8M0; or E4M3               1 x 32; or 1 x 16
 *   INT4    BF16 below 2^122, or FP16    Row, or 1 x g for a multiple g of 32 */
enum {
    /* Rows of codes, as in a GEMM's B: BF16, FP16 or E4M3 [N, K], or E2M1X2 or UINT4X2 [N, K / 2]. Scales are
     * [N / rows in a block, K / g], and zero points UINT8 of that shape. E4M3 codes' scales may lack last dimensions
     * of size 1, and a single one may serve all experts. */
    DG_LAYOUT_ROWS = 0,
    /* INT4 codes INT32 [N, K / 8], scales [N, K / g], zero points INT32 [N / 8, K / g]. */
    DG_LAYOUT_COMPRESSED_TENSORS = 1,
    /* INT4 codes INT32 [K, N / 8], scales [K / g, N], zero points INT32 [K / g, N / 8]. */
    DG_LAYOUT_AWQ = 2,
    /* INT4 codes INT32 [K / 8, N], scales [K / g, N], zero points INT32 [K / g, N / 8], each stored less one: a
     * stored 15 is 16. */
    DG_LAYOUT_GPTQ = 3,
    /* The same, with zero points stored as they are. */
    DG_LAYOUT_GPTQ_V2 = 4
};

/* Bits of dg_pack_weights_args.flags. */
enum {
    DG_PACK_SIGNED_CODES = 1,        /* INT4 codes are in two's complement, and have no zero points. */
    DG_PACK_TENSOR_SCALE_DIVIDES = 2 /* Weights are divided by `tensor_scale`, and not multiplied. */
};

/* One projection. For experts, every tensor has one more, leading dimension G. */
typedef struct dg_weights_part {
    dg_tensor codes, scales;
    dg_tensor zero_points;   /* Optional, for INT4. Without them each is 8. One over 16 makes its group NaN. */
    dg_tensor tensor_scale;  /* Optional, for NVFP4: FP32 [1] or [G]. */
    int64_t first_row, rows; /* This rank's shard of N. 0 rows: to the end. */
} dg_weights_part;

enum { DG_MAX_WEIGHTS_PARTS = 8 };

/* A shard may start and end anywhere, with two exceptions, where it needs multiples of 32: along K for MXFP4 with E4M3
 * activations, and for E4M3 blocks. Those shrink to the largest square that every cut and every part's end allows. */
typedef struct dg_pack_weights_args {
    uint32_t size, flags;
    dg_weights_part parts[DG_MAX_WEIGHTS_PARTS]; /* Fused projections, whose rows follow one another. */
    int32_t part_count;                          /* 0: 1. */
    int32_t layout;
    /* Optional, for 4-bit codes in activation order. INT32 [K] or [G, K]: each column's group, of at most 4096. Without
     * a shard of K, each group but the last has g columns. Codes already cut along K may come with the whole layer's
     * scales, if `block` is stated. A bad index makes its matrix NaN, and a later call returns DG_EARLIER_FAILURE. */
    dg_tensor group_index;
    int64_t first_k, k;   /* This rank's shard of K. A `k` of 0: to the end. */
    dg_scale_block block; /* The checkpoint's. If its shape fits several, INT4 takes a g of 32, 64 or 128 first. */
    int32_t activations;  /* DG_E4M3 packs 4-bit codes for such an A. 0, DG_BF16 or DG_FP16: for either 16-bit type. */
    int32_t reserved;
    dg_tensor output; /* As dg_weights.data, with all of its bytes written. It overlaps no input. */
} dg_pack_weights_args;

/* The format that dg_pack_weights gives these arguments, and the bytes of each matrix. It ignores `output` and all
 * addresses, and touches no CUDA. */
DG_API dg_status dg_packed_format(const dg_pack_weights_args *args, dg_weights_format *format, uint64_t *bytes);
/* It needs no workspace. If an argument is bad, it writes nothing. */
DG_API dg_status dg_pack_weights(dg_context *context, const dg_pack_weights_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
