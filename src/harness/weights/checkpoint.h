/* A random checkpoint for dg_pack_weights, on the GPU and on the host, and its weights straight from the layouts'
 * definitions. Nothing here is shared with a kernel or its planner. */
#pragma once

#include "dgjit/weights.h"
#include "harness/workload.h"

/* For trial_options.variation. */
typedef struct {
    /* Replaces the call's own arguments, but for addresses and `output`. It states its block, if it has scales.
     * trial_launch packs only the first part, so several need dg_pack_weights. */
    const dg_pack_weights_args *args;
    int offset; /* Elements before each input, and times 16 bytes after each matrix of the output. */
} pack_variation;

/* trial.state. */
typedef struct {
    dg_pack_weights_args args;
    dg_pack_weights_args host; /* The same, with copies of the inputs. Of a timed trial, only group_index. */
    dg_weights_format format;
    int64_t experts, matrix_bytes, output_stride;
    uint8_t *seen; /* One matrix of the output, with the gap after it. */
    void *copies[TRIAL_MAX_COPIES];
} pack_state;

/* One weight: (code - zero_point) * scale * tensor scale. */
typedef struct {
    double code, zero_point, scale;
    uint32_t code_bits, scale_bits;
    int64_t group; /* Along K. */
} checkpoint_weight;

typedef struct {
    const dg_pack_weights_args *args; /* With host addresses. */
    const dg_weights_part *part;
    int64_t expert, row;
} checkpoint_row;

size_t tensor_span_bytes(const dg_tensor *tensor);
/* Gives every input of state->args its memory and values. Returns their bytes. */
double checkpoint_create(op_trial *trial, int offset);

/* The row that becomes `packed_row`. */
checkpoint_row checkpoint_find_row(const dg_pack_weights_args *host, int64_t expert, int64_t packed_row);
/* `column` counts from the shard's first. */
checkpoint_weight checkpoint_read(const checkpoint_row *row, int64_t column);
/* 1 if there is none. */
float checkpoint_tensor_scale(const checkpoint_row *row);

/* Unpacks state->seen, which must hold this expert's weights exactly, and zeros wherever it holds nothing. */
void verify_packed_matrix(op_trial *trial, int64_t expert, trial_verdict *verdict);
double e2m1_value(uint32_t code);
