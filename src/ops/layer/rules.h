/* The fields and rules that expert layers and dense ones share. */
#pragma once

#include "ops/fields.h"
#include "ops/layer/formats.h"

enum { LAYER_MAX_WIDTH = 1 << 20 };

/* These start with "same", which a first linear skips. */
extern const field_choice layer_weights_choices[], layer_packing_choices[], layer_bias_choices[];
/* This starts with "none", which an expert layer skips. */
extern const field_choice layer_activation_choices[];
extern const field_choice layer_precision_choices[], layer_gating_choices[];

// clang-format off
#define SIZE(key, member, text, most) {FIELD_AT(key, member, text), .required = true, .min = 1, .max = (most)}
#define FLAG(key, member, text) {FIELD_AT(key, member, text), .kind = FIELD_FLAG, .max = 1}
#define REAL(key, member, text) {FIELD_AT(key, member, text), .kind = FIELD_REAL}
#define LATER_LINEAR(prefix, index, text) \
    {FIELD_AT(prefix "weights", linears[index].weights, text), CHOICE_OF(layer_weights_choices, AS_BEFORE)}, \
    {FIELD_AT(prefix "packing", linears[index].packing, text), CHOICE_OF(layer_packing_choices, AS_BEFORE)}, \
    {FIELD_AT(prefix "bias", linears[index].bias_type, text), CHOICE_OF(layer_bias_choices, AS_BEFORE)}

#define ACTIVATION_REALS \
    REAL("limit", limit, "clamps gate and up; 0: none"), \
    REAL("alpha", alpha, "of swiglu_oai; 0: 1.702"), \
    REAL("beta", beta, "of situ's gate; 0: 1"), \
    REAL("linear_beta", linear_beta, "of situ's up; 0: none")
#define FIRST_AND_SECOND_LINEAR \
    FLAG("power_of_two", power_of_two, "scales of E4M3 inputs are rounded up"), \
    {FIELD_AT("packing", linears[LINEAR_1].packing, "4-bit weights hold zero points, an order of K, or both"), CHOICE_OF(layer_packing_choices + 1, 0)}, \
    {FIELD_AT("bias", linears[LINEAR_1].bias_type, "type of the biases"), CHOICE_OF(layer_bias_choices + 1, DG_NONE)}, \
    LATER_LINEAR("l2_", LINEAR_2, "where the second linear differs from the first")
#define TILE_NAMES(prefix) prefix "tile_m", prefix "tile_n", prefix "warpgroups"
// clang-format on

/* "routed.l1" and so on, or for a dense layer "linears.l1". */
const char *layer_linear_name(const layer_problem *layer, int linear);
dg_status layer_check(const op_problem *untyped, const device_info *device);
