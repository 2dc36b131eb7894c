/* The MoE gate and router, which give each token its experts and weights. docs/gate.md has the rules and limits. */
#ifndef DGJIT_GATE_H
#define DGJIT_GATE_H

#include "dgjit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_MOE_GATE = 16, DG_FN_MOE_ROUTER = 25 };

/* Values of dg_moe_gate_args.score. */
enum { DG_SCORE_SIGMOID = 0, DG_SCORE_SQRT_SOFTPLUS = 1, DG_SCORE_SOFTMAX = 2 };

/* Bits of dg_moe_gate_args.flags. */
enum {
    DG_GATE_RENORMALIZE = 1, /* Divide every weight by the sum of the selected scores. */
    DG_GATE_SCALE_OUTPUT = 2 /* Then multiply it by routed_scaling_factor. */
};

typedef struct dg_moe_gate_args {
    uint32_t size, flags;
    dg_tensor logits;  /* [T, E], FP32, BF16 or FP16. E is at most 1024. */
    dg_tensor bias;    /* Optional, [E], FP32, BF16 or FP16. Changes the selection, never a weight. */
    dg_tensor weights; /* FP32 [T, topk]. topk is at most 32 and counts the shared experts. */
    dg_tensor ids;     /* int32 or int64 [T, topk]: best first, ties to the lowest id, then the shared experts. */
    int32_t score;
    int32_t shared_experts; /* Slot j of these gets id E + j and weight (sum of scores) / routed_scaling_factor. */
    int32_t groups;         /* Equal groups of consecutive experts. 0: one. */
    int32_t topk_groups;    /* How many of the best groups compete. 0: all. */
    /* Read only with DG_GATE_SCALE_OUTPUT or shared experts. Then it must be finite, and with the latter not 0. */
    float routed_scaling_factor;
    int32_t reserved;
} dg_moe_gate_args;

DG_API dg_status dg_moe_gate(dg_context *context, const dg_moe_gate_args *args, const dg_queue *queue);

/* Bits of dg_moe_router_args.flags, beside the gate's. */
enum {
    /* No work that is still queued or running writes `router`, so it may be read while the kernel before runs. */
    DG_ROUTER_CONSTANT_WEIGHTS = 4,
    DG_ROUTER_RANK_LOGITS = 8 /* Experts rank by logit + bias, not by score + bias. */
};

/* The gate of the logits x router^T, which are summed in FP32. */
typedef struct dg_moe_router_args {
    uint32_t size, flags;
    dg_tensor x;                  /* BF16 or FP16 [T, H], H a multiple of 8. Rows are 16-byte aligned. */
    dg_tensor router;             /* [E, H], of the same type and alignment. */
    dg_tensor bias, weights, ids; /* These three and the next five members are as in dg_moe_gate_args. */
    int32_t score, shared_experts, groups, topk_groups;
    float routed_scaling_factor;
    float softcap; /* If not 0, a logit l becomes softcap * tanh(l / softcap), after logit_bias. */
    /* All that follows is optional. The first two are [E], FP32, BF16 or FP16. */
    dg_tensor logit_bias;    /* Is added to the logits. */
    dg_tensor expert_scales; /* Multiplies a routed expert's final weight. */
    dg_tensor token_ids;     /* int32 or int64 [T]: each token's row of expert_table. */
    dg_tensor expert_table; /* int32 or int64 [any, topk - shared_experts]: the routed experts, in place of the best. */
    dg_tensor logits;       /* FP32 [T, E]: gets the logits that were scored. */
} dg_moe_router_args;

/* A negative token or expert id gives the id -1 and the weight 0. So does one past the end, for which a later call
 * returns DG_EARLIER_FAILURE. */
DG_API dg_status dg_moe_router(dg_context *context, const dg_moe_router_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
