/* What the router's workload takes from the gate's. */
#pragma once

#include "harness/token/mirror.h"
#include "ops/token/problems.h"

/* Adds the bias, weights and ids, and sets all of `args` but the logits. */
dg_status gate_add_rules(op_trial *trial, const gate_problem *gate, dg_moe_gate_args *args);
/* Reads a token's downloaded results, and marks them as judged, so that mirror_compare finds only writes elsewhere. */
void gate_take_row(const op_trial *trial, int64_t token, int64_t *row_ids, float *row_weights);
