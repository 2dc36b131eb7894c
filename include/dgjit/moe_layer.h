/* A whole expert layer on one GPU, for compute capability 9.0. docs/moe-layer.md has the arithmetic and the limits. */
#ifndef DGJIT_MOE_LAYER_H
#define DGJIT_MOE_LAYER_H

#include "dgjit/weights.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_MOE_LAYER = 30 };

enum { DG_LAYER_MAX_EXPERTS = 1024 /* On this GPU. */, DG_LAYER_MAX_TOPK = 64 };

/* Values of dg_experts.precision: that of both linears' inputs. */
enum {
    DG_PRECISION_DEFAULT = 0, /* What the weights were packed or made for. */
    DG_PRECISION_16_BIT = 1,
    DG_PRECISION_E4M3_BLOCK = 2, /* A scale for each 128 values, or for each finer block of E4M3 weights. */
    DG_PRECISION_E4M3_TOKEN = 3
};

/* The routed experts, whose tensors have one more, leading dimension E; or the shared ones, fused into one. */
typedef struct dg_experts {
    dg_weights l1;              /* N = 2 I, gate rows then up rows, and K = H. */
    dg_weights l2;              /* N = H and K = I. */
    dg_tensor l1_bias, l2_bias; /* Each optional. FP32, BF16 or FP16 [N], without gaps. */
    int32_t precision, reserved;
} dg_experts;

/* Values of dg_moe_layer_args.activation. With a limit, g = min(gate, limit) and u = clamp(up, -limit, limit). */
enum {
    DG_EXPERT_SILU = 0, /* silu(g) u, and the next three alike. */
    DG_EXPERT_GELU = 1,
    DG_EXPERT_GELU_TANH = 2,
    DG_EXPERT_RELU2 = 3,
    DG_EXPERT_SWIGLU_OAI = 4, /* g sigmoid(alpha g) (u + 1) */
    DG_EXPERT_SWIGLUSTEP = 5, /* min(silu(gate), limit) u */
    DG_EXPERT_SITU = 6        /* beta tanh(g / beta) sigmoid(g) linear_beta tanh(u / linear_beta) */
};

/* Bits of dg_moe_layer_args.flags. */
enum {
    DG_LAYER_INTERLEAVED = 1,        /* Gate and up rows alternate. */
    DG_LAYER_UNGATED = 2,            /* The first linear has N = I, and no up rows. For the first four activations. */
    DG_LAYER_WEIGHTS_ON_INPUT = 4,   /* A routing weight multiplies its expert's input, and not its result. */
    DG_LAYER_POWER_OF_TWO_SCALES = 8 /* The scales of E4M3 activations are rounded up, as for UE8M0. */
};

typedef struct dg_moe_layer_args {
    uint32_t size, flags;
    dg_tensor x;            /* BF16 or FP16 [T, H]. T may be 0. */
    dg_tensor topk_idx;     /* int32 or int64 [T, topk]. A slot whose id names no expert here adds nothing. */
    dg_tensor topk_weights; /* FP32 [T, topk] */
    dg_tensor y;            /* Of x's type and shape. May be x. */
    dg_experts routed;
    dg_experts shared;     /* Optional. */
    dg_tensor shared_gate; /* Optional, [H] of x's type: the shared result is multiplied by sigmoid(x . shared_gate). */
    dg_tensor expert_map;  /* Optional, int32 [all experts]: each id's index in `routed`, or -1. */
    int32_t activation;
    float limit;       /* 0 or infinite: none. */
    float alpha;       /* SWIGLU_OAI only. 0: 1.702. */
    float beta;        /* SITU only. 0: 1. */
    float linear_beta; /* SITU only. 0: u stays as it is. */
    int32_t reserved;
} dg_moe_layer_args;

/* y[t] = the sum over a token's slots of weight x expert(x[t]), plus shared(x[t]). */
DG_API dg_status dg_moe_layer(dg_context *context, const dg_moe_layer_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
