/* What the operators moe_layer and linear lay over op_problem, and the first over op_config. The second is a dense
 * layer: one with no experts, whose only MLP may end after its first linear. */
#pragma once

#include "dgjit/linear.h"
#include "layer/params.h"
#include "ops/operator.h"

/* A layer has two MLPs, the routed experts and the shared ones. Linear 2 m is the first of MLP m. */
enum { MLP_ROUTED, MLP_SHARED, LAYER_MLPS };
enum { LINEAR_1, LINEAR_2, LINEAR_SHARED_1, LINEAR_SHARED_2, LAYER_LINEARS };

/* Address slots of an op_call. Each of the last two is the first of one for each linear. */
enum {
    LAYER_X,
    LAYER_IDS,
    LAYER_Y_SCALE = LAYER_IDS, /* Of a dense layer. */
    LAYER_SLOT_WEIGHTS,
    LAYER_Y,
    LAYER_SHARED_GATE,
    LAYER_EXPERT_MAP,
    LAYER_WEIGHTS,
    LAYER_BIAS = LAYER_WEIGHTS + LAYER_LINEARS
};

/* For the first three members of a layer_linear. A second linear then has the value of its first, and the first shared
 * one that of the first routed one. A value that could be written so always is, so that a call has one text. */
enum { AS_BEFORE = -1 };
enum { WEIGHTS_16_BIT = 0 /* Of the tokens' type. */ };

typedef struct {
    int64_t weights;          /* One of gemm_weights, or WEIGHTS_16_BIT. */
    int64_t packing;          /* DG_WEIGHTS_ZERO_POINTS and DG_WEIGHTS_REORDERED. */
    int64_t bias_type;        /* DG_NONE: there is none. */
    int64_t k_lead, packed_k; /* As in dg_weights_format. */
    int64_t expert_gap;       /* Bytes between one expert's end and the next one's start. */
} layer_linear;

typedef struct {
    int64_t inter;     /* 0: there is no such MLP. */
    int64_t precision; /* DG_PRECISION_DEFAULT wherever that means the same. */
} layer_mlp;

typedef struct {
    int64_t tokens, experts, topk, hidden;
    int64_t mapped_experts; /* The length of the expert map. 0: there is none. */
    int64_t type, id_type;
    int64_t activation;                                      /* A DG_EXPERT_ value. */
    int64_t gating;                                          /* A GATING_ value. */
    double limit, alpha, beta, linear_beta;                  /* As in dg_moe_layer_args, and rounded to FP32. */
    int64_t weights_on_input, power_of_two, has_shared_gate; /* Flags. */
    layer_mlp mlps[LAYER_MLPS];
    layer_linear linears[LAYER_LINEARS];
    int64_t x_stride, ids_stride, slot_weights_stride, y_stride; /* Of rows, in elements. */
    double skew;                                                 /* Only for the routing that check and bench draw. */
    /* For a dense layer. */
    int64_t ends_early, has_constant_weights; /* Flags. */
    int64_t y_scale_k;                        /* As layer_scale_k. */
    int64_t y_scale_strides[2];               /* In elements. */
} layer_problem;

_Static_assert(sizeof(layer_problem) <= sizeof(op_problem), "a layer's members fit the memo key");

/* The chain is a launch for each step, and serves every call. The direct design is for a few tokens. */
typedef enum { DESIGN_CHAIN, DESIGN_DIRECT } layer_design;

/* Names one of the GEMM's tiles. Its planner chooses the rest. */
typedef struct {
    int32_t m, n, warpgroups;
} layer_tile;

/* How the chain's first routed linear meets the kernels before and after it. */
typedef struct {
    int32_t gathers;   /* Flag: it reads each token where it lies, and not copies in its experts' order. */
    int32_t spare_sms; /* Not 0: it leaves them to the activation, which takes its results as they come. */
} layer_links;

/* As in direct_params. */
typedef struct {
    int32_t slabs, team;
} layer_block;

typedef struct {
    int32_t design;                  /* layer_design */
    layer_tile tiles[LAYER_LINEARS]; /* Of the chain. */
    layer_links links;
    int32_t combine_sms;   /* Not 0: the second routed linear leaves them to the sum over slots, in the same way. */
    layer_block blocks[2]; /* Of the direct design. */
} layer_choices;

_Static_assert(sizeof(layer_choices) <= sizeof(op_config), "a layer's config fits");

static inline const layer_problem *as_layer(const op_problem *problem) {
    return (const layer_problem *)problem;
}

static inline int layer_mlp_count(const layer_problem *layer) {
    return layer->mlps[MLP_SHARED].inter > 0 ? 2 : 1;
}

static inline int layer_linear_count(const layer_problem *layer) {
    return layer->ends_early ? 1 : 2 * layer_mlp_count(layer);
}

static inline bool layer_is_dense(const layer_problem *layer) {
    return layer->experts == 0;
}

static inline bool layer_is_routed(const layer_problem *layer, int linear) {
    return linear < LINEAR_SHARED_1 && !layer_is_dense(layer);
}

static inline int64_t layer_y_columns(const layer_problem *layer) {
    return layer->ends_early ? layer->mlps[0].inter : layer->hidden;
}

static inline int64_t layer_n(const layer_problem *layer, int linear) {
    return linear % 2 ? layer->hidden : layer->mlps[linear / 2].inter * (layer->gating == GATING_NONE ? 1 : 2);
}

static inline int64_t layer_k(const layer_problem *layer, int linear) {
    return linear % 2 ? layer->mlps[linear / 2].inter : layer->hidden;
}

static inline double layer_alpha(const layer_problem *layer) {
    return layer->alpha > 0 ? layer->alpha : 1.702;
}

static inline double layer_beta(const layer_problem *layer) {
    return layer->beta > 0 ? layer->beta : 1;
}

extern const op_definition moe_layer_op, linear_op;
