/* Quantizes rows into a paged KV cache. docs/quantize.md has the page formats. */
#ifndef DGJIT_KV_STORE_H
#define DGJIT_KV_STORE_H

#include "dgjit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_KV_STORE = 17 };

/* Values of dg_kv_store_args.format, each with the values in a row and the bytes in a slot. */
enum {
    DG_KV_FLASHMLA = 0,        /* 512 in 584: DeepSeek-V4. */
    DG_KV_INDEXER = 1,         /* 128 in 132. */
    DG_KV_V32 = 2,             /* 576 in 656: DeepSeek-V3.2 and GLM-5. */
    DG_KV_V41 = 3,             /* 512 in 528: DeepSeek-V4.1, with the scales at the end of the page. */
    DG_KV_V41_FP4 = 4,         /* 512 in 288, likewise. */
    DG_KV_V41_INTERLEAVED = 5, /* These two have a row's scales right after it. */
    DG_KV_V41_FP4_INTERLEAVED = 6
};

typedef struct dg_kv_store_args {
    uint32_t size, flags;
    dg_tensor input;   /* [T, the format's values], BF16, FP16 or FP32. Rows are 16-byte aligned, here and below. */
    dg_tensor indices; /* [T], int32 or int64: each row's slot, or negative to skip the row. */
    dg_tensor cache;   /* uint8 [pages, page bytes, with or without padding], or [pages, page_size, 1, slot bytes]. */
    int32_t format;
    int32_t page_size; /* Slots in a page, up to 2^20. */
    dg_tensor rope;    /* Optional, FP32 [T, 64]: a cosine and a sine for each pair of a row's last 64 values. */
    dg_tensor tail;    /* Optional with DG_KV_V32, [T, 64] of input's type: those values, which input then lacks. */
} dg_kv_store_args;

/* A slot past the end is skipped too, and a later call returns DG_EARLIER_FAILURE. */
DG_API dg_status dg_kv_store(dg_context *context, const dg_kv_store_args *args, const dg_queue *queue);

/* The bytes in one page, or 0 if dg_kv_store would refuse the format or the page size. */
DG_API int64_t dg_kv_page_bytes(int32_t format, int32_t page_size);

#ifdef __cplusplus
}
#endif

#endif
