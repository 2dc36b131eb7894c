/* A linear layer, or a dense MLP, in one call, for compute capability 9.0. docs/linear.md has the arithmetic. */
#ifndef DGJIT_LINEAR_H
#define DGJIT_LINEAR_H

#include "dgjit/moe_layer.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { DG_FN_LINEAR = 29 };

/* Bits of dg_linear_args.flags, beside DG_LAYER_INTERLEAVED, DG_LAYER_UNGATED and DG_LAYER_POWER_OF_TWO_SCALES. */
enum {
    DG_LINEAR_ACTIVATED = 16,       /* Apply `activation`. Unless it is ungated, l1 has 2 N rows, gate then up. */
    DG_LINEAR_CONSTANT_WEIGHTS = 32 /* As DG_GEMM_CONSTANT_WEIGHTS. */
};

typedef struct dg_linear_args {
    uint32_t size, flags;
    dg_tensor x;        /* BF16 or FP16 [M, K]. M may be 0. */
    dg_experts linears; /* l1 is [N, K]. l2, [K, N], is optional, and makes an MLP. */
    dg_tensor y;        /* Of x's type: [M, N], or with l2 [M, K]. Without l2 it may be E4M3. It must not overlap x. */
    dg_tensor y_scale;  /* For an E4M3 y: FP32 [M, 1] or [M, ceil(N / 128)], at any strides. */
    int32_t activation; /* These five are as in dg_moe_layer_args. */
    float limit, alpha, beta, linear_beta;
    int32_t reserved;
} dg_linear_args;

/* y = l2(activation(l1(x))), each linear with its bias, and with its input in `linears.precision`. */
DG_API dg_status dg_linear(dg_context *context, const dg_linear_args *args, const dg_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
