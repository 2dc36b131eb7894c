/* From packed weights to a problem's B. */
#pragma once

#include "dgjit/weights.h"
#include "ops/gemm/problem.h"

/* Null if the member was left out. */
const dg_weights *gemm_given_weights(const dg_weights *weights);
/* Given the problem's kind, sets A's type, B's format and strides, N, K and the batches. */
dg_status gemm_read_weights(gemm_problem *gemm, const dg_weights *weights, const dg_tensor *a);
/* Gives each of their parts its address slot. */
dg_status gemm_take_weights(const dg_weights *weights, bool check, op_call *call);
