/* The inside of a trial of moe_layer or linear, and what tests can vary in it. */
#pragma once

#include "harness/gemm/state.h"
#include "ops/layer/formats.h"
#include "ops/tensor.h"

typedef enum {
    LAYER_IDS_USUAL,     /* Distinct if the trial is timed, and otherwise rough. */
    LAYER_IDS_DISTINCT,  /* Random experts, by the call's skew. A token repeats one only if there are too few. */
    LAYER_IDS_ROUGH,     /* Also ids that are repeated or out of range, and tokens with no valid one. */
    LAYER_IDS_ALL_ALIKE, /* One expert in every slot. */
    LAYER_IDS_ALL_NONE
} layer_ids;

/* For trial_options.variation. */
typedef struct {
    layer_ids ids;
    bool strided;  /* An odd gap follows each row of x, y, the ids and their weights. */
    bool in_place; /* y is x. */
} layer_variation;

typedef struct {
    layer_problem problem;
    layer_variation variation;
    uint64_t random;
    dg_moe_layer_args args;
    dg_linear_args dense;                     /* Made from `args` for each call, but for y_scale. */
    const gemm_trial *linears[LAYER_LINEARS]; /* Each has the weights as a checkpoint does, and packed. */
    void *copies[LAYER_LINEARS][TRIAL_MAX_COPIES];
    void *first_x; /* What x holds before a call. */

    /* On the host, without gaps. */
    int32_t *expert_map; /* Null if there is none. */
    int32_t *experts;    /* Of each slot, or -1. */
    float *slot_weights;

    int64_t sample_step; /* The reference covers the tokens at its multiples, and the last. */
    double *expected;    /* [samples, H]. Null until it is needed. */
} layer_trial;

static inline dg_experts *layer_experts(dg_moe_layer_args *args, int linear) {
    return linear < LINEAR_SHARED_1 ? &args->routed : &args->shared;
}

static inline dg_weights *layer_weights(dg_moe_layer_args *args, int linear) {
    return linear % 2 ? &layer_experts(args, linear)->l2 : &layer_experts(args, linear)->l1;
}

static inline dg_tensor *layer_bias(dg_moe_layer_args *args, int linear) {
    return linear % 2 ? &layer_experts(args, linear)->l2_bias : &layer_experts(args, linear)->l1_bias;
}

static inline size_t layer_span_bytes(const dg_tensor *matrix) {
    return (size_t)(matrix->shape[0] * matrix->stride[0] * dtype_bytes(matrix->dtype));
}

/* routing.c */

/* Gives every expert one of the ids, at random. */
void layer_draw_expert_map(op_trial *trial);
/* Gives the trial new ids and weights, in the same tensors. */
void layer_reroute(op_trial *trial, layer_ids kind);

/* verify.c */
void layer_verify(op_trial *trial, trial_verdict *verdict);
