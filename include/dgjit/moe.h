/* Mega MoE: dispatch, both linears, SwiGLU and combine in one call, on one GPU or across the GPUs of a node, for
 * compute capability 9.0. docs/moe.md has the arithmetic, the protocol and the limits. */
#ifndef DGJIT_MOE_H
#define DGJIT_MOE_H

#include "dgjit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_MEGA_MOE = 48, DG_FN_MOE_LOAD_TOKENS = 49, DG_FN_MOE_DISPATCH = 50, DG_FN_MOE_COMBINE = 51 };

enum {
    DG_MOE_MAX_RANKS = 16,
    DG_MOE_TOKEN_ALIGNMENT = 384, /* The pool's tokens are a multiple of it; max_tokens need not be. */
    DG_MOE_BUFFER_ALIGNMENT = 256
};

/* What fixes the layout of a symmetric buffer. Every rank must give the same. */
typedef struct dg_moe_shape {
    int32_t ranks;        /* R */
    int32_t experts;      /* E, of all ranks: a multiple of R. Expert e lives on rank e / (E / R). */
    int32_t max_tokens;   /* The most that one rank brings to a call. */
    int32_t topk;         /* Slots for each token. */
    int32_t hidden;       /* H, a multiple of 32. */
    int32_t intermediate; /* I, a multiple of 8. */
    /* DG_E4M3, or DG_E2M1X2 for MXFP4, packed or not. Or, for dg_moe_dispatch and weights of any format, the tokens'
     * type, DG_BF16 or DG_FP16: H is then a multiple of 8, and I is not read. */
    int32_t weight_type;
    int32_t reserved;
} dg_moe_shape;

/* In the shapes below, a division by 128 rounds up. */

/* A matrix in the buffer. Strides count elements. */
typedef struct dg_moe_view {
    uint64_t offset; /* In bytes. */
    int32_t dtype, reserved;
    int64_t shape[2], stride[2];
} dg_moe_view;

typedef struct dg_moe_layout {
    uint32_t size, flags;
    uint64_t bytes;
    int64_t pool_tokens;
    /* The inputs, which the caller or dg_moe_load_tokens writes before each call. */
    dg_moe_view x;            /* E4M3 [max tokens, H] */
    dg_moe_view x_sf;         /* [max tokens, H / 128]: UE8M0X4 with MXFP4 weights, FP32 with E4M3 ones. */
    dg_moe_view topk_idx;     /* int64 [max tokens, topk] */
    dg_moe_view topk_weights; /* FP32 [max tokens, topk] */
    /* The pool, which a call fills: E4M3 [pool, H] and [pool, I], with a column-major FP32 scale for each 128. */
    dg_moe_view l1_acts, l1_acts_sf, l2_acts, l2_acts_sf;
    /* With 16-bit tokens, x has their type, and l1_acts is [R max tokens, H] of it. There are no scales and no l2_acts,
     * but these, for dg_moe_layer. A view that a buffer lacks is all zeros. */
    dg_moe_view pool_idx;     /* int32 [R max tokens, topk] */
    dg_moe_view pool_weights; /* FP32 [R max tokens, topk] */
    dg_moe_view expert_map;   /* int32 [1, E] */
} dg_moe_layout;

/* Needs no GPU. The caller sets layout->size. Each rank owns a buffer of layout->bytes, zeroed before its first use. */
DG_API dg_status dg_moe_buffer_layout(const dg_moe_shape *shape, dg_moe_layout *layout);

typedef struct dg_moe_load_tokens_args {
    uint32_t size, flags;
    dg_moe_shape shape;
    void *buffer;           /* This rank's. */
    dg_tensor x;            /* [T, H], BF16, FP16 or FP32. */
    dg_tensor topk_idx;     /* [T, topk], int32 or int64. */
    dg_tensor topk_weights; /* FP32 [T, topk] */
} dg_moe_load_tokens_args;

/* Converts T tokens to the type of the view x, and writes them, with their routing, to the first rows of the buffer's
 * inputs. */
DG_API dg_status dg_moe_load_tokens(dg_context *context, const dg_moe_load_tokens_args *args, const dg_queue *queue);

/* Bits of dg_mega_moe_args.flags. */
enum {
    DG_MOE_CLAMP = 1,     /* Apply `limit`. */
    DG_MOE_FAST_MATH = 2, /* Allow a less exact exponential in SiLU. */
    /* The weights lie as vLLM and SGLang store them for DeepGEMM: see docs/moe.md. shape.weight_type is then DG_E4M3,
     * with MXFP4 weights too. */
    DG_MOE_DEEP_GEMM_ORDER = 4
};

typedef struct dg_mega_moe_args {
    uint32_t size, flags;
    dg_moe_shape shape;
    void *const *buffers; /* In host memory: each rank's buffer, as this GPU addresses it. */
    int32_t rank;
    int32_t first_expert; /* The id of expert 0. Ids outside the E from here on are skipped. */
    /* This rank's experts: [E / R, 2 I, H], gate rows then up rows, and [E / R, H, I], in 16-byte-aligned rows.
     * E4M3 has FP32 scales for blocks of 128 x 128, which run on from gate to up. MXFP4 is E2M1X2 with half the
     * columns, or E2M1X2_PACKED with that half rounded up to a multiple of 16. It has UE8M0X4 scales
     * [E / R, rows, columns / 128]: see dg_moe_transform_weights. */
    dg_tensor l1_weights, l1_scales, l2_weights, l2_scales;
    dg_tensor y;        /* BF16 or FP16 [T, H]: the results for the buffer's first T tokens. T may be 0. */
    dg_tensor received; /* Optional, int32 [E / R]. Each expert's count grows by the (token, slot) pairs it gets. */
    float limit;        /* With DG_MOE_CLAMP: 0 or more. */
    int32_t expected_tokens; /* The average over the ranks, up to max_tokens. Changes only speed. 0: T. */
    int32_t timeout_ms;      /* For each wait. 0: five minutes. */
    int32_t reserved;
} dg_mega_moe_args;

