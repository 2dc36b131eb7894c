/* For tests that make a dense GEMM trial's inputs, and read its results, on the host. */
#pragma once

#include "gpu/support/gemm_test.h"
#include "harness/gemm/state.h"
#include "harness/weights/checkpoint.h"

/* A matrix of the trial, whose view starts where its buffer does. `host` starts as zeros. */
typedef struct {
    dg_tensor view;
    size_t bytes;
    uint8_t *host;
} host_tensor;

enum { HOST_INPUTS = TRIAL_GROUP_INDEX };

host_tensor on_host(op_trial *trial, int slot);
/* One for each slot. Those that the call lacks, and D, have no bytes. */
void inputs_on_host(op_trial *trial, host_tensor inputs[HOST_INPUTS]);
/* Uploads the inputs, of which B is in a checkpoint's order, and returns D. */
host_tensor multiply_from_host(op_trial *trial, const op_config *config, const host_tensor inputs[HOST_INPUTS]);

/* The first byte of an element. */
uint8_t *byte_at(const host_tensor *tensor, int64_t row, int64_t column);
float *float_at(const host_tensor *tensor, int64_t row, int64_t column);
int nibble_at(const host_tensor *tensor, int64_t row, int64_t k);
