/* The per-token operators in plain C, straight from their definitions. Nothing here is shared with a kernel. */
#pragma once

#include "ops/token/problems.h"

enum { GATE_MAX_EXPERTS = 1024 };

/* The bits of FP32, BF16, FP16 or E4M3, rounded to nearest even; or an E2M1 code, with ties toward zero.
 * E4M3 and E2M1 saturate, and in E2M1 NaN becomes 6. */
uint32_t reference_encode(int64_t dtype, float value);
uint32_t reference_encode_e2m1(float value, bool ties_to_even);
/* For FP32, BF16, FP16, E4M3 and UE8M0. */
float reference_decode(int64_t dtype, uint32_t bits);
/* The least UE8M0 byte that means as much as |value|. */
uint32_t reference_ceil_ue8m0(float value);

/* NaN does not count. */
float reference_amax(const float *values, int64_t count);
/* The scale of an E4M3 or E2M1 block, and what its values are multiplied by. */
float reference_scale(int64_t dtype, bool power_of_two, float amax);
float reference_inverse(bool power_of_two, float scale);
/* The scale from the block's values. That of an E2M1 block with a NaN is NaN. */
float reference_block_scale(int64_t dtype, bool power_of_two, const float *values, int64_t count);

/* Rotates the 64 values at `tail` by their 32 cosines and sines, and rounds them to `dtype`. */
void reference_rotate(int64_t dtype, const float *angles, float *tail);
/* Writes one row into the slot at `offset` of a page. */
void reference_store_row(int64_t format, int64_t page_size, const float *row, uint8_t *page, int64_t offset);

/* The SwiGLU of one pair, with silu off by the relative amount `error`. */
float reference_swiglu(float gate, float up, float limit, float weight, double error);

void reference_gate_scores(int64_t score, const float *logits, int experts, double *scores);

/* Null if `ids` and `weights` are a right result for this row of logits, or else what is wrong. Ranks within a few
 * ulp of each other may come in either order, unless their inputs are equal. `bias` is zeros where there is none.
 * With a table of experts the ids are not judged, and must be in range or -1. */
const char *reference_judge_gate(const gate_problem *gate, const float *logits, const float *bias, const int64_t *ids,
                                 const float *weights);
