/* The sparse-attention indexer, and the GEMM of hyper-connections. docs/indexer.md has the rules and limits. */
#ifndef DGJIT_INDEXER_H
#define DGJIT_INDEXER_H

#include "dgjit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_MQA_LOGITS = 32, DG_FN_PAGED_MQA_LOGITS = 33, DG_FN_TOPK_LOGITS = 34, DG_FN_HC_PRENORM_GEMM = 35 };

/* Bits of the flags of both logits functions. */
enum {
    DG_LOGITS_CLEAN = 1,     /* Columns outside a row's range get -inf. Otherwise they are not written. */
    DG_LOGITS_FROM_START = 2 /* dg_mqa_logits only: key j goes to column j - starts[i], and what does not fit is cut. */
};

/* logits[i, j] = k_scale[j] * sum over h of weights[i, h] * relu(q[i, h] . k[j]), for starts[i] <= j < ends[i].
 * A logit that is too large for its type, as 65520 is for FP16, becomes infinite. */
typedef struct dg_mqa_logits_args {
    uint32_t size, flags;
    dg_tensor q;            /* E4M3 [T, heads, dim]: 1 to 128 heads of 32, 64 or 128. */
    dg_tensor k;            /* E4M3 [L, dim]. */
    dg_tensor k_scale;      /* FP32 [L]. */
    dg_tensor weights;      /* FP32 [T, heads]. */
    dg_tensor starts, ends; /* int32 [T], clamped to 0..L. */
    dg_tensor logits;       /* FP32, BF16 or FP16 [T, L], or of any width with DG_LOGITS_FROM_START. */
} dg_mqa_logits_args;

DG_API dg_status dg_mqa_logits(dg_context *context, const dg_mqa_logits_args *args, const dg_queue *queue);

/* The same for keys in a cache of the format DG_KV_INDEXER. A row's range is from 0 to its length. */
typedef struct dg_paged_mqa_logits_args {
    uint32_t size, flags;
    dg_tensor q;           /* E4M3 [batch, next_n, heads, 128], with next_n from 1 to 8. */
    dg_tensor cache;       /* uint8 [pages, 132 * page_size]. */
    dg_tensor weights;     /* FP32 [batch * next_n, heads]. */
    dg_tensor lengths;     /* int32 [batch, next_n]; or [batch], the last token's, each earlier one being 1 shorter. */
    dg_tensor block_table; /* int32 [batch, any]: a sequence's pages. A negative one reads as zeros. */
    dg_tensor logits;      /* FP32, BF16 or FP16 [batch * next_n, max context]. */
    int32_t page_size;     /* A multiple of 16, up to 2^20. */
    int32_t reserved;
} dg_paged_mqa_logits_args;

/* A page past the end that a length reaches reads as zeros too, and a later call returns DG_EARLIER_FAILURE. */
DG_API dg_status dg_paged_mqa_logits(dg_context *context, const dg_paged_mqa_logits_args *args, const dg_queue *queue);

/* Bits of dg_topk_logits_args.flags. */
enum {
    DG_TOPK_RELATIVE = 1 /* Positions count from the start of the row's range, not from column 0. */
};

/* The positions of the k largest logits in each row's range. Ties go to the lowest position, and NaN ranks last. */
typedef struct dg_topk_logits_args {
    uint32_t size, flags;
    dg_tensor logits;       /* FP32, BF16 or FP16 [T, columns]. */
    dg_tensor starts, ends; /* Each optional, int32 [T], clamped to 0..columns. */
    dg_tensor positions;    /* int32 [T, k], k at most 2048: in rising order, then -1 where the range has too few. */
    /* Optional, as is all that follows: int32 [T, k], where each position p lies in a paged cache. That is
     * block_table[sequence, p / page_size] * page_size + p % page_size, or -1 if p is -1, the table has no such entry,
     * or the result is negative or too large for an int32. With `slots`, `positions` may be left out. */
    dg_tensor slots;
    dg_tensor block_table; /* int32 [batch, any]: a sequence's pages. */
    dg_tensor sequences;   /* int32 [T]: each row's sequence. Left out, each has T / batch consecutive rows. */
    int32_t page_size;     /* From 1 to 2^20. */
    int32_t reserved;
} dg_topk_logits_args;

DG_API dg_status dg_topk_logits(dg_context *context, const dg_topk_logits_args *args, const dg_queue *queue);

/* d = a b^T with b rounded to the nearest TF32, and square_sums[m] = sum over k of a[m, k]^2. */
typedef struct dg_hc_prenorm_gemm_args {
    uint32_t size, flags;
    dg_tensor a;           /* BF16 or FP16 [M, K], K a multiple of 8. */
    dg_tensor b;           /* FP32 [N, K], N from 1 to 32. */
    dg_tensor d;           /* FP32 [M, N], or [splits, M, N] for parts that the caller adds up. */
    dg_tensor square_sums; /* FP32 [M], or [splits, M]. */
} dg_hc_prenorm_gemm_args;

DG_API dg_status dg_hc_prenorm_gemm(dg_context *context, const dg_hc_prenorm_gemm_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
