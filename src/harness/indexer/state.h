/* What the indexer's workloads share. Their tensors are the mirrors of the per-token workloads. */
#pragma once

#include "dgjit/indexer.h"
#include "harness/token/samples.h"
#include "ops/indexer/problems.h"

/* trial.state. */
typedef struct {
    token_state tensors; /* First, so that the mirrors' functions find it. */
    dg_tensor *rotating; /* In `args`. Null if no input rotates. */
    union {
        dg_mqa_logits_args ragged;
        dg_paged_mqa_logits_args paged;
        dg_topk_logits_args topk;
        dg_hc_prenorm_gemm_args prenorm;
    } args;
} indexer_state;

typedef struct {
    int64_t start, end;
} key_range;

/* Null without memory. */
indexer_state *indexer_begin(op_trial *trial, dg_function function);
const void *indexer_arguments(op_trial *trial, int copy);
/* `argument` is the member of `args` that holds `input`, which is filled. */
void indexer_rotate(op_trial *trial, const mirror *input, dg_tensor *argument);

/* Copies an input that was filled on the GPU to its `host`, if it has one. */
void fetch_input(op_trial *trial, const mirror *input);

/* Marks an element of an output as judged, so that mirror_compare finds only writes elsewhere. Returns its value. */
float take_real(const mirror *output, int64_t group, int64_t row, int64_t column);

/* Runs of rows share a start and have rising ends, as sequences do. Some ranges are empty, reversed or out of bounds.
 * Row 0 has all keys. */
void sample_ranges(op_trial *trial, const mirror *starts, const mirror *ends, int64_t keys);
/* Clamped to the keys. */
key_range range_at(const mirror *starts, const mirror *ends, int64_t row, int64_t keys);

/* The `verify` of both kinds of logits. */
void logits_verify(op_trial *trial, trial_verdict *verdict);
/* Sets `exact[key]`, in float64, for each key in the row's range, which it returns. */
key_range logits_exact_row(const op_trial *trial, int64_t row, double *exact);