/* Every rank makes the same sequence of calls. After a failure on the GPU, y is NaN and a later call returns
 * DG_EARLIER_FAILURE: see dg_moe_check. */
DG_API dg_status dg_mega_moe(dg_context *context, const dg_mega_moe_args *args, const dg_queue *queue);

/* For a buffer of 16-bit tokens. A layer is dg_moe_load_tokens, dg_moe_dispatch, dg_moe_layer in place on the pool's
 * first R x most_tokens rows, and dg_moe_combine. Both calls here take the same arguments. */
typedef struct dg_moe_exchange_args {
    uint32_t size, flags;
    dg_moe_shape shape;
    void *const *buffers; /* These three, and timeout_ms, are as in dg_mega_moe_args. */
    int32_t rank, first_expert;
    dg_tensor y;           /* [T, H], of the tokens' type, in 16-byte-aligned rows. T may be 0. */
    dg_tensor shared;      /* Optional, like y, and may be y: the shared experts' result, which is added last. */
    dg_tensor shared_gate; /* Optional, [H], 16-byte aligned: `shared` is multiplied by sigmoid(x . shared_gate). */
    dg_tensor received;    /* As in dg_mega_moe_args. */
    int32_t most_tokens;   /* The same on every rank, and at least each one's T. 0: max_tokens. */
    int32_t timeout_ms;
} dg_moe_exchange_args;

/* Brings every rank's tokens that have an expert here into the pool, with their routing. Counts `received`. */
DG_API dg_status dg_moe_dispatch(dg_context *context, const dg_moe_exchange_args *args, const dg_queue *queue);
/* Sets y to the sum of what the ranks' pools hold for each token, in the order of the ranks. */
DG_API dg_status dg_moe_combine(dg_context *context, const dg_moe_exchange_args *args, const dg_queue *queue);

typedef struct dg_moe_transform_weights_args {
    uint32_t size, flags;
    dg_tensor weights;     /* E2M1X2 [G, N, K / 2], K a multiple of 32. */
    dg_tensor scales;      /* UE8M0 or FP32 powers of two [G, N, K / 32], or UE8M0X4 [G, N, K / 128]. */
    dg_tensor out_weights; /* E2M1X2_PACKED, of the same shape. May be the same memory. */
    dg_tensor out_scales;  /* UE8M0X4 [G, N, K / 128], fastest with strides (N K / 128, 1, N). */
} dg_moe_transform_weights_args;

/* Puts one linear's MXFP4 weights in the kernel's order, which the grouped GEMMs read too: dg_pack_fp4, then
 * dg_transform_scales. E4M3 weights are in that order as they are. */
DG_API dg_status dg_moe_transform_weights(dg_context *context, const dg_moe_transform_weights_args *args,
                                          const dg_queue *queue);

/* Values of dg_moe_failure.kind. */
enum {
    DG_MOE_NO_FAILURE = 0,
    DG_MOE_RANK_ABSENT = 1,    /* `culprit` did not start the call in time. */
    DG_MOE_RANK_STALLED = 2,   /* `culprit` started it, but did not finish in time. */
    DG_MOE_BLOCKS_STALLED = 3, /* On `culprit`, which is `reporter`, a tile's inputs did not come in time. */
    DG_MOE_SHAPES_DIFFER = 4   /* `culprit` has another dg_moe_shape than `reporter`. */
};

typedef struct dg_moe_failure {
    int32_t kind;
    int32_t reporter, culprit; /* Ranks. */
    uint32_t call;             /* The reporter's count of calls since its buffer was zeroed or reset, from 1. */
} dg_moe_failure;

/* Waits for the queue's stream and reads this rank's buffer. If a call has failed on any rank, returns DG_UNAVAILABLE
 * for a timeout or DG_INVALID for differing shapes. `failure` may be null. No later call reports it again, unless
 * the buffer is used without a reset. */
DG_API dg_status dg_moe_check(dg_context *context, const void *buffer, const dg_queue *queue, dg_moe_failure *failure);

/* Makes this rank's buffer as good as new, and waits for the queue's stream. Every rank resets, after all have finished
 * their calls and before any makes another. */
DG_API dg_status dg_moe_reset(dg_context *context, void *buffer, const dg_queue *queue);

/* The buffers of ranks that are processes on one node, shared by CUDA IPC. */
typedef struct dg_moe_group dg_moe_group;

/* Gathers `bytes` of host memory from each rank into `all`, in rank order. Returns 0 on success. */
typedef int (*dg_all_gather)(void *user, const void *mine, void *all, uint64_t bytes);

/* Every rank calls it, and all succeed or all fail. Allocates and zeroes this rank's buffer in the current CUDA
 * context, and maps the others'. With one rank, `all_gather` may be null. */
DG_API dg_status dg_moe_group_create(dg_context *context, const dg_moe_shape *shape, int32_t rank,
                                     dg_all_gather all_gather, void *user, dg_moe_group **group);
/* For dg_mega_moe_args.buffers. Valid as long as the group. */
DG_API void *const *dg_moe_group_buffers(const dg_moe_group *group);
/* Every rank calls it once its calls have finished. `all_gather` keeps a buffer until no rank maps it; pass null if the
 * other ranks are gone. */
DG_API void dg_moe_group_destroy(dg_moe_group *group, dg_all_gather all_gather, void *user);

#ifdef __cplusplus
}
#endif

#endif
